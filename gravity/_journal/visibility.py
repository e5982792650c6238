"""Which entries each agent may see.

A stored filter result holds indexes into `AgentHistory.entries`. A change to what an existing event adds to a history
would shift them, and show a model what an old session hid. Such a change must depend on the event's format.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from gravity._journal.calls import EntryKey
from gravity._journal.entries import CallReference, Entry, OutcomeEntry
from gravity.aliases import Json

get_key: Callable[[Entry], EntryKey] = attrgetter("key")


class WindowSummary(NamedTuple):
    """The stored summary of an agent's exchanges from `first_key` to `last_key`."""

    first_key: EntryKey
    last_key: EntryKey
    text: str


class _Inherited(NamedTuple):
    """The first `length` items of a sender's `entries` were passed on already."""

    entries: list[Entry]
    length: int


class AgentHistory:
    """The entries that one agent may see, in order. It grows by the agent's own runs, handoffs and catching up."""

    payload: Json = None
    """The payload of the handoff that the agent took last."""
    brief: Entry | None = None
    summary: WindowSummary | None = None
    trimmed_before: EntryKey | None = None
    """After a context overflow, the entries before this key are left out of the agent's requests."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.indexes: dict[EntryKey, int] = {}
        self.log_position = 0
        """The length of the log when the agent last held the conversation."""
        self.caches: dict[str, Any] = {}
        """Data derived from a prefix of `entries`, by its module's name. It is cleared when a prefix changes."""
        self._inherited: dict[str, _Inherited] = {}

    def append(self, entry: Entry) -> None:
        self.indexes[entry.key] = len(self.entries)
        self.entries.append(entry)

    def merge(self, offered: list[Entry]) -> None:
        """Add what is new in `offered`. What the agent has seen stays, and an original replaces a filter's copy."""
        entries = self.entries
        if not entries:
            entries += offered
            self.indexes.update(zip(map(get_key, entries), range(len(entries)), strict=True))
            return
        newest_key = entries[-1].key
        is_sorted = True
        for entry in offered:
            index = self.indexes.get(entry.key)
            if index is None and entry.key > newest_key:
                self.append(entry)
            elif index is None and entry.role != "brief":
                self.append(entry)
                is_sorted = False
            elif index is not None and entry.is_original and not entries[index].is_original:
                entries[index] = entry
                is_sorted = False
        if not is_sorted:
            self._rebuild(sorted(entries, key=get_key))

    def inherit(self, sender: str, history: AgentHistory) -> None:
        """Add all that `sender` sees, without going again through what it passed on before."""
        previous = self._inherited.get(sender)
        start = previous.length if previous and previous.entries is history.entries else 0
        self.merge(history.entries[start:])
        self._inherited[sender] = _Inherited(history.entries, len(history.entries))

    def may_see(self, outcome: OutcomeEntry) -> bool:
        return outcome.prerequisites is None or any(map(self._contains, outcome.prerequisites))

    def _contains(self, reference: CallReference) -> bool:
        """A call that a filter changed does not count: the same filter would have changed its outcome."""
        index = self.indexes.get(reference.key)
        if index is None:
            return False
        entry = self.entries[index]
        return entry.is_original if reference.call is None else reference.call in entry.calls

    def remove(self, predicate: Callable[[Entry], bool]) -> None:
        if self.brief and predicate(self.brief):
            self.brief = None
            self.payload = None
        remaining = [entry for entry in self.entries if not predicate(entry)]
        if len(remaining) < len(self.entries):
            self._rebuild(remaining)

    def _rebuild(self, entries: list[Entry]) -> None:
        self.entries = []
        self.indexes = {}
        self.caches.clear()
        self.merge(entries)


class EntryLog:
    """All entries in the order they were written. The active agent's history grows with it, and others catch up."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.histories: dict[str, AgentHistory] = {}

    def get_history(self, agent: str) -> AgentHistory:
        history = self.histories.get(agent)
        if history is None:
            history = self.histories[agent] = AgentHistory()
        return history

    def append(self, entry: Entry, active_agent: str) -> None:
        self.entries.append(entry)
        history = self.get_history(active_agent)
        history.append(entry)
        history.log_position = len(self.entries)

    def catch_up(self, agent: str) -> None:
        """Show `agent` the public entries since it last held the conversation. What was hidden stays hidden."""
        history = self.get_history(agent)
        if history.log_position == len(self.entries):
            return
        batch: list[Entry] = []
        for entry in self.entries[history.log_position :]:
            if type(entry) is OutcomeEntry and entry.prerequisites is not None:
                history.merge(batch)  # its call may be in the batch
                batch = [entry] if entry.is_public and history.may_see(entry) else []
            elif entry.is_public:
                batch.append(entry)
        history.merge(batch)
        history.log_position = len(self.entries)

    def pass_on(self, sender: str, target: str, filtered: list[Entry] | None) -> None:
        """Show `target` the entries that a filter kept, or without a filter all that `sender` sees."""
        history = self.get_history(target)
        history.log_position = len(self.entries)
        if filtered is None:
            history.inherit(sender, self.get_history(sender))
        else:
            history.merge(filtered)

    def withdraw(self, start: int, end: int) -> None:
        """Hide the refused input whose `seq` is `start` from every agent, with the entries that may repeat it.

        Those are all that filters made since, and up to `end` the briefs and the replies that only hand off.
        """

        def is_withdrawn(entry: Entry) -> bool:
            is_filter_made = len(entry.key) > 2
            seq = entry.key[2] if is_filter_made else entry.key[0]
            if seq <= start:
                return seq == start
            only_hands_off = bool(entry.calls) and all(call.is_transfer for call in entry.calls)
            may_repeat_input = entry.role in ("user", "brief") or only_hands_off
            return is_filter_made or (seq < end and may_repeat_input)

        for entry in self.entries:
            entry.is_public = entry.is_public and not is_withdrawn(entry)
        for history in self.histories.values():
            history.remove(is_withdrawn)
            if history.summary and history.summary.last_key[0] >= start:
                history.summary = None

    def replace_result(self, seq: int, call_index: int, text: str) -> None:
        """Show every agent `text` in place of one result in the entry that event `seq` wrote."""
        for history in self.histories.values():
            index = history.indexes.get((seq, 0))
            if index is not None:
                history.caches.clear()
                for call in history.entries[index].calls[call_index : call_index + 1]:
                    call.result = text
                    call.attachments = ()
