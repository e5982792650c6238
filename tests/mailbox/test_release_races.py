"""A command that arrives as the holder writes, crashes or releases the session is handled exactly once."""

import contextlib
import itertools
import random
from collections import Counter

import anyio
import pytest

from benchmarks.mailbox_stress import MailboxStressRun, audit_store, list_effective_calls
from gravity import Agent, StoreError, Team, Wait, tool
from gravity.testing import Crash, CrashingStore, FunctionModel, call
from tests.helpers import dump_messages
from tests.mailbox.scenario import TIMEOUT, make_crashing_store, raise_sweep_error


class ArrivalStore(CrashingStore):
    """Awaits `send_commands()` just before its append number `arrival_index`, from 0."""

    def __init__(self, store, crash, arrival_index, send_commands):
        super().__init__(store, crash)
        self.remaining_appends = arrival_index
        self._send_commands = send_commands
        self.session_lock = store.session_lock

    async def append(self, batch):
        self.remaining_appends -= 1
        if self.remaining_appends == -1:
            await self._send_commands()
        return await super().append(batch)


@tool(idempotent=True)
async def export() -> Wait:
    return Wait("export-done")


def get_reply(request):
    """Calls `export` until a call takes effect, and then replies with all that the model was shown."""
    if not list_effective_calls(request):
        return call("export")
    return " ".join(word for word in ("queued", "steering", "4711", "reminder") if word in dump_messages(request))


def make_team(store):
    return Team([Agent("Support", tools=[export])], model=FunctionModel(get_reply), store=store)


async def run_with_arrival(store, session_id, arrival_index, crash):
    """Run a worker that gets commands at one write and crashes at another. A second worker then takes over."""
    sender = make_team(store)

    async def send_commands():
        await sender.submit("steering", session_id, on_busy="steer", message_id="m2")
        await sender.submit("queued", session_id, message_id="m3")
        await sender.send_signal(session_id, "export-done", 4711, message_id="s1")
        await sender.schedule_prompt(session_id, "reminder")

    await sender.submit("first", session_id)
    worker_store = ArrivalStore(store, crash, arrival_index, send_commands)
    with contextlib.suppress(StoreError):
        while await make_team(worker_store).sweep_session(session_id):
            pass
    if worker_store.remaining_appends >= 0:
        await send_commands()
    await sender.sweep(on_error=raise_sweep_error)
    return worker_store


async def assert_handled_once(store, session_id):
    events = await store.session(session_id).events()
    assert [event.content for event in events if event.type == "user_message"] == ["first", "steering", "queued"]
    counts = Counter(event.type for event in events)
    expected_once = ["signal_received", "request_resolved", "prompt_scheduled", "prompt_fired"]
    assert {event_type: counts[event_type] for event_type in expected_once} == dict.fromkeys(expected_once, 1)
    assert (events[-1].type, events[-1].output) == ("run_completed", "queued steering 4711 reminder")
    assert await store.read_commands(session_id) == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_commands_at_every_write_with_a_crash_at_every_write(store, backend):
    """To keep the test short, the durable stores get the commands only at the write that releases the session."""
    write_count = await count_first_turn_writes(store)
    arrival_indexes = range(write_count) if backend == "memory" else [write_count - 1]
    crash_count = 0
    for arrival_index in arrival_indexes:
        for write, stored in ((write, stored) for write in itertools.count(1) for stored in (False, True)):
            session_id = f"commands at {arrival_index}, {Crash(write, stored)}"
            worker_store = await run_with_arrival(store, session_id, arrival_index, Crash(write, stored))
            await assert_handled_once(store, session_id)
            if not worker_store.dead:
                break
            crash_count += 1
    assert crash_count >= 12
    assert {info.status for info in await store.sessions(prefix="commands")} == {"idle"}


async def count_first_turn_writes(store):
    await make_team(store).submit("first", "counted")
    counting_store = CrashingStore(store)
    await make_team(counting_store).sweep_session("counted")
    return counting_store.writes


async def test_messages_that_race_with_the_release_are_not_left_behind(scenario):
    """No worker polls here, so only a wake-up can deliver a message."""
    model_replied = {f"s{index}": anyio.Event() for index in range(20)}
    second_replies = {session_id: anyio.Event() for session_id in model_replied}
    randomness = random.Random(1)

    def reply(request):
        text = request.messages[-1]["content"]
        (second_replies if "second" in text else model_replied)[text.split()[-1]].set()
        return "reply"

    async def submit_at_release(session_id):
        await model_replied[session_id].wait()
        for _ in range(randomness.randrange(30)):
            await anyio.lowlevel.checkpoint()
        await sender.submit(f"second {session_id}", session_id)
        await second_replies[session_id].wait()

    agent = Agent("Support", model=FunctionModel(reply))
    holder, sender = (Team([agent], store=make_crashing_store(scenario.open_store())) for _ in range(2))
    scenario.start(Team([agent], store=scenario.open_store()).run_worker(poll_interval=3600))
    with anyio.fail_after(TIMEOUT):
        async with anyio.create_task_group() as group:
            for session_id in model_replied:
                group.start_soon(submit_at_release, session_id)
                await holder.run(f"first {session_id}", session_id)
    for session_id in model_replied:
        events = await scenario.store.session(session_id).events()
        assert [event.type for event in events].count("user_message") == 2


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_nothing_is_lost_repeated_or_reordered_while_worker_processes_are_killed_and_frozen(location):
    record = await MailboxStressRun(location, session_count=8, round_count=3, fault_interval=1, min_fault_count=2).run()
    assert await audit_store(location, record) == []
    assert record.counts["workers killed"] and record.counts["workers frozen"]

    first_message, *_, last_message = record.messages["s0"]
    last_message.acknowledged_at = first_message.sent_at - 1
    record.messages["s1"] += record.messages["s0"][:1]
    record.jobs["s2"].append("job-unsent")
    record.prompts["s3"].append("prompt-unsent")
    problems = "\n".join(await audit_store(location, record))
    for expected in ("s0: messages are out of order", "s1: messages", "s2: signals", "s3: prompts"):
        assert expected in problems
