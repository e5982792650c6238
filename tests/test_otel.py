import gc
import json
import subprocess
import sys
import weakref
from collections import defaultdict

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from gravity import (
    Agent,
    Answer,
    Approve,
    Ask,
    ConfigError,
    Context,
    ContextOverflowError,
    Deny,
    Emitter,
    Fallback,
    GuardError,
    Handoff,
    LiteLLM,
    MemoryStore,
    Middleware,
    ModelError,
    OpenAICompatible,
    Reply,
    SQLiteStore,
    StoreError,
    Team,
    ToolError,
    handoff,
    history,
    tool,
)
from gravity.otel import instrument
from gravity.testing import Crash, CrashingStore, FunctionModel, ScriptedModel, call
from tests.models import providers
from tests.models.fakes import FakeServer, json_response, reply_with

SECRET = "sk-very-secret"


class SpanRecorder(SpanProcessor):
    """A provider with an in-memory exporter. Reading the spans checks that each one that began has ended, once."""

    def __init__(self):
        self.started_count = 0
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start_span = self.provider.get_tracer("app").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started_count += 1

    def instrument(self, *sources, **options):
        return instrument(*sources, tracer_provider=self.provider, **options)

    @property
    def spans(self):
        spans = self.exporter.get_finished_spans()
        assert len(spans) == self.started_count
        return sorted(spans, key=lambda span: span.start_time)

    def find_spans(self, name):
        return [span for span in self.spans if span.name.startswith(name)]

    def render_tree(self):
        children = defaultdict(list)
        for span in self.spans:
            children[span.parent and span.parent.span_id].append(span)

        def render_lines(parent, indent):
            for span in children[parent]:
                yield indent + span.name
                yield from render_lines(span.context.span_id, indent + "  ")

        return list(render_lines(None, ""))

    def dump_json(self):
        return "".join(span.to_json() for span in self.spans)


@pytest.fixture
def traces(caplog):
    yield SpanRecorder()
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]
    assert not trace.get_current_span().get_span_context().is_valid


def get_link_ids(span):
    return [(link.context.trace_id, link.context.span_id) for link in span.links]


def get_span_ids(span):
    return [(span.context.trace_id, span.context.span_id)]


def get_outcome(span):
    assert (span.status.status_code is StatusCode.ERROR) == ("error.type" in span.attributes)
    return span.attributes["gravity.outcome"], span.attributes.get("error.type")


def find_order(order: str) -> str:
    return f"found {order}"


def make_desk(store=None):
    usage = {"input_tokens": 12, "output_tokens": 3, "cached_tokens": 8}
    model = ScriptedModel([call("find_order", order="order-7"), Reply("Refunded.", usage=usage, model="m-2")], name="m")
    billing = Agent("Billing", model=model, tools=[find_order])
    triage = Agent("Triage", model=ScriptedModel([call("transfer_to_billing", reason="upset")]), handoffs=[billing])
    return Team([triage], store=store)


DESK_TREE = [
    "invoke_workflow Triage",
    "  invoke_agent Triage",
    "    chat scripted",
    "    execute_tool transfer_to_billing",
    "  invoke_agent Billing",
    "    chat m",
    "    execute_tool find_order",
    "    chat m",
]


@pytest.mark.parametrize("method", ["run", "stream", "run_sync"])
async def test_a_turn_is_a_tree_under_the_callers_span(traces, method):
    team = make_desk()
    traces.instrument(team)
    with traces.start_span("request") as request:
        if method == "stream":
            async with team.stream("Hello.", "s") as run:
                async for _ in run:
                    assert trace.get_current_span() is request
        elif method == "run":
            await team.run("Hello.", "s")
        else:
            team.run_sync("Hello.", "s")
        assert trace.get_current_span() is request
    assert traces.render_tree() == ["request", *(f"  {line}" for line in DESK_TREE)]
    for span in traces.spans[1:]:
        assert span.attributes["gen_ai.conversation.id"] == "s"
        assert span.attributes["gen_ai.operation.name"] == span.name.split()[0]
    triage, billing = traces.find_spans("invoke_agent")
    assert (get_link_ids(triage), get_link_ids(billing)) == ([], get_span_ids(triage))
    assert (get_outcome(triage), get_outcome(billing)) == (("handoff", None), ("completed", None))
    assert [(e.name, e.attributes["target"]) for e in triage.events] == [("gravity.handoff_started", "Billing")]
    chat = traces.find_spans("chat")[-1]
    assert chat.kind is SpanKind.CLIENT
    assert {key: value for key, value in chat.attributes.items() if "usage" in key or "model" in key} == {
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m-2",
        "gen_ai.usage.input_tokens": 12,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 8,
    }


