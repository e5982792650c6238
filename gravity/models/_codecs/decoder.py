"""The base class of the protocols' decoders, which assemble a reply from a document or from stream events."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import TracebackType
from typing import NamedTuple

from gravity._validation.json_data import dump_json, replace_surrogates, to_json
from gravity.aliases import Json
from gravity.errors import LimitError
from gravity.models._codecs.json_text import JsonObject, parse_reply_json
from gravity.models._failures import Cause, Failure
from gravity.models.base import Finish, Reply, ToolCall
from gravity.usage import Tokens

MAX_REPLY_SIZE = 16_000_000
"""Characters of text, arguments and reasoning in one reply."""
MAX_NAME_LENGTH = 1_000
ITEM_SIZE = 1_000
"""What each call or block adds to the size, so that their number is bounded too."""

_SHAPE_ERRORS = (AttributeError, TypeError, LookupError, ValueError, RecursionError, LimitError)


class ReasoningDelta(NamedTuple):
    text: str


type Delta = str | ReasoningDelta


@dataclass(slots=True)
class DecodedCall:
    """A tool call. `fields` are stored with the reply, and merged into the call when it is sent back."""

    id: str
    name: str = ""
    argument_pieces: list[str] = field(default_factory=list)
    fields: JsonObject = field(default_factory=dict)

    @property
    def arguments(self) -> str:
        return "".join(self.argument_pieces)


class _ShapeCheck:
    """Reports an exception from data of an unexpected shape as a malformed reply."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, _SHAPE_ERRORS):
            raise Failure(Cause.MALFORMED_REPLY) from None


_SHAPE_CHECK = _ShapeCheck()


class Decoder(ABC):
    """Assembles one reply, which may span several responses.

    Attributes:
        deltas: Text and reasoning that were not yet taken.
        finish: How the current response ended, or None before its finish reason.
        finish_reason: The provider's own name for `finish`.
        usage: The usage of the current response.
    """

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        self.calls: list[DecodedCall] = []
        self.finish: Finish | None = None
        self.finish_reason: Json = None
        self.usage: Tokens | None = None
        self._response_id: Json = None
        self._response_model: Json = None
        self._text_pieces: list[str] = []
        self._high_surrogate = ""
        self._size = 0

    @abstractmethod
    def add_event(self, event: JsonObject) -> bool:
        """Process one event of a stream. Returns True if it is the last."""

    @abstractmethod
    def add_document(self, document: Json) -> None:
        """Process a response that was not streamed."""

    @abstractmethod
    def get_replay_fields(self) -> JsonObject:
        """What to merge into the assistant message when the reply is sent back."""

    def check_shape(self) -> _ShapeCheck:
        """A context manager for calls of `add_event` and `add_document`."""
        return _SHAPE_CHECK

    def begin_response(self) -> None:
        self.finish = None
        self.usage = None

    def end_response(self, first_body: JsonObject) -> JsonObject | None:
        """The body of a request that continues the reply, or None if the reply is complete."""
        if self.finish is None:
            raise Failure(Cause.TRUNCATED_STREAM)
        return None

    def identify_response(self, response_id: Json, model: Json) -> None:
        self._response_id = response_id or self._response_id
        self._response_model = model or self._response_model

    def take_deltas(self) -> list[Delta]:
        deltas = self.deltas
        self.deltas = []
        return deltas

    def get_text(self) -> str:
        return "".join(self._text_pieces)

    def build_reply(self) -> Reply:
        assert self.finish is not None
        if self.finish == "refused":
            self.calls = []
        elif len(self.calls) > 1:
            self.calls = _remove_duplicates(self.calls)
        calls = [ToolCall(replace_surrogates(call.name), replace_surrogates(call.arguments)) for call in self.calls]
        return Reply(
            self.get_text(),
            calls,
            self.finish,
            response_id=_read_name(self._response_id),
            response_model=_read_name(self._response_model),
            finish_reason=_read_name(self.finish_reason),
        )

    def _add_text(self, text: str) -> int:
        """Append `text` to the answer, and return the number of characters that were appended."""
        if not text.isascii() or self._high_surrogate:
            text = self._join_surrogates(text)
        if text:
            self._size += len(text)
            if self._size > MAX_REPLY_SIZE:
                raise Failure(Cause.REPLY_TOO_LARGE)
            self._text_pieces.append(text)
            self.deltas.append(text)
        return len(text)

    def _join_surrogates(self, text: str) -> str:
        text = self._high_surrogate + text
        self._high_surrogate = ""
        if "\ud800" <= text[-1:] <= "\udbff":  # the next piece has the character's other half
            self._high_surrogate = text[-1]
            text = text[:-1]
        return replace_surrogates(text)

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._add_size(len(text))
            self.deltas.append(ReasoningDelta(replace_surrogates(text)))

    def _add_call(self, call_id: Json, name: Json, arguments: Json, fields: JsonObject) -> DecodedCall:
        """Append a call. `arguments` is its text so far, or a JSON value."""
        text = format_arguments(arguments)
        call = DecodedCall(str(call_id or ""), str(name or "")[:MAX_NAME_LENGTH], [text] if text else [], fields)
        self._add_size(ITEM_SIZE + len(call.id) + len(text))
        self.calls.append(call)
        return call

    def _add_size(self, size: int) -> None:
        self._size += size
        if self._size > MAX_REPLY_SIZE:
            raise Failure(Cause.REPLY_TOO_LARGE)

    def _retain(self, value: Json) -> Json:
        """A value that is stored as it came: it counts toward the size, and must be fit for the journal."""
        value = to_json(value, "The reply", limit=MAX_REPLY_SIZE)
        self._add_size(len(value) if type(value) is str else len(dump_json(value)))
        return value


