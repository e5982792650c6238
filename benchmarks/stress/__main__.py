import argparse
import asyncio
import os
import sys

from benchmarks import stress
from benchmarks.environment import raise_open_file_limit
from benchmarks.stress.audit import audit_store, find_resource_growth
from benchmarks.stress.load import StressRun


def main() -> None:
    parser = argparse.ArgumentParser(description=stress.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="a path for SQLite, or a PostgreSQL DSN")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--conversations", type=int, default=1000)
    parser.add_argument("--latency", type=float, default=8, help="the model's mean latency, which scales all delays")
    arguments = parser.parse_args()
    raise_open_file_limit()
    location = arguments.store if "://" in arguments.store else os.path.abspath(arguments.store)
    stress_run = StressRun(location, arguments.seconds, arguments.latency)
    record = asyncio.run(stress_run.run(arguments.conversations))
    problems = record.problems + asyncio.run(audit_store(location, record)) + find_resource_growth(record)
    print(f"conversations: {len(record.turns)}\nturns: {sum(map(len, record.turns.values()))}")
    print(*(f"{name}: {count}" for name, count in sorted(record.counts.items())), sep="\n")
    print(f"problems: {len(problems)}", *problems[:50], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
