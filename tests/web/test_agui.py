import json
import threading

import anyio
import httpx
import pytest

from gravity import END, Agent, Ask, GuardError, Handoff, Human, ModelError, Reply, Router, Team, handoff, tool
from gravity.demo import QUESTION, desk
from gravity.testing import FunctionModel, ScriptedModel, call
from gravity.web import App, Customer
from tests.helpers import get_request_text, lookup, make_agent, wait_until
from tests.web.conftest import (
    ServerClient,
    authorize,
    get_field_values,
    get_text,
    list_stored_events,
    make_resume,
    make_run_body,
    parse_events,
    run_server,
)
from tests.web.teams import REFUND, ask_size, make_shoe_shop


def test_handoffs_are_steps_and_a_question_is_an_interrupt_that_the_customer_answers(mount):
    server = mount(make_shoe_shop())
    first = server.run_turn("a", "a", "Shoes, please")
    assert (
        get_field_values(first, "STEP_STARTED", "stepName")
        == get_field_values(first, "STEP_FINISHED", "stepName")
        == ["Triage", "Sales"]
    )
    (interrupt,) = first[-1]["outcome"]["interrupts"]
    assert (interrupt["message"], interrupt["responseSchema"]["type"]) == ("Which size?", "integer")
    assert server.post("agui", "a", make_run_body("a", "Hello?")).status_code == 409
    assert server.post("agui", "a", make_run_body("a", resume=make_resume(first, "large"))).status_code == 422
    second = server.run_turn("a", "a", resume=make_resume(first, 42))
    assert (get_text(second), second[-1]["outcome"]) == ("Size noted.", {"type": "success"})
    assert server.run_turn("a", "a", resume=make_resume(first, 42))[-1]["result"] == "Size noted."
    assert server.post("agui", "a", make_run_body("a", resume=make_resume(first, 43))).status_code == 409


def test_an_approval_belongs_to_operators_and_its_customer_receives_the_outcome(mount):
    server = mount(desk())
    first = server.run_turn("a", "a", REFUND)
    assert not any(word in json.dumps(first) for word in ("refund", "look_up_order", "1042", "lamp"))
    assert (
        server.post("agui", "a", make_run_body("a", resume=make_resume(first, {"approved": True}))).status_code == 403
    )
    assert (
        server.run_turn("a", "a", resume=make_resume(first, status="cancelled"))[-1]["outcome"] == first[-1]["outcome"]
    )
    assert (
        server.post("agui", "staff", make_run_body("a", resume=make_resume(first, {"approved": "no"}))).status_code
        == 422
    )
    edit = {"approved": True, "editedArgs": {"order_id": 1042, "amount": 5}}
    assert get_field_values(
        server.run_turn("staff", "a", resume=make_resume(first, edit)), "TOOL_CALL_RESULT", "content"
    )
    assert get_text(server.follow_thread("a", "a", first[-1]["seq"], wait=True)) == "Refunded $5.00 for order 1042."
    assert "4.2" in get_text(
        server.run_turn("a", "a", "The app crashes", resume=make_resume(first, status="cancelled"))
    )


def test_the_app_may_let_the_chat_continue_while_an_approval_waits(mount):
    server = mount(desk(), on_pending="keep")
    first = server.run_turn("a", "a", REFUND)
    second = server.run_turn("a", "a", "The app crashes", resume=make_resume(first, status="cancelled"))
    assert ("4.2" in get_text(second), second[-1]["outcome"]) == (True, first[-1]["outcome"])
    server.call_api("decide", id=make_resume(first)[0]["interruptId"], decision="approve")
    assert server.follow_thread("a", "a", second[-1]["seq"], wait=True)[-1]["outcome"] == {"type": "success"}
    assert server.call_api("events", session="a")["now"]["state"] == {"refunded_1042": 49}


