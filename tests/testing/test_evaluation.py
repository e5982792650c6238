import operator
import socket
from decimal import Decimal
from typing import Annotated

import anyio
import pytest
from pydantic import BaseModel

from gravity import (
    Agent,
    Answer,
    Approve,
    Ask,
    ConfigError,
    Context,
    GuardError,
    Handoff,
    Human,
    Middleware,
    ModelError,
    Parallel,
    Price,
    Reply,
    Router,
    SQLiteStore,
    Team,
    handoff,
    tool,
)
from gravity.a2a import RemoteAgent
from gravity.testing import FunctionModel, ScriptedModel, call, evaluate_routing

pytestmark = pytest.mark.anyio

USAGE = {"input_tokens": 1000, "output_tokens": 0, "cached_tokens": None}


def route_by_last_word(request):
    if request.agent != "Triage":
        return Reply("Hello.", usage=USAGE)
    word = request.messages[-1]["content"].split()[-1]
    if word == "outage":
        raise ModelError("The model is down.")
    return Reply(calls=[call(f"transfer_to_{word}")], usage=USAGE)


def make_team(**options):
    triage = Agent("Triage", handoffs=[Agent("Billing"), Agent("Tech"), Human("Staff")])
    return Team([triage], **{"model": FunctionModel(route_by_last_word)} | options)


def get_tool_results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


async def read_journals(store):
    return {info.id: await store.read(info.id, 0, None) for info in await store.sessions()}


async def test_report_counts_every_run():
    team = make_team(prices={"function": Price(input=1, output=1)})
    cases = [("billing", "Billing"), ("tech", team.agents["Billing"]), ("staff", "Staff"), ("outage", "Tech")]
    progress = []

    report = await evaluate_routing(team, cases, repeats=2, on_progress=lambda *counts: progress.append(counts))

    assert report.accuracy == 0.5
    assert report.confusion == {
        ("Billing", "Billing"): 2,
        ("Billing", "Tech"): 2,
        ("Staff", "Staff"): 2,
        ("Tech", None): 2,
    }
    misrouted, _, failed, _ = report.failures
    assert (misrouted.message, misrouted.source, misrouted.path) == ("tech", "case 2", ("Triage", "Tech"))
    assert isinstance(failed.error, ModelError)
    assert (report.usage.requests, report.usage.cost) == (10, Decimal("0.01"))
    assert progress == [(count, 8) for count in range(9)]
    assert await team.store.sessions() == []


async def test_usage_includes_the_calls_of_a_failed_run():
    model = ScriptedModel([call("transfer_to_billing"), ModelError("The model is down.")])
    report = await evaluate_routing(make_team(model=model), [("Hi", "Billing")])
    assert (report.accuracy, report.usage.requests) == (0, 1)


async def test_concurrency_bounds_the_runs_in_progress():
    counts = [0]
    is_full = anyio.Event()

    async def reply(request):
        counts.append(counts[-1] + 1)
        if counts[-1] == 3:
            is_full.set()
        await is_full.wait()
        counts.append(counts[-1] - 1)
        return "Hello."

    await evaluate_routing(Agent("Desk", model=FunctionModel(reply)), [("Hi", "Desk")] * 10, concurrency=3)
    assert max(counts) == 3


async def test_only_handoff_tools_run():
    effects = []

    @tool(needs_approval=True)
    def refund(order: str) -> str:
        effects.append("refund")

    def unannotated():
        effects.append("unannotated")
        return Handoff("Tech")

    async def annotated(ctx: Context) -> Handoff | None:
        effects.append(ctx.deps)
        return Handoff("Billing")

    to_tech = handoff("Tech", on_handoff=lambda: effects.append("on_handoff"), needs_approval=True)
    model = ScriptedModel(
        [[call("refund", order="1"), call("unannotated")], call("annotated"), call("transfer_to_tech"), "Hello."]
    )
    triage = Agent("Triage", tools=[refund, unannotated, annotated, tool(refund, name="hidden", when=False)])
    nested = Team([Agent("Billing", handoffs=[to_tech]), Agent("Tech")], model=model)
    team = Team([triage, nested], model=model, deps="production")
    for emitter in (team.events, nested.events, triage.events):
        emitter.on("*", effects.append)

    report = await evaluate_routing(team, [("Hi", "Tech")], deps="test")

    assert (report.accuracy, effects) == (1, ["test"])
    assert get_tool_results(model.requests[1]) == ["Done.", "Done."]
    assert model.requests[0].tools == (await team.view("new", "Triage")).tools


