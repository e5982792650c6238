"""Four sender processes write to many sessions while worker processes are killed and frozen.

    python -m benchmarks.mailbox_stress sessions.db
    python -m benchmarks.mailbox_stress postgresql://... --sessions 200 --rounds 2

In each round, each sender submits one message to each session, and sends some of them twice. A sender's first message
starts a job, whose signal it sends in the second round, and in its last round it schedules a prompt. Every other
session uses `on_busy="steer"`. The store must be empty.
"""

import argparse
import asyncio
import functools
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from benchmarks.locations import open_store
from gravity import Agent, Event, ModelRequest, Store, StoreError, Team, Wait, tool
from gravity.testing import FunctionModel, Step, call

SENDER_COUNT = 4
WORKER_COUNT = 3
LEASE = 1.0
MODEL_LATENCY = 0.05
REDELIVERY_PROBABILITY = 0.1
DRAIN_TIMEOUT = 60
MESSAGE_PATTERN = re.compile(r"message-\d+-\d+")

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["gravity.testing", "gravity.stores.postgres", "gravity.stores.sqlite", "asyncpg"])


@dataclass
class SentMessage:
    """The times are on the monotonic clock, which all processes of a machine share."""

    id: str
    sent_at: float
    acknowledged_at: float


@dataclass
class RunRecord:
    """What the senders had acknowledged, by session id."""

    messages: dict[str, list[SentMessage]] = field(default_factory=lambda: defaultdict(list))
    jobs: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    prompts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)

    def merge(self, other: RunRecord) -> None:
        for session_id, messages in other.messages.items():
            self.messages[session_id] += messages
            self.jobs[session_id] += other.jobs[session_id]
            self.prompts[session_id] += other.prompts[session_id]
        self.counts += other.counts


@tool(idempotent=True)
async def start_job(name: str) -> Wait:
    return Wait(name, schema=str)


def list_effective_calls(request: ModelRequest) -> list[dict]:
    """The calls in the history, without those that were closed as a new message replaced a dead worker's turn."""
    closed_ids = {
        message["tool_call_id"]
        for message in request.messages
        if message["role"] == "tool" and message["content"].startswith(("Outcome unknown", "Cancelled"))
    }
    calls = [each for message in request.messages for each in message.get("tool_calls", ())]
    return [each for each in calls if each["id"] not in closed_ids]


async def get_reply(request: ModelRequest) -> Step:
    """Start each job that a message names. Otherwise list the messages that the model was shown, in order."""
    await asyncio.sleep(MODEL_LATENCY)
    user_text = json.dumps([message["content"] for message in request.messages if message["role"] == "user"])
    started_jobs = json.dumps(list_effective_calls(request))
    new_jobs = [name for name in re.findall(r"start (job-\d+)", user_text) if name not in started_jobs]
    return [call("start_job", name=name) for name in new_jobs] or " ".join(MESSAGE_PATTERN.findall(user_text))


def make_team(store: Store) -> Team:
    return Team([Agent("Support", tools=[start_job])], model=FunctionModel(get_reply), store=store)


def run_worker(location: str) -> None:
    logging.getLogger("gravity").setLevel(logging.ERROR)
    asyncio.run(make_team(open_store(location, lease=LEASE)).run_worker())


class Sender:
    def __init__(self, team: Team, index: int) -> None:
        self.record = RunRecord()
        self._team = team
        self._index = index
        self._random = random.Random(index)

    async def send_rounds(self, session_count: int, round_count: int) -> None:
        job = f"job-{self._index}"
        for round_index in range(round_count):
            for session_index in self._random.sample(range(session_count), session_count):
                session_id = f"s{session_index}"
                message_id = f"message-{self._index}-{round_index}"
                text = f"{message_id} start {job}" if round_index == 0 else message_id
                await self._submit(session_id, text, message_id, "steer" if session_index % 2 else "queue")
                if round_index == 1:
                    await self._deliver(functools.partial(self._team.send_signal, session_id, job, job, job))
                    self.record.jobs[session_id].append(job)
                if round_index == round_count - 1:
                    await self._schedule_prompt(session_id)
                await asyncio.sleep(self._random.uniform(0, MODEL_LATENCY))

    async def _submit(self, session_id: str, text: str, message_id: str, on_busy: str) -> None:
        sent_at = time.monotonic()
        await self._deliver(lambda: self._team.submit(text, session_id, message_id=message_id, on_busy=on_busy))
        self.record.messages[session_id].append(SentMessage(message_id, sent_at, time.monotonic()))

    async def _schedule_prompt(self, session_id: str) -> None:
        """A prompt has no id, so it is never sent again."""
        text = f"prompt-{self._index}"
        await self._team.schedule_prompt(session_id, text, delay=self._random.random())
        self.record.prompts[session_id].append(text)

    async def _deliver(self, send: Callable[[], Awaitable[object]]) -> None:
        while True:
            try:
                await send()
            except StoreError as error:
                if not error.retryable:
                    raise
                self.record.counts["retries after a StoreError"] += 1
                continue
            if self._random.random() >= REDELIVERY_PROBABILITY:
                return
            self.record.counts["redeliveries"] += 1


def run_sender(location: str, index: int, session_count: int, round_count: int) -> RunRecord:
    async def send() -> RunRecord:
        async with open_store(location) as store:
            sender = Sender(make_team(store), index)
            await sender.send_rounds(session_count, round_count)
            return sender.record

    return asyncio.run(send())


