import pytest

from benchmarks import routing
from gravity.testing import FunctionModel, call, evaluate_routing, read_cases
from tests.helpers import skip_unless_ci


@pytest.mark.anyio
async def test_benchmark_counts_routes_and_faulty_replies():
    if not routing.MESSAGES_PATH.exists():
        skip_unless_ci(f"{routing.MESSAGES_PATH} is missing")
    cases = read_cases(routing.MESSAGES_PATH)
    development, test = (routing.select_cases(cases, name, None) for name in ("development", "test"))
    assert (len(development), len(test), len({*development, *test})) == (24, 96, 120)
    team = routing.build_team(FunctionModel(lambda request: call("transfer_to_work")), FunctionModel(lambda _: '"Hi"'))

    report = await evaluate_routing(team, routing.select_cases(cases, "test", 12))

    assert list(routing.count_outcomes(report).values()) == [12, 2, 0, 12, 12, 0, 0]
