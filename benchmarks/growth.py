"""Time and memory at a base size and at ten times that; memory over many conversations; the first model call.

A case sets up for a size, and yields the operation to measure, which can be repeated. Each runs in a new process.
"""

import argparse
import asyncio
import gc
import os
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

from benchmarks import report
from benchmarks.adapters.gravity import build_model, build_parallel_branches, build_team
from benchmarks.conversation import ANSWER, CHAIN, HISTORY, QUESTION, Scenario, generate_id
from benchmarks.environment import OFFLINE_VARIABLES, create_data_directory, raise_open_file_limit
from benchmarks.features import AgentFactory, build_ring
from benchmarks.runner import print_progress
from benchmarks.server import start_server
from benchmarks.worker import get_resident_memory
from gravity import Agent, Approve, MemoryStore, Model, Reply, SQLiteStore, Team, tool
from gravity.testing import call


class GrowthCase(NamedTuple):
    title: str
    base_size: int
    set_up: Callable


CASES: list[GrowthCase] = []


def register_case(title: str, base_size: int):
    def register(set_up):
        CASES.append(GrowthCase(title, base_size, set_up))
        return set_up

    return register


async def run_checked(team: Team | Agent, messages=QUESTION, session=None) -> None:
    result = await team.run(messages, session)
    assert result.output == ANSWER, result


async def run_in_batches(count: int, operation: Callable) -> None:
    """Call `operation` `count` times, a hundred at once."""
    for offset in range(0, count, 100):
        await asyncio.gather(*(operation() for _ in range(min(100, count - offset))))


def build_non_sticky_team(store) -> Team:
    factory = AgentFactory(store=store)
    return Team([factory.build_triage(handoffs=["billing"]), factory.build_billing()], sticky=False)