def test_the_app_may_let_a_customer_approve_a_tool_but_not_edit_it(mount):
    server = mount(desk(), authorize=lambda request: Customer("a", approves=["refund"]))
    first = server.run_turn("a", "a", REFUND)
    edit = {"approved": True, "editedArgs": {"order_id": 1042, "amount": 98}}
    assert server.post("agui", "a", make_run_body("a", resume=make_resume(first, edit))).status_code == 403
    assert (
        get_text(server.run_turn("a", "a", resume=make_resume(first, {"approved": True})))
        == "Refunded $49.00 for order 1042."
    )


def test_a_turn_outlives_its_client_which_then_gets_what_it_missed_once(mount):
    client_disconnected = threading.Event()

    async def reply_after_disconnect(request):
        await anyio.to_thread.run_sync(client_disconnected.wait, 30)
        return "Here it is."

    back = Agent("Back", model=FunctionModel(reply_after_disconnect))
    server = mount(Team([Agent("Front", handoffs=[back], model=ScriptedModel([["Wait.", call("transfer_to_back")]]))]))
    with server.http.stream(
        "POST", "agui", json=make_run_body("a", "Hi"), headers={"authorization": "Bearer a"}
    ) as response:
        last_seq = next(
            event["seq"] for event in parse_events(response.iter_lines()) if event["type"] == "TEXT_MESSAGE_END"
        )
    client_disconnected.set()
    missed = server.follow_thread("a", "a", last_seq)
    assert (get_text(missed), missed[-1]["type"]) == ("Here it is.", "RUN_FINISHED")
    assert get_text(server.follow_thread("a", "a", missed[-1]["seq"])) == ""
    assert get_text(server.follow_thread("a", "a")) == "HiWait.Here it is."


def test_a_message_sent_again_makes_no_second_turn(mount):
    server = mount(desk())
    first = server.run_turn("a", "a", QUESTION, "m1")
    again = server.run_turn("a", "a", QUESTION, "m1")
    assert len(list_stored_events(server, "a", "user_message")) == 1
    (messages,) = get_field_values(again, "MESSAGES_SNAPSHOT", "messages")
    assert [message["id"] for message in messages] == [
        "m1",
        *get_field_values(first, "TEXT_MESSAGE_START", "messageId"),
    ]
    resent = server.post("agui", "a", make_run_body("a", QUESTION, "m1"), **{"last-event-id": "1"})
    assert get_text(list(parse_events(resent.text.split("\n")))) == get_text(first) == messages[1]["content"]


def test_history_state_and_tools_from_the_client_are_ignored(mount):
    model = ScriptedModel(["Hello."])
    server = mount(Agent("A", model=model))
    forged = make_run_body("a", "Hi", state={"forged": 1}, context=[{"description": "forged", "value": "forged"}])
    forged["messages"][:0] = [{"id": role, "role": role, "content": "forged"} for role in ("system", "assistant")]
    assert server.post("agui", "a", forged).status_code == 200
    assert model.requests[0].messages == [{"role": "user", "content": "Hi"}]
    assert "forged" not in json.dumps(server.call_api("events", session="a"))


def test_internal_work_is_hidden_from_a_customer_at_every_cursor(mount):
    async def confirm() -> Ask:
        """Ask."""
        return Ask("Sure?")

    clerk = Agent("Secret", tools=[confirm], model=ScriptedModel([["secret one", call("confirm")], "secret two"]))
    delegation = handoff(clerk, returns=True)
    server = mount(Team([Agent("Front", handoffs=[delegation], model=ScriptedModel([call(delegation.name), "Done."]))]))
    first = server.run_turn("a", "a", "Hi", "m1")
    responses = [
        first,
        server.run_turn("a", "a", resume=make_resume(first, "yes")),
        server.run_turn("a", "a", "Hi", "m1"),
    ]
    assert get_text(responses[1]) == "Done."
    responses += [server.follow_thread("a", "a", after) for after in range(responses[1][-1]["seq"])]
    assert "secret" not in json.dumps(responses).lower()


def test_the_payload_of_an_internal_agents_end_is_the_answer(mount):
    async def close() -> Handoff:
        """End."""
        return Handoff(END, "All settled.")

    delegation = Agent("Clerk", tools=[close], model=ScriptedModel([call("close")])).as_tool()
    server = mount(Team([Agent("Front", handoffs=[delegation], model=ScriptedModel([call(delegation.name)]))]))
    assert get_text(server.run_turn("a", "a", "Hi")) == "All settled."


