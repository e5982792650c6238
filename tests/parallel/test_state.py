"""State in branches: each reads its own, and the join applies the updates in the order of the handoffs."""

from typing import Annotated

import anyio
import pytest
from pydantic import BaseModel, Field

from gravity import END, Agent, Approve, Context, Handoff, Parallel, Router, Team, handoff, tool
from gravity.state import append
from gravity.testing import FunctionModel, call
from tests.helpers import call_transfer, get_tool_results, make_agent
from tests.parallel.members import Notes, make_fan_out, make_fan_out_tool, make_worker


class TwoNotes(BaseModel):
    notes: Annotated[list[int], append, Field(max_length=2)] = []
    latest: int = -1


def add_note(ctx: Context):
    ctx.update(notes=ctx.payload["n"], latest=ctx.payload["n"])


def make_state_reader():
    """Return an agent that answers with the state that it reads."""
    return Agent(
        "Reader",
        instructions=lambda ctx: f"{ctx.state['latest']} {list(ctx.state['notes'])}",
        model=FunctionModel(lambda request: request.messages[0]["content"]),
    )


async def test_the_last_handoff_wins_a_field_without_a_reducer_although_it_ends_first(store):
    second_ended = anyio.Event()

    async def set_latest(ctx: Context):
        if ctx.payload["n"] == 0:
            await second_ended.wait()
        ctx.update(latest=[5, -1][ctx.payload["n"]])  # the second branch sets the value that it already reads

    team = Team([make_fan_out("Worker", 2), make_worker(set_latest)], store=store, state_type=Notes)
    team.events.on("handoff_started", lambda event: event.returned and second_ended.set())
    assert (await (await team.run("Go", "s")).session.state())["latest"] == -1


async def test_an_update_that_no_longer_fits_is_refused_whole_and_the_model_is_told(store):
    fan_out = make_fan_out_tool(*(Handoff("Worker", {"n": n}) for n in range(3)))
    lead = make_agent("Lead", call("fan_out"), "Done.", tools=[fan_out])
    result = await Team([lead, make_worker(add_note)], store=store, state_type=TwoNotes).run("Go", "s")
    assert await result.session.state() == {"notes": [0, 1], "latest": 1}
    [tool_result] = get_tool_results(lead)
    assert '"2"' in tool_result and "'Worker'" in tool_result and "notes" in tool_result


async def test_a_router_is_told_of_a_refused_update_in_its_note_for_that_join_only():
    notes = []

    def decide(ctx):
        notes.append(ctx.note)
        if len(notes) == 3:
            return "Done."
        return Parallel([Handoff("Worker", {"n": n}) for n in range(3 if len(notes) == 1 else 0)])

    await Team([Router("Map", decide), make_worker(add_note)], state_type=TwoNotes).run("Go")
    assert notes[0] is None and "notes" in notes[1] and notes[2] is None


@pytest.mark.parametrize("sender", ["router", "tool"])
async def test_the_update_of_a_handoff_belongs_to_its_branch(store, sender):
    handoffs = [Handoff("Reader", update={"latest": n, "notes": n}) for n in range(3)]
    router = Router("Lead", lambda ctx: Handoff(END, ctx.payload) if ctx.payload else Parallel(handoffs))
    agent = make_agent("Lead", call("fan_out"), "Done.", tools=[make_fan_out_tool(*handoffs)])
    team = Team([router if sender == "router" else agent, make_state_reader()], store=store, state_type=Notes)
    result = await team.run("Go", "s")
    answers = [event.payload for event in await result.session.events() if getattr(event, "returned", False)]
    assert sorted(answers) == ["0 [0]", "1 [1]", "2 [2]"]
    assert await result.session.state() == {"notes": [0, 1, 2], "latest": 2}


async def test_on_handoff_runs_once_for_each_branch_and_updates_that_branch(store):
    class Task(BaseModel):
        n: int

    def on_handoff(ctx, task):
        ctx.update(latest=task.n, notes=task.n)

    declared = handoff(make_state_reader(), parallel=True, payload=Task, on_handoff=on_handoff)
    lead = make_agent("Lead", [call_transfer("Reader", n=n) for n in (1, 2)], "Done.", handoffs=[declared])
    result = await Team([lead], store=store, state_type=Notes).run("Go", "s")
    assert get_tool_results(lead) == ["1 [1]", "2 [2]"]
    assert await result.session.state() == {"notes": [1, 2], "latest": 2}


async def test_a_branch_reads_what_the_tools_of_the_same_reply_updated():
    def prepare(ctx: Context):
        ctx.update(latest=7, notes=7)

    declared = handoff(make_state_reader(), parallel=True)
    lead = make_agent("Lead", [call_transfer("Reader"), call("prepare")], "Done.", tools=[prepare], handoffs=[declared])
    result = await Team([lead], state_type=Notes).run("Go")
    assert get_tool_results(lead)[0] == "7 [7]"
    assert await result.session.state() == {"notes": [7], "latest": 7}


async def test_updates_wait_for_the_join_across_a_restart_and_follow_the_callers_state(open_store):
    gated = tool(add_note, needs_approval=lambda ctx, args: ctx.payload["n"] == 0)

    def build_team():
        return Team([make_fan_out("Worker", 3), make_worker(gated)], store=open_store(), state_type=Notes)

    result = await build_team().run("Go", "s")
    assert await result.session.state() == {"notes": [], "latest": -1}
    result = await build_team().resume("s", {result.pending[0].id: Approve()}, state={"notes": [9]})
    assert await result.session.state() == {"notes": [9, 0, 1, 2], "latest": 2}


async def test_the_state_type_of_a_branchs_agent_holds_at_the_join():
    result = await Team([make_fan_out("Worker", 2), make_worker(add_note, state_type=Notes)]).run("Go")
    assert await result.session.state() == {"notes": [0, 1], "latest": 1}
