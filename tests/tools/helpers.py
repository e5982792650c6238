"""Helpers for the tests of tools."""

from gravity import tool
from gravity.testing import call
from tests.helpers import get_offered_tools, get_tool_results, make_agent


async def call_tool(fn, arguments="{}"):
    """Let a model call `fn` with the JSON text `arguments`, and return the text of the result."""
    agent = make_agent("A", call("run", arguments), "Done.", tools=[tool(fn, name="run")])
    await agent.run("Go")
    return get_tool_results(agent)[0]


async def get_definition(fn):
    """Return the definition of `fn` that a model receives."""
    agent = make_agent("A", "Done.", tools=[tool(fn, name="run")])
    await agent.run("Go")
    return get_offered_tools(agent)["run"]
