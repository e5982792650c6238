"""Gravity's adapter runs each workload and gives the expected answer, and the reports are right. Nothing is timed."""

import asyncio
import copy
import math
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import features, growth, prompt_cache, refusals, report
from benchmarks.conversation import PROVIDER_MODELS
from benchmarks.protocols import ChatCompletions, Messages
from benchmarks.runner import Comparison, RunOptions, open_runner
from benchmarks.server import start_server
from benchmarks.workloads import ENGINE_WORKLOADS, WORKLOADS

LONG_TEXT = "x" * 10_000


@pytest.fixture(scope="module")
def runner():
    with open_runner(RunOptions(round_count=1, duration=0)) as runner:
        yield runner


# litellm takes seconds to load in each process.
@pytest.mark.parametrize(
    "workload", [workload for workload in WORKLOADS if workload.transport != "litellm"], ids=lambda item: item.name
)
def test_workload_runs(runner, workload):
    comparison = runner.compare(copy.replace(workload, concurrency=3), peers=[])
    [measurement] = comparison.measurements["gravity"]
    assert math.isfinite(measurement)


def test_every_feature_runs_through_every_entry_point():
    text = features.build_sections(duration=0, round_count=1)["features"]
    assert all(name in text for name in features.FEATURES)


@pytest.mark.parametrize("case", growth.CASES, ids=lambda case: case.set_up.__name__)
def test_growth_case_runs(case):
    _, peak_memory = asyncio.run(growth.measure_case(case.set_up, 16, repeat_count=1))
    assert peak_memory > 0


def test_memory_sampling_and_calls_in_flight_run():
    assert len(asyncio.run(growth.sample_resident_memory(10))) == 5
    with start_server() as server:
        assert growth.run_in_new_process("In flight", growth.measure_calls_in_flight, server, 5, False) > 0


@pytest.mark.parametrize("provider", PROVIDER_MODELS)
def test_most_input_of_a_long_conversation_repeats_a_cacheable_prefix(provider):
    cache_use = prompt_cache.compute_cache_use(asyncio.run(prompt_cache.record_requests(provider)))
    assert cache_use.request_count == 2 * prompt_cache.TURN_COUNT + 2
    assert 0.75 < cache_use.repeated_size / cache_use.input_size < 1


@pytest.mark.parametrize(
    ("protocol_type", "first_body", "second_body", "repeats_prefix"),
    [
        (ChatCompletions, {"messages": [LONG_TEXT]}, {"messages": [LONG_TEXT, "more"]}, True),
        (ChatCompletions, {"messages": ["short"]}, {"messages": ["short", "more"]}, False),
        (ChatCompletions, {"tools": ["a"], "messages": [LONG_TEXT]}, {"tools": ["b"], "messages": [LONG_TEXT]}, False),
        (Messages, {"messages": [LONG_TEXT]}, {"messages": [LONG_TEXT, "more"]}, False),
        (Messages, {"messages": [LONG_TEXT], "cache_control": {}}, {"messages": [LONG_TEXT, "more"]}, True),
    ],
)
def test_only_a_long_identical_cached_prefix_counts(protocol_type, first_body, second_body, repeats_prefix):
    cache_use = prompt_cache.compute_cache_use([protocol_type(body, "model") for body in (first_body, second_body)])
    assert (cache_use.repeated_size > 0) == repeats_prefix


def test_report_compares_with_the_best_peer_round_by_round(tmp_path, monkeypatch):
    measurements = {
        "gravity": [1, 4, 3],
        "bare": [0.1] * 3,
        "agno": [10, 20, 10],
        "langgraph": [5, 30, 30],
        "pydantic-ai": [math.inf],
    }
    comparisons = [Comparison(ENGINE_WORKLOADS[0], measurements)]
    page = tmp_path / "page.md"
    page.write_text(report.PAGE_PATH.read_text())
    monkeypatch.setattr(report, "PAGE_PATH", page)
    for table_name in report.CHART_PATHS:
        report.publish_sections(report.build_sections(table_name, comparisons), write=True)
    assert page.read_text().count("| agno, 10 ms | 0.200 | 0.100 to 0.300 | 0.1, missed |") == 2
    assert "| stopped " in page.read_text()
    assert "0.20" in ElementTree.fromstring(report.render_chart(comparisons)).itertext()


@pytest.mark.skipif(sys.platform != "linux", reason="the peak of memory is read from /proc")
@pytest.mark.parametrize("name", refusals.CASES)
def test_refusal_case_is_refused(name):
    cost = asyncio.run(refusals.run_case(refusals.CASES[name], 3))
    assert cost.keys() == {"megabytes", "seconds"}