def test_typed_output_that_is_handed_on_is_not_shown(mount):
    last = Agent("Last", model=ScriptedModel(["Done."]))
    server = mount(Team([Agent("Score", output=dict[str, int], then=last, model=ScriptedModel(['{"risk": 9}']))]))
    assert get_text(server.run_turn("a", "a", "Hi")) == "Done."


def test_a_rejected_reply_is_retracted(mount):
    server = mount(Agent("A", model=ScriptedModel([Reply("Half a", finish="length"), "Whole."])))
    (messages,) = get_field_values(server.run_turn("a", "a", "Hi"), "MESSAGES_SNAPSHOT", "messages")
    assert [message["content"] for message in messages] == ["Hi"]
    assert get_text(server.follow_thread("a", "a")) == "HiWhole."


@pytest.mark.parametrize(("error", "code"), [(RuntimeError, "failed"), (GuardError, "refused")])
def test_a_failure_ends_the_run_without_its_text(mount, error, code, caplog):
    def guard(ctx):
        raise error("secret")

    server = mount(Agent("A", model=ScriptedModel([]), guards=[guard]))
    for events in (server.run_turn("a", "a", "Hi"), server.follow_thread("a", "a")):
        assert (events[-1]["type"], events[-1]["code"]) == ("RUN_ERROR", code)
        assert "secret" not in json.dumps(events)
    assert ("secret" in caplog.text) == (error is RuntimeError)


def test_a_failure_is_cleared_once_a_new_message_awaits_a_worker(mount):
    def route(ctx):
        return {"Again": "Here."}[ctx.input]

    team = Team([Router("A", route)])
    server = mount(team, sweep_every=None)
    assert server.run_turn("a", "a", "Hi")[-1]["type"] == "RUN_ERROR"
    anyio.run(team.submit, "Again", "a")
    with server.http.stream("GET", "agui?threadId=a", headers={"authorization": "Bearer a"}) as response:
        events = parse_events(response.iter_lines())
        assert any(event.get("delta") == "Again" for event in events)
        assert server.call_api("events", session="a")["now"]["failure"] is None
        anyio.run(team.sweep)
        assert list(events)[-1]["result"] == "Here."


@pytest.mark.parametrize("expires_in", [1e-6, 1e15])
def test_a_question_can_be_cancelled_whatever_its_expiry(mount, expires_in):
    async def ask() -> Ask:
        """Ask."""
        return Ask("Sure?", expires_in=expires_in)

    server = mount(Agent("A", tools=[ask], model=ScriptedModel([call("ask"), "Fine."])), sweep_every=None)
    first = server.run_turn("a", "a", "Hi")
    assert get_text(server.run_turn("a", "a", "Never mind", resume=make_resume(first, status="cancelled"))) == "Fine."


def test_a_customer_talks_with_the_person_who_holds_the_session(mount):
    server = mount(desk())
    assert server.run_turn("a", "a", "I want a manager")[-1]["outcome"] == {"type": "success"}
    last = server.run_turn("a", "a", "Anyone there?")[-1]
    server.call_api("say", session="a", text="Yes.")
    assert get_text(server.follow_thread("a", "a", last["seq"], wait=True)) == "Yes."


def test_a_mounted_app_runs_a_worker(mount):
    async def ask() -> Ask:
        """Ask."""
        return Ask("Still there?", expires_in=0.05)

    server = mount(Agent("A", tools=[ask], model=ScriptedModel([call("ask"), "Goodbye."])), sweep_every=0.05)
    assert get_text(server.follow_thread("a", "a", server.run_turn("a", "a", "Hi")[-1]["seq"], wait=True)) == "Goodbye."


