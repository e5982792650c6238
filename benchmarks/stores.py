"""What a store's make_operations cost with few and many sessions, on a long session, and for idle followers.

    python benchmarks/stores.py [--postgres DSN] [--sizes 1000 100000] [--cases sizes listing cold followers]

A team writes one finished session and one that waits for an approval. SQL copies them up to each size, one in ten
waiting. Each figure of `sizes` is the median wall time of 200 calls, made on each size in turn; no session is used
twice. On PostgreSQL the tables are made in schemas of their own, which are dropped afterwards.
"""

import argparse
import asyncio
import contextlib
import functools
import multiprocessing
import os
import random
import sqlite3
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

lazy import asyncpg

from gravity import Agent, Approve, MemoryStore, PostgresStore, SQLiteStore, Team, tool
from gravity.stores._sqlite.worker import Worker
from gravity.stores.base import Batch
from gravity.testing import FunctionModel, call

CASES = ("sizes", "listing", "cold", "followers")
CALL_COUNT = 200
LONG_SESSION_LENGTH = 100_000
FOLLOWER_COUNT = 500
IDLE_SECONDS = 5
COPIES = """WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {size}),
    copies AS (SELECT n, 's' || n AS name,
        CASE n % 10 WHEN 0 THEN 'waiting' ELSE 'finished' END AS template FROM numbers)
"""
COPY = (
    """INSERT INTO gravity_sessions (id, agent, status, length, updated, owner, epoch)
    SELECT name, agent, status, length, updated + n / 1e6, owner, epoch
    FROM copies JOIN gravity_sessions ON id = template""",
    "INSERT INTO gravity_facts SELECT name, seq, fact FROM copies JOIN gravity_facts ON session_id = template",
    """INSERT INTO gravity_requests (id, session_id, seq, waiting, expires_at)
    SELECT 'r' || n, name, seq, waiting, expires_at FROM copies JOIN gravity_requests ON session_id = template""",
)


@tool(needs_approval=True, expires_in=86_400)
async def refund(order: int) -> str:
    return "sent"


def make_reply(request):
    return call("refund", order=7) if len(request.messages) <= 2 else "It is on its way."


def make_team(store):
    return Team([Agent("Billing", tools=[refund])], model=FunctionModel(make_reply), store=store)


async def fill_store(store, execute, size):
    team = make_team(store)
    await team.run("Refund order 7.", "waiting")
    await team.resolve((await team.run("Refund order 7.", "finished")).pending[0].id, Approve())
    await store.aclose()
    for statement in COPY:
        await execute(COPIES.format(size=size) + statement)


def make_operations(store, size):
    team = make_team(store)
    rng = random.Random(size)
    unused = [f"s{n}" for n in rng.sample(range(size), 4 * CALL_COUNT) if n % 10]

    async def open_session():
        assert len(await store.session(unused.pop()).messages()) == 4

    async def run_turn():
        assert (await team.run("Thanks.", unused.pop())).status == "completed"

    async def list_inbox():
        assert len(await store.pending(limit=20, after=f"r{rng.randrange(7)}")) == 20

    async def list_sessions():
        assert len(await store.sessions(limit=20, after=f"s{rng.randrange(7)}")) == 20

    async def list_recent():
        assert len(await store.sessions(limit=20, after=f"s{rng.randrange(size // 2, size)}", recent=True)) == 20

    async def run_sweep():
        assert not await team.sweep()

    async def run_prune():
        assert await store.prune(idle=3600) == 0

    return {
        "Open a session": open_session,
        "Run a turn in one": run_turn,
        "A page of 20 from the inbox": list_inbox,
        "A page of 20 sessions": list_sessions,
        "A page of 20 recent sessions": list_recent,
        "`sweep()` with nothing due": run_sweep,
        "`prune()` with nothing idle": run_prune,
    }


async def time_call(work, clock=time.perf_counter):
    start = clock()
    await work()
    return (clock() - start) * 1000


async def compare_sizes(title, open_filled_store, sizes):
    async with contextlib.AsyncExitStack() as stack:
        columns = [
            make_operations((await stack.enter_async_context(open_filled_store(size)))[0], size) for size in sizes
        ]
        print(f"\n| {title} | {' | '.join(f'{size:,} sessions' for size in sizes)} |\n|---|{'---|' * len(sizes)}")
        for name in columns[0]:
            rounds = [[await time_call(column[name]) for column in columns] for _ in range(CALL_COUNT)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {' | '.join(f'{median:.2f} ms' for median in medians)} |")


@contextlib.asynccontextmanager
async def open_sqlite(size):
    async def execute(statement):
        with contextlib.closing(sqlite3.connect(store.path)) as db:
            db.executescript(statement)

    with tempfile.TemporaryDirectory() as directory:
        async with SQLiteStore(os.path.join(directory, "sessions.db")) as store:
            await fill_store(store, execute, size)
            yield store, store.path


@contextlib.asynccontextmanager
async def open_postgres(server, size):
    schema = f"benchmark_{os.urandom(8).hex()}"
    dsn = f"{server}{'&' if '?' in server else '?'}search_path={schema}"
    db = await asyncpg.connect(dsn)
    await db.execute(f"CREATE SCHEMA {schema}")
    try:
        async with PostgresStore(dsn) as store:
            await fill_store(store, db.execute, size)
            # Autovacuum does this in a database that grows over time.
            await db.execute("ANALYZE gravity_sessions, gravity_facts, gravity_requests")
            yield store, dsn
    finally:
        await db.execute(f"DROP SCHEMA {schema} CASCADE")
        await db.close()


async def measure_listing(open_filled_store):
    async with open_filled_store(10_000) as (small, _), open_filled_store(100_000) as (large, _):
        rounds = [[await time_call(store.pending, time.process_time) for store in (small, large)] for _ in range(15)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"| List 1,000 requests, and 10,000 (CPU time) | {few:.0f} ms, {many:.0f} ms |")


def run_in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run_coroutine_function, function, *args).result()


