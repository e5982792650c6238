"""What it costs to reach a session that another process holds.

    python -m benchmarks.mailbox [--postgres DSN] [--samples 10]

A second process runs `run_worker`. A latency is the time from the start of the call until that worker aborts its model
call, or calls the model with the steering message or the signal's data. The steered turn calls a 10 ms tool in a loop.
With `--postgres`, the tables are made in a temporary schema, and pgbouncer is measured too if it is installed.
"""

import argparse
import asyncio
import contextlib
import functools
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

from benchmarks.locations import create_schema, find_pgbouncer, open_store, run_pgbouncer
from gravity import Agent, Limits, ModelRequest, Team, Wait
from gravity.stores.base import Batch
from gravity.testing import FunctionModel, Step, call

WRITE_COUNT = 100
QUEUE_LENGTHS = (100, 1000)
MAX_JITTER = 0.15
"""A random delay of up to one poll interval precedes each sample, so that samples are not in phase with the poll."""

type Figures = dict[str, str]


async def work(step: int) -> str:
    await asyncio.sleep(0.01)
    return "working"


async def export() -> Wait:
    return Wait("done")


async def get_reply(pipe: Connection, request: ModelRequest) -> Step:
    """Acts on the session's first message, and sends the time to `pipe` when it is ready and when it is reached."""
    mode = request.messages[0]["content"]
    is_first_call = len(request.messages) == 1
    is_reached = request.messages[-1]["content"] == "reached"
    if is_first_call or is_reached:
        pipe.send(time.monotonic())
    if is_reached:
        return "done"
    if mode == "block":
        try:
            await asyncio.Event().wait()
        finally:
            pipe.send(time.monotonic())
    return call("export") if mode == "wait" else call("work", step=len(request.messages))


def make_team(location: str, reply: Callable) -> Team:
    agent = Agent("Support", tools=[work, export], model=FunctionModel(reply))
    return Team([agent], store=open_store(location), limits=Limits(max_turns=10_000))


def run_worker(location: str, pipe: Connection) -> None:
    asyncio.run(make_team(location, functools.partial(get_reply, pipe)).run_worker())


async def time_call(send: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await send()
    return (time.perf_counter() - start) * 1000


class Sender:
    """Measures from this process, against the worker at the other end of `pipe`."""

    def __init__(self, team: Team, pipe: Connection) -> None:
        self._team = team
        self._pipe = pipe

    async def _receive_time(self) -> float:
        if not await asyncio.to_thread(self._pipe.poll, 30):
            raise TimeoutError("The worker did not react within 30 s.")
        return self._pipe.recv()

    async def _start_session(self, mode: str) -> str:
        result = await self._team.submit(mode)
        await self._receive_time()
        return result.session.id

    async def measure_latency(self, mode: str, send: Callable[[str], Awaitable[object]], sample_count: int) -> str:
        latencies = []
        for _ in range(sample_count):
            session_id = await self._start_session(mode)
            await asyncio.sleep(0.02 + random.uniform(0, MAX_JITTER))
            start = time.monotonic()
            await send(session_id)
            latencies.append((await self._receive_time() - start) * 1000)
        return f"{statistics.median(latencies):.0f} ms ({max(latencies):.0f})"

    async def measure_submit(self) -> Figures:
        store = self._team.store
        session_id = await self._start_session("block")
        claim = await store.claim("bare writes", 0)
        submit_times = []
        write_times = []
        for index in range(WRITE_COUNT):
            batch = Batch("bare writes", claim.epoch, index, ["x" * 200], "Other", "idle", release=False)
            write_times.append(await time_call(functools.partial(store.append, batch)))
            submit = functools.partial(self._team.submit, "Hello", session_id, message_id=str(index))
            submit_times.append(await time_call(submit))
        submit_time = statistics.median(submit_times)
        write_time = statistics.median(write_times)
        return {
            "One store write": f"{write_time:.2f} ms",
            "`submit` to a held session": f"{submit_time:.2f} ms, {submit_time / write_time:.1f} writes",
        }


async def measure_with_worker(location: str, sample_count: int) -> Figures:
    processes = multiprocessing.get_context("forkserver")
    pipe, worker_pipe = processes.Pipe()
    worker = processes.Process(target=run_worker, args=[location, worker_pipe], daemon=True)
    worker.start()
    team = make_team(location, lambda request: "unused")
    sender = Sender(team, pipe)
    cases = [
        ("`cancel_turn`", "block", team.cancel_turn),
        ("A steering message", "loop", lambda session_id: team.submit("reached", session_id, on_busy="steer")),
        ("A signal", "wait", lambda session_id: team.send_signal(session_id, "done", "reached")),
    ]
    try:
        async with team.store:
            figures = {
                f"{name}, median (maximum)": await sender.measure_latency(mode, send, sample_count)
                for name, mode, send in cases
            }
            return await sender.measure_submit() | figures
    finally:
        worker.kill()
        worker.join()


async def measure_queue(location: str, length: int) -> dict[str, float]:
    """The milliseconds to queue `length` messages, half of them after the holder has left, and to handle them."""
    session_id = f"queue of {length}"

    async def submit_half() -> None:
        for _ in range(length // 2):
            await team.submit("Hello", session_id)

    async def reply(request: ModelRequest) -> str:
        if len(request.messages) == 1:
            times["Queueing"] = await time_call(submit_half)
        return "done"

    times = {}
    team = make_team(location, reply)
    async with team.store:
        await team.run("first", session_id)
        times["Queueing"] += await time_call(submit_half)
        times["Handling"] = await time_call(lambda: team.resume(session_id))
    return times


async def measure_store(location: str, sample_count: int) -> Figures:
    short, long = [await measure_queue(location, length) for length in QUEUE_LENGTHS]
    growth = {
        f"{name} 100 and 1,000 messages": f"{short[name]:.0f} and {long[name]:.0f} ms, {long[name] / short[name]:.1f}x"
        for name in short
    }
    return await measure_with_worker(location, sample_count) | growth


async def measure_stores(postgres: str | None, sample_count: int) -> dict[str, Figures]:
    async with contextlib.AsyncExitStack() as stack:
        locations = {"SQLite": f"{stack.enter_context(tempfile.TemporaryDirectory())}/sessions.db"}
        if postgres:
            locations["PostgreSQL"] = await stack.enter_async_context(create_schema(postgres))
        if postgres and find_pgbouncer():
            dsn = await stack.enter_async_context(create_schema(postgres))
            locations["pgbouncer"] = stack.enter_context(run_pgbouncer(dsn))
        return {name: await measure_store(location, sample_count) for name, location in locations.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", metavar="DSN")
    parser.add_argument("--samples", type=int, default=10, help="of each latency")
    arguments = parser.parse_args()
    columns = asyncio.run(measure_stores(arguments.postgres, arguments.samples))
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in columns["SQLite"]:
        print(f"| {name} | {' | '.join(figures[name] for figures in columns.values())} |")


if __name__ == "__main__":
    main()
