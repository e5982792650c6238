"""Requests, messages and operators while branches are open."""

import anyio
import pytest

from gravity import (
    END,
    Agent,
    Answer,
    Approve,
    Ask,
    Context,
    Deny,
    Handoff,
    Human,
    ModelError,
    SessionWaitingError,
    Team,
    Wait,
    handoff,
    tool,
)
from gravity.testing import FunctionModel, call
from tests.helpers import call_transfer, get_request_text, get_tool_results, make_agent
from tests.parallel.members import Notes, list_events, make_fan_out, make_fan_out_tool, make_worker, run_by_hand
from tests.rules import check_runs


def make_echo_worker(function):
    """Return an agent that calls `function`, and answers with its result."""

    def reply(request):
        last = request.messages[-1]
        return last["content"] if last["role"] == "tool" else call(function.name)

    return Agent("Worker", tools=[function], model=FunctionModel(reply))


def make_waiting_team(store, payments, *later_replies):
    """Return a team in which branch 0 finishes, and branch 1 waits for approval."""

    @tool(needs_approval=lambda ctx, args: ctx.payload["n"] == 1)
    def pay(ctx: Context):
        payments.append(ctx.payload["n"])
        ctx.update(notes=len(payments))
        return "receipt-77"

    fan_out = make_fan_out_tool(*(Handoff("Worker", {"n": n}) for n in range(2)))
    lead = make_agent("Lead", call("fan_out"), *later_replies, tools=[fan_out])
    worker = make_worker(pay, guards=[lambda ctx: "n" in ctx.payload])
    members = [lead, worker, make_agent("Other", "From Other."), Human("Staff")]
    return Team(members, store=store, state_type=Notes), lead


async def test_each_answer_reaches_the_branch_that_asked_in_any_order_and_after_restarts(open_store):
    def ask(ctx: Context):
        return Ask(f"Value {ctx.payload['n']}?")

    def build_team():
        return Team([make_fan_out("Worker", 3), make_echo_worker(tool(ask))], store=open_store())

    result = await build_team().run("Go", "s")
    request_ids = {request.message: request.id for request in result.pending}
    for n, remaining_count in ((2, 2), (0, 1), (1, 0)):
        result = await build_team().resolve(request_ids[f"Value {n}?"], Answer(f"answer {n}"))
        assert len(result.pending) == remaining_count
    assert result.output == ["answer 0", "answer 1", "answer 2"]
    check_runs(await result.session.events())


async def test_identical_gated_calls_of_siblings_are_decided_separately(store):
    keys = []

    @tool(needs_approval=True)
    def pay(ctx: Context):
        keys.append(ctx.idempotency_key)
        return f"paid {ctx.payload['n']}"

    team = Team([make_fan_out("Worker", 3, max_concurrency=1), make_echo_worker(pay)], store=store)
    result = await team.run("Go", "s")
    assert result.status == "waiting"  # a parked branch does not count toward max_concurrency
    answers = dict(zip([each.id for each in result.pending], [Approve(), Deny("Too much."), Approve()], strict=True))
    first, second, third = (await team.resume("s", answers)).output
    assert (first, third) == ("paid 0", "paid 2") and "Too much." in second
    assert len(set(keys)) == 2


async def test_a_signal_wakes_only_the_branch_that_waits_for_it(store):
    def wait(ctx: Context):
        return Wait(f"signal-{ctx.payload['n']}")

    team = Team([make_fan_out("Worker", 3), make_echo_worker(tool(wait))], store=store)
    await team.send_signal((await team.run("Go", "s")).session, "signal-1", "one")
    await team.sweep()
    assert len((await team.peek("s")).pending) == 2
    await team.send_signal("s", "signal-2", "two")
    await team.send_signal("s", "signal-0", "zero")
    await team.sweep()
    assert (await team.peek("s")).output == ["zero", "one", "two"]


async def test_a_signal_reaches_a_nested_branch_while_another_branch_runs(store):
    woken = anyio.Event()

    def wait():
        return Wait("ready")

    async def block():
        await woken.wait()

    middle = make_agent("Middle", call("fan_out"), "Joined.", tools=[make_fan_out_tool(Handoff("Worker", {"n": 0}))])
    fan_out = make_fan_out_tool(Handoff("Middle"), Handoff("Slow", {"n": 1}))
    lead = make_agent("Lead", call("fan_out"), "Done.", tools=[fan_out])
    team = Team([lead, middle, make_worker(wait), make_worker(block, name="Slow")], store=store)

    @team.events.on("run_suspended")
    async def send_signal(event):
        if (event.agent, event.reason) == ("Middle", "waiting"):
            await team.send_signal("s", "ready")

    team.events.on("parallel_joined", lambda event: woken.set())
    assert (await team.run("Go", "s")).output == "Done."


async def test_a_sweep_expires_the_request_of_a_branch(store, advance_clock):
    pay = tool(lambda: "paid", name="pay", needs_approval=True, expires_in=60)
    team = Team([make_fan_out("Worker", 2), make_worker(pay)], store=store)
    await team.run("Go", "s")
    advance_clock(61)
    [result] = await team.sweep()
    assert result.output == ["0", "1"]
    assert [event.status for event in await list_events(result.session, "tool_finished")] == ["expired"] * 2


