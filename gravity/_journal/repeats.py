"""Input that a client sends again: the same message under its id, or a history that the session already holds."""

import json
lazy import hashlib

from gravity._journal.entries import Entry
from gravity._validation.content import get_text
from gravity.aliases import Json
from gravity.errors import ConfigError

type _Messages = list[dict[str, Json]]


def fingerprint_input(content: Json, messages: _Messages | None) -> str:
    """Text that is equal for equal input."""
    if isinstance(content, str):
        return content
    text = json.dumps([content, messages], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def drop_known_messages(entries: list[Entry], refused_texts: set[str], messages: _Messages) -> _Messages:
    """`messages` without the start that repeats the end of the conversation in `entries`.

    The two are aligned by their user messages, since a client may join, reformat or omit replies and tool calls.
    Raises `ConfigError` if `messages` repeat the conversation and then differ from it.
    """
    turns = _list_stored_turns(entries)
    indexes = [index for index, message in enumerate(messages) if message["role"] == "user"]
    withdrawn = set(map(_normalize, refused_texts))
    withdrawn -= {turn.question for turn in turns}
    skipped = {index for index in indexes[:-1] if _normalize(get_text(messages[index]["content"])) in withdrawn}
    indexes = [index for index in indexes if index not in skipped]
    if not (turns and indexes):
        return [message for index, message in enumerate(messages) if index not in skipped]
    questions = [_normalize(messages[index]["content"]) for index in indexes]
    count = _count_overlap([turn.question for turn in turns], questions)
    if count == 0 or not _is_resent(messages, indexes, count, turns[-1]):
        _check_not_edited(turns, messages, indexes)
        return [message for index, message in enumerate(messages) if index not in skipped]
    end = indexes[count] if count < len(indexes) else len(messages)
    if not turns[-1].replies:
        end = indexes[count - 1] + 1  # whatever follows the last stored message is new
    for number, turn in enumerate(turns[-count:]):
        stop = indexes[number + 1] if number + 1 < count else end
        _check_replies(turn, messages, range(indexes[number] + 1, stop))
    return [messages[index] for index in range(end, len(messages)) if index not in skipped]


class _StoredTurn:
    """A user message, and the text of the replies up to the next."""

    def __init__(self, question: str) -> None:
        self.question = question
        self.replies: list[str] = []


def _list_stored_turns(entries: list[Entry]) -> list[_StoredTurn]:
    turns: list[_StoredTurn] = []
    for entry in entries:
        if entry.is_public and entry.role == "user":
            turns.append(_StoredTurn(_normalize(entry.content)))
        elif entry.is_public and turns:
            turns[-1].replies.append(_normalize(entry.content))
    return turns


def _normalize(content: Json) -> str:
    """The text of a message without whitespace, which clients trim and join in different ways.

    A fingerprint of its other parts follows.
    """
    text = "".join(get_text(content).split())
    attachments = [] if isinstance(content, str) else [part for part in content if part["type"] != "text"]
    return text + fingerprint_input(attachments, None) if attachments else text


def _count_overlap(stored: list[str], given: list[str]) -> int:
    """The length of the longest prefix of `given` that is a suffix of `stored`."""
    for count in range(min(len(stored), len(given)), 0, -1):
        if stored[-count] == given[0] and stored[-1] == given[count - 1] and stored[-count:] == given[:count]:
            return count
    return 0


def _is_resent(messages: _Messages, indexes: list[int], count: int, last_turn: _StoredTurn) -> bool:
    """A user may well say the same thing twice. A history comes with replies, or follows a message that had none."""
    has_replies = any(message["role"] == "assistant" for message in messages[indexes[0] :])
    return has_replies or count > 1 or (len(indexes) > count and not last_turn.replies)


def _check_replies(turn: _StoredTurn, messages: _Messages, indexes: range) -> None:
    stored = "".join(turn.replies)
    for index in indexes:
        message = messages[index]
        if message["role"] == "assistant" and _normalize(message["content"]) not in stored:
            raise _build_conflict_error(index)


def _check_not_edited(turns: list[_StoredTurn], messages: _Messages, indexes: list[int]) -> None:
    """Refuse a history that begins as the stored one does, and then leaves it."""
    if len(indexes) < 2 or _normalize(messages[indexes[0]]["content"]) != turns[0].question:
        return
    if all(message["role"] != "assistant" for message in messages[indexes[0] : indexes[1]]):
        return
    for turn, index in zip(turns, indexes, strict=False):
        if _normalize(messages[index]["content"]) != turn.question:
            raise _build_conflict_error(index)
    raise _build_conflict_error(len(messages) - 1)


def _build_conflict_error(index: int) -> ConfigError:
    return ConfigError(
        f"The input repeats this session's conversation, but differs from it at message {index}. Nothing was stored. "
        "Send only the new message, or import the changed history into a new session."
    )
