"""For any sequence of replies and any cancellation point, requests are valid, runs are closed and no effect repeats."""

import contextlib
import random
from dataclasses import dataclass, replace

import anyio
import pytest

from gravity import (
    END,
    PARENT,
    Agent,
    Approve,
    Context,
    Deny,
    Emitter,
    Exchange,
    GravityError,
    Handoff,
    Human,
    Limits,
    MemoryStore,
    ModelError,
    OutcomeUnknownError,
    Reply,
    Router,
    Team,
    history,
    tool,
)
from gravity.testing import CrashingStore, FunctionModel, call, record
from tests.cancellation import Canceller
from tests.helpers import IMAGE_PART, reject_forbidden
from tests.rules import check_request, check_runs

TARGETS = ["A", "B", "C", "NoTools", "Router", "A", "B", "C", "Staff", "Missing", END, PARENT]
FILTERS = [
    None,
    None,
    None,
    history.none,
    history.without_tools,
    history.last(1),
    history.last(3),
    history.summary(FunctionModel(lambda request: check_request(request) or "A summary."), keep=1),
    lambda items: items[::-1],
    lambda items: items[::2] + items,
    lambda items: [replace(item, content="") for item in items],
    lambda items: [replace(item, calls=item.calls[1:] * 2) for item in items],
    lambda items: [replace(item, calls=tuple(replace(c, result="hidden") for c in item.calls)) for item in items],
    lambda items: [Exchange(item.role, item.agent, item.content, item.calls) for item in items],
]
INPUTS = [
    "Hello",
    "Again",
    " ",
    "forbidden",
    [IMAGE_PART, {"type": "text", "text": ""}],
    [
        {"role": "tool", "tool_call_id": "lost", "content": "orphan"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "a b"}}]},
        {"role": "assistant", "content": "Earlier."},
    ],
]
CALLS = [
    *(call(name) for name in ("write", "fail", "transfer", "transfer", "transfer", "get_image", "write_gated")),
    call("no such tool"),
    call(""),
    call("write", "{"),
    call("transfer", "null"),
    call("transfer", ""),
]


@dataclass(frozen=True)
class Effect:
    """One execution of a tool with a side effect. `journal_length` is the number of events stored by then."""

    tool: str
    idempotency_key: str
    journal_length: int


