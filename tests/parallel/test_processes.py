"""A real process is killed with one branch finished, one inside a tool and one waiting for approval."""

import asyncio
import multiprocessing
import signal

import anyio
import pytest

from gravity import Approve, Context, Team, tool
from gravity.testing import FunctionModel
from tests.backends import make_store
from tests.parallel.members import Notes, list_events, make_fan_out, make_worker
from tests.rules import check_runs
from tests.stores.refunds import Ledger

FINISHED, IN_TOOL, WAITING = range(3)


def build_team(store, ledger, idempotent, after_effect):
    @tool(needs_approval=lambda ctx, args: ctx.payload["n"] == WAITING, idempotent=idempotent)
    async def work(ctx: Context):
        n = ctx.payload["n"]
        ledger.add("effects", n)
        ledger.add("keys", ctx.idempotency_key)
        await after_effect(n)
        ctx.update(notes=n)

    def reply(request):
        ledger.add("model", request.messages[0]["content"])
        return worker.model.fn(request)

    worker = make_worker(work)
    members = [make_fan_out("Worker", 3), worker.clone(model=FunctionModel(reply))]
    return Team(members, store=store, state_type=Notes)


async def run_until_killed(location, ledger, idempotent):
    siblings_idle = anyio.Event()
    suspensions = []

    async def kill_in_tool(n):
        if n == IN_TOOL:
            await siblings_idle.wait()
            signal.raise_signal(signal.SIGKILL)

    team = build_team(make_store(location, lease=2), ledger, idempotent, kill_in_tool)

    @team.events.on("run_suspended")
    def count_suspension(event):
        suspensions.append(event.branch)
        if len(suspensions) == 2:
            siblings_idle.set()

    await team.run("Go", "s")


def run_child(*args):
    asyncio.run(run_until_killed(*args))


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_sigkill_with_a_finished_a_running_and_a_waiting_branch(store, location, tmp_path, idempotent):
    ledger = Ledger(tmp_path)
    process = multiprocessing.get_context("spawn").Process(target=run_child, args=(location, ledger, idempotent))
    process.start()
    try:
        process.join(120)
    finally:
        exit_code = process.exitcode
        process.kill()
    assert exit_code == -signal.SIGKILL
    [request] = await store.pending()

    team = build_team(store, ledger, idempotent, lambda n: anyio.lowlevel.checkpoint())
    result = await team.resolve(request.id, Approve())
    assert result.output == ["0", "1", "2"]
    assert ledger.count_lines("model") == {"0": 2, "1": 2, "2": 2}
    assert ledger.count_lines("effects") == {"0": 1, "1": 1 + idempotent, "2": 1}
    assert len(ledger.count_lines("keys")) == 3
    statuses = sorted(event.status for event in await list_events(result.session, "tool_finished"))
    assert statuses == ["ok", "ok", "ok" if idempotent else "unknown"]
    assert (await result.session.state())["notes"] == ([0, 1, 2] if idempotent else [0, 2])
    check_runs(await result.session.events())