async def test_a_message_is_refused_by_default_while_a_branch_waits(store):
    team, _ = make_waiting_team(store, [])
    await team.run("Go", "s")
    with pytest.raises(SessionWaitingError):
        await team.run("Hello?", "s")


@pytest.mark.parametrize("on_pending", ["keep", "cancel"])
async def test_a_message_joins_the_branches_and_keeps_the_finished_answer(store, on_pending):
    payments = []
    team, lead = make_waiting_team(store, payments, "Second.", "Third.")
    [request] = (await team.run("Go", "s")).pending
    result = await team.run("Hello?", "s", on_pending=on_pending)
    assert (result.output, result.last_agent.name) == ("Second.", "Lead")
    assert get_tool_results(lead)[0].startswith('["0",')
    assert (await result.session.state())["notes"] == [1]
    assert len(result.pending) == (on_pending == "keep")
    if on_pending == "keep":
        result = await team.resolve(request.id, Approve())
        assert result.output == "Third." and "receipt-77" in get_request_text(lead)
    assert payments == ([0, 1] if on_pending == "keep" else [0])
    check_runs(await result.session.events())


@pytest.mark.parametrize("target", ["Other", "Staff"])
async def test_an_operator_transfers_a_session_whose_branch_waits(store, target):
    payments = []
    team, _ = make_waiting_team(store, payments)
    await team.run("Go", "s")
    await team.transfer("s", target, by="operator")
    result = await team.resume("s")
    assert result.last_agent.name == target
    assert result.output == ("From Other." if target == "Other" else None)
    assert payments == [0]
    check_runs(await result.session.events())


async def test_cancel_turn_closes_the_requests_of_waiting_branches(store):
    team, lead = make_waiting_team(store, [], "Second.")
    await team.run("Go", "s")
    result = await team.cancel_turn("s")
    assert (result.status, result.pending, await store.pending()) == ("cancelled", [], [])
    assert (await team.run("Again", "s")).output == "Second."
    assert get_tool_results(lead)[0].startswith('["0",')


async def test_a_steering_message_goes_to_the_root_after_the_join(store):
    async def steer():
        await team.submit("Also in French.", "s", on_busy="steer")

    worker = make_agent("Worker", call("steer"), "Worked.", tools=[steer])
    lead = make_agent("Lead", call_transfer("Worker"), "Done.", handoffs=[handoff(worker, parallel=True)])
    team = Team([lead], store=store)
    assert (await team.run("Go", "s")).output == "Done."
    assert "French" in get_request_text(lead) and "French" not in get_request_text(worker)
    assert [event.branch for event in await list_events(store.session("s"), "user_message")] == [None, None]


async def test_a_worker_retries_only_the_branch_that_failed(store, advance_clock):
    calls = []

    def reply(request):
        calls.append(request.messages[0]["content"])
        if calls[-1] == "1" and calls.count("1") == 1:
            raise ModelError("Rate limited.", status=429, retryable=True)
        return calls[-1]

    team = Team([make_fan_out("Worker", 3), make_worker().clone(model=FunctionModel(reply))], store=store)
    await team.submit("Go", "s")
    await team.sweep()
    assert await team.sweep() == []  # the back-off has not ended
    advance_clock(10)
    assert [result.output for result in await team.sweep()] == [["0", "1", "2"]]
    assert sorted(calls) == ["0", "1", "1", "2"]


async def test_a_hand_written_loop_passes_a_waiting_branch_and_delivers_a_note(store):
    notes = []

    @tool(needs_approval=lambda ctx, args: ctx.payload["n"] == 0)
    def pay(ctx: Context):
        notes.append((ctx.payload["n"], ctx.note))

    router, worker = members = [make_fan_out("Worker", 3), make_worker(pay)]
    session = store.session("s")
    result = await router.run("Go", session)
    assert (result.handoff.target, result.handoff.payload) == ("Worker", {"n": 0})
    result = await run_by_hand(members, session, await worker.run("Be careful.", session))
    assert result.status == "waiting" and notes == [(1, None), (2, None)]
    result = await run_by_hand(members, session, await worker.resume(session, {result.pending[0].id: Approve()}))
    assert result.output == ["0", "1", "2"] and notes[-1] == (0, "Be careful.")
    check_runs(await session.events())


async def test_end_in_a_branch_lets_a_siblings_approved_tool_finish():
    started = anyio.Event()

    @tool(needs_approval=lambda ctx, args: ctx.payload["n"] == 0)
    async def work(ctx: Context):
        if ctx.payload["n"] == 1:
            await started.wait()
            return Handoff(END, "Stopped.")
        started.set()
        await anyio.wait_all_tasks_blocked()
        return "paid"

    team = Team([make_fan_out("Worker", 2), make_worker(work)])
    team.events.on("request_opened", lambda event: team.submit(session="s", answers={event.request_id: Approve()}))
    result = await team.run("Go", "s")
    assert result.output == "Stopped."
    assert [event.status for event in await list_events(result.session, "tool_finished")] == ["ok", "ok"]
