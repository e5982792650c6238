import pytest

from gravity import Agent, ModelError, Team, tool
from gravity.testing import FunctionModel, call
from tests.helpers import get_request_text, make_agent, raise_error

LOCATION = f"helpers.py:{raise_error.__code__.co_firstlineno + 2}"


async def test_a_failed_run_stores_where_its_model_raised():
    team = Team([Agent("A", model=FunctionModel(raise_error))])
    with pytest.raises(ModelError):
        await team.run("Hi", "s")
    assert (await team.store.session("s").events())[-1].location == LOCATION


async def test_a_failed_call_stores_where_its_tool_raised_and_the_model_is_not_shown_it():
    agent = make_agent("A", call("fail"), "Sorry.", tools=[tool(name="fail")(lambda: raise_error())])
    events = await (await agent.run("Hi")).session.events()
    assert [event.location for event in events if event.type == "tool_finished"] == [LOCATION]
    assert "helpers.py" not in get_request_text(agent)
