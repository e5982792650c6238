"""What a receiver sees: the brief, filters, windows and summaries."""

from dataclasses import replace

import pytest

from gravity import Approve, Exchange, Handoff, LimitError, Limits, ModelError, Router, Team, handoff, history, tool
from gravity.testing import FunctionModel, call
from tests.helpers import (
    IMAGE_PART,
    CheckedModel,
    call_transfer,
    dump_messages,
    gated_pay,
    get_request_text,
    get_tool_results,
    lookup,
    make_agent,
    make_echo_model,
    raise_error,
)

TWO_VISITS = Limits(max_visits=2)


def find_visible(agent, *words, index=-1):
    """Return those of `words` that occur in the agent's request."""
    return [word for word in words if word in get_request_text(agent, index)]


def make_user_messages(text):
    return [{"role": "user", "content": text}]


async def test_receiver_gets_tool_results_and_brief_but_no_transfer_call(make_conversation):
    b = make_agent("B", "ok", instructions="b-rules")
    steps = ["one moment", call("lookup", key="x")], call_transfer("B", reason="late-parcel")
    await make_conversation(make_agent("Front Desk", *steps, instructions="a-rules", tools=[lookup], handoffs=[b])).run(
        "question"
    )
    messages = b.model.requests[0].messages
    assert [message["role"] for message in messages] == ["system", "user"]
    assert messages[0]["content"] == "b-rules"
    expected = ["question", "one moment", "found-x", "late-parcel", "Front Desk"]
    assert find_visible(b, *expected, "a-rules", "transfer_to") == expected


async def test_receiver_cannot_call_senders_tools(make_conversation):
    executed = []
    secret = tool(lambda: executed.append(1), name="secret", description="Secret.")
    b = make_agent("B", call("secret"), "ok", tools=[lookup])
    await make_conversation(make_agent("A", call("secret"), call_transfer("B"), tools=[secret], handoffs=[b])).run("hi")
    assert executed == [1]
    assert "lookup" in get_tool_results(b)[0]


@pytest.mark.parametrize("n", range(6))
async def test_last_n_keeps_whole_exchanges(make_conversation, n):
    b = make_agent("B", "ok", tools=[lookup])
    steps = call("lookup", key="1"), call("lookup", key="2"), ["parting-words", call_transfer("B", reason="the-reason")]
    await make_conversation(
        make_agent("A", *steps, tools=[lookup], handoffs=[handoff(b, history=history.last(n))])
    ).run("question")
    exchanges = ["question", "found-1", "found-2", "parting-words"]
    assert find_visible(b, *exchanges) == (exchanges[-n:] if n else [])
    assert "the-reason" not in get_request_text(b)


async def test_without_tools_removes_calls_and_results(make_conversation):
    b = make_agent("B", "ok")
    steps = ["checking", call("lookup", key="1")], [call("lookup", key="2"), call_transfer("B")]
    await make_conversation(
        make_agent("A", *steps, tools=[lookup], handoffs=[handoff(b, history=history.without_tools)])
    ).run("question")
    assert find_visible(b, "question", "checking", "found", "lookup") == ["question", "checking"]


async def test_filtered_history_stays_hidden_from_receivers_and_visible_to_sender(make_conversation):
    filter_calls = []
    c = make_agent("C", "c1", call_transfer("A"), handoffs=["A"])
    b = make_agent("B", "b1", call_transfer("C"), handoffs=[c])
    hide = handoff(b, history=lambda items: filter_calls.append(1) or [])
    a = make_agent("A", call("lookup", key="pin"), call_transfer("B"), "back", tools=[lookup], handoffs=[hide])
    conversation = make_conversation(a)
    for text in ("card-4242", "second", "third"):
        result = await conversation.run(text)
    assert (result.output, filter_calls) == ("back", [1])
    for request in b.model.requests + c.model.requests:
        assert "card-4242" not in dump_messages(request) and "found-pin" not in dump_messages(request)
    assert find_visible(c, "b1", "second", "third") == ["b1", "second", "third"]
    assert len(find_visible(a, "card-4242", "found-pin", "b1", "c1", "third")) == 5
    assert "card-4242" in str(await conversation.session.messages())


async def test_filter_still_applies_when_agent_is_run_directly(store):
    b = make_agent("B", "b1", "b2")
    a = make_agent("A", call_transfer("B"), handoffs=[handoff(b, history=history.none)])
    await Team([a]).run("card-4242", store.session("s"))
    await b.run("direct", store.session("s"))
    assert find_visible(b, "card-4242", "b1", "direct") == ["b1", "direct"]