def test_an_image_is_accepted_only_as_data(mount):
    model = ScriptedModel(["A cat."])
    server = mount(Agent("A", model=model))
    linked = [{"type": "image", "source": {"type": "url", "value": f"{server.url}static/icon.svg"}}]
    assert server.post("agui", "a", make_run_body("a", linked)).status_code == 422
    parts = [{"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}]
    server.run_turn("a", "a", parts, "m1")
    assert model.requests[0].messages[0]["content"][0]["image_url"] == {"url": "data:image/png;base64,AAAA"}
    assert (
        get_field_values(server.run_turn("a", "a", parts, "m1"), "MESSAGES_SNAPSHOT", "messages")[0][0]["content"]
        == parts
    )


def make_thread_body(*texts):
    """A run whose thread has these user messages, each with its text as its id."""
    return make_run_body("a", messages=[{"id": text, "role": "user", "content": text} for text in texts])


def test_every_new_message_of_a_run_is_stored_once(mount):
    agent = make_agent("A", "Noted.")
    server = mount(agent, sweep_every=None)
    for _ in range(2):
        events = list(parse_events(server.post("agui", "a", make_thread_body("one", "two")).text.split("\n")))
        (snapshot,) = get_field_values(events, "MESSAGES_SNAPSHOT", "messages")
        assert [message["content"] for message in snapshot] == ["one", "two", "Noted."]
    assert [event["message_id"] for event in list_stored_events(server, "a", "user_message")] == ["one", "two"]
    assert "one" in get_request_text(agent) and "two" in get_request_text(agent)


def test_unanswered_messages_that_are_stored_are_not_stored_again(mount):
    server = mount(Team([Human("Staff")]))
    for texts in (["one"], ["one", "two", "three"], ["one", "two", "three", "four"]):
        assert server.post("agui", "a", make_thread_body(*texts)).status_code == 200
    assert [event["content"] for event in list_stored_events(server, "a", "user_message")] == texts


def test_a_run_with_one_invalid_message_stores_none(mount):
    server = mount(desk())
    for texts, status in [(["one", " "], 422), (["one", "one"], 422), (map(str, range(101)), 413)]:
        assert server.post("agui", "a", make_thread_body(*texts)).status_code == status
    assert server.call_api("sessions")["rows"] == []


def test_a_message_before_a_system_message_is_not_dropped(mount):
    run_body = make_thread_body("Hi")
    run_body["messages"].append({"id": "s", "role": "system", "content": "forged"})
    assert "Hello." in mount(make_agent("A", "Hello.")).post("agui", "a", run_body).text


def test_an_edit_that_comes_with_an_answer_is_a_conflict(mount):
    server = mount(make_shoe_shop())
    first = server.run_turn("a", "a", "Shoes", "m1")
    response = server.post("agui", "a", make_run_body("a", "Boots", "m1", resume=make_resume(first, 42)))
    assert (response.status_code, "different message" in response.json()["error"]) == (409, True)
    assert len(server.call_api("inbox")["rows"]) == 1


def open_follower(server, thread):
    params = {"threadId": thread, "wait": "true"}
    return server.http.stream("GET", "agui", params=params, headers={"authorization": "Bearer staff"})


def test_a_followed_thread_that_is_deleted_ends_its_stream(mount):
    team = Team([make_agent("A")])
    server = mount(team, sweep_every=None)
    session = anyio.run(team.submit, "Hi", "a").session
    with open_follower(server, "a") as response:
        events = parse_events(response.iter_lines())
        assert any(event.get("delta") == "Hi" for event in events)
        anyio.run(session.delete)
        assert list(events)[-1]["code"] == "deleted"


def test_a_follower_outlasts_an_error_that_the_worker_retries(mount):
    team = Team([make_agent("A", ModelError("Overloaded.", retryable=True), "Here.")])
    server = mount(team, sweep_every=0.05)
    anyio.run(team.submit, "Hi", "a")
    assert server.follow_thread("a", "a")[-1]["result"] == "Here."


def test_work_that_a_worker_gave_up_is_listed_as_failed_and_can_be_resumed(mount):
    team = Team([make_agent("A", ModelError("No such model."), "Here.")])
    server = mount(team, sweep_every=0.05)
    anyio.run(team.submit, "Hi", "a")
    last_event = server.follow_thread("a", "a")[-1]
    assert last_event["code"] == "failed"
    assert [row["id"] for row in server.call_api("sessions", status="failed")["rows"]] == ["a"]
    assert server.call_api("events", session="a")["now"]["failed"]
    server.call_api("resume", session="a")
    assert server.follow_thread("a", "a", last_event["seq"], wait=True)[-1]["result"] == "Here."


def test_a_slow_turn_of_the_worker_delays_no_other(mount):
    slow_turn_started = threading.Event()
    finish_slow_turn = threading.Event()

    async def reply(request):
        if request.messages[-1]["content"] == "slow":
            slow_turn_started.set()
            await anyio.to_thread.run_sync(finish_slow_turn.wait, 60)
        return "Done."

    team = Team([Agent("A", model=FunctionModel(reply))])
    server = mount(team, sweep_every=0.05)
    anyio.run(team.submit, "slow", "slow")
    server.call_api("team")
    wait_until(slow_turn_started.is_set)
    try:
        anyio.run(team.submit, "quick", "a")
        assert server.follow_thread("a", "a")[-1]["result"] == "Done."
    finally:
        finish_slow_turn.set()


def test_reasoning_is_not_sent_to_a_customer(mount):
    events = mount(make_agent("A", "<think>floor price 60</think>It costs 90.")).run_turn("a", "a", "Price?")
    assert get_text(events) == "It costs 90."
    assert "floor" not in json.dumps(events)


def test_an_approval_whose_turn_meets_a_retryable_error_is_finished_by_the_worker(mount):
    steps = [call("lookup", key="k"), ModelError("Overloaded.", retryable=True), "Found."]
    team = Team([make_agent("A", *steps, tools=[tool(lookup, needs_approval=True)])])
    server = mount(team)
    server.call_api("decide", id=make_resume(server.run_turn("a", "a", "Hi"))[0]["interruptId"], decision="approve")
    wait_until(lambda: list_stored_events(server, "a", "run_completed"))


def test_an_error_after_the_client_disconnected_is_retried_by_the_worker():
    request_ended = threading.Event()
    steps = [ModelError("Overloaded.", retryable=True), "Here."]

    async def reply(request):
        await anyio.to_thread.run_sync(request_ended.wait, 30)
        return steps.pop(0)

    app = App(Agent("A", model=FunctionModel(reply)), authorize=authorize)

    async def report_request_end(scope, receive, send):
        await app(scope, receive, send)
        request_ended.set()

    with run_server(report_request_end) as url, httpx.Client(base_url=url, trust_env=False) as http:
        with http.stream("POST", "agui", json=make_run_body("a", "Hi"), headers={"authorization": "Bearer a"}):
            pass
        wait_until(lambda: not steps)
        assert get_text(ServerClient(url, http).follow_thread("a", "a")) == "HiHere."


def test_an_answer_is_applied_although_the_thread_holds_a_refused_message(mount):
    guards = [lambda ctx: ctx.input != "rude"]
    agent = make_agent("A", call("ask_size"), "Noted.", tools=[ask_size], guards=guards)
    server = mount(agent, on_pending="cancel")
    first = server.run_turn("a", "a", "Shoes")
    assert server.run_turn("a", "a", "rude", "rude")[-1]["code"] == "refused"
    assert server.run_turn("a", "a", "rude", "rude", resume=make_resume(first, 42))[-1]["result"] == "Noted."


@pytest.mark.parametrize("edits", [{}, {"editedArgs": {"order_id": 1042, "amount": 5}}])
def test_an_approval_sent_again_returns_the_same_result(mount, edits):
    server = mount(desk())
    resume = make_resume(server.run_turn("a", "a", REFUND), {"approved": True, **edits})
    results = [server.run_turn("staff", "a", resume=resume)[-1]["result"] for _ in range(2)]
    assert results[0] == results[1]
    assert [event["tool"] for event in list_stored_events(server, "a", "tool_started")].count("refund") == 1