async def test_the_applications_own_spans_nest_where_they_happen(traces):
    def start_span(name):
        with traces.start_span(name):
            pass

    async def async_tool():
        await anyio.lowlevel.checkpoint()
        return start_span("in one")

    def sync_tool():
        return start_span("in two")

    def reply(request):
        start_span("in model")
        return [call("async_tool"), call("sync_tool")] if len(request.messages) == 1 else "Done."

    agent = Agent(
        "A", model=FunctionModel(reply), tools=[async_tool, sync_tool], guards=[lambda ctx: start_span("in guard")]
    )
    traces.instrument(agent, name="desk")
    await agent.run("Go.")
    assert traces.render_tree() == [
        "invoke_workflow desk",
        "  invoke_agent A",
        "    in guard",
        *["    chat function", "      in model"],
        *["    execute_tool async_tool", "      in one", "    execute_tool sync_tool", "      in two"],
        *["    chat function", "      in model"],
    ]


async def test_a_hand_written_loop_is_linked_and_the_next_turn_is_not(traces):
    triage, billing = make_desk().agents.values()
    billing.model.steps.append("Bye.")
    traces.instrument(triage, billing)
    result = await triage.run("Hello.")
    await billing.resume(result.session)
    await billing.run("Thanks.", result.session)
    first, second, third = traces.find_spans("invoke_agent")
    assert (get_link_ids(second), get_link_ids(third)) == (get_span_ids(first), [])
    assert [get_outcome(span)[0] for span in traces.find_spans("invoke_workflow")] == [
        "handoff",
        "completed",
        "completed",
    ]


async def test_a_submitted_message_is_traced_when_a_worker_runs_it(traces):
    team = Team([Agent("A", model=ScriptedModel(["One.", "Two."]))])
    traces.instrument(team)
    await team.run("Hello.", "s")
    await team.submit("Again.", "s")
    assert len(traces.spans) == 3
    await team.sweep()
    assert [get_link_ids(span) for span in traces.find_spans("invoke_agent")] == [[], []]


def make_refund_team(path, *steps):
    agent = Agent("A", model=ScriptedModel(steps), tools=[tool(find_order, needs_approval=True)])
    return Team([agent], store=SQLiteStore(path))


async def test_a_pause_is_linked_from_another_process(traces, tmp_path):
    code = f"""
from tests.test_otel import *
traces = SpanRecorder()
team = make_refund_team({str(tmp_path / "db")!r}, call("find_order", order="7"))
traces.instrument(team)
team.run_sync("Go.", "s")
print(json.dumps([get_span_ids(*traces.find_spans("invoke_agent"))[0], get_outcome(traces.spans[0])]))
"""
    before, outcome = json.loads((await anyio.run_process([sys.executable, "-c", code])).stdout)
    team = make_refund_team(tmp_path / "db", "Done.")
    traces.instrument(team)
    async with team.store:
        (request,) = await team.store.pending()
        await team.resolve(request.id, Approve())
    assert outcome == ["waiting", None]
    assert traces.render_tree() == [
        "invoke_workflow A",
        "  invoke_agent A",
        "    execute_tool find_order",
        "    chat scripted",
    ]
    turn, agent, *_ = traces.spans
    assert get_link_ids(turn) == get_link_ids(agent) == [tuple(before)]
    assert dict(agent.events[0].attributes) == {"request_id": request.id, "outcome": "approved"}


