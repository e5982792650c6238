"""What a channel adds to one call: a tag, and tools."""

import pytest

from gravity import ConfigError, Context, Team, handoff, tool
from gravity.testing import call
from tests.helpers import get_offered_tools, get_request_text, lookup, make_agent


async def test_a_tag_is_stored_with_its_message_also_through_the_mailbox():
    async def send_more(ctx: Context) -> str:
        """Send messages to this running session."""
        await team.submit("steering", ctx.session_id, on_busy="steer", tag="tag-2")
        await team.submit("queued", ctx.session_id, tag="tag-3")
        return "Sent."

    agent = make_agent("A", call("send_more"), "One.", "Two.", tools=[send_more])
    team = Team([agent])
    result = await team.run("Hi", "s", message_id="m1", tag="tag-1")
    await team.sweep()
    await team.run("Hi", "s", message_id="m1", tag="repeat")
    tags = [event.tag for event in await result.session.events() if event.type == "user_message"]
    assert tags == ["tag-1", "tag-2", "tag-3"]
    assert "tag-" not in get_request_text(agent)


async def test_with_tools_extends_a_copy_and_keeps_an_agents_own_tools():
    agent = make_agent("A", "One.", "Two.", tools=[lookup])
    team = Team([Team([agent])])
    added_tools = [tool(lookup, name=name, description="Added.") for name in ("lookup", "find")]
    await team.with_tools(added_tools).clone().run("Hi", "s")
    descriptions = {name: offered["description"] for name, offered in get_offered_tools(agent).items()}
    assert descriptions == {"lookup": "Look something up.", "find": "Added."}
    await team.run("Again", "s")
    assert (list(get_offered_tools(agent)), "One." in get_request_text(agent)) == (["lookup"], True)
    with pytest.raises(ConfigError, match="Tool objects"):
        team.with_tools([print])


@pytest.mark.parametrize("options", [{"returns": True}, {"parallel": True}])
async def test_ctx_says_whether_the_agent_is_internal(options):
    internal_by_agent = {}

    def record_internal(ctx):
        internal_by_agent[ctx.agent] = ctx.internal
        return ""

    delegation = handoff(make_agent("B", "Checked.", instructions=record_internal), **options)
    agent = make_agent("A", call(delegation.name), "Done.", handoffs=[delegation], instructions=record_internal)
    await Team([agent]).run("Hi")
    assert internal_by_agent == {"A": False, "B": True}
