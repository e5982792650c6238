"""The observer that turns one call's events into spans."""

import copy
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import Token
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gravity import Context, Middleware, Model, ModelRequest, Reply, events
from gravity.middleware import CallModel, CallTool, ToolInvocation
from gravity.otel._content import dump_messages, dump_text
from gravity.otel._conventions import USAGE_NAMES, get_finish_reason, get_provider_name
from gravity.otel._metrics import Metrics
from gravity.otel._spans import OpenSpan
from gravity.toolkit import replace_surrogates

_PROPAGATOR = TraceContextTextMapPropagator()
_INSIDE_CALL_KEY = context.create_key("gravity.inside_call")
_SPAN_EVENT_FIELDS = {
    "handoff_started": ("target", "depth", "returns", "returned", "target_branch"),
    "handoff_rejected": ("target",),
    "request_opened": ("request_id", "kind", "tool"),
    "request_resolved": ("request_id", "outcome"),
    "tool_finished": ("call_id", "tool", "status"),
    "input_refused": (),
    "parallel_joined": (),
}
"""The events that are added to an agent's span, with those of their fields that hold no content."""


class TracingObserver(Middleware):
    """The spans of one call, or of one branch in it.

    Only the call refers to it, so no span outlives the call or mixes two sessions.
    """

    _context_token: Token[context.Context]

    def __init__(self, tracer: trace.Tracer, metrics: Metrics, records_content: bool, workflow_name: str) -> None:
        self._tracer = tracer
        self._metrics = metrics
        self._model_call_count = 0
        self._tool_call_count = 0
        self._records_content = records_content
        self._workflow_name = workflow_name
        self._workflow_span: OpenSpan | None = None
        self._agent_span: OpenSpan | None = None
        self._chat_span: OpenSpan | None = None
        self._tool_spans: dict[str, OpenSpan] = {}
        self._session_id: str | None = None
        self._last_outcome = "completed"
        self._finish_reason = "stop"
        self._branch: str | None = None
        self._is_nested = context.get_value(_INSIDE_CALL_KEY) is not None

    def begin(self, agent: str, run_id: str, previous: str | None) -> str | None:
        links = _make_links(previous)
        if self._workflow_span is None:
            attributes = dict.fromkeys(("gen_ai.agent.name", "gen_ai.workflow.name"), self._workflow_name)
            self._workflow_span = self._start_span("invoke_workflow", self._workflow_name, None, attributes, links)
            self._context_token = context.attach(self._workflow_span.span_context)
        attributes = {"gen_ai.agent.name": agent, "gravity.run.id": run_id}
        self._agent_span = self._start_span("invoke_agent", agent, self._workflow_span, attributes, links)
        # Current for guards and other hooks. Detaching `_context_token` undoes every later attach.
        context.attach(context.set_value(_INSIDE_CALL_KEY, True, self._agent_span.span_context))
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, self._agent_span.span_context)
        return carrier.get("traceparent")

    def hear(self, event: events.Event) -> None:
        workflow_span = self._workflow_span
        agent_span = self._agent_span
        if workflow_span is None or agent_span is None:
            return
        match event:
            case events.RunStarted() | events.RunResumed():
                self._label_run(event, workflow_span, agent_span)
            case events.UserMessage() if self._records_content:
                messages = event.messages or [{"role": "user", "content": event.content}]
                workflow_span.set_attribute("gen_ai.input.messages", dump_messages(messages))
            case events.ModelFinished() if self._chat_span:
                self._end_chat_span(self._chat_span, event)
            case events.ToolStarted():
                self._start_tool_span(event)
            case events.ToolFinished() if event.call_id in self._tool_spans:
                self._end_tool_span(event)
            case events.RunCompleted():
                if self._records_content:
                    answer = {"role": "assistant", "content": dump_text(event.output)}
                    workflow_span.set_attribute("gen_ai.output.messages", dump_messages([answer], finish_reason="stop"))
                self._end_run("completed")
            case events.RunSuspended():
                self._end_run(event.reason)
            case events.RunFailed():
                self._end_run("failed", event.error)
            case events.RunCancelled():
                self._end_run("cancelled")
            case events.RequestOpened():
                _add_span_event(agent_span, event)
                if event.call_id in self._tool_spans:
                    self._tool_spans.pop(event.call_id).end("waiting")
            case _ if event.type in _SPAN_EVENT_FIELDS:
                _add_span_event(agent_span, event)

    @contextmanager
    def around_model(self, model: Model, request: ModelRequest) -> Iterator[OpenSpan]:
        attributes = {"gen_ai.request.model": model.name, "gen_ai.agent.name": request.agent}
        if provider := get_provider_name(model):
            attributes["gen_ai.provider.name"] = provider
        chat_span = self._start_span("chat", model.name, self._agent_span, attributes)
        self._chat_span = chat_span
        self._model_call_count += 1
        if self._records_content and chat_span.span.is_recording():
            chat_span.set_attribute("gen_ai.input.messages", dump_messages(request.messages))
        try:
            with chat_span.activate():
                yield chat_span
        except Exception as error:  # the run may go on, as after a context overflow
            self._chat_span = None
            chat_span.end("failed", type(error).__name__)
            raise

    def around_tool(self, call_id: str) -> AbstractContextManager[None]:
        return self._tool_spans[call_id].activate()

    async def wrap_model_call(self, ctx: Context, request: ModelRequest, call_next: CallModel) -> Reply:
        model = request.model
        assert model is not None
        with self.around_model(model, request) as chat_span:
            reply = await call_next(_time_chunks(request, chat_span))
        self._finish_reason = get_finish_reason(reply)
        chat_span.set_attribute("gen_ai.provider.name", get_provider_name(model, reply))
        chat_span.set_attribute("gen_ai.response.id", reply.response_id)
        chat_span.set_attribute("gen_ai.response.model", reply.response_model or reply.model)
        chat_span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason or self._finish_reason])
        usage: dict[str, Any] = dict(reply.usage or {})
        for key, name in USAGE_NAMES.items():
            chat_span.set_attribute(f"gen_ai.usage.{name}", usage.get(key))
        return reply

    async def wrap_tool_call(self, ctx: Context, call: ToolInvocation, call_next: CallTool) -> Any:
        """The value is not redacted yet, so the span takes its content from `tool_finished`."""
        with self.around_tool(call.id):
            return await call_next(call)

    def close(self, error: BaseException | None) -> None:
        if self._workflow_span is None:
            return
        outcome = self._last_outcome
        error_type = None
        if outcome == "handoff" and "gravity.branch" in self._workflow_span.attributes:
            outcome = "completed"  # a branch ends by handing its answer back
        if isinstance(error, Exception):
            outcome = "failed"
            error_type = type(error).__name__
        elif error is not None:
            outcome = "cancelled"
        self._end_run(outcome, error_type)
        context.detach(self._context_token)
        self._workflow_span.end(outcome, error_type)

    def _label_run(self, event: events.Event, workflow_span: OpenSpan, agent_span: OpenSpan) -> None:
        """Add what `begin` could not know: the session, and whether this observer is a branch's."""
        if event.branch is not None and self._is_nested and self._session_id is None:
            workflow_span.span.update_name(f"branch {event.agent}")
            workflow_span.set_attribute("gen_ai.operation.name", "branch")
            workflow_span.set_attribute("gen_ai.agent.name", event.agent)
            workflow_span.set_attribute("gravity.branch", event.branch)
        self._session_id = replace_surrogates(event.session_id)
        self._branch = event.branch
        workflow_span.set_attribute("gen_ai.conversation.id", self._session_id)
        agent_span.set_attribute("gen_ai.conversation.id", self._session_id)
        agent_span.set_attribute("gravity.branch", event.branch)

    def _start_span(
        self,
        operation: str,
        name: str,
        parent: OpenSpan | None,
        attributes: dict[str, str],
        links: Sequence[trace.Link] = (),
    ) -> OpenSpan:
        attributes["gen_ai.operation.name"] = operation
        if self._session_id is not None:
            attributes["gen_ai.conversation.id"] = self._session_id
        if self._branch is not None and operation != "invoke_agent":
            attributes["gravity.branch"] = self._branch
        return OpenSpan(self._tracer, self._metrics, f"{operation} {name}", parent, attributes, links)

    def _start_tool_span(self, event: events.ToolStarted) -> None:
        attributes = {
            "gen_ai.tool.name": event.tool,
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
            "gen_ai.agent.name": event.agent,
        }
        tool_span = self._start_span("execute_tool", event.tool, self._agent_span, attributes)
        self._tool_spans[event.call_id] = tool_span
        self._tool_call_count += 1
        if self._records_content:
            tool_span.set_attribute("gen_ai.tool.call.arguments", dump_text(event.args))

    def _end_tool_span(self, event: events.ToolFinished) -> None:
        tool_span = self._tool_spans.pop(event.call_id)
        # The result of any other status may quote an exception.
        if self._records_content and event.status == "ok":
            tool_span.set_attribute("gen_ai.tool.call.result", dump_text(event.result))
        has_failed = event.status in ("error", "unknown")
        tool_span.end(event.status, error_type=event.status if has_failed else None)

    def _end_chat_span(self, chat_span: OpenSpan, event: events.ModelFinished) -> None:
        self._chat_span = None
        if self._records_content:
            reply = {"role": "assistant", "content": event.content, "tool_calls": event.calls}
            chat_span.set_attribute("gen_ai.output.messages", dump_messages([reply], finish_reason=self._finish_reason))
        chat_span.end(event.kind)

    def _end_run(self, outcome: str, error_type: str | None = None) -> None:
        """End the agent's span, and any span that an error or a cancellation left open under it."""
        for open_span in (*self._tool_spans.values(), self._chat_span, self._agent_span):
            if open_span:
                open_span.end(outcome, error_type)
        if self._agent_span:
            agent = self._agent_span.attributes["gen_ai.agent.name"]
            self._metrics.record_call_counts(agent, self._model_call_count, self._tool_call_count)
        self._model_call_count = 0
        self._tool_call_count = 0
        self._tool_spans = {}
        self._chat_span = None
        self._agent_span = None
        self._last_outcome = outcome
        if self._workflow_span:
            context.attach(self._workflow_span.span_context)


def _time_chunks(request: ModelRequest, chat_span: OpenSpan) -> ModelRequest:
    """`request`, with callbacks that record when each piece of text or reasoning comes."""

    def add_timing[T](send: Callable[[T], Awaitable[None]] | None) -> Callable[[T], Awaitable[None]] | None:
        if send is None:
            return None

        def record_and_send(text: T) -> Awaitable[None]:
            if text:
                chat_span.record_chunk()
            return send(text)

        return record_and_send

    return copy.replace(request, on_text=add_timing(request.on_text), on_reasoning=add_timing(request.on_reasoning))


def _make_links(traceparent: str | None) -> list[trace.Link]:
    extracted = _PROPAGATOR.extract({"traceparent": traceparent or ""})
    span_context = trace.get_current_span(extracted).get_span_context()
    return [trace.Link(span_context)] if span_context.is_valid else []


def _add_span_event(agent_span: OpenSpan, event: events.Event) -> None:
    fields = {name: getattr(event, name) for name in (*_SPAN_EVENT_FIELDS[event.type], "branch")}
    attributes = {name: value for name, value in fields.items() if value is not None}
    agent_span.span.add_event(f"gravity.{event.type}", attributes)
