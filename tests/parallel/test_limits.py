"""Limits, usage and concurrency across the branches of a turn."""

import itertools
import re

import anyio
import pytest
from pydantic import BaseModel

from gravity import (
    Agent,
    Context,
    Handoff,
    HandoffLoopError,
    LimitError,
    Limits,
    ModelError,
    Parallel,
    Reply,
    Router,
    Team,
    handoff,
)
from gravity.testing import FunctionModel, call
from tests.helpers import call_transfer, lookup, make_agent
from tests.parallel.members import list_events, make_fan_out, make_fan_out_tool, make_worker
from tests.rules import check_runs


class Task(BaseModel):
    n: int


def make_sender(kind, count):
    if kind == "router":
        return make_fan_out("Worker", count)
    if kind == "declared":
        handoffs = [handoff("Worker", parallel=True, payload=Task)]
        return make_agent("Lead", [call_transfer("Worker", n=n) for n in range(count)], "Done.", handoffs=handoffs)
    fan_out = make_fan_out_tool(*(Handoff("Worker", {"n": n}) for n in range(count)))
    return make_agent("Lead", call("fan_out"), "Done.", tools=[fan_out])


@pytest.mark.parametrize("kind", ["router", "agent", "declared"])
@pytest.mark.parametrize("count", [49, 60])
async def test_a_fan_out_beyond_max_turns_starts_no_branch_and_the_error_names_a_value_that_is_enough(kind, count):
    team = Team([make_sender(kind, count), make_worker()])
    with pytest.raises(LimitError, match="max_turns") as caught:
        await team.run("Go", "s")
    assert await list_events(team.store.session("s"), "handoff_started") == []
    limits = Limits(max_turns=int(re.search(r"max_turns=(\d+)", str(caught.value))[1]))
    assert (await Team([make_sender(kind, count), make_worker()], limits=limits).run("Go")).status == "completed"


@pytest.mark.parametrize("kind", ["router", "agent", "declared"])
async def test_the_largest_fan_out_that_fits_the_default_max_turns_completes(kind):
    assert (await Team([make_sender(kind, 48), make_worker()]).run("Go")).status == "completed"


async def test_siblings_do_not_overshoot_max_turns_together(store):
    keys = []

    async def reply(request):
        keys.append(str(len(keys)))
        await anyio.lowlevel.checkpoint()
        return call("lookup", key=keys[-1])

    worker = Agent("Worker", tools=[lookup], model=FunctionModel(reply))
    team = Team([make_fan_out("Worker", 8), worker], store=store, limits=Limits(max_turns=12))
    with pytest.raises(LimitError, match="max_turns"):
        await team.run("Go", "s")
    assert 8 <= len(keys) <= 12
    assert (await team.peek("s")).status == "failed"
    check_runs(await store.session("s").events())


async def test_usage_and_max_tokens_cover_all_branches():
    model = FunctionModel(lambda request: Reply("ok", usage={"input_tokens": 7, "output_tokens": 3}))
    team = Team([make_fan_out("Worker", 4, max_concurrency=1), Agent("Worker", model=model)])
    assert (await team.run("Go")).usage.total_tokens == 40
    with pytest.raises(LimitError, match="max_tokens"):
        await team.run("Go", limits=Limits(max_tokens=25))


async def test_depth_and_visits_count_along_the_ancestry_of_each_branch():
    worker = Agent("Worker", handoffs=["Last"], model=FunctionModel(lambda request: call_transfer("Last")))
    team = Team([make_fan_out("Worker", 3), worker, Agent("Last", model=FunctionModel(lambda request: "ok"))])
    assert (await team.run("Go", limits=Limits(max_depth=2))).output == ["ok"] * 3
    with pytest.raises(HandoffLoopError):
        await team.run("Go", limits=Limits(max_depth=1))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("limits", "error_type"), [(Limits(), HandoffLoopError), (Limits(max_visits=99), LimitError)], ids=str
)
async def test_a_model_that_fans_out_recursively_meets_a_limit(limits, error_type):
    requests = []

    def reply(request):
        requests.append(request)
        return call("fan_out")

    agents = [Agent(name, tools=[make_fan_out_tool(*[Handoff(other)] * 4)]) for name, other in ("AB", "BA")]
    team = Team(agents, model=FunctionModel(reply), limits=limits)
    with pytest.raises(error_type):
        await team.run("Go", "s")
    assert len(requests) <= 50
    check_runs(await team.store.session("s").events())


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("width", [1_700, None])
async def test_a_turn_has_at_most_5000_branches(width):
    def make_router(name, target):
        return Router(name, lambda ctx: Parallel(itertools.islice(itertools.repeat(Handoff(target)), width)))

    team = Team([make_router("A", "B"), make_router("B", "A")])
    with pytest.raises(LimitError, match="5,000 branches"):
        await team.run("Go", "s")
    assert len(await list_events(team.store.session("s"), "handoff_started")) <= 5_000


async def test_max_concurrency_bounds_the_branches_and_a_slow_one_holds_up_no_other():
    running = set()
    sizes = []
    last_started = anyio.Event()

    async def work(ctx: Context):
        running.add(ctx.payload["n"])
        sizes.append(len(running))
        if ctx.payload["n"] == 5:
            last_started.set()
        await (last_started.wait() if ctx.payload["n"] == 0 else anyio.lowlevel.checkpoint())
        running.remove(ctx.payload["n"])

    result = await Team([make_fan_out("Worker", 6, max_concurrency=2), make_worker(work)]).run("Go")
    assert result.output == list("012345") and max(sizes) == 2


async def test_the_error_of_the_first_branch_is_raised_although_another_failed_earlier():
    second_failed = anyio.Event()

    async def reply(request):
        if request.messages[0]["content"] == "0":
            await second_failed.wait()
        raise ModelError(f"Branch {request.messages[0]['content']} failed.")

    team = Team([make_fan_out("Worker", 2), make_worker().clone(model=FunctionModel(reply))])
    team.events.on("run_failed", lambda event: second_failed.set())
    with pytest.raises(ModelError, match="Branch 0"):
        await team.run("Go")
