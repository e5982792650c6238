"""For any interleaving and any crash, the outcome is that of running the branches in order, and no effect repeats."""

import json
import random
from collections import Counter
from itertools import count

import anyio
import pytest

from gravity import Agent, Approve, Context, Handoff, MemoryStore, Parallel, Router, StoreError, Team, handoff, tool
from gravity.testing import Crash, CrashingStore, Effects, FunctionModel, call, crash_test
from tests.helpers import call_transfer
from tests.parallel.members import Notes, run_by_hand
from tests.rules import check_request, check_runs

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # trio's scheduler has its own random order

NUMBERS = [10, 11, 20, 21, 30]


class Interleaving:
    """Each call of `yield_control` lets the other tasks run a number of times that the seed chooses."""

    def __init__(self, seed):
        self.generator = random.Random(seed)

    async def yield_control(self):
        for _ in range(self.generator.choice([0, 0, 1, 3, 12])):
            await anyio.lowlevel.checkpoint()


class InterleavingStore(CrashingStore):
    """Branches go on while a write is in progress, as they do on a database."""

    def __init__(self, store, crash, interleaving):
        super().__init__(store, crash)
        self.interleaving = interleaving

    async def append(self, batch):
        await self.interleaving.yield_control()
        is_stored = await super().append(batch)
        await self.interleaving.yield_control()
        return is_stored


def build_members(effect, interleaving, idempotent):
    """Lead opens three branches, two of which branch again. Workers with an odd number need approval."""

    @tool(needs_approval=lambda ctx, args: ctx.payload["n"] % 2 == 1, idempotent=idempotent)
    async def write(ctx: Context):
        n = ctx.payload["n"]
        await interleaving.yield_control()
        effect(f"write {n}", key=ctx.idempotency_key if idempotent else None)
        await interleaving.yield_control()
        ctx.update(notes=n, latest=n)
        return f"{n} after {list(ctx.state['notes'])}"

    def split(ctx):
        if isinstance(ctx.payload, list):
            return json.dumps(ctx.payload)
        first = ctx.payload["n"]
        return Parallel([Handoff("Worker", {"n": n}, update={"notes": -n}) for n in (first, first + 1)])

    def fan_out():
        handoffs = [Handoff("Split", {"n": 10}), Handoff("Split", {"n": 20}), Handoff("Worker", {"n": 30})]
        return Parallel(handoffs, max_concurrency=2)

    async def reply(request):
        check_request(request)
        await interleaving.yield_control()
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        if results or request.agent == "Checker":
            return " | ".join(results) or "checked"
        return [call("fan_out"), call_transfer("Checker")] if request.agent == "Lead" else call("write")

    options = {"model": FunctionModel(reply), "state_type": Notes}
    return [
        Agent("Lead", tools=[tool(fan_out, idempotent=True)], handoffs=[handoff("Checker", parallel=True)], **options),
        Router("Split", split, state_type=Notes),
        Agent("Worker", tools=[write], **options),
        Agent("Checker", **options),
    ]


async def get_outcome(result):
    return result.output, result.path, await result.session.state()


async def run_in_order():
    members = build_members(Effects(), Interleaving(0), idempotent=True)
    session = MemoryStore().session("s")
    result = await run_by_hand(members, session, await members[0].run("Go", session))
    while result.pending:
        result = await members[2].resume(session, {result.pending[0].id: Approve()})
        result = await run_by_hand(members, session, result)
    return await get_outcome(result)


async def finish_turn(store, effects, interleaving):
    team = Team(build_members(effects, interleaving, idempotent=True), store=store)
    result = await team.run("Go", "s", message_id="m1")
    while result.pending:
        result = await team.resolve(interleaving.generator.choice(result.pending).id, Approve())
    return result


async def test_branches_in_order_read_only_their_own_updates():
    output, _, state = await run_in_order()
    assert state == {"notes": [-10, 10, -11, 11, -20, 20, -21, 21, 30], "latest": 30}
    assert "21 after [-21, 21]" in output and "30 after [30]" in output and output.endswith("checked")


@pytest.mark.parametrize("seed", range(3))
async def test_a_crash_at_any_write_gives_the_outcome_of_running_in_order(seed):
    expected = await run_in_order()
    for index in count():
        crash = Crash(write=index // 2 + 1, stored=bool(index % 2))
        interleaving = Interleaving(f"{seed} {index}")
        data = MemoryStore()
        effects = Effects()
        store = InterleavingStore(data, crash, interleaving)
        try:
            result = await finish_turn(store, effects, interleaving)
        except StoreError:
            result = await finish_turn(InterleavingStore(data, None, interleaving), effects, interleaving)
        assert await get_outcome(result) == expected, crash
        assert effects.counts() == Counter(f"write {n}" for n in NUMBERS), crash
        check_runs(await data.session("s").events())
        if not store.dead:
            break
    assert crash.write > 10


@pytest.mark.parametrize("seed", range(2))
async def test_crash_test_finds_no_repeat_of_an_effect_without_an_idempotency_key(seed):
    def build_team(store, effect):
        return Team(build_members(effect, Interleaving(seed), idempotent=False), store=store)

    report = await crash_test(build_team, "Go")
    assert report.expected == Counter(f"write {n}" for n in NUMBERS)
    assert len(report.crashes) > 20