async def test_later_filter_keeps_receivers_own_exchanges(make_conversation):
    b = make_agent("B", ["b-words", call_transfer("A")], "done", handoffs=["A"])
    a = make_agent(
        "A", call_transfer("B"), "a-private", call_transfer("B"), handoffs=[handoff(b, history=history.none)]
    )
    conversation = make_conversation(a)
    await conversation.run("first", limits=TWO_VISITS)
    await conversation.run("second")
    assert find_visible(b, "first", "b-words", "a-private", "second") == ["b-words"]


async def test_earlier_payload_is_filtered_with_history(make_conversation):
    c = make_agent("C", "ok")
    b = make_agent("B", call_transfer("C"), handoffs=[handoff(c, history=history.none)])
    await make_conversation(make_agent("A", call_transfer("B", reason="card-4242"), handoffs=[b])).run("hi")
    assert "card-4242" not in get_request_text(c)


async def test_filter_may_redact_and_add_exchanges(make_conversation):
    def redact(items):
        def redact_exchange(item):
            calls = tuple(replace(each, result="[result]") for each in item.calls)
            return replace(item, content=item.content.replace("4242", "****"), calls=calls)

        return [Exchange("user", content="preface"), *map(redact_exchange, items)]

    c = make_agent("C", "ok")
    b = make_agent("B", "b1", call_transfer("C"), handoffs=[c])
    a = make_agent(
        "A", call("lookup", key="pin"), call_transfer("B"), tools=[lookup], handoffs=[handoff(b, history=redact)]
    )
    conversation = make_conversation(a)
    await conversation.run("card 4242")
    await conversation.run("more")
    for agent in b, c:
        expected = ["preface", "card ****", "[result]"]
        assert find_visible(agent, *expected, "4242", "found-pin", "transfer_to_b") == expected
        assert get_request_text(agent).index("preface") < get_request_text(agent).index("card ****")


@pytest.mark.parametrize(
    ("history_filter", "visible"), [(list, True), (history.without_tools, False), (history.none, False)]
)
async def test_late_result_is_filtered_like_its_call(make_conversation, history_filter, visible):
    b = make_agent("B", "ok")
    gated = tool(lookup, needs_approval=True)
    conversation = make_conversation(
        make_agent(
            "A",
            [call_transfer("B"), call("lookup", key="x")],
            tools=[gated],
            handoffs=[handoff(b, history=history_filter)],
        )
    )
    waiting = await conversation.run("hi")
    assert (await conversation.resume({waiting.pending[0].id: Approve()})).output == "ok"
    assert ("found-x" in get_request_text(b)) is visible


async def test_invalid_filter_result_prevents_handoff(make_conversation):
    b = make_agent("B")
    a = make_agent("A", call_transfer("B"), "still me", handoffs=[handoff(b, history=lambda items: None)])
    assert (await make_conversation(a).run("hi")).path == ["A"]


async def test_filters_apply_to_then_and_router_handoffs(make_conversation):
    c = make_agent("C", "ok")
    b = make_agent("B", "draft", then=Handoff(c, history=history.last(1)))
    conversation = make_conversation(Router("R", lambda ctx: Handoff("B", history=history.last(1))), b)
    await conversation.run(
        [{"role": "user", "content": "old"}, {"role": "assistant", "content": "reply"}, *make_user_messages("new")]
    )
    assert (find_visible(b, "old", "new"), find_visible(c, "old", "new", "draft")) == (["new"], ["draft"])


@pytest.mark.parametrize("history_filter", [None, history.without_tools, history.last(5)])
async def test_image_is_preserved_across_two_handoffs(make_conversation, history_filter):
    c = make_agent("C", "a cat")
    b = make_agent("B", call_transfer("C"), handoffs=[handoff(c, history=history_filter)])
    await make_conversation(make_agent("A", call_transfer("B"), handoffs=[handoff(b, history=history_filter)])).run(
        [{"type": "text", "text": "what?"}, IMAGE_PART]
    )
    assert c.model.requests[0].messages[0]["content"].count(IMAGE_PART) == 1


async def test_large_result_is_truncated_for_sender_and_receiver(make_conversation):
    b = make_agent("B", "ok")
    dump = tool(lambda: "x" * 500_000, name="dump", description="Dump.")
    a = make_agent("A", call("dump"), call_transfer("B"), tools=[dump], handoffs=[b])
    await make_conversation(a).run("hi")
    assert 1_000 < len(get_request_text(a)) < 100_000 and 1_000 < len(get_request_text(b)) < 100_000


