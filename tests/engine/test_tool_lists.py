"""Tools that change while the application runs."""

import pytest

from gravity import Agent, ConfigError, Team, ToolList, tool
from gravity.testing import ScriptedModel, call
from tests.helpers import get_offered_tools, get_tool_results, make_agent


def make_tool(name, result="done"):
    return tool(lambda: result, name=name)


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_clone_in_a_team_follows_its_list_from_the_next_model_call(is_nested):
    def sign_in() -> str:
        tools.replace([make_tool("pay"), make_tool("transfer_to_other", "shadowed")])
        return "signed in"

    tools = ToolList([tool(sign_in)])
    model = ScriptedModel([call("sign_in"), call("pay"), call("transfer_to_other")])
    agent = Agent("Desk", tools=[tools] if is_nested else tools, handoffs=["Other"]).clone(model=model)
    assert (await Team([agent, make_agent("Other", "Hello.")]).run("Pay.")).output == "Hello."
    assert sorted(get_offered_tools(agent, 0)) == ["sign_in", "transfer_to_other"]
    assert sorted(get_offered_tools(agent, 1)) == ["pay", "transfer_to_other"]
    assert get_tool_results(agent) == ["signed in", "done"]


def test_a_name_that_is_used_twice_at_the_start_is_refused():
    with pytest.raises(ConfigError, match="two tools named 'pay'"):
        Agent("Desk", tools=[make_tool("pay"), ToolList([make_tool("pay")])])
