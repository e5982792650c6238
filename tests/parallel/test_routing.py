"""What a branch sees, where it may hand on, and what its sender gets back."""

import json

import anyio
import pytest
from pydantic import BaseModel

from gravity import (
    PARENT,
    Agent,
    Approve,
    ConfigError,
    Context,
    GuardError,
    Handoff,
    Human,
    OutcomeUnknownError,
    Parallel,
    Router,
    Team,
    UnknownAgentError,
    handoff,
    history,
    tool,
)
from gravity.patterns import supervisor
from gravity.testing import FunctionModel, call
from tests.helpers import (
    call_transfer,
    dump_messages,
    gated_pay,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
    reject_card_numbers,
    reject_forbidden,
)
from tests.parallel.members import list_events, make_fan_out, make_fan_out_tool, make_worker
from tests.rules import check_runs


def make_lead(*handoffs):
    return make_agent("Lead", call("fan_out"), "Done.", "Done again.", tools=[make_fan_out_tool(*handoffs)])


async def test_a_branch_sees_its_sender_through_its_filter_and_nothing_of_its_siblings(open_store):
    texts = {}

    def reply(request):
        texts[request.agent] = dump_messages(request)
        if request.agent == "Lead":
            steps = [call("lookup", key="lead"), call("fan_out"), "Done."]
            return steps[sum(message["role"] == "tool" for message in request.messages)]
        if request.messages[-1]["role"] == "tool":
            return f"answer-of-{request.agent}"
        return call("lookup", key=request.agent) if request.agent == "Fast" else call("pay", amount=1)

    def build_team():
        fan_out = make_fan_out_tool(
            Handoff("Fast", "task-fast"),
            Handoff("Open", "task-open"),
            Handoff("Narrow", "task-narrow", history=history.none),
        )
        workers = [Agent(name, tools=[lookup, gated_pay]) for name in ("Fast", "Open", "Narrow")]
        return Team([Agent("Lead", tools=[lookup, fan_out]), *workers], model=FunctionModel(reply), store=open_store())

    result = await build_team().run("user-text", "s")
    await build_team().resume("s", {request.id: Approve() for request in result.pending})
    markers = ["user-text", "found-lead", "found-Fast", "answer-of-Fast", "task-fast", "task-open", "task-narrow"]
    visible = {agent: [marker for marker in markers if marker in text] for agent, text in texts.items()}
    assert visible["Open"] == ["user-text", "found-lead", "task-open"]
    assert visible["Narrow"] == ["task-narrow"]
    assert visible["Lead"] == ["user-text", "found-lead", "answer-of-Fast"]


async def test_a_declared_handoff_does_not_show_its_task_to_a_sibling():
    workers = [make_agent("A", "from A"), make_agent("B", "from B")]
    lead = make_agent("Lead", [call_transfer("A", reason="task-a"), call_transfer("B", reason="task-b")], "Done.")
    await supervisor(lead, workers, parallel=True).run("Go")
    assert [("task-a" in text, "task-b" in text) for text in map(get_request_text, workers)] == [
        (True, False),
        (False, True),
    ]


async def test_the_workers_of_a_parallel_supervisor_run_at_the_same_time(store):
    started = {"A": anyio.Event(), "B": anyio.Event()}

    async def reply(request):
        started[request.agent].set()
        for event in started.values():
            await event.wait()
        return f"from {request.agent}"

    lead = make_agent("Lead", [call_transfer("B"), call_transfer("A")], "Done.")
    workers = [Agent(name, model=FunctionModel(reply)) for name in started]
    result = await supervisor(lead, workers, parallel=True, store=store).run("Go", "s")
    assert get_tool_results(lead) == ["from B", "from A"]
    assert [message["content"] for message in await result.session.messages() if message["content"]][-1] == "Done."


async def test_typed_output_comes_back_as_data():
    class Score(BaseModel):
        points: int

    worker = Agent("Worker", output=Score, model=FunctionModel(lambda request: '{"points": 3}'))
    assert (await Team([make_fan_out("Worker", 2), worker]).run("Go")).output == [{"points": 3}] * 2


async def test_a_branch_hands_on_delegates_and_returns_with_parent(store):
    helper = make_agent("Helper", "helped")
    last = make_agent("Last", call("finish"), tools=[tool(lambda: Handoff(PARENT, {"ok": True}), name="finish")])
    first = make_agent(
        "First", call_transfer("Helper"), call_transfer("Last"), handoffs=[handoff(helper, returns=True), last]
    )
    chained = make_agent("Chained", "draft", then=make_agent("Editor", "edited"))
    lead = make_lead(Handoff("First"), Handoff("Chained"))
    result = await Team([lead, first, chained], store=store).run("Go", "s")
    assert json.loads(get_tool_results(lead)[0]) == [{"ok": True}, "edited"]
    assert result.path == ["Lead", "First", "Helper", "First", "Last", "Chained", "Editor", "Lead"]
    check_runs(await result.session.events())