def _read_name(value: Json) -> str | None:
    return replace_surrogates(value[:MAX_NAME_LENGTH]) if type(value) is str else None


def format_arguments(arguments: Json) -> str:
    """The text of a call's arguments, which some servers send as a JSON value."""
    if type(arguments) is str:
        return arguments
    return "" if arguments is None else dump_json(arguments)


def _remove_duplicates(calls: list[DecodedCall]) -> list[DecodedCall]:
    """Keep one of the calls that have the same provider id, name and arguments."""
    if len({call.id for call in calls}) == len(calls):
        return calls
    unique_calls: dict[object, DecodedCall] = {}
    for index, call in enumerate(calls):
        key = (call.id, call.name, _normalize_arguments(call.arguments)) if call.id else index
        unique_calls.setdefault(key, call)
    return list(unique_calls.values())


def _normalize_arguments(arguments: str) -> str:
    value = parse_reply_json((arguments.strip() or "{}").encode(errors="replace"))
    return repr(sorted(value.items())) if type(value) is dict else arguments


def read_count(container: Json, name: str) -> int | None:
    """The token count `container[name]`, or None if there is no valid one."""
    value = container.get(name) if type(container) is dict else None
    if value is not None and type(value) in (int, float) and 0 <= value < 2**53:
        return int(value)
    return None


def create_tokens(
    input_tokens: int | None,
    output_tokens: int | None,
    *,
    cached: int | None,
    cache_write: int | None = None,
    reasoning: int | None = None,
) -> Tokens | None:
    """No request is zero tokens long, so zeros mean that the server did not count."""
    if not input_tokens and not output_tokens:
        return None
    tokens: Tokens = {"input_tokens": input_tokens or None, "output_tokens": output_tokens, "cached_tokens": cached}
    if cache_write is not None:
        tokens["cache_write_tokens"] = cache_write
    if reasoning is not None:
        tokens["reasoning_tokens"] = reasoning
    return tokens


def create_generation_failure(finish_reason: Json, *, retryable: bool = True) -> Failure:
    return Failure(Cause.FAILED_GENERATION, f"finish reason {str(finish_reason)[:100]}", retryable=retryable)
