"""What waits for a person or another system, and what a person can answer."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeForm

from gravity._validation.json_data import copy_json, to_seconds
from gravity._validation.names import check_signal_name
from gravity.aliases import Duration, Json
from gravity.errors import ConfigError
from gravity.events import RequestKind, RequestOpened


@dataclass(frozen=True)
class Ask[T = Any]:
    """Return it from a tool to pause for an answer, which becomes the call's result.

    Attributes:
        message: The question.
        schema: A type or a JSON Schema that the answer must fit. A type with validators of its own must also be in
            the tool's return annotation, as `Ask[Iban]`. By default, the type in that annotation.
        expires_in: How long the question stays open. By default, for ever.
        continuation: JSON data that is stored with the question. If it is given, the answer is not the result:
            the tool runs again, with `ctx.continuation` and `ctx.answer`.
    """

    message: str
    _: KW_ONLY
    schema: TypeForm[T] | Mapping[str, Any] | None = None
    expires_in: Duration | None = None
    continuation: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.message, str):
            raise ConfigError(f"Ask's message must be text, not {type(self.message).__name__}.")
        if self.expires_in is not None:
            to_seconds(self.expires_in, "expires_in")


@dataclass(frozen=True)
class Wait[T = Any]:
    """Return it from a tool to wait for another system. The data of `Team.send_signal` becomes the call's result.

    Attributes:
        signal: The name that the signal is sent under, such as `"payment-1042"`.
        schema: A type or a JSON Schema that the data must fit, as for `Ask`.
        expires_in: How long the wait stays open. By default, for ever.
    """

    signal: str
    _: KW_ONLY
    schema: TypeForm[T] | Mapping[str, Any] | None = None
    expires_in: Duration | None = None

    def __post_init__(self) -> None:
        check_signal_name(self.signal)
        if self.expires_in is not None:
            to_seconds(self.expires_in, "expires_in")


@dataclass(frozen=True)
class Request:
    """Something that waits for a person or a signal.

    Attributes:
        id: Unique among all sessions. Ids sort by the time of opening.
        kind: `approval` for a gated tool, `ask` for an `Ask`, `human` while a `Human` holds the session,
            `signal` for a `Wait`.
        args: The call's arguments, or for `human` the handoff's payload.
        schema: The JSON Schema of the answer, or for an approval of the arguments.
        expires_at: Seconds since the epoch, or None.
        signal: The name of the signal that a `Wait` waits for.
    """

    id: str
    kind: RequestKind
    session_id: str
    agent: str
    tool: str | None
    args: dict[str, Json] | None
    message: str
    schema: dict[str, Json] | None
    expires_at: float | None
    opened_at: float = field(default=0.0, kw_only=True)
    signal: str | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, opened: RequestOpened) -> Request:
        """The request that an event opened."""
        return cls(
            opened.request_id,
            opened.kind,
            opened.session_id,
            opened.agent,
            opened.tool,
            copy_json(opened.args),
            opened.message,
            copy_json(opened.schema),
            opened.expires_at,
            opened_at=opened.time,
            signal=opened.signal,
        )


@dataclass(frozen=True)
class Approve:
    """Let a gated call run. `args`, if given, replace all of its arguments."""

    args: dict[str, Any] | None = None
    by: str | None = None


@dataclass(frozen=True)
class Deny:
    """Refuse a gated call, or decline to answer a question. The model reads `reason`."""

    reason: str | None = None
    by: str | None = None


@dataclass(frozen=True)
class Answer:
    """The answer to an `Ask`."""

    value: Any
    by: str | None = None


type Decision = Approve | Deny | Answer
