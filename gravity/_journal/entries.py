"""Entries: the items of a conversation, from which each agent's view is rendered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gravity._journal.calls import EntryKey, ToolCallState, build_finished_call
from gravity._journal.prompts import escape_tags
from gravity._validation.json_data import copy_json
from gravity.aliases import Json

type Role = Literal["user", "assistant", "summary", "brief", "mistake", "outcome"]

ASIDE_ROLES: tuple[Role, ...] = ("brief", "mistake")
"""The entries that are no exchanges. Filters do not see them."""


class PendingHandoff(NamedTuple):
    """A handoff from its start until its target takes over.

    Attributes:
        returns: The sender waits for the answer.
        returned: This is such an answer.
        outranked_targets: The other targets that the sender's reply asked for.
    """

    source: str
    payload: Json
    returns: bool
    returned: bool
    outranked_targets: Sequence[str]


@dataclass(slots=True, eq=False)
class Entry:
    """A user message, a summary, or a reply with its calls.

    Attributes:
        native: The reply's provider data.
        is_public: The entry is part of the user's conversation, and not of the work under a returning handoff.
        is_original: False for an entry that a filter changed or made.
        message: For imported text that every agent is shown unchanged, its message, built once.
    """

    key: EntryKey
    role: Role
    agent: str | None
    content: Json
    calls: Sequence[ToolCallState] = ()
    native: Json = None
    is_public: bool = True
    is_original: bool = True
    message: dict[str, str] | None = None

    def is_final(self) -> bool:
        """Whether the entry will always render as it does now."""
        for call in self.calls:  # noqa: SIM110 (a generator would cost more than the check)
            if call.result is None or (call.updates and not call.is_detached):
                return False
        return True


@dataclass(slots=True, eq=False, kw_only=True)
class BriefEntry(Entry):
    """What the target of a handoff is told. `content` is the caller's note."""

    handoff: PendingHandoff


@dataclass(slots=True, eq=False, kw_only=True)
class MistakeEntry(Entry):
    """An invalid reply, and the `correction` that its model was sent."""

    correction: str


class CallReference(NamedTuple):
    """An entry, or one call in it."""

    key: EntryKey
    call: ToolCallState | None


@dataclass(slots=True, eq=False, kw_only=True)
class OutcomeEntry(Entry):
    """The late outcome of a detached call, which is its one item of `calls`.

    An agent is shown it only if it may see one of `prerequisites`. None stands for no restriction.
    """

    prerequisites: Sequence[CallReference] | None


def build_imported_entries(messages: list[dict[str, Json]], seq: int) -> list[Entry]:
    """The entries for imported `messages`. Instructions are not history, so system messages make none."""
    entries: list[Entry] = []
    open_calls: dict[str, list[ToolCallState]] = {}
    for index, message in enumerate(messages):
        role = message["role"]
        content = message["content"]
        if role == "user" or (role == "assistant" and "tool_calls" not in message):
            if type(content) is str:
                entry = Entry((seq, index), role, None, content)
                if content and not content.isspace() and ("<" not in content or escape_tags(content) == content):
                    entry.message = {"role": role, "content": content}
            else:
                entry = Entry((seq, index), role, None, copy_json(content))
            entries.append(entry)
        elif role == "assistant":
            open_calls = {}
            calls = []
            for record in message["tool_calls"]:
                calls.append(build_finished_call("", record["tool"], record["arguments"], None))
                open_calls.setdefault(record["id"], []).append(calls[-1])
            entries.append(Entry((seq, index), role, None, content, calls))
        elif role == "tool" and open_calls.get(message["tool_call_id"]):
            open_calls[message["tool_call_id"]].pop(0).result = content
        elif role == "tool":  # its call was trimmed away before the import
            orphan = build_finished_call("", "unknown_tool", "{}", content)
            entries.append(Entry((seq, index), "assistant", None, "", [orphan]))
    return entries