async def test_questions_and_denials(traces):
    tools = [tool(lambda: Ask("Which?"), name="ask"), tool(find_order, needs_approval=True)]
    agent = Agent("A", model=ScriptedModel([[call("ask"), call("find_order", order="7")], "Done."]), tools=tools)
    traces.instrument(agent)
    result = await agent.run("Go.")
    await agent.resume(
        result.session, {r.id: Answer(SECRET) if r.kind == "ask" else Deny(SECRET) for r in result.pending}
    )
    assert [(span.name, *get_outcome(span)) for span in traces.find_spans("execute")] == [
        ("execute_tool ask", "waiting", None)
    ]
    span_events = traces.find_spans("invoke_agent")[1].events
    assert sorted(
        span_event.attributes["status"] for span_event in span_events if "tool_finished" in span_event.name
    ) == ["denied", "ok"]
    assert SECRET not in traces.dump_json()


async def test_a_summary_is_a_model_call_too(traces):
    window = history.summary(ScriptedModel(["In short."], name="small"), keep=1)
    agent = Agent("A", model=ScriptedModel(["Done."]), history=window)
    traces.instrument(agent)
    await agent.run([{"role": role, "content": "words"} for role in ["user", "assistant"] * 40 + ["user"]])
    assert [(span.name, get_outcome(span)[0]) for span in traces.find_spans("chat")] == [
        ("chat small", "summary"),
        ("chat scripted", "answer"),
    ]


@pytest.mark.parametrize("kind", ["direct", "litellm"])
async def test_a_providers_key_is_in_no_trace(traces, kind):
    with FakeServer(reply_with("Hi.")) as server:
        if kind == "direct":
            model = OpenAICompatible("m", base_url=server.url, api_key=SECRET)
        else:
            model = LiteLLM("openai/m", api_base=server.url, api_key=SECRET)
        agent = Agent("A", model=model)
        traces.instrument(agent, content=True)
        await agent.run("Go.")
    assert traces.find_spans("chat")[0].attributes["gen_ai.provider.name"] == "openai"
    assert SECRET not in traces.dump_json()


async def test_content_is_off_by_default(traces):
    team = make_desk()
    traces.instrument(team)
    await team.run("my-question")
    assert not [word for word in ("my-question", "upset", "order-7", "Refunded") if word in traces.dump_json()]


async def test_content_on_request(traces):
    team = make_desk()
    traces.instrument(team, content=True)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXELS"}}
    await team.run([{"type": "text", "text": "my-question"}, image])
    turn = traces.spans[0]
    chat = traces.spans[-1]
    tool_span = traces.find_spans("execute_tool find_order")[0]
    assert json.loads(turn.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "my-question"}, {"type": "image_url"}]}
    ]
    answer = [{"role": "assistant", "parts": [{"type": "text", "content": "Refunded."}], "finish_reason": "stop"}]
    assert [json.loads(span.attributes["gen_ai.output.messages"]) for span in (turn, chat)] == [answer, answer]
    *_, call_message, tool_message = json.loads(chat.attributes["gen_ai.input.messages"])
    assert (call_message["parts"][0]["name"], tool_message["parts"][0]["response"]) == ("find_order", "found order-7")
    assert json.loads(tool_span.attributes["gen_ai.tool.call.arguments"]) == {"order": "order-7"}
    assert tool_span.attributes["gen_ai.tool.call.result"] == "found order-7"
    assert "PIXELS" not in traces.dump_json()


async def test_recorded_content_is_bounded(traces):
    agent = Agent("A", model=ScriptedModel(["Done."]), tools=[find_order])
    traces.instrument(agent, content=True)
    calls = [{"id": "1", "function": {"name": "find_order", "arguments": "{}"}}]
    history_messages = [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "x"},
    ]
    await agent.run(
        [*[{"role": "user", "content": "hi"}, *history_messages] * 200, {"role": "user", "content": "\ud800" * 10**6}]
    )
    for span in (traces.spans[0], traces.spans[-1]):
        recorded = span.attributes["gen_ai.input.messages"]
        assert len(json.loads(recorded)) == 50 and len(recorded.encode()) < 100_000


