"""Measures one framework in its own environment: one JSON request a line on stdin, one number a line on stdout.

python -m benchmarks.worker ADAPTER [GRAVITY_CHECKOUT]
"""

import asyncio
import gc
import importlib
import json
import os
import sys
import time
lazy import subprocess
lazy import threading

from benchmarks.conversation import ANSWER, RunConversation, Scenario, Step

_MEASUREMENT_TIMEOUT = 600


def get_resident_memory() -> int:
    """Return this process's resident memory in KiB, after a garbage collection."""
    gc.collect()
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def exit_over_time_limit() -> None:
    print("inf", file=sys.__stdout__, flush=True)
    os._exit(0)


class Benchmark:
    """A scenario that an adapter has built, and the ways to measure it."""

    def __init__(self, scenario: Scenario, run_conversation: RunConversation) -> None:
        self._scenario = scenario
        self._run_conversation = run_conversation

    async def run_checked(self) -> None:
        answer = await self._run_conversation()
        assert answer == ANSWER, f"The answer was {answer!r:.300}"

    async def measure_cpu_time(self, duration: float) -> float:
        """Return milliseconds of CPU time, on all threads, for each conversation that fits in `duration` seconds."""
        await self.run_checked()  # Other frameworks have used the processor's caches since the last round.
        conversation_count = 0
        deadline = time.perf_counter() + duration
        start = time.process_time()
        while conversation_count == 0 or time.perf_counter() < deadline:
            await self.run_checked()
            conversation_count += 1
        return (time.process_time() - start) / conversation_count * 1000

    async def measure_wall_time(self, concurrency: int, model_latency: float, time_limit: float | None) -> float:
        """Return seconds until `concurrency` conversations that start together have ended.

        After `time_limit` seconds the process reports infinity and exits. A saturated event loop runs its own timers
        late, so a thread does that.
        """
        if time_limit is not None:
            threading.Timer(time_limit, exit_over_time_limit).start()
        self._scenario.on_step = lambda step: asyncio.sleep(model_latency)
        start = time.perf_counter()
        await self._run_concurrently(concurrency)
        return time.perf_counter() - start

    async def measure_memory(self, concurrency: int) -> float:
        """Return KiB for each of `concurrency` conversations, once all of them wait in their last model call."""
        barrier = asyncio.Barrier(concurrency)
        initial_memory = get_resident_memory()
        final_memory = initial_memory

        async def wait_for_all(step: Step) -> None:
            nonlocal final_memory
            if step == ANSWER:
                if barrier.n_waiting == concurrency - 1:
                    final_memory = get_resident_memory()
                await barrier.wait()

        self._scenario.on_step = wait_for_all
        await self._run_concurrently(concurrency)
        return (final_memory - initial_memory) / concurrency

    async def measure(self, request: dict) -> float:
        match request["metric"]:
            case "cpu_time":
                return await self.measure_cpu_time(request["duration"])
            case "wall_time":
                return await self.measure_wall_time(
                    request["concurrency"], request["model_latency"], request["time_limit"]
                )
            case "memory":
                return await self.measure_memory(request["concurrency"])
            case "startup_time":  # `build_benchmark` has already had the first answer.
                return time.time() - request["process_start_time"]
            case metric:
                raise ValueError(f"Unknown metric {metric!r}.")

    async def _run_concurrently(self, concurrency: int) -> None:
        await asyncio.gather(*(self.run_checked() for _ in range(concurrency)))


async def build_benchmark(adapter_name: str, scenario: Scenario) -> Benchmark:
    adapter = importlib.import_module(f"benchmarks.adapters.{adapter_name}")
    build = adapter.build_parallel_branches if scenario.branch_count else adapter.build_conversation
    benchmark = Benchmark(scenario, await build(scenario))
    await benchmark.run_checked()
    return benchmark


async def serve_requests(adapter_name: str) -> None:
    sys.stdout = sys.stderr  # Frameworks print.
    benchmarks: dict[str, Benchmark] = {}
    for line in sys.stdin:
        request = json.loads(line)
        workload_name = request["workload"]
        async with asyncio.timeout(_MEASUREMENT_TIMEOUT):
            if workload_name not in benchmarks:
                benchmarks[workload_name] = await build_benchmark(adapter_name, Scenario(**request["scenario"]))
            print(await benchmarks[workload_name].measure(request), file=sys.__stdout__, flush=True)
    os._exit(0)  # Adapters are never closed, and some own threads that would keep the process alive.


if __name__ == "__main__":
    sys.path[:0] = sys.argv[2:]
    asyncio.run(serve_requests(sys.argv[1]))
