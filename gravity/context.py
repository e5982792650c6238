"""What tools, guards and other hooks are given."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from gravity._validation.frozen import freeze_json
from gravity._validation.json_data import copy_json, to_json
from gravity._validation.state import StateRules, get_state_rules
from gravity.aliases import Json
from gravity.errors import ConfigError

_UNTYPED_RULES = get_state_rules(None)


class Context[Deps = Any]:
    """The run, as a tool or hook sees it. To test a tool alone, make one: `Context(deps=..., state=...)`.

    Attributes:
        deps: The caller's live objects. They are never stored.
        input: The text of the user's latest message.
        note: What the caller added to the handoff that this agent took, if anything.
        agent: The agent's name.
        continuation: In a tool that runs again after its `Ask(..., continuation=)`, that data. Otherwise None.
        answer: In such a tool, the validated answer.
        internal: The agent works under a returning handoff or in a branch, so the user does not see its text.
        updates: What was passed to `update` so far.
    """

    def __init__(
        self,
        *,
        deps: Deps | None = None,
        state: Mapping[str, Json] | None = None,
        payload: Json = None,
        input: str = "",
        note: str | None = None,
        agent: str = "",
        internal: bool = False,
        session_id: str = "",
        run_id: str = "",
        idempotency_key: str | None = None,
        continuation: Json = None,
        answer: Json = None,
        rules: StateRules | None = _UNTYPED_RULES,
        on_emit: Callable[[str, Json], None] | None = None,
    ) -> None:
        self.deps = cast(Deps, deps)
        self.input = input
        self.note = note
        self.agent = agent
        self.internal = internal
        self.session_id = session_id
        self.run_id = run_id
        self.continuation = continuation
        self.answer = answer
        self._idempotency_key = idempotency_key
        self._has_read_key = False
        self.updates: list[dict[str, Json]] = []
        self._values = state or {}
        self._state: Mapping[str, Json] | None = None
        self._payload = payload
        self._rules = rules
        self._on_emit = on_emit

    @property
    def idempotency_key(self) -> str | None:
        """In a tool, the same for every attempt at one call. Pass it to the service that acts."""
        self._has_read_key = True
        return self._idempotency_key

    @idempotency_key.setter
    def idempotency_key(self, key: str | None) -> None:
        self._idempotency_key = key

    @property
    def state(self) -> Mapping[str, Json]:
        """The session's stored state, with this context's own updates. It is read-only at every depth."""
        if self._state is None:
            self._state = freeze_json(dict(self._values))
        return self._state

    @property
    def payload(self) -> Json:
        """The payload of the handoff that this agent took last, or None."""
        return copy_json(self._payload)

    def update(self, /, **changes: Any) -> None:
        """Change the state, provided that the tool or hook then succeeds. What does not fit raises `ToolError`."""
        if self._rules is None:
            raise ConfigError("State cannot change here. Call ctx.update in a tool, guard, router or on_handoff.")
        update = to_json(changes, "The state update")
        self._values = {**self._values, **self._rules.reduce(self._values, update)}
        self._state = None
        self.updates.append(update)

    def emit(self, name: str, data: Any = None) -> None:
        """Store and emit a `custom` event. It may be called from a sync tool's thread."""
        if self._on_emit is not None:
            self._on_emit(str(name), to_json(data, "The event's data", lenient=True))

    def __repr__(self) -> str:
        return f"Context(agent={self.agent!r}, session_id={self.session_id!r})"


def has_read_idempotency_key(ctx: Context) -> bool:
    return ctx._has_read_key
