"""The boundary to history filters: entries go in as exchanges, and what comes back is stored as data."""

from collections.abc import Iterable
from typing import NamedTuple

from gravity._journal.calls import EntryKey, ToolCallState, build_finished_call
from gravity._journal.entries import ASIDE_ROLES, Entry
from gravity._journal.visibility import AgentHistory
from gravity._validation.arguments import read_arguments
from gravity._validation.content import get_text, read_content
from gravity._validation.json_data import copy_json
from gravity.errors import ConfigError
from gravity.events import EditedCall, EditedExchange, FilterResult
from gravity.history import Call, Exchange


class ExchangeOrigin(NamedTuple):
    """The `origin` of an exchange: its entry, and its calls as the filter was given them."""

    entry: Entry
    calls: tuple[Call, ...]


def build_exchange(entry: Entry) -> Exchange:
    calls = tuple([Call(call.tool, call.arguments, call.get_result_text(), call.id) for call in entry.calls])
    return Exchange(_get_role(entry), entry.agent, copy_json(entry.content), calls, origin=ExchangeOrigin(entry, calls))


def _get_role(entry: Entry) -> str:
    """To a filter, the outcome of a detached call is a reply with that call."""
    return "assistant" if entry.role == "outcome" else entry.role


def get_origin_key(exchange: Exchange) -> EntryKey:
    """The key of the entry that `exchange` came from; empty for one that a filter made."""
    origin: ExchangeOrigin | None = exchange.origin
    return origin.entry.key if origin else ()


class _ExchangeCache:
    """The exchanges for the final prefix of a history. They are frozen, so filters can share them."""

    def __init__(self) -> None:
        self._entry_count = 0
        self._exchanges: list[Exchange] = []
        self._entries_with_parts: dict[int, Entry] = {}

    def list_exchanges(self, entries: list[Entry]) -> list[Exchange]:
        while self._entry_count < len(entries) and entries[self._entry_count].is_final():
            entry = entries[self._entry_count]
            self._entry_count += 1
            if entry.role not in ASIDE_ROLES:
                if type(entry.content) is list:
                    self._entries_with_parts[len(self._exchanges)] = entry
                self._exchanges.append(build_exchange(entry))
        rest = [build_exchange(entry) for entry in entries[self._entry_count :] if entry.role not in ASIDE_ROLES]
        exchanges = self._exchanges + rest
        for index, entry in self._entries_with_parts.items():  # a filter may change parts in place
            exchanges[index] = build_exchange(entry)
        return exchanges


def list_exchanges(history: AgentHistory) -> list[Exchange]:
    """The argument of a filter: a list that it may change."""
    cache: _ExchangeCache = history.caches.setdefault(__name__, _ExchangeCache())
    return cache.list_exchanges(history.entries)


def encode_filter_result(
    history: AgentHistory, kept: Iterable[Exchange], receiver: AgentHistory | None = None
) -> FilterResult:
    """`kept` as data: ranges of `history.entries`, and in full whatever the filter changed or made.

    What `receiver` sees already is left out, so that the journal does not grow by the history at every handoff.
    """
    if not isinstance(kept, Iterable):
        raise ConfigError(f"A history filter must return a list of exchanges, not {type(kept).__name__}.")
    result: FilterResult = []
    used_indexes: set[int] = set()
    for exchange in kept:
        if not isinstance(exchange, Exchange):
            raise ConfigError(f"A history filter must return exchanges; it returned a {type(exchange).__name__}.")
        origin: ExchangeOrigin | None = exchange.origin
        index = history.indexes.get(origin.entry.key) if origin else None
        if origin is None or index is None:
            result.append(_encode_edit(exchange, origin.calls if origin else ()))
            continue
        is_unchanged = _is_unchanged(exchange, origin)
        if index in used_indexes:
            if not is_unchanged:
                result.append(_encode_edit(exchange, ()))
            continue
        used_indexes.add(index)
        if receiver and _is_known_to(receiver, origin.entry, is_unchanged):
            continue
        previous = result[-1] if result else None
        if not is_unchanged:
            result.append({"at": index, **_encode_edit(exchange, origin.calls)})
        elif isinstance(previous, list) and previous[1] == index:
            previous[1] += 1
        else:
            result.append([index, index + 1])
    return result


def _is_unchanged(exchange: Exchange, origin: ExchangeOrigin) -> bool:
    entry = origin.entry
    has_same_author = exchange.role == _get_role(entry) and exchange.agent == entry.agent
    return has_same_author and exchange.content == entry.content and tuple(exchange.calls) == origin.calls


def _is_known_to(receiver: AgentHistory, entry: Entry, is_unchanged: bool) -> bool:
    """Whether `receiver` has the entry already. An original still replaces a filter's copy."""
    index = receiver.indexes.get(entry.key)
    if index is None:
        return False
    offers_original = is_unchanged and entry.is_original
    return receiver.entries[index].is_original or not offers_original


def _encode_edit(exchange: Exchange, given_calls: tuple[Call, ...]) -> EditedExchange:
    content = read_content(exchange.content)
    agent = None if exchange.agent is None else str(exchange.agent)
    if exchange.role == "user":
        return {"role": "user", "agent": agent, "content": content, "calls": []}
    if exchange.role != "assistant":
        return {"role": "summary", "agent": agent, "content": get_text(content), "calls": []}
    unchanged = {call: index for index, call in enumerate(given_calls)}
    indexes_by_id = {call.id: index for index, call in enumerate(given_calls)}
    calls: list[int | EditedCall] = []
    for call in exchange.calls:
        if call in unchanged:
            calls.append(unchanged.pop(call))  # a reference, so that a later result follows it
            continue
        result = None if call.result is None else str(call.result)
        arguments = read_arguments(call.arguments)
        calls.append(
            {"tool": str(call.name), "arguments": arguments, "result": result, "of": indexes_by_id.get(call.id)}
        )
    return {"role": "assistant", "agent": agent, "content": get_text(content), "calls": calls}


def decode_filter_result(history: AgentHistory, result: FilterResult, seq: int) -> list[Entry]:
    """The entries that `result` describes. An entry that the filter made sorts just before the one that follows it."""
    entries: list[Entry] = []
    for item in result:
        if isinstance(item, list):
            entries += history.entries[item[0] : item[1]]
            continue
        origin = history.entries[item["at"]] if "at" in item else None
        calls = [_decode_call(call, item["agent"] or "", origin) for call in item["calls"]]
        key = origin.key if origin else ()
        entries.append(Entry(key, item["role"], item["agent"], copy_json(item["content"]), calls, is_original=False))
    following_key: EntryKey = (seq, 0)
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if entry.key:
            following_key = entry.key
        else:
            entry.key = (following_key[0], following_key[1] - 1, seq, index)
    return entries


def _decode_call(record: int | EditedCall, agent: str, origin: Entry | None) -> ToolCallState:
    original_calls = origin.calls if origin else ()
    if isinstance(record, int):
        return original_calls[record]
    call = build_finished_call(agent, record["tool"], record["arguments"], record["result"])
    if original_calls and record["of"] is not None:
        changed_from = original_calls[record["of"]]
        call.source = changed_from.source or changed_from
    return call
