import pytest

from gravity import END, AlreadyResolvedError, Human, MessageConflictError, Team
from tests.helpers import get_pending_id, make_agent


@pytest.fixture
async def held_session():
    team = Team([make_agent("A", "Hello."), Human("Manager")])
    await team.run("Hi", "s")
    return team, get_pending_id(await team.transfer("s", "Manager", by="first"))


async def test_a_repeated_reply_is_stored_once_even_after_the_person_has_left(held_session):
    team, request_id = held_session
    first = await team.say("s", "On it.", by="first", message_id="m", request_id=request_id)
    await team.transfer("s", END, by="second")
    repeat = await team.say("s", "On it.", by="first", message_id="m", request_id=request_id)
    with pytest.raises(MessageConflictError):
        await team.say("s", "Other text.", by="first", message_id="m")
    assert (first.duplicate, repeat.duplicate) == (False, True)
    assert [event.content for event in await first.session.events() if event.type == "agent_message"] == ["On it."]


async def test_a_command_for_an_earlier_takeover_is_refused(held_session):
    team, request_id = held_session
    await team.transfer("s", END, by="second", request_id=request_id)
    takeover = await team.transfer("s", "Manager", by="second")
    with pytest.raises(AlreadyResolvedError, match="second"):
        await team.transfer("s", END, by="first", request_id=request_id)
    with pytest.raises(AlreadyResolvedError, match="second"):
        await team.say("s", "Late.", by="first", request_id=request_id)
    assert await takeover.session.pending() == takeover.pending
