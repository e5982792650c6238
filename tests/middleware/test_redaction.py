"""Once `redact` masks a marker, it is in no database file, event, trace or model request."""

import json
from typing import Literal

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gravity import (
    END,
    Agent,
    Answer,
    Approve,
    Ask,
    ConfigError,
    Context,
    Deny,
    Exchange,
    GuardError,
    Handoff,
    Human,
    InvalidAnswerError,
    ModelError,
    OutcomeUnknownError,
    Parallel,
    Router,
    SQLiteStore,
    Team,
    ToolError,
    Wait,
    handoff,
    tool,
)
from gravity.otel import instrument
from gravity.testing import FunctionModel, call
from tests.helpers import IMAGE_PART, get_pending_id, get_request, get_tool_results, make_agent

pytestmark = pytest.mark.anyio

MARKER = "zq7marker"
MASK = "[masked]"


def mask_marker(text):
    return text.replace(MARKER, MASK)


class Harness:
    """A traced team on SQLite. Its first agent calls `act` once if there is such a tool, and otherwise answers."""

    def __init__(self, directory):
        self.directory = directory
        self.store = SQLiteStore(directory / "sessions.db")
        self.exporter = InMemorySpanExporter()
        self.observed = []
        self.steps = []

    def build_team(self, act=None, *, entry=None, redact=mask_marker, needs_approval=False, **options):
        if act:
            options["tools"] = [tool(act, name="act", needs_approval=needs_approval)]
            self.steps.append(call("act"))
        members = [*([entry] if entry else []), Agent("A", **options), Agent("B"), Human("Staff")]
        self.team = Team(members, model=FunctionModel(self.reply), store=self.store, redact=redact)
        self.team.events.on("*", lambda event: self.observed.append(repr(event)))
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        instrument(self.team, tracer_provider=provider, content=True)
        return self.team

    def reply(self, request):
        self.observed.append(json.dumps(request.messages))
        return self.steps.pop(0) if self.steps else "Done."

    def read_outputs(self):
        return {
            "files": b"".join(path.read_bytes() for path in self.directory.glob("*.db*")).decode("latin-1"),
            "events and requests": "".join(self.observed),
            "traces": "".join(span.to_json() for span in self.exporter.get_finished_spans()),
        }

    def assert_absent(self):
        assert [name for name, text in self.read_outputs().items() if MARKER in text] == []

    def assert_masked(self):
        self.assert_absent()
        assert MASK in self.read_outputs()["files"]


@pytest.fixture
async def harness(tmp_path):
    harness = Harness(tmp_path)
    yield harness
    await harness.store.aclose()


def raise_exception(error):
    raise error


IMPORTED_CALL = {"id": "1", "function": {"name": "find", "arguments": json.dumps({"key": MARKER})}}
INPUTS = {
    "text": MARKER,
    "parts": [IMAGE_PART, {"type": "text", "text": MARKER}],
    "url": [{"type": "image_url", "image_url": {"url": f"https://images.test/{MARKER}"}}],
    "imported": [
        {"role": "user", "content": [{"type": "text", "text": MARKER}]},
        {"role": "assistant", "content": MARKER, "tool_calls": [IMPORTED_CALL]},
        {"role": "tool", "tool_call_id": "1", "content": MARKER},
        {"role": "user", "content": "Hi"},
    ],
}


@pytest.mark.parametrize("kind", INPUTS)
async def test_message_is_masked_and_its_retry_is_a_duplicate(harness, kind):
    team = harness.build_team()

    await team.run(INPUTS[kind], "s", message_id="m", state={"given": {MARKER: [MARKER]}})

    assert (await team.run(INPUTS[kind], "s", message_id="m")).duplicate
    harness.assert_masked()


TOOL_BODIES = {
    "text": lambda ctx: MARKER,
    "data": lambda ctx: {MARKER: [f"\n{MARKER}"]},
    "escaped_json": lambda ctx: f'["\\u007a{MARKER[1:]}", "\\ud83d"]',
    "tool_error": lambda ctx: raise_exception(ToolError(MARKER)),
    "unknown_outcome": lambda ctx: raise_exception(OutcomeUnknownError(MARKER)),
    "question": lambda ctx: Ask(MARKER, continuation=[MARKER]),
    "question_schema": lambda ctx: Ask("Which?", schema=Literal["zq7marker", "other"]),
    "payload": lambda ctx: Handoff("B", payload={"key": MARKER}),
    "update": lambda ctx: Handoff("B", update={"key": MARKER}),
    "filter": lambda ctx: Handoff("B", history=lambda items: [Exchange("user", None, MARKER)]),
    "parallel": lambda ctx: Parallel([Handoff("B", payload=MARKER, update={"key": MARKER})]),
    "end": lambda ctx: Handoff(END, payload=MARKER),
    "human": lambda ctx: Handoff("Staff", payload=MARKER),
    "state": lambda ctx: ctx.update(key=MARKER),
    "emit": lambda ctx: ctx.emit("progress", {"key": MARKER}),
}


@pytest.mark.parametrize("kind", TOOL_BODIES)
async def test_tool_output_is_masked(harness, kind):
    def act(ctx: Context):
        return TOOL_BODIES[kind](ctx)

    await harness.build_team(act).run("Hi")

    harness.assert_masked()


async def test_unexpected_exceptions_do_not_leak(harness):
    def guard(ctx):
        if ctx.input == "refuse":
            raise GuardError(MARKER)

    team = harness.build_team(lambda: raise_exception(RuntimeError(MARKER)), guards=[guard])

    await team.run("Hi")
    with pytest.raises(GuardError):
        await team.run("refuse")

    harness.assert_absent()