class RandomScenario:
    """A team whose models, tools and callers all act at random, and which is cancelled at a random checkpoint."""

    def __init__(self, seed, native_cancellation):
        self.random = random.Random(seed)
        self.requests = []
        self.effects = []
        self.canceller = Canceller(native=native_cancellation)
        self.remaining_checkpoints = -1
        self.store = MemoryStore()
        self.events = Emitter()
        self.events.on("*", lambda event: self.checkpoint())
        tools = [self.write, tool(self.write_gated, needs_approval=True), self.fail, self.transfer, self.get_image]
        shared = {"model": FunctionModel(self.reply), "store": self.store, "events": self.events}
        self.members = [
            Agent("A", tools=tools, instructions="Be A.", guards=[reject_forbidden], **shared),
            Agent("B", tools=tools, history=self.random.choice(FILTERS), **shared),
            Agent("C", tools=tools, then=self.random.choice([None, "NoTools"]), **shared),
            Agent("NoTools", guards=[reject_forbidden], **shared),
            Router("Router", lambda ctx: self.random.choice([self.make_handoff(), "Routed."]), events=self.events),
            Human("Staff", events=self.events),
        ]
        self.limits = Limits(max_visits=self.random.choice([1, 3]), max_turns=12)
        self.team = Team(
            self.members, events=self.events, sticky=self.random.random() < 0.7, on_loop=self.random.choice([None, "B"])
        )

    async def checkpoint(self):
        self.remaining_checkpoints -= 1
        if self.remaining_checkpoints == 0:
            self.canceller.cancel()
        await anyio.lowlevel.checkpoint()

    async def write(self, ctx: Context):
        return await self.perform_effect("write", ctx)

    async def write_gated(self, ctx: Context):
        return await self.perform_effect("write_gated", ctx)

    async def perform_effect(self, tool_name, ctx):
        journal_length = len(await self.store.session("s").events())
        self.effects.append(Effect(tool_name, ctx.idempotency_key, journal_length))
        ctx.update(count=len(self.effects))
        ctx.emit("working")
        await self.checkpoint()
        if self.random.random() < 0.2:
            raise OutcomeUnknownError("The connection dropped.")
        return self.random.choice(["", "done"])

    async def fail(self):
        raise ValueError

    async def get_image(self):
        return [IMAGE_PART]

    async def transfer(self):
        await self.checkpoint()
        return self.make_handoff()

    def make_handoff(self):
        target = self.random.choice(TARGETS)
        returns = isinstance(target, str) and self.random.random() < 0.4
        payload = self.random.choice([None, {"a": 1}])
        return Handoff(target, payload, history=self.random.choice(FILTERS), returns=returns)

    async def reply(self, request):
        self.requests.append(request)
        await self.checkpoint()
        calls = self.random.choices(CALLS, k=self.random.randint(1, 3))
        failures = ["", ModelError("down"), Reply("Cu", finish="length"), Reply(calls=calls, finish="length")]
        failure = self.random.choice(failures)
        return self.random.choice(["Text.", "Text.", calls, calls, calls, ["Well.", *calls], failure])

    async def make_random_call(self):
        choose = self.random.choice
        session = self.store.session("s")
        driver = choose([self.team, self.team, choose(self.members)])
        requests = [request for request in await session.pending() if request.kind == "approval"]
        options = {"limits": self.limits, "on_pending": choose(["raise", "cancel", "keep"])}
        sample = self.random.random()
        if requests and sample < 0.4:
            await driver.resume(session, {choose(requests).id: choose([Approve(), Deny()])})
        elif sample < 0.5:
            await driver.resume(session)
        elif sample < 0.62:
            await self.team.transfer(session, self.make_handoff(), by="operator")
        elif sample < 0.67:
            await self.team.submit(choose(INPUTS), session, **options)
        elif sample < 0.8:
            async with driver.stream(choose(INPUTS), session, **options) as run:
                async for _ in run:
                    pass
        else:
            await driver.run(choose(INPUTS), session, **options)

    async def run_step(self):
        """Make one random call, and cancel it half of the time."""
        self.remaining_checkpoints = self.random.choice([-1, self.random.randint(1, 30)])
        with contextlib.suppress(GravityError):
            await self.canceller.run(self.make_random_call())
        self.remaining_checkpoints = -1

    async def get_views(self, store):
        return [(await self.team.view(store.session("s"), name)).messages for name in ("A", "B", "NoTools")]


def check_effects(effects, events):
    """A key is used again only after an `unknown` outcome, and after a new message or, if gated, a new approval."""
    previous_effects = {}
    for effect in effects:
        previous = previous_effects.get(effect.idempotency_key)
        previous_effects[effect.idempotency_key] = effect
        if previous is None:
            continue
        between = events[previous.journal_length : effect.journal_length]
        assert any(event.type == "tool_finished" and event.status == "unknown" for event in between), effect
        if effect.tool == "write_gated":
            assert any(event.type == "request_resolved" and event.outcome == "approved" for event in between), effect
        else:
            assert any(event.type == "user_message" for event in between), effect


async def check_scenario(scenario):
    with record(scenario.events) as received_events:
        for _ in range(12):
            await scenario.run_step()
    stored_events = await scenario.store.session("s").events()
    for request in scenario.requests:
        check_request(request)
    check_runs(received_events)
    check_runs(stored_events)
    assert [event for event in received_events if event.seq] == stored_events
    check_effects(scenario.effects, stored_events)
    finished_call_ids = [event.call_id for event in received_events.of("tool_finished")]
    assert len(set(finished_call_ids)) == len(finished_call_ids)
    # A new store object has an empty cache, so it replays the journal.
    assert await scenario.get_views(CrashingStore(scenario.store)) == await scenario.get_views(scenario.store)


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
async def test_random_replies_and_cancellations(first_seed, anyio_backend, caplog):
    for seed in range(first_seed, first_seed + 50):
        scenario = RandomScenario(seed, native_cancellation=anyio_backend == "asyncio" and seed % 2 == 1)
        try:
            await check_scenario(scenario)
        except AssertionError as error:
            error.add_note(f"seed={seed}")
            raise
    assert not [entry for entry in caplog.records if entry.exc_info and entry.exc_info[0] is not ValueError]