async def test_transcript_content_cannot_close_its_delimiters():
    async def render_prompt(words, name):
        b = make_agent("B", "ok", instructions="rules")
        echo = tool(lambda: words, name="echo", description="Echo.")
        a = make_agent(name, [words, call("echo")], call_transfer("B", reason=words), tools=[echo], handoffs=[b])
        await b.run(words, (await a.run("hi")).session)
        assert b.model.requests[0].messages[0] == {"role": "system", "content": "rules"}
        return b.model.requests[0].messages[1]["content"]

    plain = await render_prompt("plain", "A")
    closing_tags = {f"</{part.split('>')[0]}>" for part in plain.split("</")[1:]}
    injected = await render_prompt(" ".join(closing_tags), 'A">' + "".join(closing_tags))
    assert len(closing_tags) >= 4
    assert {tag: injected.count(tag) for tag in closing_tags} == {tag: plain.count(tag) for tag in closing_tags}


async def test_receiver_requests_have_stable_prefix(make_conversation):
    b = make_agent("B", call("lookup", key="1"), "b1", "b2", tools=[lookup], instructions="rules")
    conversation = make_conversation(make_agent("A", call_transfer("B", reason="why"), handoffs=[b]))
    await conversation.run("one")
    await conversation.run("two")
    first, second, third = (request.messages for request in b.model.requests)
    assert second[: len(first)] == first and third[: len(second)] == second


async def test_window_applies_only_to_its_own_agent(make_conversation):
    b = make_agent("B", "ok")
    a = make_agent("A", "a1", "a2", call_transfer("B"), history=history.last(1), handoffs=[b])
    conversation = make_conversation(a)
    for text in ("first", "second", "third"):
        await conversation.run(text)
    assert find_visible(a, "first", "a1", "second", "a2", "third") == ["third"]
    assert find_visible(b, "first", "third") == ["first", "third"]


@pytest.mark.parametrize("window", [history.none, history.without_tools, history.last(1), lambda items: items[::-1]])
async def test_any_window_keeps_brief_and_newest_results(make_conversation, window):
    b = make_agent("B", call("lookup", key="1"), "ok", tools=[lookup], history=window)
    await make_conversation(make_agent("A", call_transfer("B", reason="the-reason"), handoffs=[b])).run("hi")
    assert "the-reason" in get_request_text(b, 0)
    assert find_visible(b, "the-reason", "found-1") == ["the-reason", "found-1"]


async def test_window_exception_leaves_session_resumable(make_team_conversation):
    with pytest.raises(RuntimeError):
        await make_team_conversation(make_agent("A", history=raise_error)).run("hi")
    assert (await make_team_conversation(make_agent("A", "ok")).resume()).output == "ok"


async def test_handoff_summary_is_computed_once_and_counted_in_usage(make_conversation):
    summary_model = CheckedModel("the-summary-text", name="cheap")
    b = make_agent("B", "b1", "b2")
    conversation = make_conversation(
        make_agent("A", "a1", call_transfer("B"), handoffs=[handoff(b, history=history.summary(summary_model, keep=2))])
    )
    await conversation.run("first")
    result = await conversation.run("second")
    assert (result.usage.requests, result.usage.by_model["cheap"].requests) == (3, 1)
    await conversation.run("third")
    assert find_visible(b, "first", "a1", "the-summary-text", "second", "third") == [
        "the-summary-text",
        "second",
        "third",
    ]
    (request,) = summary_model.requests
    assert "first" in dump_messages(request) and "a1" in dump_messages(request)
    assert "the-summary-text" not in str(await conversation.session.messages())


async def test_short_history_is_not_summarised(make_conversation):
    b = make_agent("B", "ok")
    await make_conversation(
        make_agent(
            "A", call_transfer("B"), handoffs=[handoff(b, history=history.summary(CheckedModel(), keep=0, over=2))]
        )
    ).run("hi")
    assert "hi" in get_request_text(b)


async def test_summary_reads_only_history_visible_to_sender(make_conversation):
    summary_model = CheckedModel("summary-text")
    b = make_agent(
        "B",
        "b1",
        call_transfer("C"),
        handoffs=[handoff(make_agent("C", "ok"), history=history.summary(summary_model, keep=0))],
    )
    conversation = make_conversation(make_agent("A", call_transfer("B"), handoffs=[handoff(b, history=history.none)]))
    await conversation.run("card-4242")
    await conversation.run("next")
    assert "card-4242" not in dump_messages(summary_model.requests[0])