class MailboxStressRun:
    """Injects faults until the senders have finished and `min_fault_count` is reached, and then lets the work drain.

    A session is abandoned after three recoveries in a row crash, so `fault_interval` must leave time for a recovery.
    """

    def __init__(
        self, location: str, session_count: int, round_count: int, fault_interval: float, min_fault_count: int = 0
    ) -> None:
        self._fault_interval = fault_interval
        self._location = location
        self._session_count = session_count
        self._round_count = round_count
        self._min_fault_count = min_fault_count
        self._record = RunRecord()
        self._workers: list[multiprocessing.Process] = []

    async def run(self) -> RunRecord:
        try:
            self._workers = [self._start_worker() for _ in range(WORKER_COUNT)]
            async with open_store(self._location) as store:
                await self._send_under_faults(store)
                await self._wait_until_drained(store)
        finally:
            for worker in self._workers:
                worker.kill()
                worker.join()
        return self._record

    def _start_worker(self) -> multiprocessing.Process:
        worker = processes.Process(target=run_worker, args=[self._location], daemon=True)
        worker.start()
        return worker

    async def _send_under_faults(self, store: Store) -> None:
        with ProcessPoolExecutor(SENDER_COUNT, processes) as executor:
            senders = [
                executor.submit(run_sender, self._location, index, self._session_count, self._round_count)
                for index in range(SENDER_COUNT)
            ]
            while not (await store.sessions(limit=1) or any(sender.done() for sender in senders)):
                await store.wait_for_work(0.1)
            for fault_index in itertools.count():
                if fault_index >= self._min_fault_count and all(sender.done() for sender in senders):
                    break
                await asyncio.sleep(self._fault_interval)
                await self._inject_fault(fault_index)
            for sender in senders:
                self._record.merge(sender.result())

    async def _inject_fault(self, fault_index: int) -> None:
        worker_index = fault_index % WORKER_COUNT
        worker = self._workers[worker_index]
        assert worker.is_alive(), f"A worker exited by itself, with status {worker.exitcode}."
        if fault_index % 2:
            os.kill(worker.pid, signal.SIGSTOP)
            await asyncio.sleep(1.3 * LEASE)
            os.kill(worker.pid, signal.SIGCONT)
            self._record.counts["workers frozen"] += 1
        else:
            worker.kill()
            worker.join()
            self._workers[worker_index] = self._start_worker()
            self._record.counts["workers killed"] += 1

    async def _wait_until_drained(self, store: Store) -> None:
        """After `DRAIN_TIMEOUT`, the audit reports what is left."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        while time.monotonic() < deadline:
            is_idle = all(info.status == "idle" for info in await store.sessions())
            if is_idle and not await audit_store(self._location, self._record):
                return
            await asyncio.sleep(0.1)


async def audit_store(location: str, record: RunRecord) -> list[str]:
    """Return the differences between the store and what was acknowledged."""
    async with open_store(location) as store:
        problems = [f"{info.id}: is {info.status}" for info in await store.sessions() if info.status != "idle"]
        record.counts["runs recovered"] = 0
        for session_id in record.messages:
            events = await store.session(session_id).events()
            record.counts["runs recovered"] += sum(event.type == "run_failed" and event.crashed for event in events)
            problems += [f"{session_id}: {problem}" for problem in _check_session(session_id, events, record)]
    return problems


def _check_session(session_id: str, events: list[Event], record: RunRecord) -> Iterator[str]:
    def list_values(event_type: str, field_name: str) -> list:
        return [getattr(event, field_name) for event in events if event.type == event_type]

    stored_ids = list_values("user_message", "message_id")
    messages = record.messages[session_id]
    if sorted(stored_ids) != sorted(message.id for message in messages):
        yield f"messages are not each stored once: {stored_ids}"
        return
    in_stored_order = sorted(messages, key=lambda message: stored_ids.index(message.id))
    if any(later.acknowledged_at < earlier.sent_at for earlier, later in itertools.combinations(in_stored_order, 2)):
        yield f"messages are out of order: {stored_ids}"
    if list_values("run_completed", "output")[-1:] != [" ".join(stored_ids)]:
        yield "the last reply does not cover each message once, in order"
    expected_jobs = sorted(record.jobs[session_id])
    for event_type, field_name in [("signal_received", "signal"), ("request_resolved", "value")]:
        if sorted(list_values(event_type, field_name), key=str) != expected_jobs:
            yield f"signals did not each fire once: {event_type} has {list_values(event_type, field_name)}"
    if sorted(list_values("prompt_fired", "text")) != sorted(record.prompts[session_id]):
        yield f"prompts did not each fire once: {list_values('prompt_fired', 'text')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="a path for SQLite, or a PostgreSQL DSN")
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=2, help="at least 2")
    parser.add_argument("--fault-interval", type=float, default=3, help="seconds between kills and freezes")
    arguments = parser.parse_args()
    stress_run = MailboxStressRun(
        arguments.store, arguments.sessions, max(arguments.rounds, 2), arguments.fault_interval
    )
    record = asyncio.run(stress_run.run())
    problems = asyncio.run(audit_store(arguments.store, record))
    for name, by_session in [("messages", record.messages), ("signals", record.jobs), ("prompts", record.prompts)]:
        print(f"{name}: {sum(map(len, by_session.values()))}")
    print(*(f"{name}: {count}" for name, count in sorted(record.counts.items())), sep="\n")
    print(f"problems: {len(problems)}", *problems[:50], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
