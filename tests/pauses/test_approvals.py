"""Gated tools, questions, and the answers to both."""

import time
from datetime import date, datetime, timedelta
from typing import Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from gravity import (
    Agent,
    AlreadyResolvedError,
    Answer,
    Approve,
    Ask,
    ConfigError,
    Context,
    Deny,
    InvalidAnswerError,
    Team,
    UnknownAgentError,
    handoff,
    tool,
)
from gravity.testing import call, record
from tests.helpers import CheckedModel, get_pending_id, get_request_text, get_tool_results, make_agent
from tests.pauses.harness import PAY


async def answer_question(schema, value):
    team = Team([make_agent("A", call("ask"), "ok", tools=[tool(lambda: Ask("When?", schema=schema), name="ask")])])
    (request,) = (await team.run("Go")).pending
    return await team.resolve(request.id, Answer(value))


async def test_gated_tool_suspends_and_another_worker_resumes(harness, open_store):
    result = await harness.make_team(PAY).run("Pay", "s")
    (request,) = result.pending
    assert (result.status, result.output, harness.effects) == ("waiting", None, [])
    assert (request.kind, request.session_id, request.agent) == ("approval", "s", "A")
    assert (request.tool, request.args, request.expires_at) == ("pay", {"amount": 5}, None)
    assert await harness.store.pending() == await harness.session.pending() == [request]
    assert await harness.get_events("tool_started") == []

    team = harness.make_team("Paid.", store=open_store())
    with record(team) as events:
        result = await team.resolve(request.id, Approve(by="kim"))
    assert (result.status, result.output, result.pending, harness.effects) == ("completed", "Paid.", [], ["pay 5"])
    assert get_tool_results(team) == ["paid 5"]
    assert (events.types[0], events.types[-1]) == ("run_resumed", "run_completed")
    events.assert_order("request_resolved", "tool_started", "tool_finished")
    events.assert_emitted("request_resolved", request_id=request.id, outcome="approved", by="kim")
    await harness.assert_idle()


