import pytest

from gravity import END, GuardError, Handoff, Router, Team, handoff
from gravity.testing import call
from gravity.transcript import extract_messages, is_customer_facing, read_transcript
from tests.helpers import make_agent


async def read_texts(team, **options):
    return [(message.agent, message.text) for message in await read_transcript(team, "s", **options)]


def make_sales_team(worker):
    delegation = handoff(worker, returns=True)
    return Team([make_agent("Sales", ["One moment.", call(delegation.name)], "It costs 90.", handoffs=[delegation])])


@pytest.mark.parametrize("is_router", [False, True])
async def test_internal_work_is_omitted_live_and_stored(is_router):
    team = make_sales_team(
        Router("Pricing", lambda ctx: "Floor 60.") if is_router else make_agent("Pricing", "Floor 60.")
    )
    streamed_text = ""
    live_messages = []
    async with team.stream("Price?", "s") as stream:
        async for event in stream:
            live_messages += extract_messages(team, event)
            if event.type == "text_delta" and is_customer_facing(team, event):
                streamed_text += event.text
    assert await read_texts(team) == [(None, "Price?"), ("Sales", "One moment."), ("Sales", "It costs 90.")]
    assert live_messages == await read_transcript(team, "s")
    assert streamed_text == "One moment.It costs 90."


async def test_the_payload_of_an_internal_agents_end_is_included():
    team = make_sales_team(Router("Pricing", lambda ctx: Handoff(END, "Sold out.")))
    await team.run("Price?", "s")
    assert (await read_texts(team))[-1] == ("Pricing", "Sold out.")


async def test_a_refused_message_is_omitted_from_then_on():
    def refuse_rudeness(ctx):
        if ctx.input == "Rude":
            raise GuardError

    team = Team([make_agent("A", "Hello.", guards=[refuse_rudeness])])
    with pytest.raises(GuardError):
        await team.run("Rude", "s")
    await team.run("Hi", "s", message_id="m")
    assert await read_texts(team) == [(None, "Hi"), ("A", "Hello.")]
    assert (await read_transcript(team, "s"))[0].id == "m"
    first_message = next(event for event in await team.store.session("s").events() if event.type == "user_message")
    assert await read_texts(team, until=first_message.seq) == [(None, "Rude")]


async def test_imported_messages_have_distinct_ids_and_attachments_have_placeholders():
    team = Team([make_agent("A", "A cat.")])
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    roles_and_contents = [("user", "Hi"), ("assistant", "Hello."), ("user", [image])]
    await team.run([{"role": role, "content": content} for role, content in roles_and_contents], "s")
    assert await read_texts(team) == [(None, "Hi"), ("A", "Hello."), (None, "[image_url]"), ("A", "A cat.")]
    assert len({message.id for message in await read_transcript(team, "s")}) == 4