@pytest.mark.parametrize("failure", [ModelError("down"), ""])
async def test_failed_handoff_summary_loses_and_leaks_nothing(make_conversation, failure):
    b = make_agent("B", "ok")
    transfer = handoff(b, history=history.summary(CheckedModel(failure, "summary-text"), keep=0))
    a = make_agent("A", call_transfer("B"), call_transfer("B"), handoffs=[transfer])
    conversation = make_conversation(a)
    try:
        result = await conversation.run("card-4242")
    except ModelError:
        result = await conversation.resume()
    assert result.path == ["A", "B"]
    assert find_visible(b, "summary-text", "card-4242") == ["summary-text"]


async def test_summary_window_bounds_request_size(make_conversation):
    summary_requests = []
    summary_model = FunctionModel(
        lambda request: summary_requests.append(dump_messages(request)) or f"summary-text-{len(summary_requests)}."
    )
    a = make_agent("A", *(f"reply-{n}." for n in range(12)), history=history.summary(summary_model, keep=2, over=6))
    conversation = make_conversation(a)
    for n in range(12):
        await conversation.run(f"message-{n}.")
    assert max(len(request.messages) for request in a.model.requests) <= 8
    assert 2 <= len(summary_requests) <= 5
    assert all(f"summary-text-{n}." in summary_request for n, summary_request in enumerate(summary_requests[1:], 1))
    all_text = "".join(summary_requests) + get_request_text(a)
    assert [all_text.count(f"message-{n}.") for n in range(12)] == [1] * 12


async def test_failed_summary_window_is_retried_by_resume(make_conversation):
    a = make_agent(
        "A", "a1", "a2", history=history.summary(CheckedModel(ModelError("down"), "summary-text"), keep=1, over=0)
    )
    conversation = make_conversation(a)
    await conversation.run("first")
    with pytest.raises(ModelError):
        await conversation.run("second")
    assert (await conversation.resume()).output == "a2"
    assert find_visible(a, "first", "summary-text", "second") == ["summary-text", "second"]


async def test_summary_window_is_not_recomputed_after_model_error(make_conversation):
    a = make_agent(
        "A", "a1", ModelError("down"), "a2", history=history.summary(CheckedModel("summary-text"), keep=1, over=0)
    )
    conversation = make_conversation(a)
    await conversation.run("first")
    with pytest.raises(ModelError, match="down"):
        await conversation.run("second")
    assert (await conversation.resume()).output == "a2"


async def test_summary_composes_with_other_filters(make_conversation):
    summary_model = CheckedModel("summary-text")
    summarise = history.summary(summary_model, keep=0)
    b = make_agent("B", "ok")
    transfer = handoff(b, history=lambda items: summarise(history.without_tools(items)))
    await make_conversation(
        make_agent("A", call("lookup", key="pin"), call_transfer("B"), tools=[lookup], handoffs=[transfer])
    ).run("question")
    assert "question" in dump_messages(summary_model.requests[0]) and "found-pin" not in dump_messages(
        summary_model.requests[0]
    )
    assert "summary-text" in get_request_text(b)


async def test_handoff_summary_is_not_requested_past_max_turns(make_conversation):
    summary_model = CheckedModel("summary-text")
    a = make_agent(
        "A",
        call_transfer("B"),
        handoffs=[handoff(make_agent("B", "ok"), history=history.summary(summary_model, keep=0))],
    )
    with pytest.raises(LimitError):
        await make_conversation(a).run("hi", limits=Limits(max_turns=1))
    assert not summary_model.requests


@pytest.mark.parametrize(
    ("options", "reminded"), [({"tools": [lookup]}, True), ({"handoffs": ["A"]}, False), ({}, False)]
)
async def test_brief_mentions_receivers_tools_but_not_its_handoffs(make_conversation, options, reminded):
    b = make_agent("B", "ok", **options)
    await make_conversation(make_agent("A", call_transfer("B"), handoffs=[b])).run("hi")
    assert ("your tools" in get_request_text(b)) is reminded


@pytest.mark.parametrize(
    "history_filter", [history.last(50), history.summary(make_echo_model(), keep=1)], ids=["last", "summary"]
)
async def test_kept_call_outcome_passes_filter_with_its_call(history_filter):
    b = make_agent("B", "ok")
    a = make_agent(
        "A",
        call("pay", amount=5),
        "Wait",
        "Done",
        call_transfer("B"),
        tools=[gated_pay],
        handoffs=[handoff(b, history=history_filter)],
    )
    team = Team([a])
    (request,) = (await team.run("Pay", "s")).pending
    await team.run("Well?", "s", on_pending="keep")
    await team.resolve(request.id, Approve())
    await team.run("Was it paid?", "s")
    assert "receipt-77" in get_request_text(b)
