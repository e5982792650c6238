"""Real processes that are killed, stopped and raced. Run with -s to see the counts."""

import asyncio
import itertools
import multiprocessing
import os
import signal
from collections import Counter

import pytest

from gravity import AlreadyResolvedError, Approve, SessionBusyError
from tests.backends import make_store
from tests.helpers import wait_until
from tests.stores.refunds import ANSWER, MESSAGE, append_events, audit_effects, finish_turn, make_refund_team

pytestmark = [
    pytest.mark.parametrize("backend", ["sqlite", "postgres"]),
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "asyncpg"])


def main(work, *args):
    asyncio.run(work(*args))


@pytest.fixture
def start():
    started = []

    def start(work, *args):
        started.append(processes.Process(target=main, args=(work, *args)))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def wait_for_exit(process):
    process.join(120)
    return process.exitcode


async def die_at(step, location, ledger):
    """Run the turn, and die at a step: each write has one before it and one after it."""
    store, steps, session = make_store(location, lease=1), itertools.count(), f"s{step}"

    def add_kill_points(write):
        async def wrapper(*args):
            if next(steps) == step:
                signal.raise_signal(signal.SIGKILL)
            outcome = await write(*args)
            if next(steps) == step:
                signal.raise_signal(signal.SIGKILL)
            return outcome

        return wrapper

    store.claim, store.append = add_kill_points(store.claim), add_kill_points(store.append)
    team = make_refund_team(store, ledger)
    team.events.on("*", lambda event: event.seq and ledger.add(session, f"heard {event.seq} {event.type}"))
    await finish_turn(team, session)


async def test_sigkill_at_every_write(start, location, store, ledger, backend):
    for kills in range(200):
        if (code := wait_for_exit(start(die_at, kills, location, ledger))) != -signal.SIGKILL:
            break
    assert code == 0 and kills >= 12
    team, outcomes = make_refund_team(store, ledger), Counter()
    for session in (f"s{step}" for step in range(kills)):
        heard = {line for line in ledger.count_lines(session) if line.startswith("heard")}
        assert heard <= {f"heard {event.seq} {event.type}" for event in await store.session(session).events()}
        await finish_turn(team, session)
        statuses = await audit_effects(store, ledger, session)
        outcomes.update((status, ledger.count_lines(session)[effect]) for effect, status in statuses.items())
    # Each tool is cut off once just before its effect, and once just after.
    assert outcomes == {("ok", 1): 2 * kills - 4, ("unknown", 0): 2, ("unknown", 1): 2}
    assert await store.pending() == []
    print(f"\n{backend}: {kills} kills; calls by (status, effects): {dict(outcomes)}")


async def write_until_killed(location, ledger, session):
    store = make_store(location)
    for n in itertools.count():
        await append_events(store, session, f"{n} a", f"{n} b" * 2000)
        ledger.add(session, "acknowledged")


async def test_sigkill_amid_commits_loses_nothing_acknowledged(start, location, store, ledger):
    writers = {f"s{n}": start(write_until_killed, location, ledger, f"s{n}") for n in range(5)}
    for n, (session, writer) in enumerate(writers.items(), 1):
        wait_until(lambda session=session, n=n: ledger.count_lines(session)["acknowledged"] >= 10 * n)
        writer.kill()
        assert wait_for_exit(writer) == -signal.SIGKILL
    for session in writers:
        events, acknowledged = await store.read(session, 0, None), ledger.count_lines(session)["acknowledged"]
        assert len(events) in (2 * acknowledged, 2 * acknowledged + 2)
        assert events == [fact for n in range(len(events) // 2) for fact in (f"{n} a", f"{n} b" * 2000)]


async def use_new_store(location, barrier, name):
    store = make_store(location)
    barrier.wait(60)
    await append_events(store, name, "event")


async def test_workers_that_start_together_make_the_tables_once(start, location, store):
    barrier = processes.Barrier(8)
    workers = [start(use_new_store, location, barrier, name) for name in "abcdefgh"]
    assert [wait_for_exit(worker) for worker in workers] == [0] * 8
    assert await store.sessions() == list("abcdefgh")


async def approve_all(location, ledger, barrier, name):
    store = make_store(location)
    team = make_refund_team(store, ledger)
    for request in await store.pending():
        barrier.wait(60)
        try:
            assert (await team.resolve(request.id, Approve(by=name))).output == ANSWER
            ledger.add(request.session_id, f"won by {name}")
        except AlreadyResolvedError as error:
            ledger.add(request.session_id, f"{error.outcome} by {error.by}")


async def test_two_hundred_races_of_five_approvers(start, location, store, ledger, backend):
    team, sessions = make_refund_team(store, ledger), [f"s{n}" for n in range(200)]
    await asyncio.gather(*(team.run(MESSAGE, session) for session in sessions))
    barrier = processes.Barrier(5)
    approvers = [start(approve_all, location, ledger, barrier, name) for name in "abcde"]
    assert [wait_for_exit(approver) for approver in approvers] == [0] * 5
    wins = Counter()
    for session in sessions:
        [winner] = [event.by for event in await store.session(session).events() if event.type == "request_resolved"]
        assert ledger.count_lines(session) == {
            "case": 1,
            "refund": 1,
            f"won by {winner}": 1,
            f"approved by {winner}": 4,
        }
        wins[winner] += 1
    print(f"\n{backend}: wins by approver: {dict(wins)}")


async def freeze(location, ledger, at):
    """Stop at an event or in a tool, for longer than the lease."""

    def pause(here):
        if here == at and not ledger.count_lines("s")["stopped"]:
            ledger.add("s", "stopped")
            signal.raise_signal(signal.SIGSTOP)

    team = make_refund_team(make_store(location, lease=1), ledger, pause)
    team.events.on("*", lambda event: pause(event.type))
    with pytest.raises(SessionBusyError):
        await finish_turn(team, "s")


@pytest.mark.parametrize("at", ["model_started", "case", "request_resolved", "refund"])
async def test_a_holder_stopped_past_its_lease_does_nothing_when_woken(start, location, store, ledger, at):
    frozen_worker = start(freeze, location, ledger, at)
    wait_until(lambda: ledger.count_lines("s")["stopped"])
    await finish_turn(make_refund_team(store, ledger), "s")
    events, effects = await store.session("s").events(), ledger.count_lines("s")
    os.kill(frozen_worker.pid, signal.SIGCONT)
    assert wait_for_exit(frozen_worker) == 0
    assert (await store.session("s").events(), ledger.count_lines("s")) == (events, effects)
    await audit_effects(store, ledger, "s")
