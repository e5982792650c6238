"""How long each command takes with 10,000 sessions stored, and a session of 10,000 events.

    python -m benchmarks.cli_latency [--size 10000] [--runs 5]

The demo desk writes every session to SQLite, and one in ten waits for an approval. A figure is the median wall time of
a whole process, with its output sent to a pipe.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gravity import SQLiteStore
from gravity.demo import QUESTION, desk

APP_SOURCE = (
    "from gravity import SQLiteStore\nfrom gravity.demo import desk\nteam = desk(store=SQLiteStore('sessions.db'))\n"
)
REFUND = "Please refund order 1042."


async def fill_store(path, size):
    async with SQLiteStore(path) as store:
        team = desk(store=store)
        numbers = iter(range(size))

        async def write_sessions():
            for number in numbers:
                await team.run(QUESTION if number % 10 else REFUND, f"s{number}")

        await asyncio.gather(*(write_sessions() for _ in range(200)))
        while not await store.session("long").events(after=size - 1):
            await team.run(QUESTION, "long")


def time_command(directory, *args, input=""):
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", "gravity", *args], cwd=directory, input=input.encode(), capture_output=True
    )
    if process.returncode:
        raise SystemExit(process.stderr.decode())
    return time.perf_counter() - start


def time_approval(directory):
    async def open_request():
        async with SQLiteStore(directory / "sessions.db") as store:
            return (await desk(store=store).run(REFUND, "long")).pending[0].id

    return time_command(directory, "approve", "app:team", asyncio.run(open_request()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "app.py").write_text(APP_SOURCE)
        asyncio.run(fill_store(directory / "sessions.db", options.size))
        print("| Command | Seconds |\n|---|---|")
        for command in (
            "--help",
            "graph app:team",
            "sessions app:team",
            "sessions app:team --json",
            "inbox app:team",
            "show app:team long",
            "show app:team long --json",
            "chat app:team --session long",
            "sweep app:team",
            "check app:team",
        ):
            times = [time_command(directory, *command.split(), input=QUESTION) for _ in range(options.runs)]
            print(f"| `{command}` | {statistics.median(times):.2f} |", flush=True)
        times = [time_approval(directory) for _ in range(options.runs)]
        print(f"| `approve app:team ID`, in the long session | {statistics.median(times):.2f} |")


if __name__ == "__main__":
    main()
