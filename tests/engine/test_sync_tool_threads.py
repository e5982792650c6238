"""Sync tools that hang do not make the outcome of another call unknown."""

import threading

import pytest

from gravity import tool
from gravity.testing import call
from tests.helpers import WAIT_TIMEOUT, make_agent

HUNG_CALL_COUNT = 520


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


async def get_statuses(result):
    return [event.status for event in await result.session.events() if event.type == "tool_finished"]


async def test_a_call_is_unknown_only_if_its_body_was_entered(release):
    entered = []

    @tool(timeout=2)
    def hang(index: int) -> None:
        entered.append(index)
        release.wait(WAIT_TIMEOUT)

    @tool(timeout=2)
    def pay() -> None:
        entered.append("pay")

    calls = [call("hang", index=index) for index in range(HUNG_CALL_COUNT)]
    statuses = await get_statuses(await make_agent("Crawler", calls, "Done.", tools=[hang]).run("Crawl."))
    assert statuses.count("unknown") == len(entered)
    [status] = await get_statuses(await make_agent("Billing", call("pay"), "Done.", tools=[pay]).run("Pay."))
    assert status != "unknown"
    assert (status == "ok") == ("pay" in entered)
