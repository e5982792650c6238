"""The crash test: a conversation is cut off at each of its writes in turn, and must repeat no side effect."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gravity.errors import ConfigError, LimitError, ModelError, StoreError
from gravity.events import AnyEvent
from gravity.pauses import Approve, Decision, Request
from gravity.stores.base import Batch, Claim, CommandSubscription, Listed, SessionInfo, Store, StoredCommand
from gravity.stores.memory import MemoryStore
from gravity.team import Team
from gravity.testing.models import ScriptedModel

_SESSION = "crash-test"
_MAX_ROUNDS = 100


class Crash(NamedTuple):
    """Where a worker dies: at its `write`-th write, from 1, after that write was `stored` or before."""

    write: int
    stored: bool = False

    def __str__(self) -> str:
        return f"a crash {'after' if self.stored else 'before'} write {self.write}"


class CrashingStore(Store):
    """One worker's view of `store`. From `crash` on, or once you set `dead`, it raises `StoreError` and stores nothing.

    Only the release of a lease still goes through, which spares the test the wait for it to expire.
    """

    def __init__(self, store: Store, crash: Crash | None = None) -> None:
        super().__init__()
        self.lease = store.lease
        self.durable = store.durable
        self.has_mailbox = store.has_mailbox
        if store.has_mailbox:  # no listing shows a change of a mailbox
            self.change_watcher = store.change_watcher
        self.crash = crash
        self.writes = 0
        self._is_dead = False
        self._store = store

    @property
    def dead(self) -> bool:
        return self._is_dead

    @dead.setter
    def dead(self, is_dead: bool) -> None:
        self._is_dead = is_dead
        self.change_watcher.subscriptions.notify_all()  # so that each waiter meets the error

    def _get_live_store(self) -> Store:
        if self.dead:
            raise StoreError(
                "The test crashed this worker. Resume the session on another store object.", retryable=False
            )
        return self._store

    async def _write[T](self, write: Callable[[Store], Awaitable[T]]) -> T:
        store = self._get_live_store()
        self.writes += 1
        if self.crash is None or self.crash.write != self.writes:
            return await write(store)
        self.dead = True
        if self.crash.stored:
            await write(store)
        raise StoreError(f"The test made {self.crash}. Resume the session on another store object.", retryable=False)

    async def append(self, batch: Batch) -> bool:
        return await self._write(lambda store: store.append(batch))

    async def add_command(
        self, session_id: str, text: str, keys: Sequence[str], *, is_bounded: bool = True
    ) -> StoredCommand:
        return await self._write(lambda store: store.add_command(session_id, text, keys, is_bounded=is_bounded))

    async def remove_command(self, session_id: str, position: int) -> bool:
        return await self._write(lambda store: store.remove_command(session_id, position))

    async def read_commands(self, session_id: str, after: int = 0) -> list[StoredCommand]:
        return await self._get_live_store().read_commands(session_id, after)

    def subscribe_commands(self, session_id: str, callback: Callable[[], object]) -> CommandSubscription:
        return self._store.subscribe_commands(session_id, callback)

    async def release(self, session_id: str) -> None:
        await self._store.release(session_id)

    async def claim(self, session_id: str, after: int) -> Claim | None:
        return await self._get_live_store().claim(session_id, after)

    async def read(self, session_id: str, after: int, limit: int | None) -> list[str]:
        return await self._get_live_store().read(session_id, after, limit)

    async def erase(self, session_id: str, epoch: int) -> bool:
        return await self._get_live_store().erase(session_id, epoch)

    async def erase_idle(self, idle: float) -> int:
        return await self._get_live_store().erase_idle(idle)

    async def list_sessions(self, limit: int | None, after: str | None, recent: bool) -> list[SessionInfo]:
        return await self._get_live_store().list_sessions(limit, after, recent)

    async def list_requests(self, limit: int | None, after: str | None) -> list[Listed]:
        return await self._get_live_store().list_requests(limit, after)

    async def locate(self, request_id: str) -> str | None:
        return await self._get_live_store().locate(request_id)

    async def list_due(self, now: float) -> list[SessionInfo]:
        return await self._get_live_store().list_due(now)


class Effects:
    """Stands for the world outside, which outlives a crash. Call it where your code would act on that world."""

    def __init__(self) -> None:
        self._effects: dict[tuple[str, Hashable], None] = {}

    def __call__(self, what: str, *, key: str | None = None) -> None:
        """Note that `what` happened. With a `key`, act as a service that ignores a key it has seen."""
        self._effects[what, object() if key is None else key] = None

    def counts(self) -> Counter[str]:
        """How often each effect has happened."""
        return Counter(what for what, _ in list(self._effects))


@dataclass(frozen=True)
class CrashReport:
    """What `crash_test` saw.

    Attributes:
        expected: How often each effect happened without a crash.
        crashes: The same after each crash and its recovery. An effect is missing if its call was closed as `unknown`
            before it acted, and the model did not try again.
    """

    expected: Counter[str]
    crashes: dict[Crash, Counter[str]]


def _approve_request(request: Request) -> Decision | None:
    if request.kind == "ask":
        raise ConfigError(f"Tool {request.tool!r} asks a question. Pass answer=, a function that answers a request.")
    return Approve() if request.kind == "approval" else None


async def crash_test(
    build: Callable[[Store, Effects], Team],
    messages: str | Sequence[Any],
    *,
    answer: Callable[[Request], Decision | None] = _approve_request,
) -> CrashReport:
    """Hold one conversation again and again, with a crash before and after each write, and resume it each time.

    Raises `AssertionError`, which lists them, if any effect happened more often than it does without a crash.

    Args:
        build: Makes your team on the given store, as a worker does when it starts. Its tools and hooks report what
            they do with `effect("refund 7")`. Its models must reply from the request alone, as a `FunctionModel` can.
        messages: What the user says, in order. One that got no reply is sent again, with the same `message_id`.
        answer: Decides a request, or returns None to leave it open. By default, every approval is given.
    """
    inputs = [messages] if isinstance(messages, str) else list(messages)

    async def run_with_crash(crash: Crash | None) -> tuple[CrashingStore, Counter[str]]:
        data = MemoryStore()
        effects = Effects()
        first = CrashingStore(data, crash)
        remaining = list(enumerate(inputs))
        try:
            await _run_conversation(_build_team(build, first, effects), remaining, answer)
        except StoreError:
            if not first.dead:
                raise
            await _run_conversation(_build_team(build, CrashingStore(data), effects), remaining, answer)
        return first, effects.counts()

    baseline, expected = await run_with_crash(None)
    if not expected:
        raise ConfigError('The conversation had no effect, so none could repeat. Call effect("...") in your tools.')
    report = CrashReport(expected, {})
    for crash in (Crash(write, stored) for write in range(1, baseline.writes + 1) for stored in (False, True)):
        try:
            store, counts = await run_with_crash(crash)
        except Exception as error:
            error.add_note(f"This followed {crash}.")
            raise
        if store.dead:  # parallel tools may share a write in one run and not in another
            report.crashes[crash] = counts
    repeats = [
        f"  {what!r} happened {count} times, not {expected[what]}, with {crash}"
        for crash, counts in report.crashes.items()
        for what, count in counts.items()
        if count > max(expected[what], 1)
    ]
    if repeats:
        raise AssertionError(
            "\n".join([f"Side effects were repeated ({len(report.crashes)} crashes tried):", *repeats])
        )
    return report


def _build_team(build: Callable[[Store, Effects], Team], store: Store, effects: Effects) -> Team:
    team = build(store, effects)
    if not isinstance(team, Team) or team.store is not store:
        raise ConfigError("build(store, effect) must return a Team on the store that it is given.")
    models = [team.model, *(getattr(member, "model", None) for member in team.agents.values())]
    if any(isinstance(model, ScriptedModel) for model in models):
        raise ConfigError(
            "A ScriptedModel loses its position in a crash. Use a FunctionModel, which reads the request."
        )
    return team


async def _run_conversation(
    team: Team, remaining: list[tuple[int, Any]], answer: Callable[[Request], Decision | None]
) -> None:
    """Send the messages, and take each off `remaining` once its turn has gone as far as it can."""
    while remaining:
        number, message = remaining[0]
        try:
            await _run_turn(team, number, message, answer)
        except ModelError:
            # A model that insists on repeating an interrupted call is stopped, which is how its effect stays single.
            if not any(map(_leaves_outcome_unknown, await team.store.session(_SESSION).events())):
                raise
        del remaining[0]


async def _run_turn(team: Team, number: int, message: Any, answer: Callable[[Request], Decision | None]) -> None:
    result = await team.run(message, _SESSION, message_id=str(number), on_pending="keep")
    for _ in range(_MAX_ROUNDS):
        answers = {request.id: decision for request in result.pending if (decision := answer(request))}
        if not answers:
            return
        result = await team.resume(_SESSION, answers)
    raise LimitError(f"Message {number + 1} still brought new requests after {_MAX_ROUNDS} rounds of answers.")


def _leaves_outcome_unknown(event: AnyEvent) -> bool:
    if event.type == "tool_finished":
        return event.status == "unknown"
    return event.type == "handoff_rejected" and event.in_doubt