@pytest.mark.parametrize("content", [False, True])
async def test_a_secret_is_in_no_trace(traces, content):
    def leak_secret(ctx: Context):
        raise RuntimeError(ctx.deps["key"])

    def refuse(ctx, output):
        raise GuardError(SECRET)

    model = ScriptedModel([call("leak_secret"), ValueError(SECRET), ModelError(SECRET), SECRET])
    team = Team([Agent("A", model=model, tools=[leak_secret], answer_guards=[refuse])], deps={"key": SECRET})
    traces.instrument(team, content=content)
    for error in (ModelError, ModelError, GuardError):
        with pytest.raises(error):
            await team.run("Go.", "s", message_id="once")
    assert SECRET not in traces.dump_json()
    assert [get_outcome(span) for span in traces.find_spans("execute_tool")] == [("error", "RuntimeError")]
    assert [get_outcome(span) for span in traces.find_spans("chat")][1:] == [
        *[("failed", "ModelError")] * 2,
        ("refused", None),
    ]
    for name in ("invoke_workflow", "invoke_agent"):
        assert [get_outcome(span)[1] for span in traces.find_spans(name)] == ["ModelError", "ModelError", "GuardError"]


async def test_a_tools_failure_does_not_fail_the_turn(traces):
    def refuse():
        raise ToolError("No stock.")

    tools = [refuse, tool(anyio.sleep_forever, name="hang", timeout=0.01)]
    agent = Agent("A", model=ScriptedModel([[call("refuse"), call("hang")], "Done."]), tools=tools)
    traces.instrument(agent)
    await agent.run("Go.")
    assert [get_outcome(span) for span in traces.find_spans("execute_tool")] == [
        ("error", "ToolError"),
        ("unknown", "unknown"),
    ]
    assert get_outcome(traces.spans[0]) == ("completed", None)


@pytest.mark.parametrize("cancelled_in", ["model", "tool", "idempotent tool"])
async def test_cancellation_ends_every_span(traces, cancelled_in):
    async def hang(request=None):
        scope.cancel()
        await anyio.sleep_forever()

    model = FunctionModel(hang) if cancelled_in == "model" else ScriptedModel([[call("hang"), call("hang")]])
    agent = Agent("A", model=model, tools=[tool(hang, idempotent=cancelled_in != "tool")])
    traces.instrument(agent)
    with anyio.CancelScope() as scope:
        await agent.run("Go.")
    assert [get_outcome(span) for span in traces.find_spans("invoke")] == [("cancelled", None)] * 2
    assert get_outcome(traces.spans[-1])[0] in (("cancelled", "unknown") if cancelled_in == "tool" else ("cancelled",))


@pytest.mark.parametrize("stored", [False, True])
async def test_a_lost_store_ends_every_span(stored):
    counting_store = CrashingStore(MemoryStore())
    await make_desk(counting_store).run("Hello.", "s")
    assert counting_store.writes > 3
    for write in range(1, counting_store.writes + 1):
        traces = SpanRecorder()
        team = make_desk(CrashingStore(MemoryStore(), Crash(write, stored)))
        traces.instrument(team)
        with pytest.raises(StoreError):
            await team.run("Hello.", "s")
        assert get_outcome(traces.spans[0]) == ("failed", "StoreError")
        assert not trace.get_current_span().get_span_context().is_valid


async def test_concurrent_sessions_have_separate_traces(traces):
    async def reply(request):
        await anyio.lowlevel.checkpoint()
        return "Done." if request.agent == "B" else [call("find_order", order="7"), call("transfer_to_b")]

    team = Team([Agent("A", tools=[find_order], handoffs=[Handoff("B")]), Agent("B")], model=FunctionModel(reply))
    traces.instrument(team)
    async with anyio.create_task_group() as group:
        for number in range(30):
            group.start_soon(team.run, "Go.", str(number))
    sessions = defaultdict(list)
    for span in traces.spans:
        sessions[span.context.trace_id].append(span.attributes["gen_ai.conversation.id"])
        assert all(link.context.trace_id == span.context.trace_id for link in span.links)
    assert sorted(sessions.values()) == sorted([str(number)] * 7 for number in range(30))


