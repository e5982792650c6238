"""Encoding the agents' work as AG-UI events: steps, handoffs, tool calls and subagents."""

import json
from collections.abc import Collection, Iterator

from ag_ui import core as agui

from gravity import Event, events
from gravity.transcript import GENERATED_ID_PREFIX
from gravity.usage import Charge, Usage
from gravity.web._access import Customer
from gravity.web._client_tools import is_client_tool_request
from gravity.web._state import ConversationState, Delegation

type AGUIEvents = Iterator[agui.BaseEvent]


class WorkEncoder:
    """The steps and tool calls of one AG-UI run. A subclass selects what its caller may see.

    `client_result_ids` are the calls whose results the client sent in this run, which are not echoed.
    """

    def __init__(self, state: ConversationState, client_result_ids: Collection[str]) -> None:
        self._state = state
        self._client_result_ids = client_result_ids
        self._step_by_subagent: dict[str | None, str] = {}
        self._sent_call_ids: set[str] = set()

    def apply_event(self, event: Event) -> AGUIEvents:
        """Apply a stored event to the state, and convert it."""
        raise NotImplementedError

    def build_usage(self) -> list[agui.TokenUsage] | None:
        return None

    def close(self, error_code: str | None) -> AGUIEvents:
        """End all that is open, since the run ends."""
        return self.switch_step(None)

    def switch_step(self, agent: str | None, subagent_id: str | None = None) -> AGUIEvents:
        open_step = self._step_by_subagent.get(subagent_id)
        if agent == open_step:
            return
        if open_step:
            del self._step_by_subagent[subagent_id]
            yield agui.StepFinishedEvent(step_name=open_step, subagent_run_id=subagent_id)
        if agent:
            self._step_by_subagent[subagent_id] = agent
            yield agui.StepStartedEvent(step_name=agent, subagent_run_id=subagent_id)

    def convert_requested_call(self, request: events.RequestOpened) -> AGUIEvents:
        """The call that `request` is about, unless this run has sent it."""
        if request.call_id and request.tool and request.call_id not in self._sent_call_ids:
            call = events.CallRecord(id=request.call_id, tool=request.tool, arguments=json.dumps(request.args))
            yield from self._convert_call(request, call, None)

    def forget_calls(self) -> None:
        """A snapshot has removed the calls from the client's thread."""
        self._sent_call_ids.clear()

    def _convert_call(self, event: Event, call: events.CallRecord, subagent_id: str | None) -> AGUIEvents:
        self._sent_call_ids.add(call["id"])
        yield agui.ToolCallStartEvent(
            tool_call_id=call["id"],
            tool_call_name=call["tool"],
            parent_message_id=f"{GENERATED_ID_PREFIX}{event.seq}",
            subagent_run_id=subagent_id,
        )
        yield agui.ToolCallArgsEvent(tool_call_id=call["id"], delta=call["arguments"], subagent_run_id=subagent_id)
        yield agui.ToolCallEndEvent(tool_call_id=call["id"], subagent_run_id=subagent_id)

    def _convert_result(self, event: events.ToolFinished, content: str, subagent_id: str | None = None) -> AGUIEvents:
        if event.call_id not in self._client_result_ids:
            yield agui.ToolCallResultEvent(
                message_id=f"{GENERATED_ID_PREFIX}{event.seq}",
                tool_call_id=event.call_id,
                content=content,
                subagent_run_id=subagent_id,
            )


class CustomerWorkEncoder(WorkEncoder):
    """The agents that face the customer, and the calls that the customer approves or executes."""

    def __init__(self, state: ConversationState, client_result_ids: Collection[str], customer: Customer) -> None:
        super().__init__(state, client_result_ids)
        self._customer = customer

    def apply_event(self, event: Event) -> AGUIEvents:
        was_delegated = self._state.is_delegated
        self._state.apply_event(event)
        match event:
            case events.RequestOpened() if self._may_see_call(event):
                yield from self.convert_requested_call(event)
            case events.ToolFinished():
                request = self._state.request_by_call.get(event.call_id)
                if request and self._may_see_call(request):
                    content = event.result if is_client_tool_request(request) else json.dumps({"status": event.status})
                    yield from self._convert_result(event, content)
            case _ if self._state.is_delegated or event.branch:
                pass
            case events.RunStarted() | events.RunResumed():
                yield from self.switch_step(event.agent)
            case events.HandoffStarted() if was_delegated:
                yield agui.CustomEvent(name="handoff", value={"target": event.target})
            case events.HandoffStarted() if not event.target_branch:
                yield agui.CustomEvent(name="handoff", value={"source": event.agent, "target": event.target})

    def _may_see_call(self, request: events.RequestOpened) -> bool:
        if request.kind == "approval":
            return self._customer.may_answer(request.kind, request.tool)
        return is_client_tool_request(request)


