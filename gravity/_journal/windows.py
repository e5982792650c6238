"""The part of its history that an agent's request holds: after its window, and after a context overflow."""

from gravity._journal import prompts
from gravity._journal.calls import EntryKey
from gravity._journal.entries import ASIDE_ROLES, Entry
from gravity._journal.state import SessionState
from gravity._journal.visibility import AgentHistory, get_key


def list_questions(state: SessionState, history: AgentHistory) -> list[Entry]:
    """The user messages that the current turn answers, except those that a handoff's filter hid from the agent."""
    seqs = sorted({*state.turn.messages, *state.unanswered_messages})
    return [question for seq in seqs if (question := _find_question(history, seq))]


def _find_question(history: AgentHistory, message_seq: int) -> Entry | None:
    """The last user message that event `message_seq` brought."""
    for entry in reversed(history.entries):
        if entry.key[0] < message_seq:
            return None
        if entry.role == "user" and entry.key[0] == message_seq:
            return entry
    return None


def complete_window(history: AgentHistory, agent: str, kept: list[Entry], questions: list[Entry]) -> list[Entry]:
    """The entries that the agent's window `kept`, with the asides among them and what the agent needs in order to act.

    `questions` are the current questions that `kept` lacks, in the form that the window allows.
    """
    entries = history.entries
    end = len(entries)
    while end and entries[end - 1].role in (*ASIDE_ROLES, "outcome"):
        end -= 1
    if end and _lacks_latest_results(agent, entries[end - 1], kept):
        # Without the results that it has just asked for, a model would ask for ever.
        kept = [*(entry for entry in kept if entry.key != entries[end - 1].key), entries[end - 1]]
    start = min((history.indexes.get(entry.key, end) for entry in kept), default=end)
    kept_keys = set(map(get_key, kept))
    added = [entry for entry in entries[start:] if entry.role in ASIDE_ROLES]
    added += [entry for entry in entries[end:] if entry.role == "outcome" and entry.key not in kept_keys]
    added += questions
    if history.brief and history.indexes[history.brief.key] < start:
        added.append(history.brief)
    return sorted(kept + added, key=get_key) if added else kept


def _lacks_latest_results(agent: str, newest: Entry, kept: list[Entry]) -> bool:
    has_just_called = newest.agent == agent and bool(newest.calls)
    return has_just_called and not (kept and kept[-1].calls)


def trim_entries(entries: list[Entry], before: EntryKey, pinned: set[EntryKey]) -> list[Entry]:
    """`entries` from the key `before` on, after the earlier ones that are `pinned` and a marker for the others."""
    kept = [entry for entry in entries if entry.key >= before or entry.key in pinned]
    if len(kept) == len(entries):
        return entries
    return [Entry((), "outcome", None, prompts.HISTORY_TRIMMED), *kept]


def measure_entry(entry: Entry, max_result: int) -> int:
    """About how many characters `entry` adds to a request."""
    size = len(str(entry.content or ""))
    for call in entry.calls:
        size += len(call.arguments) + min(len(call.result or ""), max_result) + len(str(call.attachments))
    return size


def insert_notes(entries: list[Entry], notes: list[Entry], trimmed_before: EntryKey | None) -> list[Entry]:
    """`entries` with each note before the first entry that is newer. Only a context overflow drops a note."""
    remaining = [note for note in reversed(notes) if trimmed_before is None or note.key >= trimmed_before]
    merged = []
    for entry in entries:
        while remaining and remaining[-1].key < entry.key:
            merged.append(remaining.pop())
        merged.append(entry)
    return merged + remaining[::-1]