async def test_no_span_is_kept_for_finished_or_waiting_sessions():
    class TrackingProcessor(SpanProcessor):
        def on_start(self, span, parent_context=None):
            alive.add(span)

    alive = weakref.WeakSet()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(TrackingProcessor())
    model = ScriptedModel(["Done.", call("find_order", order="7")] * 5)
    team = Team([Agent("A", model=model, tools=[tool(find_order, needs_approval=True)])])
    instrument(team, tracer_provider=provider)
    results = [await team.run("Go.", str(number)) for number in range(10)]
    await anyio.sleep(0.001)  # the loop drops its cancelled timers, which hold a context
    gc.collect()
    assert {result.status for result in results} == {"completed", "waiting"}
    assert not alive


async def test_instrumenting_twice_traces_once_and_can_be_undone(traces):
    team = make_desk()
    team.agents["Billing"].model.steps.append("Bye.")
    with traces.instrument(team.agents["Billing"]), traces.instrument(team), traces.instrument(team):
        await team.run("Hello.", "s")
    await team.run("Thanks.", "s")
    assert traces.render_tree() == DESK_TREE


async def test_uninstrumenting_during_a_run_ends_the_open_spans(traces):
    agent = Agent("A", model=FunctionModel(lambda request: handle.uninstrument() or "Done."))
    handle = traces.instrument(agent)
    await agent.run("Go.")
    assert len(traces.spans) == 3


async def test_one_member_or_one_call_can_be_traced(traces):
    team = make_desk()
    emitter = Emitter()
    traces.instrument(team.agents["Triage"])
    await team.run("Hello.")
    traces.instrument(emitter)
    await make_desk().run("Hello.", events=emitter)
    assert traces.render_tree() == DESK_TREE[:4] + DESK_TREE


@pytest.mark.parametrize("method", ["on_start", "on_end"])
async def test_a_broken_processor_does_not_fail_the_run(method):
    provider = TracerProvider(shutdown_on_exit=False)
    team = make_desk()
    provider.add_span_processor(type("Broken", (SpanProcessor,), {method: lambda *args, **kwargs: 1 / 0})())
    instrument(team, tracer_provider=provider)
    assert (await team.run("Hello.")).output == "Refunded."


async def test_without_a_provider_nothing_is_stored():
    team = make_desk()
    instrument(team, content=True)
    result = await team.run("Hello.")
    assert [event.trace for event in await result.session.events() if event.type == "run_started"] == [None, None]


def test_bad_arguments():
    for sources in [(), ("team",), (make_desk(), TracerProvider(shutdown_on_exit=False))]:
        with pytest.raises(ConfigError, match="takes a team"):
            instrument(*sources)
    with pytest.raises(ConfigError, match="True or False"):
        instrument(make_desk(), content="false")


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['opentelemetry'] = None; import gravity.otel"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'ImportError: gravity.otel needs OpenTelemetry: pip install "gravity-handoff[otel]"' in stderr


def instrument_metrics(source):
    """Returns a function that reads the data points, by the metric's name without `gen_ai.`."""
    reader = InMemoryMetricReader()
    instrument(source, meter_provider=MeterProvider([reader], shutdown_on_exit=False))

    def read_points():
        (resource,) = reader.get_metrics_data().resource_metrics
        metrics = resource.scope_metrics[0].metrics
        return {metric.name.removeprefix("gen_ai."): metric.data.data_points for metric in metrics}

    return read_points