class OperatorWorkEncoder(WorkEncoder):
    """All work. Each returning handoff and each branch is a subagent, whose id its events carry."""

    def __init__(self, state: ConversationState, client_result_ids: Collection[str]) -> None:
        super().__init__(state, client_result_ids)
        self._open_subagents: dict[str, Delegation] = {}
        self._charges: list[Charge] = []

    def apply_event(self, event: Event) -> AGUIEvents:
        delegation = self._state.get_delegation(event.branch)
        self._state.apply_event(event)
        if isinstance(event, events.RunOpened):
            delegation = self._state.get_delegation(event.branch)
        yield from self._start_subagent(delegation)
        yield from self._convert_event(event, delegation.id if delegation else None)
        for ended in self._state.ended_delegations:
            if ended.id not in self._open_subagents:
                continue
            if ended is delegation and isinstance(event, events.HandoffStarted) and event.returned:
                yield from self._end_subagent(
                    agui.SubagentFinishedEvent(subagent_run_id=ended.id, result=event.payload)
                )
            elif isinstance(event, events.RunCompleted):  # a subagent ended the turn
                yield from self._end_subagent(agui.SubagentFinishedEvent(subagent_run_id=ended.id))
            else:
                message = "The subagent was stopped before it answered."
                yield from self._end_subagent(agui.SubagentErrorEvent(subagent_run_id=ended.id, message=message))

    def build_usage(self) -> list[agui.TokenUsage] | None:
        """The model calls of this run, by model."""
        return [
            agui.TokenUsage(
                model=model,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                total_tokens=usage.total_tokens,
                reasoning_tokens=usage.reasoning_tokens,
                cached_input_tokens=usage.cached_tokens,
                cache_write_input_tokens=usage.cache_write_tokens,
            )
            for model, usage in Usage(self._charges).by_model.items()
        ] or None

    def close(self, error_code: str | None) -> AGUIEvents:
        for subagent_id in reversed(list(self._open_subagents)):
            if error_code:
                failed = agui.SubagentErrorEvent(
                    subagent_run_id=subagent_id, message="The run failed.", code=error_code
                )
                yield from self._end_subagent(failed)
            else:
                outcome = agui.SubagentFinishedSuspendedOutcome()
                yield from self._end_subagent(agui.SubagentFinishedEvent(subagent_run_id=subagent_id, outcome=outcome))
        yield from super().close(error_code)

    def _convert_event(self, event: Event, subagent_id: str | None) -> AGUIEvents:
        match event:
            case events.RunStarted() | events.RunResumed():
                yield from self.switch_step(event.agent, subagent_id)
            case events.HandoffStarted():
                value = {"source": event.agent, "target": event.target, "payload": event.payload}
                yield agui.CustomEvent(name="handoff", value=value, subagent_run_id=subagent_id)
            case events.ModelFinished():
                self._charges.append(Charge(event.agent, event.model, event.usage, event.time))
                for call in event.calls:
                    yield from self._convert_call(event, call, subagent_id)
            case events.ToolFinished():
                yield from self._convert_result(event, event.result, subagent_id)
            case events.Custom():
                yield agui.CustomEvent(name=event.name, value={"data": event.data}, subagent_run_id=subagent_id)

    def _start_subagent(self, delegation: Delegation | None) -> AGUIEvents:
        """Also starts its ancestors, if they began before this run."""
        unannounced = []
        while delegation and delegation.id not in self._open_subagents:
            unannounced.append(delegation)
            delegation = delegation.parent
        for subagent in reversed(unannounced):
            self._open_subagents[subagent.id] = subagent
            yield agui.SubagentStartedEvent(
                subagent_run_id=subagent.id,
                name=subagent.target,
                parent_subagent_run_id=subagent.parent.id if subagent.parent else None,
                parent_tool_call_id=subagent.call_id,
            )

    def _end_subagent(self, last_event: agui.SubagentFinishedEvent | agui.SubagentErrorEvent) -> AGUIEvents:
        del self._open_subagents[last_event.subagent_run_id]
        yield from self.switch_step(None, last_event.subagent_run_id)
        yield last_event