async def create_long_session(size: int, store) -> Team:
    """A turn is eight messages: the user's, four replies and three results."""
    team = build_non_sticky_team(store)
    for _ in range(size // 8):
        await run_checked(team, session="long")
    return team


@register_case("Messages in a session: the next turn", 1000)
async def set_up_cached_session(size, path):
    team = await create_long_session(size, MemoryStore())
    yield lambda: run_checked(team, session="long")


@register_case("Messages in a SQLite session: the first turn of a new process", 1000)
async def set_up_uncached_session(size, path):
    async def reopen_store():
        async with SQLiteStore(path) as store:  # Caches belong to the store object, so this one starts with none.
            await run_checked(build_non_sticky_team(store), session="long")

    async with SQLiteStore(path) as store:
        await create_long_session(size, store)
    yield reopen_store


@register_case("Messages imported as input", 1000)
async def set_up_imported_messages(size, path):
    team = AgentFactory().build_team()
    history = [dict(HISTORY[index % len(HISTORY)]) for index in range(size)]
    yield lambda: run_checked(team, [*history, {"role": "user", "content": QUESTION}])


@register_case("Conversations at once", 200)
async def set_up_concurrency(size, path):
    team = build_team(Scenario(on_step=lambda step: asyncio.sleep(0.01)))
    yield lambda: asyncio.gather(*(run_checked(team) for _ in range(size)))


@register_case("Parallel branches", 100)
async def set_up_branches(size, path):
    yield await build_parallel_branches(Scenario(branch_count=size))


def build_agent_with_tools(size: int) -> Agent:
    async def find(number: int) -> str:
        return "Found."

    tools = [tool(find, name=f"find_{index}") for index in range(size)]
    return Agent("desk", model=AgentFactory().build_model(call("find_0", number=7), {"Found.": ANSWER}), tools=tools)


@register_case("Tools on an agent: run", 20)
async def set_up_tools(size, path):
    agent = build_agent_with_tools(size)
    yield lambda: run_checked(agent)


@register_case("Tools on an agent: build and run", 20)
async def set_up_rebuilt_tools(size, path):
    yield lambda: run_checked(build_agent_with_tools(size))


@register_case("Agents in a team: build, and make eight handoffs", 20)
async def set_up_agents(size, path):
    yield lambda: run_checked(build_ring(AgentFactory(), max(size, len(CHAIN))))


@register_case("Listeners", 20)
async def set_up_listeners(size, path):
    factory = AgentFactory()
    for _ in range(size - 1):
        factory.events.on("*", lambda event: None)
    team = factory.build_team()
    yield lambda: run_checked(team)


@asynccontextmanager
async def open_filled_inbox(size: int, path: str):
    async with SQLiteStore(path) as store:
        team = AgentFactory(store=store, needs_approval=True).build_team()
        await run_in_batches(size, lambda: team.run(QUESTION, generate_id()))
        yield team, store


@register_case("Waiting requests in SQLite: list them all", 1000)
async def set_up_request_listing(size, path):
    async def list_requests():
        assert len(await store.pending()) == size

    async with open_filled_inbox(size, path) as (_, store):
        yield list_requests


@register_case("Waiting requests in SQLite: sweep, read a page, add and resolve one", 1000)
async def set_up_request_resolution(size, path):
    async def resolve_request():
        await team.sweep()
        await team.run(QUESTION, generate_id())
        page = await store.pending(limit=50)
        assert (await team.resolve(page[0].id, Approve())).output == ANSWER

    async with open_filled_inbox(size, path) as (team, store):
        yield resolve_request


@register_case("Bytes in each tool result", 100_000)
async def set_up_large_results(size, path):
    team = AgentFactory(result_size=size).build_team()
    yield lambda: run_checked(team)


@register_case("Streamed chunks", 200)
async def set_up_chunks(size, path):
    class StreamingModel(Model):
        async def complete(self, request):
            for _ in range(size):
                await request.on_text("word ")
            return Reply("word " * size)

    async def consume_stream():
        async with agent.stream(QUESTION) as stream:
            assert "".join([event.text async for event in stream if event.type == "text_delta"]) == "word " * size

    agent = Agent("desk", model=StreamingModel())
    yield consume_stream


async def measure_case(function: Callable, size: int, repeat_count: int = 5) -> tuple[float, float]:
    """Return milliseconds of CPU time for the case's operation, and its peak allocation in KiB."""
    with create_data_directory() as directory:
        async with asynccontextmanager(function)(size, f"{directory}/growth.db") as operation:
            await operation()
            times = []
            for _ in range(repeat_count):
                start = time.process_time()
                await operation()
                times.append((time.process_time() - start) * 1000)
            gc.collect()
            tracemalloc.start()
            await operation()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    return median(times), peak / 1024


async def sample_resident_memory(count: int) -> list[int]:
    """Return resident KiB after each fifth of `count` conversations on SQLite."""
    sizes = []
    with create_data_directory() as directory:
        async with SQLiteStore(f"{directory}/steady.db") as store:
            team = build_team(Scenario(), store)
            for _ in range(5):
                await run_in_batches(count // 5, lambda: run_checked(team, session=generate_id()))
                sizes.append(get_resident_memory())
    return sizes


def build_http_agent(url: str, litellm: bool) -> Agent:
    return Agent("desk", model=build_model(Scenario(base_url=url, litellm=litellm), CHAIN[-1]))


async def measure_first_call(server: str) -> tuple[float, float]:
    """Return seconds for the first call through litellm, and for the longest stall of the event loop during it."""
    task = asyncio.create_task(run_checked(build_http_agent(f"{server}/default", litellm=True)))
    longest_stall = 0.0
    start = time.perf_counter()
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest_stall = max(longest_stall, time.perf_counter() - before)
    await task
    return time.perf_counter() - start, longest_stall


async def measure_calls_in_flight(server: str, count: int, litellm: bool) -> float:
    """Return seconds for `count` calls to a server that replies only once all of them are in flight."""
    raise_open_file_limit()
    await run_checked(build_http_agent(f"{server}/default", litellm))
    agent = build_http_agent(f"{server}/barrier-{count}", litellm)
    start = time.perf_counter()
    async with asyncio.timeout(55):
        await asyncio.gather(*(run_checked(agent) for _ in range(count)))
    return time.perf_counter() - start


def run_async(function: Callable, *args):
    return asyncio.run(function(*args))


def run_in_new_process(title: str, function: Callable, *args):
    """Run an async function in a new process."""
    print_progress(title)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(run_async, function, *args).result()


def build_growth_table(divisor: int) -> str:
    rows = []
    for title, base_size, function in CASES:
        sizes = base_size // divisor, 10 * base_size // divisor
        times, peaks = zip(
            *(run_in_new_process(f"{title}, {size:,}", measure_case, function, size) for size in sizes), strict=True
        )
        row = [title, f"{sizes[0]:,} / {sizes[1]:,}"]
        for small, large in (times, peaks):
            row += [f"{report.format_number(small)} / {report.format_number(large)}", f"{large / small:.1f}"]
        rows.append(row)
    return report.format_table(["What grows", "Sizes", "CPU, ms", "Factor", "Peak KiB", "Factor"], rows)


def build_memory_table(divisor: int) -> str:
    count = 50_000 // divisor
    sizes = run_in_new_process(f"{count:,} conversations on SQLite", sample_resident_memory, count)
    head = ["Conversations on SQLite", *(f"{count // 5 * index:,}" for index in range(1, 6))]
    return report.format_table(head, [["Resident memory, MiB", *(f"{size / 1024:.1f}" for size in sizes)]])


def build_first_call_table(divisor: int) -> str:
    count = 2000 // divisor
    with start_server() as server:
        total, longest_stall = run_in_new_process("The first call through litellm", measure_first_call, server)
        rows = [
            ["The first call, which loads litellm", "litellm", report.format_number(total, "s")],
            ["The event loop's longest stall meanwhile", "litellm", report.format_number(longest_stall * 1000, "ms")],
        ]
        title = f"{count:,} calls, none answered until all are in flight"
        for transport in ("HTTP", "litellm"):
            seconds = run_in_new_process(
                f"{title}: {transport}", measure_calls_in_flight, server, count, transport == "litellm"
            )
            rows.append([title, transport, report.format_number(seconds, "s")])
    return report.format_table(["Measurement", "Transport", "Wall time"], rows)


def main() -> None:
    parts = {"growth": build_growth_table, "steady-memory": build_memory_table, "first-call": build_first_call_table}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    report.add_mode_arguments(parser, "a tenth of every size")
    arguments = parser.parse_args()
    os.environ.update(OFFLINE_VARIABLES)
    for name in arguments.parts:
        table = parts[name](10 if arguments.quick else 1)
        report.publish_sections({name: f"{table}\n\nMeasured on {report.describe_machine()}."}, arguments.write)


if __name__ == "__main__":
    main()
