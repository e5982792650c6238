"""The step in which an agent's model replies."""

from typing import Any

from gravity import events as e
from gravity._engine.agent_run import MAX_INVALID_REPLIES, AgentRun
from gravity._engine.budgets import check_limits, check_price_known, has_budget
from gravity._engine.closing import withdraw_message
from gravity._engine.guards import check_answer
from gravity._engine.model_calls import send_request, store_reply
from gravity._engine.refused_requests import RequestRefusal, iter_smaller_views, withdraw_cause
from gravity._engine.reply_checks import Calls, FinalAnswer, Mistake, Refusal, classify_reply
from gravity._engine.request_builder import RequestPlan, build_request, plan_request
from gravity.errors import ContentFilterError, ContextOverflowError, ModelError
from gravity.models.base import Reply


class TextStreamer:
    """The text of one reply, as a stream's reader gets it."""

    def __init__(self, run: AgentRun) -> None:
        self._run = run
        self._sent_pieces: list[str] = []

    def queue_text(self, text: str | None) -> None:
        """None retracts the text so far."""
        if text:
            self._run.add_live(e.TextDelta, text=text)
            self._sent_pieces.append(text)
        elif text is None and self._sent_pieces:
            self._run.add_live(e.TextReset)
            self._sent_pieces.clear()

    async def send_text(self, text: str | None) -> None:
        self.queue_text(text)
        await self._run.recorder.deliver_live()

    async def send_reasoning(self, text: str) -> None:
        if text:
            self._run.add_live(e.ReasoningDelta, text=text)
            await self._run.recorder.deliver_live()

    def finish(self, text: str) -> None:
        """Leave the reader with `text`, the part of the reply that is kept."""
        if self._run.config.middleware.model and "".join(self._sent_pieces) != text:
            self.queue_text(None)  # middleware replaced the reply
        if not (text and self._sent_pieces):
            self.queue_text(text or None)
        self._sent_pieces.clear()

    def keep_partial_text(self) -> None:
        """What the user has seen of a reply that was cancelled stays in the history."""
        if self._sent_pieces:
            self._run.add(e.AgentMessage, content="".join(self._sent_pieces), partial=True)


async def run_model_step(run: AgentRun) -> None:
    if run.invalid_reply_count >= MAX_INVALID_REPLIES:
        raise ModelError(
            f"The model of {run.name!r} made {run.invalid_reply_count} unusable replies in a row: "
            f"{run.invalid_reply_reason}. Call resume() to try again, or use another model."
        )
    plan = await plan_request(run)
    if has_budget(run):
        await check_price_known(run, plan.model)
    check_limits(run)
    streamer = TextStreamer(run) if run.execution.is_streaming else None
    run.execution.count_model_call_in_flight(+1)
    try:
        try:
            reply = await _send_plan(run, plan, streamer)
        except (ContextOverflowError, ContentFilterError) as error:
            await _recover_from_refusal(run, plan, streamer, error)
        else:
            await _accept_reply(run, reply, plan, streamer)
    except Exception:
        if streamer:
            streamer.queue_text(None)
        raise
    except BaseException:
        if streamer and run.execution.is_stopping:
            streamer.keep_partial_text()
        raise
    finally:
        run.execution.count_model_call_in_flight(-1)
    if streamer:
        await run.recorder.flush()


async def _send_plan(run: AgentRun, plan: RequestPlan, streamer: TextStreamer | None) -> Reply:
    request = build_request(run, plan)
    # What a guard may still refuse is not streamed, and its reasoning could give it away.
    if streamer and not run.config.answer_guards:
        request.on_reasoning = streamer.send_reasoning
        request.on_text = None if run.config.must_hand_off else streamer.send_text
    return await send_request(run, plan.model, request)


async def _recover_from_refusal(
    run: AgentRun, plan: RequestPlan, streamer: TextStreamer | None, error: RequestRefusal
) -> None:
    for view in iter_smaller_views(run, plan, error):
        if streamer:
            streamer.queue_text(None)
        try:
            cutoff = view.trimmed_before or plan.trimmed_before
            smaller_plan = RequestPlan(plan.model, plan.instructions, plan.tools, view.entries, cutoff)
            reply = await _send_plan(run, smaller_plan, streamer)
        except type(error):
            continue
        for seq in view.omitted_seqs:
            withdraw_message(run, seq, error)
        trimmed_before = list(view.trimmed_before) if view.trimmed_before else None
        return await _accept_reply(run, reply, plan, streamer, trimmed_before=trimmed_before)
    if not withdraw_cause(run, error):
        raise error
    if streamer:
        streamer.queue_text(None)
    return None


async def _accept_reply(
    run: AgentRun, reply: Reply, plan: RequestPlan, streamer: TextStreamer | None, **view_fields: Any
) -> None:
    # Text is kept out of the journal and the stream until the answer guards have passed it.
    unchecked_text = "" if run.config.answer_guards else reply.text

    def store(kind: e.ReplyKind, content: str = "", **fields: Any) -> None:
        if streamer:
            streamer.finish("" if kind == "mistake" else content)
        store_reply(run, reply, kind, content, **fields, **view_fields)

    match classify_reply(run, reply, plan.tools):
        case Calls(records):
            store("calls", unchecked_text, calls=records, native=reply.native)
            run.replies.append(run.branch.reply)
        case FinalAnswer(output, parsed):
            if run.config.answer_guards:
                try:
                    await check_answer(run, output)
                except BaseException:
                    store("refused")
                    raise
            store("answer", reply.text, parsed=parsed, native=reply.native)
        case Mistake(correction, reason):
            store("mistake", unchecked_text, correction=correction)
            run.count_invalid_reply(reason)
        case Refusal(reason):
            store("refused", filtered=reply.finish == "refused")
            raise ModelError(f"Model {reply.model!r} {reason}. Send another message, or call resume() to try again.")
