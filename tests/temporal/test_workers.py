"""`gravity worker` processes that are stopped and killed."""

import asyncio
import os

import pytest

from benchmarks.temporal_app import ProcessGroup, build_team, read_effects, wait_until
from benchmarks.temporal_chaos import run_chaos_test
from gravity import Approve
from gravity.temporal import TemporalTeam
from tests.temporal import review_app
from tests.temporal.conftest import run_worker, wait_for_event


async def test_sigterm_lets_a_started_tool_finish_and_leaves_the_rest_to_another(address, location, store, tmp_path):
    queue = os.urandom(8).hex()
    team = await TemporalTeam.connect(build_team(store, tmp_path), address, task_queue=queue)
    with ProcessGroup(location, 30, tmp_path) as processes:
        worker = processes.start_worker(address, "--task-queue", queue, "--max-turns", "1")
        turns = asyncio.gather(team.run("hold", "a"), team.run("hold", "b"))
        await wait_until(lambda: read_effects(tmp_path))
        worker.terminate()
        await asyncio.sleep(1)  # time to handle the signal, and to exit if it wrongly would
        assert worker.poll() is None
        (started,) = read_effects(tmp_path)
        (tmp_path / "go").touch()
        assert await asyncio.to_thread(worker.wait, 30) == 0
    finished, cancelled = (await store.session(started).events())[-2:]
    assert (finished.status, cancelled.type) == ("ok", "run_cancelled")
    async with run_worker(team):
        assert [result.output for result in await turns] == ["released", "released"]
    assert sorted(read_effects(tmp_path)) == ["a", "b"]


async def test_a_killed_workers_turn_is_taken_over_without_repeating_its_tool(address, location, open_store, tmp_path):
    team = await TemporalTeam.connect(build_team(open_store(lease=1), tmp_path), address)
    with ProcessGroup(location, 1, tmp_path) as processes:
        worker = processes.start_worker(address)
        turn = asyncio.create_task(team.run("hold", "s"))
        await wait_until(lambda: read_effects(tmp_path))
        worker.kill()
    async with run_worker(team):
        result = await turn
    statuses = [event.status for event in await result.session.events() if event.type == "tool_finished"]
    assert (result.status, statuses[-1], read_effects(tmp_path)) == ("completed", "unknown", ["s"])


@pytest.mark.parametrize("backend", ["postgres"])
@pytest.mark.usefixtures("address")
async def test_conversations_outlive_killed_workers_and_a_restart_of_temporal(location, tmp_path):
    counts = await run_chaos_test(location, tmp_path, conversations=30, kills=2, concurrency=10)
    assert counts["completed"] == counts["messages"] == 30
    assert counts["repeated"] == counts["reported but not done"] == 0
    assert counts["effects"] >= 30 - counts["unknown"]


@pytest.mark.parametrize("backend", ["postgres"])
async def test_a_kill_with_one_branch_finished_one_in_a_tool_and_one_waiting(address, location, open_store, tmp_path):
    queue = os.urandom(8).hex()
    team = await TemporalTeam.connect(review_app.build_team(open_store(lease=2), tmp_path), address, task_queue=queue)
    session = team.store.session("s")
    with ProcessGroup(location, 2, tmp_path) as processes:
        worker = processes.start_module(
            "gravity", "worker", "tests.temporal.review_app:team", "--temporal", address, "--task-queue", queue
        )
        turn = asyncio.create_task(team.run("Review.", session))
        await wait_for_event(session, "request_opened")
        async for event in session.follow():
            if event.type == "handoff_started" and event.agent == "Fast":
                break
        await wait_until(lambda: "Slow" in read_effects(tmp_path))
        worker.kill()
    async with run_worker(team):
        (request,) = (await turn).pending
        result = await team.resolve(request.id, Approve())
    assert result.output == "Fast is done. Slow is done. Gated is done."
    assert sorted(read_effects(tmp_path)) == ["Fast", "Gated", "Slow"]
    statuses = {event.agent: event.status for event in await session.events() if event.type == "tool_finished"}
    assert statuses == {"Fast": "ok", "Slow": "unknown", "Gated": "ok"}
