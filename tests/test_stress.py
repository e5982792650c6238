"""A few seconds of the stress run on each durable store, and proof that its audit can fail."""

import asyncio
import sys

import pytest

from benchmarks.stress.audit import GAUGE_TOLERANCES, RunRecord, audit_store, find_resource_growth
from benchmarks.stress.load import StressRun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The run reads /proc.")


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_nothing_is_lost_or_repeated_under_faults(location):
    record = asyncio.run(StressRun(location, duration=3, latency=0.1).run(concurrency=30))
    assert record.problems + asyncio.run(audit_store(location, record)) == []
    assert record.counts["workers killed"] and record.counts["refund: ok"]

    first_turn, *_ = next(iter(record.turns.values()))
    record.effects["refund", first_turn.order] += ["key", "key"]
    first_turn.streamed_events.append([1, 0.0])
    record.turns["never stored"] = [first_turn]
    problems = "\n".join(asyncio.run(audit_store(location, record)))
    for expected in ("refund was repeated", "message is not stored", "decision is not stored", "event is not stored"):
        assert expected in problems


def test_a_gauge_that_grows_is_reported():
    gauges = dict.fromkeys(GAUGE_TOLERANCES, 100)
    samples = [gauges | {"sockets": 100 + 5 * index} for index in range(100)]
    record = RunRecord(initial_gauges=gauges, gauge_samples=samples, final_gauges=gauges)
    assert find_resource_growth(record) == ["The worker's sockets grew."]
