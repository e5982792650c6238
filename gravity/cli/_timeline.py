"""Formatting stored events as a timeline, and their usage as a table."""

import math
from collections.abc import Iterable, Sequence

from gravity import Event, Usage, events
from gravity.cli._terminal import (
    compute_column_width,
    escape_block,
    escape_line,
    format_count,
    format_time,
    format_value,
    pad_cell,
    stdout,
)

_STYLES_BY_TYPE_PREFIX = {
    "handoff": "magenta",
    "parallel": "magenta",
    "tool": "cyan",
    "request": "yellow",
    "user": "bold",
    "agent": "bold",
    "model": "green",
}
_MAX_DATA_LENGTH = 200
_TYPE_WIDTH = 17
_FIXED_COLUMNS_WIDTH = 36


class Timeline:
    """Prints stored events, one row each, under a heading for each day."""

    def __init__(self, agents: Iterable[str], *, full: bool = False) -> None:
        self._agent_width = compute_column_width(map(escape_line, agents))
        self._full = full
        self._last_date = ""

    def print_events(self, *new_events: Event) -> None:
        withdrawn_seqs = find_withdrawn_seqs(new_events)
        stdout.write("".join(self._format_row(event, event.seq in withdrawn_seqs) for event in new_events if event.seq))

    def _format_row(self, event: Event, is_withdrawn: bool) -> str:
        date, time_of_day = format_time(event.time).split()
        heading = ""
        if date != self._last_date:
            self._last_date = date
            heading = stdout.apply_style(date, "bold") + "\n"
        indent = " " * (self._agent_width + _FIXED_COLUMNS_WIDTH)
        marker = "(withdrawn)" if is_withdrawn else None
        details = _join(marker, format_branch(event), format_details(event, full=self._full))
        cells = (
            stdout.apply_style(f"{event.seq:>4} {time_of_day}", "dim"),
            pad_cell(escape_line(event.agent), self._agent_width),
            stdout.apply_style(event.type.ljust(_TYPE_WIDTH), "dim" if is_withdrawn else get_style(event)),
            escape_block(details, indent),
        )
        return f"{heading}{'  '.join(cells).rstrip(' ')}\n"


def find_withdrawn_seqs(stored_events: Sequence[Event]) -> set[int | None]:
    """The `seq` of each of `stored_events` that a later one of them has withdrawn."""
    withdrawn_seqs: set[int | None] = set()
    first_withdrawn_seq = math.inf
    for event in reversed(stored_events):
        if (event.seq or 0) >= first_withdrawn_seq:
            withdrawn_seqs.add(event.seq)
        if isinstance(event, events.Rewound):
            first_withdrawn_seq = min(first_withdrawn_seq, event.message)
    return withdrawn_seqs


def format_branch(event: Event) -> str:
    return "" if event.branch is None else f"[{event.branch}]"


def get_style(event: Event) -> str:
    if isinstance(event, events.RunFailed | events.HandoffRejected | events.InputRefused):
        return "red"
    if isinstance(event, events.ToolFinished) and event.status != "ok":
        return "red"
    return _STYLES_BY_TYPE_PREFIX.get(event.type.partition("_")[0], "dim")


def format_details(event: Event, *, full: bool = False) -> str:
    """The event's fields other than its type and agent, unescaped. Long data is truncated unless `full`."""
    match event:
        case events.UserMessage() if event.messages:
            return f"({format_count(len(event.messages), 'imported message')})"
        case events.UserMessage():
            return _format_content(event.content)
        case events.AgentMessage():
            return _join(event.by and f"({event.by})", event.content, "(cut off)" if event.partial else None)
        case events.ModelFinished():
            return _format_reply(event)
        case events.ToolStarted():
            return _join(event.tool, _format_data(event.args or None, full))
        case events.ToolFinished() if event.result:
            return f"{event.tool} {event.status}: {_format_data(event.result, full)}"
        case events.ToolFinished():
            return f"{event.tool} {event.status}"
        case events.HandoffStarted():
            arrow = "back to" if event.returned else "->"
            branch = event.target_branch and f"[{event.target_branch}]"
            actor = event.by and f"(by {event.by})"
            return _join(arrow, event.target, branch, actor, _format_data(event.payload, full))
        case events.HandoffCompleted():
            return _join(f"from {event.source}", _format_data(event.note, full))
        case events.HandoffRejected():
            return f"-> {event.target} not taken: {event.reason}"
        case events.RequestOpened():
            subject = event.signal or event.message
            return _join(event.request_id, f"{event.kind}:", subject, _format_data(event.args or None, full))
        case events.RequestJoined():
            return event.request_id
        case events.RequestResolved():
            actor = event.by and f"by {event.by}"
            return _join(event.request_id, event.outcome, actor, _format_data(event.value, full))
        case _:
            return _format_session_details(event, full)