async def test_handoff_function_that_needs_approval_does_not_run():
    effects = []

    @handoff(needs_approval=True, on_handoff=lambda: effects.append("on_handoff"))
    def escalate():
        effects.append("escalate")
        return Handoff("Tech")

    model = ScriptedModel([call("escalate"), "Hello."] * 3)
    team = Team([Agent("Triage", handoffs=[escalate]), Agent("Tech")], model=model)
    result = await team.run("Hi", "s")
    await team.resolve(result.pending[0].id, Approve())
    effects.clear()

    assert (await evaluate_routing(team, team.store)).confusion == {("Tech", "Tech"): 1}
    [failure] = (await evaluate_routing(team, [("Hi", "Triage")])).failures
    assert "'escalate' needs approval" in str(failure.error)
    assert effects == []


async def test_remote_agent_is_not_called():
    with socket.socket() as reserved:  # bound but not listening, so a call would fail
        reserved.bind(("127.0.0.1", 0))
        remote = RemoteAgent("Billing", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        triage = Agent("Triage", model=ScriptedModel([call("transfer_to_billing")]), handoffs=[remote])
        [result] = (await evaluate_routing(triage, [("Hi", "Billing")])).results
    assert (result.actual, result.output) == ("Billing", "Done.")


async def test_guards_and_routers_run():
    worker = Agent("Worker", model=FunctionModel(lambda request: "Done."))
    fan_out = Router("Fan", lambda ctx: "Joined." if ctx.payload else Parallel([Handoff(worker)] * 2))
    entry = Agent("Entry", model=worker.model, guards=[lambda ctx: ctx.input != "spam"], then=fan_out)

    report = await evaluate_routing(Team([entry, worker]), [("Hi", "Fan"), ("spam", "Fan")])

    assert report.confusion == {("Fan", "Fan"): 1, ("Fan", None): 1}
    assert isinstance(report.failures[0].error, GuardError)


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([("Hi", "Tech"), ("Hi", "Biling")], {}, "case 2 expects 'Biling'.*Did you mean 'Billing'"),
        ([("Hi", "Tech"), (7, "Tech")], {}, "case 2 has an invalid message"),
        (["Hi"], {}, "case 1 must be a pair"),
        ("cases.csv", {}, "read_cases"),
        ([], {}, "nothing to evaluate"),
        ([("Hi", "Tech")], {"repeats": 0}, "repeats"),
        ([("Hi", "Tech")], {"concurrency": 0}, "concurrency"),
    ],
)
async def test_bad_input_is_refused_before_any_model_call(cases, options, message):
    model = ScriptedModel([])
    with pytest.raises(ConfigError, match=message):
        await evaluate_routing(make_team(model=model), cases, **options)
    assert model.requests == []


async def test_strict_script_fails_the_evaluation():
    model = ScriptedModel([call("transfer_to_sales")], strict=True)
    with pytest.raises(AssertionError, match="transfer_to_sales"):
        await evaluate_routing(make_team(model=model), [("Hi", "Tech")])


async def test_replay_sends_the_original_requests_and_changes_nothing(tmp_path):
    effects = []

    def look_up(ctx: Context, order: str) -> str:
        effects.append(order)
        ctx.update(order=order)
        return f"Order {order} is paid."

    @tool(needs_approval=True)
    def refund() -> str:
        effects.append("refund")
        return "Refunded."

    def ask_size() -> Ask:
        return Ask("Which size?")

    def describe_session(ctx):
        return f"{ctx.deps} {dict(ctx.state)}"

    billing = Agent("Billing", instructions=describe_session, tools=[refund, ask_size])
    triage = Agent("Triage", instructions=describe_session, tools=[look_up], handoffs=[billing])
    steps = [call("look_up", order="1"), call("transfer_to_billing"), "Paid.", call("refund"), call("ask_size"), "Ok."]
    async with SQLiteStore(tmp_path / "sessions.db") as store:
        team = Team([triage], model=ScriptedModel(steps), store=store, deps=lambda session_id: session_id)
        await team.run("Is it paid?", "s", state={"tier": "gold"})
        result = await team.run("Refund it.", "s")
        result = await team.resolve(result.pending[0].id, Approve())
        await team.resolve(result.pending[0].id, Answer("Large"))
        journals = await read_journals(store)
        replay_model = ScriptedModel(steps)

        report = await evaluate_routing(team.clone(model=replay_model), store, concurrency=1)

        assert await read_journals(store) == journals
    assert (report.confusion, report.usage.requests) == ({("Billing", "Billing"): 2}, 6)
    assert [each.messages for each in replay_model.requests] == [each.messages for each in team.model.requests]
    assert effects == ["1", "refund"]


