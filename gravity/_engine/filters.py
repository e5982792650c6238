"""Running history filters, and the model call behind a summary."""

from bisect import bisect_right

from gravity._engine.agent_run import AgentRun
from gravity._engine.budgets import check_limits, check_price_known, has_budget
from gravity._engine.hooks import call_hook
from gravity._engine.model_calls import send_request, store_reply
from gravity._journal import prompts
from gravity._journal.entries import Entry
from gravity._journal.filter_results import (
    build_exchange,
    decode_filter_result,
    encode_filter_result,
    get_origin_key,
    list_exchanges,
)
from gravity._journal.render import render_transcript
from gravity._journal.visibility import AgentHistory
from gravity._journal.windows import complete_window, list_questions
from gravity._validation.json_data import truncate_text
from gravity._validation.redaction import Redactor
from gravity.errors import ContextOverflowError, ModelError
from gravity.events import EditedExchange, FilterResult
from gravity.history import Exchange, Filter, Summary, current_summarizer
from gravity.models._resolve import resolve_model
from gravity.models.base import Model, ModelRequest, Reply

DEFAULT_WINDOW_GROWTH = 40
"""Without `over=`, a summary window grows by this many exchanges between two summaries."""
_MIN_SUMMARY_INPUT = 1_000


class _FilterRunner:
    """Calls filters on the history of one agent, and makes the summaries that they ask for.

    Attributes:
        is_window: The filter is the agent's own, so a summary is stored with the history and is reused.
        may_call_model: If False, a summary that is due is not made.
    """

    def __init__(self, run: AgentRun, agent: str, is_window: bool, may_call_model: bool = True) -> None:
        self.run = run
        self.history = run.branch.log.get_history(agent)
        self.is_window = is_window
        self.may_call_model = may_call_model

    async def call_filter(self, function: Filter, exchanges: list[Exchange]) -> list[Exchange]:
        token = current_summarizer.set(self._summarize)
        try:
            kept: list[Exchange] = await call_hook(function, exchanges)
            return kept
        finally:
            current_summarizer.reset(token)

    def to_entries(self, exchanges: list[Exchange]) -> list[Entry]:
        result = encode_filter_result(self.history, exchanges)
        return decode_filter_result(self.history, result, self.run.state.length + 1)

    async def _summarize(self, summary: Summary, exchanges: list[Exchange]) -> list[Exchange]:
        head: list[Exchange] = []
        rest = exchanges
        stored = self.history.summary if self.is_window else None
        if stored and exchanges and get_origin_key(exchanges[0]) == stored.first_key:
            head = [Exchange("summary", content=stored.text)]
            rest = exchanges[bisect_right(exchanges, stored.last_key, key=get_origin_key) :]
        threshold = summary.over
        if threshold is None:
            threshold = summary.keep + DEFAULT_WINDOW_GROWTH if self.is_window else 0
        if not self.may_call_model or len(rest) <= max(threshold, summary.keep):
            return head + rest
        older_count = len(rest) - summary.keep
        covers = [list(get_origin_key(exchanges[0])), list(get_origin_key(rest[older_count - 1]))]
        entries = self.to_entries(head + rest[:older_count])
        text = await _write_summary(self.run, summary, entries, covers if self.is_window and all(covers) else None)
        return [Exchange("summary", content=text), *rest[older_count:]]


async def run_handoff_filter(
    run: AgentRun, function: Filter, sender: str, receiver: AgentHistory | None
) -> FilterResult:
    """The result of a handoff's filter as it is stored, without what `receiver` sees already."""
    runner = _FilterRunner(run, sender, is_window=False)
    kept = await runner.call_filter(function, list_exchanges(runner.history))
    result = encode_filter_result(runner.history, kept, receiver)
    if run.redactor:
        for edit in result:
            if not isinstance(edit, list):
                _redact_edit(run.redactor, edit)
    return result


def _redact_edit(redactor: Redactor, edit: EditedExchange) -> None:
    edit["content"] = redactor.redact_content(edit["content"])
    for call in edit["calls"]:
        if not isinstance(call, int):
            call["arguments"] = redactor.redact_arguments(call["arguments"])
            call["result"] = call["result"] and redactor.redact_result(call["result"])


async def run_window(run: AgentRun, function: Filter, may_call_model: bool) -> list[Entry]:
    """The entries in the agent's own window."""
    runner = _FilterRunner(run, run.name, is_window=True, may_call_model=may_call_model)
    kept = runner.to_entries(await runner.call_filter(function, list_exchanges(runner.history)))
    kept_keys = {entry.key for entry in kept}
    restored: list[Entry] = []
    for question in list_questions(run.state, runner.history):
        if question.key not in kept_keys:
            restored += await _restore_question(run, function, question, kept)
    return complete_window(runner.history, run.name, kept, restored)


async def _restore_question(run: AgentRun, function: Filter, question: Entry, kept: list[Entry]) -> list[Entry]:
    """A question that the window dropped. It is filtered alone, so that a window that masks still does."""
    runner = _FilterRunner(run, run.name, is_window=False, may_call_model=False)
    alone = runner.to_entries(await runner.call_filter(function, [build_exchange(question)]))
    if not (alone or kept):
        return [question]
    shown = [entry.content for entry in kept if not entry.is_original]
    contents = [entry.content for entry in alone if entry.role == "user" and entry.content not in shown]
    return [Entry(question.key, "user", None, content) for content in contents]


async def _write_summary(run: AgentRun, summary: Summary, entries: list[Entry], covers: list[list[int]] | None) -> str:
    model = resolve_model(summary.model)
    if run.is_open:  # an operator's handoff is not bound by the turn that it ends
        if has_budget(run):
            await check_price_known(run, model)
        check_limits(run)
    reply = await _request_summary(run, model, render_transcript(entries, run.state.turn.limits.max_result))
    text = reply.text.strip() if reply.finish == "stop" else ""
    store_reply(run, reply, "summary", text, covers=covers if text else None)
    if not text:
        raise ModelError(f"The summary from {reply.model!r} was empty, cut off or refused. Call resume() to try again.")
    return text


async def _request_summary(run: AgentRun, model: Model, transcript: str) -> Reply:
    """If `transcript` overflows the model's context, its middle is cut, with a marker."""
    limit = len(transcript)
    while True:
        messages = [
            {"role": "system", "content": prompts.SUMMARY_INSTRUCTIONS},
            {"role": "user", "content": truncate_text(transcript, limit)},
        ]
        try:
            return await send_request(run, model, ModelRequest(run.name, messages))
        except ContextOverflowError:
            limit //= 2
            if limit < _MIN_SUMMARY_INPUT:
                raise
