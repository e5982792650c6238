"""Runs workloads on several frameworks in interleaved rounds, each framework in its own process."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile

from benchmarks.environment import OFFLINE_VARIABLES, PEER_REQUIREMENTS, ROOT, create_data_directory, install_peer
from benchmarks.server import start_server
from benchmarks.workloads import Workload

_MAX_RATIO_TO_BEST = 1.5
"""Where each round is a new process, a peer whose median exceeds the best one's by this factor runs no more rounds."""

TIME_LIMIT_FACTOR = 1.25
"""A peer is stopped at this multiple of the best peer's wall time, and its measurement is infinity."""


@dataclass(frozen=True)
class RunOptions:
    """How long to measure.

    Attributes:
        duration: Seconds for each framework in one round of a `cpu_time` workload.
        baseline: The checkout of Gravity that the framework `baseline` runs, with the interpreter in its `.venv`.
    """

    round_count: int = 7
    duration: float = 0.2
    baseline: Path | None = None


@dataclass
class Comparison:
    """A workload's measurements: for each framework, one for each round that it ran."""

    workload: Workload
    measurements: dict[str, list[float]]

    @property
    def best_reference(self) -> str | None:
        references = [framework for framework in self.workload.references if self.measurements.get(framework)]
        return min(references, key=self.get_median, default=None)

    @property
    def ratios(self) -> list[float]:
        """Gravity's measurement divided by the best reference's, in each round that both ran."""
        rounds = zip(self.measurements["gravity"], self.measurements[self.best_reference], strict=False)
        return [measurement / reference for measurement, reference in rounds]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    @property
    def meets_target(self) -> bool:
        return self.ratio <= self.workload.target

    def get_median(self, framework: str) -> float:
        return median(self.measurements[framework])

    def get_time_limit(self, framework: str) -> float | None:
        is_first_round = not self.measurements[framework]
        if is_first_round and framework in self.workload.references and self.best_reference:
            return TIME_LIMIT_FACTOR * self.get_median(self.best_reference)
        return None

    def is_slow_reference(self, framework: str) -> bool:
        if framework not in self.workload.references or framework == self.best_reference:
            return False
        return self.get_median(framework) > _MAX_RATIO_TO_BEST * self.get_median(self.best_reference)


def print_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\x1b[K{text}", end="\r", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _build_worker_command(framework: str, baseline: Path | None) -> list[str | Path]:
    if framework == "baseline":
        return [baseline / ".venv/bin/python", "-m", "benchmarks.worker", "gravity", baseline]
    python = install_peer(framework) if framework in PEER_REQUIREMENTS else sys.executable
    return [python, "-m", "benchmarks.worker", framework.replace("-", "_")]


class WorkerProcess:
    """A `benchmarks.worker` process. Its log is shown only if it fails."""

    def __init__(self, framework: str, baseline: Path | None) -> None:
        command = _build_worker_command(framework, baseline)
        self._framework = framework
        self._log = TemporaryFile("w+")  # noqa: SIM115
        self._start_time = time.time()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=ROOT,
            env=os.environ | OFFLINE_VARIABLES,
        )

    def measure(self, request: dict) -> float:
        print(json.dumps({**request, "process_start_time": self._start_time}), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            raise SystemExit(f"{self._framework} failed on {request['workload']}:\n{self._log.read()[-5000:]}")
        return float(line)

    def close(self) -> None:
        with self._process, self._log:
            self._process.kill()


class Runner:
    """Measures workloads. `cpu_time` workloads share one process for each framework; the others start new ones."""

    def __init__(self, options: RunOptions, server_url: str, data_directory: str) -> None:
        self._options = options
        self._server_url = server_url
        self._data_directory = data_directory
        self._workers: dict[str, WorkerProcess] = {}

    def compare(self, workload: Workload, peers: list[str]) -> Comparison:
        """Measure Gravity and those references that are not excluded by `peers`. The order reverses each round."""
        references = [name for name in workload.references if name in peers or name not in PEER_REQUIREMENTS]
        frameworks = ["gravity", *references]
        if workload.include_bare and "bare" not in frameworks:
            frameworks.append("bare")
        comparison = Comparison(workload, {framework: [] for framework in frameworks})
        round_count = self._options.round_count
        if workload.metric == "startup_time":
            for framework in frameworks:
                self._measure(workload, framework)  # Compiles the bytecode and fills the page cache.
        elif workload.concurrency > 1 and not self._options.baseline:
            round_count = max(1, round_count // 2)  # A peer needs many seconds for one round.
        for round_index in range(round_count):
            print_progress(f"{workload.name}: round {round_index + 1} of {round_count}")
            for framework in frameworks:
                time_limit = comparison.get_time_limit(framework)
                comparison.measurements[framework].append(self._measure(workload, framework, time_limit))
            frameworks.reverse()
            if workload.metric != "cpu_time":
                frameworks = [framework for framework in frameworks if not comparison.is_slow_reference(framework)]
        return comparison

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _measure(self, workload: Workload, framework: str, time_limit: float | None = None) -> float:
        request = {**self._build_request(workload, framework), "time_limit": time_limit}
        if workload.metric != "cpu_time":
            with closing(WorkerProcess(framework, self._options.baseline)) as worker:
                return worker.measure(request)
        if framework not in self._workers:
            self._workers[framework] = WorkerProcess(framework, self._options.baseline)
        return self._workers[framework].measure(request)

    def _build_request(self, workload: Workload, framework: str) -> dict:
        database = Path(self._data_directory, f"{framework}-{workload.name}.db")
        scenario = dict(workload.scenario)
        for name, value in scenario.items():
            if isinstance(value, str):
                scenario[name] = value.format(server=self._server_url, database=database)
        return {
            "workload": workload.name,
            "scenario": scenario,
            "metric": workload.metric,
            "duration": self._options.duration,
            "concurrency": workload.concurrency,
            "model_latency": workload.model_latency,
        }


@contextmanager
def open_runner(options: RunOptions) -> Iterator[Runner]:
    with ExitStack() as stack:
        server_url = stack.enter_context(start_server())
        data_directory = stack.enter_context(create_data_directory())
        yield stack.enter_context(closing(Runner(options, server_url, data_directory)))