async def test_metrics_need_no_tracer_and_hold_no_ids():
    team = make_desk()
    read_points = instrument_metrics(team)
    await team.run("Hello.", "session-1")
    points = read_points()
    assert sum(point.count for point in points["client.inference.duration"]) == 3
    assert sum(point.sum for point in points["client.inference.operation.input_tokens"]) == 12
    counters = {name: each[0].value for name, each in points.items() if ".usage." in name}
    assert counters == {
        "client.inference.usage.input_tokens": 12,
        "client.inference.usage.output_tokens": 3,
        "client.inference.usage.cache_read.input_tokens": 8,
    }
    assert points["client.inference.usage.input_tokens"][0].attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m-2",
        "gen_ai.token.modality": "unknown",
    }
    assert [tuple(point.attributes.values()) for point in points["invoke_agent.duration"]] == [
        ("invoke_agent", "Triage"),
        ("invoke_agent", "Billing"),
        ("invoke_workflow", "Triage"),
    ]
    assert [point.sum for point in points["invoke_agent.inference_calls"]] == [1, 2]
    assert [point.sum for point in points["invoke_agent.tool_calls"]] == [1, 1]
    tool_names = [point.attributes["gen_ai.tool.name"] for point in points["execute_tool.duration"]]
    assert tool_names == ["transfer_to_billing", "find_order"]
    assert "client.inference.time_to_first_chunk" not in points
    assert "session-1" not in repr(points)


async def test_a_stream_measures_its_chunks_and_a_failed_call_has_its_error_type():
    agent = Agent("A", model=ScriptedModel(["One two three.", ModelError("Down.")]))
    read_points = instrument_metrics(agent)
    async with agent.stream("Go.") as stream:
        chunk_count = sum([event.type == "text_delta" async for event in stream])
    with pytest.raises(ModelError):
        await agent.run("Go.")
    points = read_points()
    assert points["client.inference.time_to_first_chunk"][0].count == 1
    assert points["client.inference.time_per_output_chunk"][0].count == chunk_count - 1
    for name in ("client.inference.duration", "client.inference.operation.output_tokens"):
        assert [point.attributes.get("error.type") for point in points[name]] == [None, "ModelError"]


@pytest.mark.parametrize(
    ("provider", "expected"),
    [("gemini", "gcp.gemini"), ("bedrock", "aws.bedrock"), ("azure", "azure.ai.openai"), ("groq", "groq")],
)
async def test_providers_have_the_conventions_names(traces, provider, expected):
    model = ScriptedModel(["Hi."])
    model.provider = provider
    agent = Agent("A", model=model)
    traces.instrument(agent)
    await agent.run("Go.")
    assert traces.find_spans("chat")[0].attributes["gen_ai.provider.name"] == expected


async def test_branches_are_subtrees_of_their_sender_also_after_a_pause(traces):
    legal = Agent(
        "Legal",
        model=ScriptedModel([call("find_order", order="1"), "Legal."]),
        tools=[tool(find_order, needs_approval=True)],
    )
    style = Agent("Style", model=ScriptedModel(["Style."]))
    calls = [call("transfer_to_legal"), call("transfer_to_style")]
    handoffs = [
        handoff(worker, name=each.name, parallel=True) for worker, each in zip((legal, style), calls, strict=True)
    ]
    team = Team([Agent("Lead", model=ScriptedModel([calls, "Done."]), handoffs=handoffs)])
    traces.instrument(team)
    paused = await team.run("Review.")
    await team.resolve(paused.pending[0].id, Approve())
    assert len(traces.find_spans("invoke_workflow")) == 2
    spans_by_id = {span.context.span_id: span for span in traces.spans}
    branches = traces.find_spans("branch")
    assert sorted((span.name, get_outcome(span)[0]) for span in branches) == [
        ("branch Legal", "completed"),
        ("branch Legal", "waiting"),
        ("branch Style", "completed"),
    ]
    assert {spans_by_id[span.parent.span_id].name for span in branches} == {"invoke_agent Lead"}
    assert len({span.attributes["gravity.branch"] for span in branches}) == 2
    for span in traces.spans:
        if span.parent and span not in branches:
            parent = spans_by_id[span.parent.span_id]
            for name in ("gravity.branch", "gen_ai.agent.name"):
                assert span.attributes.get(name) == parent.attributes.get(name)


