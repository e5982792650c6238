"""A history that is sent again to its session is kept once, or refused with the index of a message."""

import re

import pytest

from gravity import ConfigError, GuardError, Team
from gravity.testing import call
from tests.helpers import gated_pay, get_request_text, lookup, make_agent, reject_forbidden

FIRST_QUESTION = {"role": "user", "content": "I am Ada."}
SECOND_QUESTION = {"role": "user", "content": "Who am I?"}
FIRST_ANSWER = {"role": "assistant", "content": "Hello, customer."}


@pytest.mark.parametrize("first_input", ["I am Ada.", [FIRST_QUESTION]], ids=["text", "import"])
@pytest.mark.parametrize("source", ["client", "client_with_system_message", "session"])
async def test_a_history_that_is_sent_again_is_not_doubled(first_input, source):
    agent = make_agent("Support", call("lookup", key="a"), "Hello, customer.", "Ada.", tools=[lookup])
    team = Team([agent])
    session = (await team.run(first_input)).session
    histories = {
        "client": [FIRST_QUESTION, FIRST_ANSWER],
        "client_with_system_message": [{"role": "system", "content": "Help."}, FIRST_QUESTION, FIRST_ANSWER],
        "session": await session.messages(),
    }
    events = await session.events()
    try:
        await team.run([*histories[source], SECOND_QUESTION], session)
    except ConfigError as error:
        assert re.search(r"[Mm]essage \d", str(error))
        assert await session.events() == events
    else:
        shown = get_request_text(agent)
        assert [shown.count(text) for text in ("I am Ada.", "found-a", "Hello, customer.", "Who am I?")] == [1] * 4


async def test_a_user_may_say_the_same_thing_again():
    agent = make_agent("Support", "Hello, customer.", "I know.")
    await agent.run([FIRST_QUESTION], (await agent.run([FIRST_QUESTION])).session)
    assert get_request_text(agent).count("I am Ada.") == 2


async def test_new_messages_may_be_imported_into_a_session_that_has_some():
    agent = make_agent("Support", "Hi.", "Ada.")
    await agent.run([FIRST_QUESTION, FIRST_ANSWER, SECOND_QUESTION], (await agent.run("Good morning.")).session)
    assert all(text in get_request_text(agent) for text in ("Good morning.", "I am Ada.", "Who am I?"))


REFUSED_QUESTION = {"role": "user", "content": "Something forbidden."}


async def test_a_refused_first_message_is_not_imported_again():
    agent = make_agent("Support", "Hello.", guards=[reject_forbidden])
    team = Team([agent])
    with pytest.raises(GuardError):
        await team.run([REFUSED_QUESTION], "s")
    await team.run([REFUSED_QUESTION, SECOND_QUESTION], "s")
    assert "forbidden" not in get_request_text(agent)


async def test_a_message_that_was_refused_while_a_request_waited_is_not_imported_again():
    agent = make_agent("Support", call("pay", amount=5), "Ada.", tools=[gated_pay], guards=[reject_forbidden])
    team = Team([agent])
    await team.run([FIRST_QUESTION], "s")
    with pytest.raises(GuardError):
        await team.run([FIRST_QUESTION, REFUSED_QUESTION], "s", on_pending="keep")
    await team.run([FIRST_QUESTION, REFUSED_QUESTION, SECOND_QUESTION], "s", on_pending="keep")
    assert "forbidden" not in get_request_text(agent)


async def test_the_messages_that_were_imported_with_a_refused_one_may_be_sent_again():
    agent = make_agent("Support", "Hi.", "Ada.", guards=[reject_forbidden])
    team = Team([agent])
    await team.run("Good day.", "s")
    history = [*await team.store.session("s").messages(), FIRST_QUESTION, FIRST_ANSWER]
    with pytest.raises(GuardError):
        await team.run([*history, REFUSED_QUESTION], "s")
    await team.run([*history, SECOND_QUESTION], "s")
    assert "I am Ada." in get_request_text(agent)


async def test_a_history_with_another_image_is_not_taken_for_the_stored_one():
    def make_photo(data):
        return {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}],
        }

    agent = make_agent("Support", "Hello, customer.", "Ada.")
    session = (await agent.run([make_photo("AAAA")])).session
    try:
        await agent.run([make_photo("BBBB"), FIRST_ANSWER, SECOND_QUESTION], session)
    except ConfigError as error:
        assert "message 0" in str(error)
    else:
        assert "BBBB" in get_request_text(agent)


async def test_each_agents_guards_check_every_trailing_user_message():
    checked = []
    guards = [lambda ctx: checked.append((ctx.agent, ctx.input))]
    receiver = make_agent("B", "Done.", guards=guards)
    entry = make_agent("A", call("transfer_to_b"), guards=guards, handoffs=[receiver])
    roles = {"old": "user", "reply": "assistant", "first": "user", "second": "user"}
    await Team([entry]).run([{"role": role, "content": text} for text, role in roles.items()])
    assert checked == [("A", "first"), ("A", "second"), ("B", "first"), ("B", "second")]
