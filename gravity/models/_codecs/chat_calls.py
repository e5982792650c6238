"""Assembles tool calls from chat-completions fragments, in which neither the index nor the id is reliable."""

from typing import NamedTuple

from gravity.models._codecs.decoder import MAX_NAME_LENGTH, DecodedCall
from gravity.models._codecs.json_text import parse_reply_json

MAX_REPARSED_SIZE = 100_000_000
"""Characters of arguments parsed to find where a call ends, which is quadratic work. Past this, the call continues."""


class CallFragment(NamedTuple):
    call_index: int | None
    id: str
    name: str
    arguments: str


class CallAssembler:
    def __init__(self, calls: list[DecodedCall]) -> None:
        self._calls = calls
        self._calls_by_index: dict[int, DecodedCall] = {}
        self._calls_by_id: dict[str, DecodedCall] = {}
        self._sizes: dict[int, int] = {}
        self._reparsed_size = 0

    def find_call(self, fragment: CallFragment) -> DecodedCall | None:
        """The call that `fragment` continues, or None if it opens one."""
        last = self._calls[-1] if self._calls else None
        if fragment.call_index is None:
            call = self._calls_by_id.get(fragment.id, last)
        elif (call := self._calls_by_index.get(fragment.call_index)) is None:
            return None if fragment.name or fragment.id else last
        elif not fragment.name:
            call = call if fragment.id == call.id else self._calls_by_id.get(fragment.id, call)
        if call is None or not fragment.name or not call.name:
            return call
        return call if self._continues_named_call(call, fragment) else None

    def extend_call(self, call: DecodedCall, fragment: CallFragment) -> None:
        if fragment.call_index is not None:
            self._calls_by_index[fragment.call_index] = call
        if fragment.id:
            call.id = call.id or fragment.id
            self._calls_by_id[fragment.id] = call
        if fragment.name:
            name = fragment.name if fragment.name.startswith(call.name) else call.name + fragment.name
            call.name = name[:MAX_NAME_LENGTH]
        if self._is_replaced_by(call, fragment.arguments) and self._is_complete(call):
            call.argument_pieces.clear()
            self._sizes[id(call)] = 0
        if fragment.arguments:
            call.argument_pieces.append(fragment.arguments)
            self._sizes[id(call)] = self._get_size(call) + len(fragment.arguments)

    def _continues_named_call(self, call: DecodedCall, fragment: CallFragment) -> bool:
        has_other_id = bool(fragment.id and call.id) and fragment.id != call.id
        if fragment.name != call.name:
            is_addressed = fragment.call_index is not None or bool(fragment.id)
            return is_addressed and not has_other_id and not call.argument_pieces  # the rest of the name
        if has_other_id:
            return bool(call.argument_pieces or fragment.arguments) and not self._is_complete(call)
        if fragment.arguments.lstrip().startswith("{") and self._is_complete(call):
            return bool(fragment.id) and self._is_replaced_by(call, fragment.arguments)
        return True

    def _get_size(self, call: DecodedCall) -> int:
        return self._sizes.get(id(call), 0)

    def _is_replaced_by(self, call: DecodedCall, arguments: str) -> bool:
        """Some servers open a call with "{}", and some close it by sending all of it again."""
        if not arguments.startswith("{") or self._get_size(call) not in (2, len(arguments)):
            return False
        return call.arguments in ("{}", arguments)

    def _is_complete(self, call: DecodedCall) -> bool:
        if not call.argument_pieces or not call.argument_pieces[-1].rstrip().endswith("}"):
            return False
        self._reparsed_size += self._get_size(call)
        if self._reparsed_size > MAX_REPARSED_SIZE:
            return False
        return parse_reply_json(call.arguments.encode(errors="replace")) is not None
