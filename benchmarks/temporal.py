"""Turns a second, takeover time and database load for the three deployments.

python -m benchmarks.temporal --postgres DSN [--write]
"""

import argparse
import asyncio
import contextlib
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from temporalio.worker import Worker

from benchmarks.environment import ROOT
from benchmarks.locations import open_store
from benchmarks.temporal_app import ProcessGroup, build_team, create_schema, read_effects, start_temporal, wait_until
from gravity.temporal import TemporalTeam, WorkerParts

LEASE = 3
CONCURRENCY = 32
DURATION = 8
TAKEOVER_COUNT = 3


def count_calls(store):
    """Count the calls of the store methods. Each is one PostgreSQL statement."""
    counts = {"writes": 0, "reads": 0}

    def wrap_method(method, kind):
        def count_call(*args):
            counts[kind] += 1
            return method(*args)

        return count_call

    for name in ("claim", "append", "release", "read", "locate"):
        setattr(store, name, wrap_method(getattr(store, name), "reads" if name in ("read", "locate") else "writes"))
    return counts


@contextlib.asynccontextmanager
async def deploy_team(team, address):
    """Yield the object that a caller runs turns on. On Temporal, this process is a worker too."""
    if address is None:
        yield team
        return
    remote = await TemporalTeam.connect(team, address)
    parts = WorkerParts(team)
    arguments = {"task_queue": parts.task_queue, "workflows": parts.workflows, "activities": parts.activities}
    async with Worker(remote.client, **arguments, **parts.options):
        yield remote


async def measure_throughput(team, address):
    async with deploy_team(team, address) as runner:
        first = await runner.run("look")
        events = await team.store.read(first.session.id, 0, None)
        counts = count_calls(team.store)
        start = time.monotonic()

        async def run_turns():
            turn_count = 0
            while time.monotonic() - start < DURATION:
                assert (await runner.run("look")).output == "found"
                turn_count += 1
            return turn_count

        turn_count = sum(await asyncio.gather(*(run_turns() for _ in range(CONCURRENCY))))
        rate = turn_count / (time.monotonic() - start)
    return rate, [counts["writes"] / turn_count, counts["reads"] / turn_count, len(events), sum(map(len, events)) / 1e6]


async def measure_takeover(team, address, location, directory):
    """Return seconds from killing a worker inside a tool until this process completes the turn."""
    session = team.store.session()
    with ProcessGroup(location, LEASE, directory) as processes:
        if address:
            worker = processes.start_worker(address)
            await (await TemporalTeam.connect(team, address)).submit("hold", session)
        else:
            worker = processes.start_module("benchmarks.temporal_app", session.id)
        await wait_until(lambda: session.id in read_effects(directory))
        async with deploy_team(team, address):
            worker.kill()
            kill_time = time.monotonic()
            while (await team.peek(session)).status != "completed":
                await asyncio.sleep(0.02 if address else 1)
                if not address:
                    await team.sweep()
            return time.monotonic() - kill_time


async def build_tables(dsn):
    load_average = os.getloadavg()[0]
    speeds = [f"| Deployment | Turns a second | Takeover, with a lease of {LEASE} s |", "|---|---|---|"]
    loads = [
        "| Estimate, each second | Write transactions | Reads | New events | MB of events |",
        "|---|---|---|---|---|",
    ]
    with tempfile.TemporaryDirectory() as directory, start_temporal(directory) as (temporal, _):
        async with create_schema(dsn) as postgres:
            for name, location, address in (
                ("One process, SQLite", str(Path(directory, "sessions.db")), None),
                ("PostgreSQL", postgres, None),
                ("Temporal on PostgreSQL", postgres, temporal),
            ):
                async with open_store(location, lease=LEASE) as store:
                    team = build_team(store, directory)
                    rate, load = await measure_throughput(team, address)
                    delays = [await measure_takeover(team, address, location, directory) for _ in range(TAKEOVER_COUNT)]
                speeds.append(f"| {name} | {rate:,.0f} | {statistics.median(delays):.1f} s |")
                if location == postgres:
                    loads.append(f"| {name} | {' | '.join(f'{amount * 10_000:,.0f}' for amount in load)} |")
    machine = (
        f"Measured on {os.cpu_count()} cores, which the servers shared, at a load average of {load_average:.1f} before."
    )
    return {"speeds": "\n".join([*speeds, "", machine]), "loads": "\n".join(loads)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", required=True, metavar="DSN")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/deployment.md")
    options = parser.parse_args()
    page = ROOT / "docs/deployment.md"
    for name, table in asyncio.run(build_tables(options.postgres)).items():
        print(table, end="\n\n")
        if options.write:
            block = f"<!-- {name} -->\n{table}\n<!-- end -->"
            page.write_text(re.sub(f"<!-- {name} -->.*?<!-- end -->", block, page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