def run_coroutine_function(function, *args):
    return asyncio.run(function(*args))


def open_store(location):
    return (PostgresStore if location.startswith("postgres") else SQLiteStore)(location)


async def find_longest_stall(location, operation):
    """Return the duration of `operation` on the long session and the event loop's longest stall, in milliseconds.

    A stall is the CPU time of the whole process between two ticks, capped by the wall time, so that other processes
    on the machine do not count.
    """
    async with open_store(location) as store:
        team = make_team(store)
        await team.run("Refund order 7.")  # imports and connections
        operations = {
            "run": lambda: team.run("Thanks.", "long"),
            "events": store.session("long").events,
            "messages": store.session("long").messages,
        }
        started_at = time.perf_counter()
        task = asyncio.create_task(operations[operation]())
        longest = 0.0
        while not task.done():
            wall_time = time.perf_counter()
            cpu_time = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, min(time.perf_counter() - wall_time, time.process_time() - cpu_time))
        await task
        return (time.perf_counter() - started_at) * 1000, longest * 1000


async def measure_cold_open(open_filled_store):
    source = MemoryStore()
    await Team([Agent("Billing")], model=FunctionModel(lambda request: "Noted."), store=source).run("Hello.", "s")
    turn = await source.read("s", 0, None)
    events = turn * (LONG_SESSION_LENGTH // len(turn))
    async with open_filled_store(1) as (store, location):
        claim = await store.claim("long", 0)
        await store.append(Batch("long", claim.epoch, 0, events, "Billing", "idle", release=True))
        for operation in ("events", "messages", "run"):
            duration, stall = run_in_new_process(find_longest_stall, location, operation)
            print(
                f"| Cold `{operation}()` on {len(events):,} events | {duration:.0f} ms, longest stall {stall:.0f} ms |"
            )


async def submit_messages(location, session_ids):
    async with open_store(location) as store:
        team = Team([Agent("Billing")], model=FunctionModel(lambda request: "Noted."), store=store)
        for session_id in session_ids:
            await team.submit("Hello.", session_id)
            await asyncio.sleep(random.uniform(0.02, 0.1))


async def measure_followers(open_filled_store):
    delays = []

    async def follow_session(session):
        async for event in session.follow():
            delays.append((time.time() - event.time) * 1000)

    async with open_filled_store(1) as (store, location):
        session_ids = [f"followed{index}" for index in range(FOLLOWER_COUNT)]
        tasks = [asyncio.create_task(follow_session(store.session(each))) for each in session_ids]
        await asyncio.sleep(3)
        with count_statements() as statements:
            cpu_time = time.process_time()
            await asyncio.sleep(IDLE_SECONDS)
            cpu_share = (time.process_time() - cpu_time) / IDLE_SECONDS
        rate = statements.call_count / IDLE_SECONDS
        print(f"| {FOLLOWER_COUNT} idle followers | {rate:.1f} queries a second, {cpu_share:.1%} of a core |")
        await asyncio.to_thread(run_in_new_process, submit_messages, location, session_ids[:50])
        await asyncio.sleep(0.5)
        print(f"| Write to follower, across processes | {statistics.median(delays):.0f} ms, max {max(delays):.0f} ms |")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@contextlib.contextmanager
def count_statements():
    """Count the calls of the method through which each back end sends a statement."""
    counter = mock.Mock()
    with contextlib.ExitStack() as stack:
        for owner, name in ((asyncpg.Connection, "_execute"), (Worker, "run")):
            stack.enter_context(mock.patch.object(owner, name, wrap_with_counter(getattr(owner, name), counter)))
        yield counter


def wrap_with_counter(method, counter):
    def call_method(*args, **options):
        counter()
        return method(*args, **options)

    return call_method


async def run_cases(title, open_filled_store, options):
    if "sizes" in options.cases:
        await compare_sizes(title, open_filled_store, options.sizes)
    print(f"\n| {title} | Result |\n|---|---|")
    for name, measure in (("listing", measure_listing), ("cold", measure_cold_open), ("followers", measure_followers)):
        if name in options.cases:
            await measure(open_filled_store)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", metavar="DSN", help="measure this PostgreSQL server too")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 100_000], help="each 1,000 or more")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    asyncio.run(run_cases("SQLite", open_sqlite, options))
    if options.postgres:
        asyncio.run(run_cases("PostgreSQL", functools.partial(open_postgres, options.postgres), options))
