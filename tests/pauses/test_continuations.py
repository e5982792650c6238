"""A tool that runs again after its question is answered."""

import pytest

from gravity import Agent, Answer, Approve, Ask, Context, Deny, Team, tool
from gravity.testing import ScriptedModel, call
from tests.helpers import get_pending_id, get_tool_results


def make_team(store, *steps, **options):
    def book(ctx: Context, city: str):
        if ctx.continuation is None:
            return Ask("Which day?", schema=int, continuation={"quote": 40})
        if "day" not in ctx.continuation:
            return Ask("Which seat?", continuation={**ctx.continuation, "day": ctx.answer})
        return f"{city}, day {ctx.continuation['day']}, seat {ctx.answer}, ${ctx.continuation['quote']}"

    return Team([Agent("Desk", model=ScriptedModel(steps), tools=[tool(book, **options)])], store=store)


async def test_the_tool_gets_each_answer_with_the_approved_arguments(store):
    result = await make_team(store, call("book", city="Oslo"), needs_approval=True).run("Book.", "s")
    for decision in (Approve({"city": "Bergen"}), Answer(3)):
        result = await make_team(store, needs_approval=True).resolve(get_pending_id(result), decision)
    assert result.pending[0].message == "Which seat?"
    team = make_team(store, "Booked.", needs_approval=True)
    assert (await team.resolve(get_pending_id(result), Answer("2A"))).output == "Booked."
    assert get_tool_results(team.agents["Desk"])[0].endswith("Bergen, day 3, seat 2A, $40")


async def test_a_denied_question_closes_the_call(store):
    team = make_team(store, call("book", city="Oslo"), "No booking.")
    result = await team.resolve(get_pending_id(await team.run("Book.")), Deny())
    events = await result.session.events()
    assert [event.type for event in events].count("tool_started") == 1
    assert [event.status for event in events if event.type == "tool_finished"] == ["denied"]


@pytest.mark.parametrize("is_repeated", [False, True])
async def test_a_question_that_outlives_its_turn_still_continues_its_call(store, is_repeated):
    second_reply = call("book", city="Oslo") if is_repeated else "Hello."
    team = make_team(store, call("book", city="Oslo"), second_reply, "Booked.")
    await team.run("Book.", "s")
    result = await team.run("Hello?", "s", on_pending="keep")
    for value in (3, "2A"):
        result = await team.resolve(get_pending_id(result), Answer(value))
    results = [event.result for event in await result.session.events() if event.type == "tool_finished"]
    assert (result.output, results) == ("Booked.", ["Oslo, day 3, seat 2A, $40"])