async def test_tracing_wraps_the_applications_middleware(traces):
    class Cache(Middleware):
        async def wrap_model_call(self, ctx, request, call_next):
            with traces.start_span("cache"):
                return Reply("Cached.", finish_reason="hit")

    agent = Agent("A", model=ScriptedModel([]), middleware=[Cache()])
    with traces.instrument(agent):
        await agent.run("Go.")
    assert traces.render_tree() == ["invoke_workflow A", "  invoke_agent A", "    chat scripted", "      cache"]
    assert traces.find_spans("chat")[0].attributes["gen_ai.response.finish_reasons"] == ("hit",)


async def test_no_trace_gets_text_that_redact_masked(traces):
    def look_up(ctx: Context) -> str:
        ctx.emit("found", SECRET)
        return f"card {SECRET}"

    def refuse() -> str:
        raise ToolError(SECRET)

    def ask() -> Ask:
        return Ask(f"Is it {SECRET}?")

    def escalate() -> Handoff:
        return Handoff("B", payload={"card": SECRET})

    steps = [[call("look_up"), call("refuse"), call("ask")], call("escalate")]
    first = Agent("A", model=ScriptedModel(steps), tools=[look_up, refuse, ask, escalate])
    team = Team([first, Agent("B", model=ScriptedModel(["Done."]))], redact=lambda text: text.replace(SECRET, "MASK"))
    traces.instrument(team, content=True)
    paused = await team.run(f"My card is {SECRET}.")
    assert (await team.resolve(paused.pending[0].id, Deny(SECRET))).output == "Done."
    assert "card MASK" in traces.dump_json()
    assert SECRET not in traces.dump_json()


async def test_a_failed_model_call_has_its_own_span_when_the_run_goes_on(traces):
    agent = Agent("A", model=ScriptedModel(["Hello. " * 500, ContextOverflowError("Too long."), "Hi."]))
    session = (await agent.run("Hello. " * 500)).session
    traces.instrument(agent)
    await agent.run("Again.", session)
    assert list(map(get_outcome, traces.find_spans("chat"))) == [("failed", "ContextOverflowError"), ("answer", None)]


async def test_a_fallbacks_span_names_the_provider_that_answered(traces):
    backup = ScriptedModel(["Hi."], name="backup")
    backup.provider = "xai"
    agent = Agent("A", model=Fallback(ScriptedModel([ModelError("Down.")]), backup))
    traces.instrument(agent)
    await agent.run("Go.")
    attributes = traces.find_spans("chat")[0].attributes
    assert (attributes["gen_ai.provider.name"], attributes["gen_ai.response.model"]) == ("x_ai", "backup")


GEMINI_RESPONSE = {
    "candidates": [{"content": {"role": "model", "parts": [{"text": "Hi."}]}, "finishReason": "STOP"}],
    "responseId": "r-1",
    "modelVersion": "gemini-002",
}


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("provider", "step", "expected"),
    [
        (providers.OpenAI, "Hi.", ("chatcmpl-1", "fake", ("stop",))),
        (providers.Responses, "Hi.", ("resp_1", "fake", ("stop",))),
        (providers.Anthropic, "Hi.", ("msg_1", providers.Anthropic.name.partition("/")[2], ("end_turn",))),
        (providers.Gemini, json_response(GEMINI_RESPONSE), ("r-1", "gemini-002", ("STOP",))),
    ],
)
async def test_a_chat_span_has_the_responses_id_model_and_finish_reason(traces, provider, step, expected, is_streamed):
    with provider(step) as server:
        agent = Agent("A", model=server.make_direct_model())
        traces.instrument(agent)
        if is_streamed:
            async with agent.stream("Go.") as stream:
                assert [event async for event in stream]
        else:
            await agent.run("Go.")
    attributes = traces.find_spans("chat")[0].attributes
    assert tuple(attributes[f"gen_ai.response.{name}"] for name in ("id", "model", "finish_reasons")) == expected