async def test_replay_matches_results_by_arguments():
    def look_up(order: str) -> str:
        return f"Order {order}"

    def make_calls(*orders):
        return ScriptedModel([*(call("look_up", order=order) for order in orders), "Done."])

    team = Team([Agent("Desk", tools=[look_up])], model=make_calls("1", "2"))
    await team.run("Hi", "s")
    model = make_calls("2", "3", "2", "4")

    await evaluate_routing(team.clone(model=model), team.store)

    assert get_tool_results(model.requests[-1]) == ["Order 2", "Order 1", "Order 2", "Done."]


async def test_replay_finds_a_changed_route():
    team = make_team()
    await team.run("billing", "s")
    changed = team.clone(model=ScriptedModel([call("transfer_to_tech"), "Hello."]))
    [failure] = (await evaluate_routing(changed, [team.store.session("s")])).failures
    assert (failure.expected, failure.actual, failure.source) == ("Billing", "Tech", "session 's', event 2")


async def test_replay_skips_turns_that_routing_did_not_decide():
    team = make_team()
    await team.run("staff", "held")
    await team.run("Anyone there?", "held")
    await team.transfer("held", "Tech", by="operator")
    with pytest.raises(ModelError):
        await team.run("outage", "failed")
    await team.run("billing", "failed")

    report = await evaluate_routing(team, team.store)

    assert report.confusion == {("Staff", "Staff"): 1, ("Billing", "Billing"): 1}


async def test_replayed_handoff_does_not_show_what_its_filter_hid():
    def escalate():
        return Handoff("Tech", history=lambda exchanges: [])

    model = ScriptedModel([call("escalate"), "Hello."] * 2)
    team = Team([Agent("Triage", tools=[escalate]), Agent("Tech")], model=model)
    await team.run("A secret", "s")

    assert (await evaluate_routing(team, team.store)).accuracy == 1
    assert "A secret" not in str(model.requests[-1].messages)


async def test_replay_applies_a_routers_update_once():
    class State(BaseModel):
        tier: str = ""
        count: Annotated[int, operator.add] = 0

    def route(ctx):
        ctx.update(count=1)
        return Handoff(f"{ctx.state['tier']}{ctx.state['count']}")

    members = [Router("Entry", route), *(Agent(f"gold{count}") for count in (1, 2, 3))]
    team = Team(members, model=FunctionModel(lambda request: "Hello."), state_type=State, sticky=False)
    await team.run("One", "s", state={"tier": "gold"})
    await team.run("Two", "s")

    assert (await evaluate_routing(team, team.store)).confusion == {("gold1", "gold1"): 1, ("gold2", "gold2"): 1}


async def test_replay_skips_withdrawn_turns():
    team = make_team(sticky=False)
    session = team.store.session("s")
    for message in ("billing", "tech", "tech"):
        await team.run(message, session)
    await session.rewind([event.seq for event in await session.events() if event.type == "user_message"][1])
    await team.run("billing", session)

    report = await evaluate_routing(team, team.store)

    assert (report.confusion, report.usage.requests) == ({("Billing", "Billing"): 2}, 4)


async def test_middleware_sees_only_the_calls_that_run():
    names = []

    class RecordNames(Middleware):
        async def wrap_tool_call(self, ctx, call, call_next):
            names.append(call.name)
            return await call_next(call)

    def look_up(order: str) -> str:
        raise AssertionError("The tool ran.")

    model = ScriptedModel([call("look_up", order="1"), call("transfer_to_billing"), "Hello."])
    triage = Agent("Triage", tools=[look_up], handoffs=[Agent("Billing")])
    team = Team([triage], model=ScriptedModel([]), middleware=[RecordNames()], redact=str.upper)

    report = await evaluate_routing(team.clone(model=model), [("Hi", "Billing")])

    assert (report.accuracy, names) == (1, ["transfer_to_billing"])
    assert model.requests[0].messages[-1]["content"] == "HI"
    assert get_tool_results(model.requests[1]) == ["DONE."]


async def test_replay_restores_imported_messages():
    function = {"name": "look_up", "arguments": '{"order": "1"}'}
    messages = [
        {"role": "user", "content": "Is it paid?"},
        {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Paid."},
        {"role": "user", "content": "Thanks."},
    ]
    model = ScriptedModel(["Hello."] * 2)
    team = Team([Agent("Desk")], model=model)
    await team.run(messages, "s")

    assert (await evaluate_routing(team, team.store)).accuracy == 1
    assert model.requests[1].messages == model.requests[0].messages
