"""Run each workload on Gravity and its peers, interleaved, and print Gravity's ratio to the best of them."""

import argparse
import copy
from pathlib import Path

from benchmarks import prompt_cache, report
from benchmarks.environment import PEER_REQUIREMENTS
from benchmarks.runner import Comparison, RunOptions, open_runner
from benchmarks.workloads import WORKLOAD_GROUPS, WORKLOADS, Workload

_BASELINE_TARGET = 1.0


def parse_arguments() -> argparse.Namespace:
    names = [*WORKLOAD_GROUPS, *(workload.name for workload in WORKLOADS)]
    peers = list(PEER_REQUIREMENTS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, metavar="NAME", help=", ".join(peers))
    parser.add_argument("--rounds", type=int, help="the number of rounds (default: 7)")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="CHECKOUT",
        help="compare with another checkout of Gravity, which has its own .venv, instead of with the peers",
    )
    report.add_mode_arguments(parser, "two short rounds, and a tenth of the conversations at once")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.baseline and not (arguments.baseline / ".venv/bin/python").exists():
        parser.error(f"--baseline: {arguments.baseline} has no .venv/bin/python")
    has_whole_tables = set(arguments.workloads or ()) <= {"all", "providers", "engine"}
    has_all_peers = set(arguments.peers) == set(peers) and not arguments.baseline
    if arguments.write and not (has_whole_tables and has_all_peers):
        parser.error("--write needs every peer, and --workloads may only be all, providers or engine")
    return arguments


def select_workloads(arguments: argparse.Namespace) -> list[Workload]:
    default_group = "in-process" if arguments.baseline else "all"
    names = set()
    for name in arguments.workloads or [default_group]:
        names.add(name)
        names.update(workload.name for workload in WORKLOAD_GROUPS.get(name, ()))
    workloads = [workload for workload in WORKLOADS if workload.name in names]
    if arguments.quick:
        workloads = [copy.replace(workload, concurrency=max(1, workload.concurrency // 10)) for workload in workloads]
    if arguments.baseline:
        changes = {"references": ("baseline",), "target": _BASELINE_TARGET, "include_bare": False}
        workloads = [copy.replace(workload, **changes) for workload in workloads]
    return workloads


def build_run_options(arguments: argparse.Namespace) -> RunOptions:
    options = RunOptions(round_count=2, duration=0.1) if arguments.quick else RunOptions()
    baseline = arguments.baseline and arguments.baseline.resolve()
    return copy.replace(options, round_count=arguments.rounds or options.round_count, baseline=baseline)


def publish_table(name: str, comparisons: list[Comparison], write: bool) -> None:
    report.publish_sections(report.build_sections(name, comparisons), write)
    if write:
        report.CHART_PATHS[name].write_text(report.render_chart(comparisons))


def main() -> None:
    arguments = parse_arguments()
    workloads = select_workloads(arguments)
    provider_workloads = [workload for workload in workloads if workload.provider]
    engine_workloads = [workload for workload in workloads if not workload.provider]
    for name, table_workloads in (("providers", provider_workloads), ("engine", engine_workloads)):
        if table_workloads:
            # Each table has new processes, so that the SDKs of one do not add to the other's garbage collections.
            with open_runner(build_run_options(arguments)) as runner:
                comparisons = [runner.compare(workload, arguments.peers) for workload in table_workloads]
            publish_table(name, comparisons, arguments.write)
    if provider_workloads and not arguments.baseline:
        report.publish_sections(prompt_cache.build_sections(), arguments.write)
    if arguments.quick:
        print("This was a quick run. The targets for conversations at once apply only to the full concurrency.")


if __name__ == "__main__":
    main()