@pytest.mark.parametrize("order", ["PSPT", "SPTP", "PTPS"])
async def test_a_reply_mixes_parallel_handoffs_with_a_sequential_one_and_a_tool(order):
    steps = {"P": call_transfer("P"), "S": call_transfer("S"), "T": call("lookup", key="T")}
    handoffs = [handoff(make_agent("P", "P", "P"), parallel=True), handoff(make_agent("S", "S"), returns=True)]
    lead = make_agent("Lead", [steps[letter] for letter in order], "Done.", tools=[lookup], handoffs=handoffs)
    result = await Team([lead]).run("Go")
    assert "".join(text[-1] for text in get_tool_results(lead)) == order
    check_runs(await result.session.events())


@pytest.mark.parametrize("order", [("P", "Other"), ("Other", "P")])
async def test_the_first_of_a_parallel_and_a_plain_handoff_wins(order):
    handoffs = [handoff(make_agent("P", "from P"), parallel=True), make_agent("Other", "from Other")]
    lead = make_agent("Lead", list(map(call_transfer, order)), "Done.", handoffs=handoffs)
    result = await Team([lead]).run("Go")
    assert result.path == (["Lead", "P", "Lead"] if order[0] == "P" else ["Lead", "Other"])


async def test_an_empty_parallel_gives_a_model_an_empty_list():
    lead = make_lead()
    await Team([lead]).run("Go")
    assert get_tool_results(lead) == ["[]"]


@pytest.mark.parametrize("target", ["Nobody", "Staff"])
async def test_a_bad_target_starts_no_branch(target):
    handoffs = [Handoff("Worker", {"n": 0}), Handoff(target)]
    members = [make_worker(), Human("Staff")]
    lead = make_lead(*handoffs)
    result = await Team([lead, *members]).run("Go")
    assert result.path == ["Lead"] and target in get_tool_results(lead)[0]
    team = Team([Router("Map", lambda ctx: Parallel(handoffs)), *members])
    with pytest.raises(UnknownAgentError if target == "Nobody" else ConfigError, match=target):
        await team.run("Go", "s")
    assert await list_events(team.store.session("s"), "handoff_started") == []


async def test_a_branch_cannot_hand_on_to_a_human():
    worker = make_agent("Worker", call_transfer("Staff"), "I will do it.", handoffs=[Human("Staff")])
    result = await Team([make_fan_out("Worker", 1), worker]).run("Go")
    assert (result.output, result.pending) == (["I will do it."], [])


@pytest.mark.parametrize("handoffs", ["Worker", None, ["Worker"], [Handoff(PARENT)]])
def test_parallel_refuses_what_is_no_list_of_handoffs_to_members(handoffs):
    with pytest.raises(ConfigError, match="Parallel"):
        Parallel(handoffs)


async def test_a_guard_that_refuses_a_payload_ends_the_turn_and_stops_the_siblings(store):
    async def hang():
        await anyio.sleep_forever()

    lead = make_lead(Handoff("Slow", {"n": 0}), Handoff("Guarded", "forbidden"))
    guarded = make_agent("Guarded", guards=[reject_forbidden])
    team = Team([lead, make_worker(hang, name="Slow"), guarded], store=store)
    with pytest.raises(GuardError):
        await team.run("Go", "s")
    assert (await team.peek("s")).status == "failed" and guarded.model.requests == []
    assert (await team.run("Again", "s")).output == "Done."
    check_runs(await store.session("s").events())


async def test_a_message_that_a_branch_refuses_is_withdrawn_from_the_root(store):
    lead = make_lead(Handoff("Guarded"), Handoff("Guarded"))
    team = Team([lead, make_agent("Guarded", guards=[reject_card_numbers])], store=store)
    with pytest.raises(GuardError):
        await team.run("My card is 4242.", "s")
    await team.run("Sorry.", "s")
    assert "4242" not in get_request_text(lead)


async def test_a_siblings_unknown_outcome_neither_blocks_an_identical_call_nor_shares_its_key():
    keys = []

    def send(ctx: Context):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise OutcomeUnknownError("The connection dropped.")

    await Team([make_fan_out("Worker", 3, max_concurrency=1), make_worker(send)]).run("Go")
    assert len(set(keys)) == len(keys) == 3


async def test_a_later_branch_cannot_repeat_a_call_of_a_joined_branch_whose_outcome_is_unknown():
    attempts = []

    def send():
        attempts.append(None)
        raise OutcomeUnknownError("The connection dropped.")

    fan_out = make_fan_out_tool(Handoff("Worker", {"n": 0}))
    lead = make_agent("Lead", call("fan_out"), call("fan_out"), "Done.", tools=[fan_out])
    assert (await Team([lead, make_worker(send)]).run("Go")).output == "Done."
    assert len(attempts) == 1


async def test_siblings_that_retry_after_a_new_message_take_one_earlier_key_each():
    keys = []
    both_retried = anyio.Event()

    async def send(ctx: Context):
        keys.append(ctx.idempotency_key)
        if len(keys) <= 2:
            raise OutcomeUnknownError("The connection dropped.")
        if len(keys) == 4:
            both_retried.set()
        await both_retried.wait()

    team = Team([make_fan_out("Worker", 2), make_worker(send)])
    await team.run("Go", "s")
    await team.run("Try again.", "s")
    assert len(set(keys)) == 2 and sorted(keys[2:]) == sorted(keys[:2])
