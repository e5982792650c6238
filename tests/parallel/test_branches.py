"""Parallel handoffs: what each branch sees, returns and leaves behind."""

from contextvars import ContextVar

import anyio
import pytest

from gravity import END, Approve, Context, Handoff, Limits, ModelError, Parallel, Router, Team, handoff, tool
from gravity.testing import FunctionModel, call, record
from tests.helpers import make_agent
from tests.parallel.members import Notes, make_fan_out, make_worker, run_by_hand
from tests.rules import check_runs


async def test_answers_and_updates_are_in_the_given_order_although_branches_end_in_reverse(store):
    ended = [anyio.Event() for _ in range(4)]
    ended[3].set()

    async def note(ctx: Context):
        n = ctx.payload["n"]
        await ended[n + 1].wait()
        ctx.update(notes=n)
        ended[n].set()
        return list(ctx.state["notes"])

    team = Team([make_fan_out("Worker", 3), make_worker(note)], store=store, state_type=Notes)
    with record(team) as events:
        result = await team.run("Go", "s")
    assert result.output == ["0", "1", "2"]
    assert result.path == ["Map", "Worker", "Worker", "Worker", "Map"]
    assert await result.session.state() == {"notes": [0, 1, 2], "latest": -1}
    assert [event.result for event in events.of("tool_finished")] == ["[2]", "[1]", "[0]"]
    assert len({event.branch for event in events.of("tool_finished")} - {None}) == 3
    check_runs(events)


async def test_declared_parallel_handoffs_give_each_call_its_answer(store):
    workers = [make_agent("A", "from A"), make_agent("B", "from B")]
    transfers = [call("transfer_to_a", reason="one"), call("transfer_to_b", reason="two")]
    lead = make_agent("Lead", transfers, "Done.", handoffs=[handoff(each, parallel=True) for each in workers])
    result = await Team([lead], store=store).run("Go", "s")
    assert (result.output, result.path) == ("Done.", ["Lead", "A", "B", "Lead"])
    assert [message["content"] for message in lead.model.requests[-1].messages[-2:]] == ["from A", "from B"]
    assert "from A" not in str(workers[1].model.requests)


async def test_a_request_parks_only_its_branch_and_is_answered_while_a_sibling_runs(store):
    paid = anyio.Event()

    @tool(needs_approval=lambda ctx, args: ctx.payload["n"] == 0)
    async def pay(ctx: Context):
        if ctx.payload["n"] == 0:
            paid.set()
        await paid.wait()

    team = Team([make_fan_out("Worker", 2), make_worker(pay)], store=store)

    @team.events.on("request_opened")
    async def approve(event):
        await team.submit(session="s", answers={event.request_id: Approve()})

    assert (await team.run("Go", "s")).output == ["0", "1"]


async def test_finished_branches_stay_finished_after_a_model_error(store):
    calls = []

    def reply(request):
        calls.append(request.messages[0]["content"])
        if calls.count("1") == 1 and calls[-1] == "1":
            raise ModelError("down")
        return calls[-1]

    worker = make_worker().clone(model=FunctionModel(reply))
    team = Team([make_fan_out("Worker", 3), worker], store=store)
    with pytest.raises(ModelError):
        await team.run("Go", "s")
    assert (await team.resume("s")).output == ["0", "1", "2"]
    assert sorted(calls) == ["0", "1", "1", "2"]
    check_runs(await store.session("s").events())


@pytest.mark.parametrize("by_hand", [False, True])
async def test_end_in_a_branch_ends_the_turn(store, by_hand):
    async def stop(ctx: Context):
        if ctx.payload["n"]:
            await anyio.sleep_forever()
        return Handoff(END, "stopped")

    members = [make_fan_out("Worker", 2), make_worker(stop)]
    session = store.session("s")
    if by_hand:
        result = await run_by_hand(members, session, await members[0].run("Go", session))
    else:
        result = await Team(members).run("Go", session)
    assert (result.status, result.output) == ("completed", "stopped")
    check_runs(await session.events())


async def test_a_hand_written_loop_runs_nested_branches_in_order_with_the_same_outcome(store):
    def note(ctx: Context):
        ctx.update(notes=ctx.payload["n"])

    def split(ctx):
        if isinstance(ctx.payload, list):
            return "+".join(ctx.payload)
        return Parallel([Handoff("Worker", {"n": ctx.payload["n"] * 10 + n}) for n in range(2)])

    members = [make_fan_out("Split", 2), Router("Split", split), make_worker(note).clone(state_type=Notes)]
    members = [Router(each.name, each.fn, state_type=Notes) if isinstance(each, Router) else each for each in members]
    session = store.session("by hand")
    by_hand = await run_by_hand(members, session, await members[0].run("Go", session))
    by_team = await Team(members, store=store).run("Go", "by team")
    assert by_hand.output == by_team.output == ["0+1", "10+11"]
    assert by_hand.path == by_team.path
    assert await session.state() == await by_team.session.state() == {"notes": [0, 1, 10, 11], "latest": -1}


async def test_cancel_turn_stops_every_branch(store):
    started = []

    async def hang(ctx: Context):
        started.append(ctx.payload["n"])
        if len(started) == 3:
            await team.cancel_turn("s")
        await anyio.sleep_forever()

    team = Team([make_fan_out("Worker", 3), make_worker(hang)], store=store)
    assert (await team.run("Go", "s")).status == "cancelled"
    events = await store.session("s").events()
    assert [event.status for event in events if event.type == "tool_finished"] == ["unknown"] * 3
    check_runs(events)


async def test_an_empty_parallel_gives_an_empty_list():
    team = Team([make_fan_out("Worker", 0), make_worker()], limits=Limits(max_turns=5))
    assert (await team.run("Go")).output == []


async def test_a_branch_inherits_the_callers_context_variables_and_not_a_siblings():
    variable = ContextVar("variable")
    values = []

    async def swap(ctx: Context):
        values.append(variable.get())
        variable.set(ctx.payload["n"])

    variable.set("caller")
    await Team([make_fan_out("Worker", 3, max_concurrency=1), make_worker(swap)]).run("Go")
    assert values == ["caller"] * 3


async def test_the_view_of_an_agent_is_that_of_its_first_unfinished_branch():
    pay = tool(lambda: "paid", name="pay", needs_approval=lambda ctx, args: ctx.payload["n"] > 0)
    team = Team([make_fan_out("Worker", 3), make_worker(pay)])
    await team.run("Go", "s")
    assert (await team.view("s", "Worker")).messages[0]["content"] == "1"