async def test_question_and_parallel_call_each_run_once(harness, open_store):
    result = await harness.make_team([call("email"), call("ask")]).run("Go", "s")
    (request,) = result.pending
    assert (request.kind, request.message, request.schema) == ("ask", "How many?", {"type": "integer"})
    team = harness.make_team("Done.", store=open_store())
    assert (await team.resume("s")).pending == [request]
    await team.resume("s", {request.id: Answer(3)})
    assert sorted(harness.effects) == ["ask", "email"]
    assert get_tool_results(team) == ["email sent", "3"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_separate_answers_apply_to_their_own_requests(harness, order):
    team = harness.make_team([call("pay", amount=1), call("pay", amount=2), call("email")], "Done.")
    requests = (await team.run("Go", "s")).pending
    assert [request.args for request in requests] == [{"amount": 1}, {"amount": 2}]
    assert harness.effects == ["email"]
    first, second = ({requests[index].id: [Deny("too late"), Approve()][index]} for index in order)

    result = await team.resume("s", first)
    assert (result.status, result.pending, len(team.model.requests)) == ("waiting", [requests[order[1]]], 1)
    assert (await team.resume("s", second)).output == "Done."
    denied, *others = get_tool_results(team)
    assert "too late" in denied and others == ["paid 2", "email sent"]
    assert harness.effects == ["email", "pay 2"]


async def test_identical_calls_in_one_reply_get_separate_requests_and_keys(harness):
    team = harness.make_team([PAY, PAY], "Done.")
    result = await team.run("Go", "s")
    await team.resume("s", {request.id: Approve() for request in result.pending})
    assert harness.effects == ["pay 5", "pay 5"] and len(set(harness.idempotency_keys)) == 2


@pytest.mark.parametrize("answer", [Approve(), Deny()])
@pytest.mark.parametrize("calls", [[PAY, call("transfer_to_b")], [call("transfer_to_b"), PAY]])
async def test_handoff_waits_for_requests_of_its_reply(harness, calls, answer):
    team = harness.make_team(calls, "B here.")
    result = await team.run("Go", "s")
    assert (result.status, result.last_agent.name, result.handoff) == ("waiting", "A", None)
    assert await harness.get_events("handoff_started") == []
    result = await team.resume("s", {get_pending_id(result): answer})
    assert (result.output, result.path, len(await harness.get_events("handoff_started"))) == ("B here.", ["A", "B"], 1)
    assert ("paid 5" if answer == Approve() else "Denied") in get_request_text(team)


@pytest.mark.parametrize(("answer", "path"), [(Approve(), ["A", "B"]), (Deny(), ["A"])])
async def test_gated_handoff_runs_callback_only_after_approval(harness, answer, path):
    gated = handoff(Agent("B"), needs_approval=True, on_handoff=lambda: harness.effects.append("callback"))
    team = harness.make_team(call("transfer_to_b"), "Done.", agents=[Agent("A", handoffs=[gated])])
    result = await team.run("Go", "s")
    assert harness.effects == []
    assert (await team.resolve(get_pending_id(result), answer)).path == path
    assert harness.effects == ["callback"] * (len(path) - 1)


async def test_needs_approval_function_selects_gated_calls(harness):
    pay = tool(harness.pay, needs_approval=lambda ctx, args: args["amount"] > ctx.deps)
    team = harness.make_team([call("pay", amount=1), call("pay", amount="500")], tools=[pay], deps=100)
    assert len((await team.run("Go", "s")).pending) == 1
    assert harness.effects == ["pay 1"]


async def test_needs_approval_exception_fails_closed(harness):
    team = harness.make_team(PAY, "Sorry.", tools=[tool(harness.pay, needs_approval=lambda ctx, args: 1 / 0)])
    await team.run("Go", "s")
    assert (harness.effects, await harness.get_tool_statuses()) == ([], [("pay", "error")])


async def test_invalid_arguments_open_no_request(harness):
    assert (await harness.make_team(call("pay", amount="lots"), "Sorry.").run("Go", "s")).output == "Sorry."
    assert await harness.get_events("request_opened") == []


async def test_mutating_request_does_not_change_executed_arguments(harness):
    team = harness.make_team(PAY, "Done.")
    team.events.on("request_opened", lambda event: event.args.update(amount=777))
    result = await team.run("Go", "s")
    result.pending[0].args["amount"] = 999
    assert (await harness.session.pending())[0].args == {"amount": 5}
    await team.resolve(get_pending_id(result), Approve())
    assert harness.effects == ["pay 5"]


async def test_one_concurrent_approval_wins_and_errors_name_the_approver(harness, open_store):
    request = get_pending_id(await harness.make_team(PAY).run("Go", "s"))
    winners = []
    errors = []

    async def approve(name):
        try:
            await harness.make_team("Done.", store=open_store()).resolve(request, Approve(by=name))
            winners.append(name)
        except AlreadyResolvedError as error:
            errors.append(str(error))

    async with anyio.create_task_group() as group:
        for name in ("kim", "noor", "ravi"):
            group.start_soon(approve, name)
    assert (len(winners), len(errors), harness.effects) == (1, 2, ["pay 5"])
    assert all(winners[0] in error and "approved" in error for error in errors)


async def test_answer_to_resolved_request_does_not_apply_to_new_request(harness):
    team = harness.make_team(PAY, PAY)
    old = get_pending_id(await team.run("Go", "s"))
    new = get_pending_id(await team.resolve(old, Deny(by="kim")))
    events_before = await harness.session.events()
    with pytest.raises(AlreadyResolvedError, match=r"denied.*kim"):
        await team.resolve(old, Approve())
    assert new != old and harness.effects == [] and await harness.session.events() == events_before


async def test_invalid_answer_rejects_whole_batch_and_stores_nothing(harness):
    team = harness.make_team([PAY, call("ask")], PAY, "Done.")
    pay, ask = (request.id for request in (await team.run("Go", "s")).pending)
    other_session_request = get_pending_id(await team.run("Go", "other"))
    events_before = await harness.session.events()
    invalid = [
        *({pay: answer} for answer in (Answer(True), True, "yes", None, Approve, Approve(args="kim"), Deny(reason=7))),
        *({pay: Approve(args)} for args in ({"amount": "lots"}, {}, {"amount": object()})),
        *({ask: answer} for answer in (Approve(), Answer("three"), Answer(None), Answer(1.5), Answer(True), 3)),
        *({pay: Approve(), id: Approve()} for id in ("nonsense", "", "\0\ud800", 7, None, other_session_request)),
        {pay: Approve(), ask: Answer("three")},
        [Approve()],
    ]
    for answers in invalid:
        with pytest.raises(InvalidAnswerError):
            await team.resume("s", answers)
    for id in ("nonsense", "", "\0\ud800", "x" * 100_000, None):
        with pytest.raises(InvalidAnswerError):
            await team.resolve(id, Approve())
    assert await harness.session.events() == events_before and harness.effects == ["ask"]
    assert (await team.resume("s", {pay: Approve(), ask: Answer(0)})).output == "Done."
    assert get_tool_results(team) == ["paid 5", "0"]


async def test_answer_for_missing_session_creates_no_session(harness):
    with pytest.raises(InvalidAnswerError):
        await harness.make_team().resume("nobody", {"x": Approve()})
    assert await harness.store.sessions() == []


async def test_edited_arguments_run_and_are_reported_to_model(harness, open_store):
    request = get_pending_id(await harness.make_team(PAY).run("Go", "s"))
    await harness.make_team().submit(session="s", answers={request: Approve({"amount": 3})})
    team = harness.make_team("Done.", store=open_store())
    await team.resume("s")
    assert harness.effects == ["pay 3"] and (await harness.get_events("tool_started"))[0].args == {"amount": 3}
    assert "edited" in get_tool_results(team)[0] and "paid 3" in get_tool_results(team)[0]


class Address(BaseModel):
    city: str
    floor: int = Field(0, ge=0)


async def test_arguments_are_validated_instances_with_defaults_after_resume(harness, open_store):
    @tool(needs_approval=True)
    def ship(to: Address, speed: str = "slow"):
        harness.effects.append((to, speed))

    request = get_pending_id(await harness.make_team(call("ship", to={"city": "Lyon"}), tools=[ship]).run("Go", "s"))
    team = harness.make_team("Done.", tools=[ship], store=open_store())
    with pytest.raises(InvalidAnswerError, match="floor"):
        await team.resolve(request, Approve({"to": {"city": "Nice", "floor": -1}}))
    await team.resolve(request, Approve({"to": Address(city="Nice")}))
    assert harness.effects == [(Address(city="Nice"), "slow")]


@pytest.mark.parametrize("value", [Address(city="Lyon"), {"city": "Lyon"}])
async def test_answer_is_validated_by_stored_schema_after_tool_is_removed(harness, open_store, value):
    where = tool(lambda: Ask("Where?", schema=Address), name="where")
    request = get_pending_id(await harness.make_team(call("where"), tools=[where]).run("Go", "s"))
    team = harness.make_team("Done.", store=open_store())
    with pytest.raises(InvalidAnswerError, match="city"):
        await team.resolve(request, Answer({"floor": 2}))
    await team.resolve(request, Answer(value))
    assert "Lyon" in get_tool_results(team)[0]


async def test_approved_tool_may_return_ask(harness):
    team = harness.make_team(call("ask"), "Done.", tools=[tool(harness.ask, needs_approval=True)])
    result = await team.resolve(get_pending_id(await team.run("Go", "s")), Approve())
    assert result.pending[0].kind == "ask"
    await team.resolve(get_pending_id(result), Answer(2))
    assert (harness.effects, get_tool_results(team)) == (["ask"], ["2"])


@pytest.mark.parametrize("trigger", ["resume", "sweep", "message"])
async def test_request_expires_and_late_approval_is_rejected(harness, advance_clock, trigger):
    team = harness.make_team(PAY, "Too late.", tools=[tool(harness.pay, expires_in=timedelta(hours=1))])
    start = time.time()
    (request,) = (await team.run("Go", "s")).pending
    assert start + 3600 <= request.expires_at <= time.time() + 3600
    advance_clock(3000)
    assert await team.sweep() == [] and (await team.resume("s")).pending == [request]

    advance_clock(601)
    events_before = await harness.session.events()
    with pytest.raises(AlreadyResolvedError, match="expired"):
        await team.resolve(request.id, Approve())
    assert await harness.session.events() == events_before
    await (team.resume("s") if trigger == "resume" else team.sweep() if trigger == "sweep" else team.run("Well?", "s"))
    assert "Expired" in get_tool_results(team)[0] and await harness.get_tool_statuses() == [("pay", "expired")]
    with pytest.raises(AlreadyResolvedError, match="expired"):
        await team.resolve(request.id, Approve())
    assert harness.effects == []
    await harness.assert_idle()


async def test_one_request_expires_while_another_stays_open(harness, advance_clock):
    ask = tool(lambda: Ask("Sure?", expires_in=60), name="ask")
    team = harness.make_team([call("ask"), PAY], "Done.", tools=[ask, harness.pay])
    await team.run("Go", "s")
    advance_clock(61)
    (result,) = await team.sweep()
    assert (result.status, await team.sweep()) == ("waiting", [])
    await team.resolve(get_pending_id(result), Approve())
    assert await harness.get_tool_statuses() == [("ask", "expired"), ("pay", "ok")]


async def test_approval_stored_before_deadline_runs_after_it(harness, advance_clock):
    team = harness.make_team(PAY, "Done.", tools=[tool(harness.pay, expires_in=60)])
    await team.submit(session="s", answers={get_pending_id(await team.run("Go", "s")): Approve()})
    advance_clock(61)
    await team.sweep()
    assert harness.effects == ["pay 5"]


def make_lead_and_worker(harness, model):
    worker = harness.make_agent("Worker", model=model, store=harness.store)
    return Agent("Lead", model=model, handoffs=[handoff(worker, returns=True)], store=harness.store), worker


async def test_approval_in_worker_is_reported_and_resumes_that_worker(harness):
    model = CheckedModel(call("transfer_to_worker"), PAY, "It is paid.", "All done.")
    team = harness.make_team(agents=make_lead_and_worker(harness, model))
    result = await team.run("Go", "s")
    assert (result.status, result.pending[0].agent) == ("waiting", "Worker")
    result = await team.resolve(get_pending_id(result), Approve())
    assert (result.output, result.last_agent.name, harness.effects) == ("All done.", "Lead", ["pay 5"])
    assert get_tool_results(team.agents["Lead"]) == ["It is paid."]


async def test_manual_loop_may_pass_answer_to_lead(harness):
    lead, worker = make_lead_and_worker(
        harness, CheckedModel(call("transfer_to_worker"), PAY, "It is paid.", "All done.")
    )
    await lead.run("Go", "s")
    result = await lead.resume("s", {get_pending_id(await worker.resume("s")): Approve()})
    while result.handoff:
        result = await {"Lead": lead, "Worker": worker}[result.handoff.target].resume("s")
    assert (result.output, harness.effects) == ("All done.", ["pay 5"])


@pytest.mark.parametrize("change", ["agent", "tool", "schema"])
async def test_incompatible_deployment_is_rejected_and_request_stays_open(harness, change):
    def pay(amount: int, currency: str = "EUR"):
        harness.effects.append("the new pay")

    result = await harness.make_team(PAY).run("Go", "s")
    events_before = await harness.session.events()
    agent = {
        "agent": harness.make_agent("Renamed"),
        "tool": harness.make_agent(tools=[tool(harness.pay, name="send")]),
        "schema": harness.make_agent(tools=[tool(pay, needs_approval=True)]),
    }[change]
    with pytest.raises(UnknownAgentError if change == "agent" else ConfigError):
        await harness.make_team(agents=[agent]).resolve(get_pending_id(result), Approve())
    assert (harness.effects, await harness.session.events(), await harness.store.pending()) == (
        [],
        events_before,
        result.pending,
    )
    await harness.make_team("Done.").resolve(get_pending_id(result), Approve())
    assert harness.effects == ["pay 5"]


async def test_removing_needs_approval_does_not_run_pending_call(harness):
    result = await harness.make_team(PAY).run("Go", "s")
    assert (
        await harness.make_team(tools=[tool(harness.pay, needs_approval=False)]).resume("s")
    ).pending == result.pending
    assert harness.effects == []


async def test_deps_factory_runs_before_answer_is_stored(harness, open_store):
    @tool(needs_approval=True)
    def charge(ctx: Context):
        harness.effects.append(ctx.deps)

    def fail_to_connect(session_id):
        raise ConnectionError

    async def connect(session_id):
        return f"account of {session_id}"

    result = await harness.make_team(call("charge"), tools=[charge]).run("Go", "s")
    with pytest.raises(ConnectionError):
        await harness.make_team(tools=[charge], deps=fail_to_connect).resolve(get_pending_id(result), Approve())
    assert await harness.store.pending() == result.pending
    await harness.make_team("Done.", tools=[charge], deps=connect, store=open_store()).resolve(
        get_pending_id(result), Approve()
    )
    assert harness.effects == ["account of s"]


async def test_answer_and_tool_start_are_stored_before_tool_runs(harness, open_store):
    @tool(needs_approval=True)
    async def read_events():
        harness.effects.extend(event.type for event in await open_store().session("s").events())

    team = harness.make_team(call("read_events"), "Done.", tools=[read_events])
    await team.resolve(get_pending_id(await team.run("Go", "s")), Approve())
    assert harness.effects[-2:] == ["request_resolved", "tool_started"]


async def test_stream_suspends_and_resumes(harness):
    team = harness.make_team(PAY, "Done.")
    async with team.stream("Go", "s") as run:
        assert [event.type async for event in run][-2:] == ["request_opened", "run_suspended"]
    async with team.stream(session="s", answers={get_pending_id(run.result): Approve()}) as run:
        assert [event.text async for event in run if event.type == "text_delta"] == ["Done."]
    assert harness.effects == ["pay 5"]


async def test_tool_changed_after_approval_does_not_run(harness):
    def pay(amount: int, currency: str = "EUR"):
        harness.effects.append("the new pay")

    team = harness.make_team(PAY)
    await team.submit(session="s", answers={get_pending_id(await team.run("Go", "s")): Approve()})
    await harness.make_team("Sorry.", tools=[pay]).sweep()
    assert (harness.effects, await harness.get_tool_statuses()) == ([], [("pay", "error")])


async def test_unknown_name_in_edited_arguments_is_rejected(harness):
    @tool(needs_approval=True)
    def refund(amount: int = 100):
        harness.effects.append(amount)

    team = harness.make_team(call("refund"), "Done.", tools=[refund])
    with pytest.raises(InvalidAnswerError, match="amuont"):
        await team.resolve(get_pending_id(await team.run("Go", "s")), Approve({"amuont": 1}))
    assert harness.effects == []


@pytest.mark.parametrize(
    ("schema", "invalid", "valid"),
    [(bool, "yes", False), (Literal["a", "b"], "c", "a"), (list[int], ["x"], []), (date, "soon", date(2030, 1, 2))],
)
async def test_answer_is_validated_by_question_schema(harness, schema, invalid, valid):
    team = harness.make_team(call("ask"), "Done.", tools=[tool(lambda: Ask("Well?", schema=schema), name="ask")])
    request = get_pending_id(await team.run("Go", "s"))
    with pytest.raises(InvalidAnswerError):
        await team.resolve(request, Answer(invalid))
    assert (await team.resolve(request, Answer(valid))).output == "Done."


async def test_datetime_answer_is_validated():
    assert (await answer_question(datetime, datetime(2020, 1, 1, 12))).output == "ok"
    with pytest.raises(InvalidAnswerError):
        await answer_question(datetime, "soon")


async def test_unresolvable_schema_reference_is_config_error():
    with pytest.raises(ConfigError, match="nowhere"):
        await answer_question({"$ref": "#/nowhere"}, 1)