async def test_stored_error_text_is_masked(harness):
    team = harness.build_team(instructions=lambda ctx: raise_exception(ModelError(MARKER)))

    with pytest.raises(ModelError):
        await team.run("Hi")

    harness.assert_masked()


async def test_long_result_is_masked_before_it_is_truncated():
    agent = make_agent("A", call("read"), "Done.", tools=[tool(lambda: MARKER * 300_000, name="read")])

    result = await Team([agent], redact=lambda text: text.replace(MARKER, "*" * 10)).run("Hi")

    (text,) = [event.result for event in await result.session.events() if event.type == "tool_finished"]
    assert "*" * 100 in text
    assert not any(piece in text for piece in ("*z", "r*"))


@pytest.mark.parametrize("on_busy", ["queue", "steer"])
async def test_commands_are_masked_in_the_mailbox(harness, on_busy):
    async def act():
        await harness.team.submit(MARKER, "s", on_busy=on_busy, state={"key": MARKER})
        await harness.team.send_signal("s", "paid", {"key": MARKER})
        await harness.team.schedule_prompt("s", MARKER)

    team = harness.build_team(act)
    await team.run("Hi", "s")
    await team.sweep()

    harness.assert_masked()


async def test_submitted_message_and_signal_are_masked(harness):
    team = harness.build_team(lambda: Wait("paid"))

    await team.submit(MARKER, "s")
    await team.resume("s")
    await team.send_signal("s", "paid", MARKER)
    await team.resume("s")

    harness.assert_masked()


@pytest.mark.parametrize("decision", [Answer(MARKER), Deny(MARKER)], ids=["answer", "deny"])
async def test_free_text_decision_is_masked(harness, decision):
    team = harness.build_team(lambda: Ask("Which?"))

    await team.resolve(get_pending_id(await team.run("Hi", "s")), decision)

    harness.assert_masked()


async def test_operator_text_is_masked(harness):
    team = harness.build_team()
    await team.run("Hi", "s")

    await team.transfer("s", Handoff("Staff", payload=MARKER), by="operator")
    await team.say("s", MARKER, by="operator")
    await team.run(MARKER, "s")
    await team.transfer("s", Handoff("B", payload=MARKER, update={"key": MARKER}), by="operator")

    harness.assert_masked()


@pytest.mark.parametrize("decision", [MARKER, Handoff("B", payload=MARKER)], ids=["text", "handoff"])
async def test_router_output_is_masked(harness, decision):
    def route(ctx):
        ctx.update(key=MARKER)
        return decision

    await harness.build_team(entry=Router("Router", route)).run("Hi")

    harness.assert_masked()


async def test_hook_output_is_masked(harness):
    def store_marker(ctx, *args):
        ctx.update(key=f"{ctx.state.get('key')} {MARKER}")
        ctx.emit("checked", MARKER)

    harness.steps.append(call("transfer_to_b"))
    handoffs = [handoff("B", on_handoff=lambda ctx: store_marker(ctx))]

    await harness.build_team(guards=[store_marker], handoffs=handoffs).run("Hi")

    harness.assert_masked()


async def test_note_in_a_hand_written_loop_is_masked_by_the_redact_of_the_sender_or_the_receiver():
    second = make_agent("B", "Done.", redact=mask_marker)
    first = make_agent("A", call("transfer_to_b"), handoffs=[second])

    result = await first.run(MARKER)
    await second.run(f"note {MARKER}", result.session)

    assert MARKER not in repr(await result.session.events())
    assert f"note {MASK}" in str(get_request(second).messages)


async def test_typed_answer_that_would_change_is_refused(harness):
    team = harness.build_team(lambda: Ask("Which?", schema=list[str]))
    request_id = get_pending_id(await team.run("Hi", "s"))

    with pytest.raises(InvalidAnswerError, match="redact"):
        await team.resolve(request_id, Answer([MARKER]))

    assert (await team.resolve(request_id, Answer(["other"]))).output == "Done."
    harness.assert_absent()


async def test_edited_arguments_that_would_change_are_refused(harness):
    team = harness.build_team(lambda key="default": key, needs_approval=True)
    request_id = get_pending_id(await team.run("Hi", "s"))

    with pytest.raises(InvalidAnswerError, match="redact"):
        await team.resolve(request_id, Approve({"key": MARKER}))

    assert (await team.resolve(request_id, Approve({"key": "other"}))).output == "Done."
    harness.assert_absent()


def fail_on_marker(text):
    if MARKER in text:
        raise ValueError(f"Cannot redact {text}")
    return text


@pytest.mark.parametrize("kind", ["text", "tool_error", "question", "payload", "filter", "state", "emit"])
async def test_nothing_passes_if_redact_raises(harness, kind):
    def act(ctx: Context):
        return TOOL_BODIES[kind](ctx)

    team = harness.build_team(act, redact=fail_on_marker)

    with pytest.raises(ValueError, match="Cannot redact"):
        await team.run(MARKER, "s")
    assert await harness.store.session("s").events() == []
    assert (await team.run("Hi", "s")).output == "Done."
    harness.assert_absent()


async def test_result_without_a_match_is_unchanged():
    text = '{"a":"line\\n",   "b":1.10}'
    agent = make_agent("A", call("read"), "Done.", tools=[tool(lambda: text, name="read")], redact=mask_marker)

    await agent.run("Hi")

    assert get_tool_results(agent) == [text]


async def test_invalid_redact_is_refused():
    async def mask_async(text):
        return text

    for redact in ("mask", mask_async):
        with pytest.raises(ConfigError, match="redact must be a function"):
            make_agent("A", redact=redact)
    with pytest.raises(ConfigError, match="must return text"):
        await make_agent("A", redact=lambda text: None).run("Hi")