def _format_session_details(event: Event, full: bool) -> str:
    """As `format_details`, for the events of runs, signals, prompts and state."""
    match event:
        case events.RunCancelled() if event.ends_turn:
            return _join("the turn was cancelled", event.by and f"by {event.by}")
        case events.ParallelJoined() if event.refused_updates:
            return f"updates refused: {_format_data(event.refused_updates, full)}"
        case events.Rewound():
            return f"the events from {event.message} on are withdrawn"
        case events.Forked():
            return f"from session {event.source}"
        case events.SignalReceived():
            return _join(event.signal, _format_data(event.data, full))
        case events.SignalConsumed():
            return _join(f"signal {event.signal_seq}", event.request_id, event.error and f"discarded: {event.error}")
        case events.PromptScheduled():
            return f"for {format_time(event.due_at)}: {_format_data(event.text, full)}"
        case events.PromptFired():
            return _format_data(event.text, full)
        case events.RunSuspended():
            return event.reason
        case events.RunFailed() if event.retry_at is not None:
            return _join(event.error, event.message, f"(retry at {format_time(event.retry_at)})")
        case events.RunFailed() if event.abandoned:
            return _join(event.error, event.message, "(no further retry)")
        case events.RunFailed():
            return _join(event.error, event.message)
        case events.InputRefused():
            return f"message {event.message}"
        case events.StateChanged():
            patch = event.patch and f"patch {_format_data(event.patch, full)}"
            return _join(_format_data(event.changes or None, full), patch or None, event.refused)
        case events.Custom():
            return _join(event.name, _format_data(event.data, full))
    return ""


def print_usage(usage: Usage) -> None:
    """Print a row for each agent and model, and the total."""
    if not usage.requests:
        return
    rows = [
        [agent, model, *_format_usage(model_usage)]
        for agent, agent_usage in usage.by_agent.items()
        for model, model_usage in agent_usage.by_model.items()
    ]
    rows.append(["Total", "", *_format_usage(usage)])
    stdout.print_line()
    stdout.print_table(("Usage", "Model", "Calls", "Input tokens", "Output tokens", "Cached tokens", "Cost"), rows)
    if usage.unreported:
        stdout.print_line(f"{format_count(usage.unreported, 'call')} reported no token counts.", "dim")


def _format_usage(usage: Usage) -> list[str]:
    counts = (usage.requests, usage.input_tokens, usage.output_tokens, usage.cached_tokens)
    cells = ["-" if count is None else f"{count:,}" for count in counts]
    cost = usage.cost
    cells.append("-" if cost is None else f"${cost:,.6f}")
    return cells


def _join(*parts: str | None) -> str:
    return " ".join(part for part in parts if part)


def _format_data(value: object, full: bool) -> str:
    if value is None:
        return ""
    text = format_value(value)
    if full or len(text) <= _MAX_DATA_LENGTH:
        return text
    return f"{text[:_MAX_DATA_LENGTH]}... ({len(text):,} characters)"


def _format_content(content: object) -> str:
    if isinstance(content, list):
        return " ".join(part.get("text", f"({part['type']})") for part in content)
    return format_value(content)


def _format_reply(event: events.ModelFinished) -> str:
    summary = [event.model]
    if event.usage and (input_count := event.usage["input_tokens"]):
        summary.append(f"{input_count:,} in")
    if event.usage and (output_count := event.usage["output_tokens"]):
        summary.append(f"{output_count:,} out")
    if event.kind not in ("answer", "calls"):
        summary.append(event.kind)
    tool_names = ", ".join(call["tool"] for call in event.calls)
    return _join(f"({', '.join(summary)})", event.content.strip(), tool_names and f"calls {tool_names}")
