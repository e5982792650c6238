"""After any history, a rewound session sends the requests of a session that never had the withdrawn turns."""

import contextlib
import json
import random
import re

import pytest

from gravity import (
    END,
    Agent,
    Answer,
    Approve,
    Ask,
    Context,
    Deny,
    GravityError,
    Handoff,
    Limits,
    MemoryStore,
    ModelError,
    Parallel,
    Team,
    history,
    tool,
)
from gravity.testing import FunctionModel, call
from tests.helpers import reject_forbidden
from tests.rewind.helpers import list_message_seqs
from tests.rules import check_request

pytestmark = pytest.mark.anyio

NAMES = ["A", "B", "C"]
FILTERS = [None, None, history.none, history.without_tools, history.last(1), history.last(3)]
OPENING_PLACEHOLDER = "(The conversation is already under way.)"  # a note at the start makes it unnecessary
NOTE_PATTERN = (
    r"<engine_note>\s*A later part of this conversation was withdrawn[^<]*</engine_note>"
    r'(?:\s*<agent_tool_call by="{agent}"[^<]*</agent_tool_call>)+'
)


def write(ctx: Context, value: int) -> str:
    ctx.update(last=value)
    return f"wrote {value}"


def ask() -> Ask:
    return Ask("Which one?")


def fail() -> str:
    raise RuntimeError


def route(target: str, filter_index: int, returns: bool):
    return Handoff(target, payload=filter_index, history=FILTERS[filter_index], returns=returns)


def fan_out(filter_index: int):
    return Parallel([Handoff(name, history=FILTERS[filter_index]) for name in "BC"], max_concurrency=1)


def finish():
    return Handoff(END, payload="Finished.")


def strip_notes(request):
    """Return the request as a list of roles, words and calls, without the notes on withdrawn calls."""
    items = []
    for message in request.messages:
        content = (message["content"] or "").removeprefix(OPENING_PLACEHOLDER)
        words = re.sub(NOTE_PATTERN.format(agent=request.agent), "", content).split()
        if words or message["role"] != "user":
            items.append((message["role"], words, json.dumps(message.get("tool_calls"))))
    return [request.agent, *items]


class Scenario:
    """A team that acts at random. A turn depends only on its seed and on the session before it."""

    def __init__(self, store):
        self.random = random.Random()
        self.requests = []
        self.use_store(store)

    def use_store(self, store):
        tools = [write, tool(write, name="write_gated", needs_approval=True), ask, fail, route, fan_out, finish]
        shared = {"tools": tools, "instructions": lambda ctx: f"State {dict(ctx.state)}, payload {ctx.payload}."}
        members = [
            Agent("A", guards=[reject_forbidden], **shared),
            Agent("B", **shared),
            Agent("C", history=history.last(4), **shared),
        ]
        self.team = Team(members, model=FunctionModel(self.reply), store=store, limits=Limits(max_turns=8))

    def reply(self, request):
        check_request(request)
        self.requests.append(strip_notes(request))
        number = self.random.randrange(1000)
        filter_index = self.random.randrange(len(FILTERS))
        target = self.random.choice([name for name in NAMES if name != request.agent])
        calls = [
            call("write", value=number),
            call("write_gated", value=number),
            call("route", target=target, filter_index=filter_index, returns=False),
            call("route", target=target, filter_index=filter_index, returns=True),
            call("fan_out", filter_index=filter_index),
            call(self.random.choice(["ask", "ask", "fail", "finish"])),
        ]
        if number < 30:
            return ModelError("Unavailable.")
        return f"Answer {number}." if number < 450 else self.random.sample(calls, self.random.choice([1, 1, 2]))

    async def run_turn(self, session_id, seed, on_pending="cancel"):
        self.random.seed(seed)
        text = self.random.choice(["forbidden", *[f"Message {seed}"] * 9])
        state = self.random.choice([None, {"given": seed}])
        with contextlib.suppress(GravityError):
            result = await self.team.run(text, session_id, state=state, on_pending=on_pending, message_id=str(seed))
            while result.pending and self.random.random() < 0.7:
                request = result.pending[0]
                decision = self.random.choice([Deny("No."), Approve() if request.kind == "approval" else Answer("X")])
                result = await self.team.resume(session_id, {request.id: decision})

    async def record_turns(self, session_id, seeds):
        self.requests = []
        for seed in seeds:
            await self.run_turn(session_id, seed)
        return self.requests


async def check_rewinds(seed, open_store):
    generator = random.Random(seed)
    scenario = Scenario(open_store())
    session_id = f"rewound-{seed}"
    kept_turns = {}  # the seed of each turn that is not withdrawn, by the seq of its message
    for _ in range(generator.randint(1, 3)):
        session = scenario.team.store.session(session_id)
        for _ in range(generator.randint(1, 4)):
            turn_seed = generator.getrandbits(32)
            await scenario.run_turn(session_id, turn_seed)
            kept_turns[(await list_message_seqs(session))[-1]] = turn_seed
        seq = generator.choice(list(kept_turns))
        for _ in range(generator.randrange(2)):
            await scenario.run_turn(session_id, generator.getrandbits(32), on_pending="keep")
        kept_turns = {each: turn_seed for each, turn_seed in kept_turns.items() if each < seq}
        if generator.random() < 0.25:
            session_id = (await session.fork(at=seq)).id
        else:
            await session.rewind(seq)
        assert await scenario.team.store.session(session_id).pending() == []
    next_seeds = [generator.getrandbits(32) for _ in range(2)]
    reference = Scenario(MemoryStore())
    await reference.record_turns("reference", kept_turns.values())
    scenario.use_store(open_store())  # for SQLite and PostgreSQL, it has no cached state

    assert await scenario.record_turns(session_id, next_seeds) == await reference.record_turns("reference", next_seeds)


@pytest.mark.parametrize("seed", range(100))
async def test_rewound_session_sends_the_same_requests(seed):
    store = MemoryStore()
    await check_rewinds(seed, lambda: store)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_rewound_session_sends_the_same_requests_from_a_cold_store(open_store):
    for seed in range(1000, 1004):
        await check_rewinds(seed, open_store)
