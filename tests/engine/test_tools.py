"""Functions as tools: their schemas, their arguments and their results."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import threading
from typing import TYPE_CHECKING, Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from gravity import Agent, ConfigError, Tool, tool
from gravity.testing import ScriptedModel, call, record
from tests.helpers import get_tool_results, make_agent
from tests.rules import check_request

if TYPE_CHECKING:
    from fractions import Fraction

    from gravity import Context


class Size(enum.Enum):
    S = "s"
    L = "l"


class Node(BaseModel):
    title: str
    children: list[Node] = []


async def run_tool(fn, **args):
    """Call `fn` once as a tool. Return its definition and the result text that the model received."""
    declared_tool = fn if isinstance(fn, Tool) else tool(fn)
    model = ScriptedModel([call(declared_tool.name, **args), "Done."])
    await Agent("A", model=model, tools=[declared_tool]).run("Go", deps="the deps")
    check_request(model.requests[1])
    return model.requests[0].tools[0]["function"], model.requests[1].messages[2]["content"]


def make_agent_with_failing_cleanup(started):
    async def charge() -> str:
        """Charge."""
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            raise ConnectionError

    return make_agent("A", call("charge"), "ok", tools=[charge])


async def test_schema_comes_from_signature_and_docstring():
    def order(ctx: Context[str], item: str, count: Annotated[int, Field(gt=0)] = 1, *args, **kwargs):
        """Place an order.

        Args:
            item: What to buy.
        """
        return f"{count} {item} for {ctx.deps}"

    spec, result_text = await run_tool(order, item="pen")
    assert result_text == "1 pen for the deps"
    assert spec == {
        "name": "order",
        "description": "Place an order.",
        "parameters": {
            "type": "object",
            "required": ["item"],
            "properties": {
                "item": {"type": "string", "description": "What to buy."},
                "count": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
            },
        },
    }
    assert "count: Input should be greater than 0" in (await run_tool(order, item="pen", count=0))[1]
    assert "cuont: Extra inputs" in (await run_tool(order, item="pen", cuont=2))[1]


async def test_arguments_are_validated_instances_with_defaults():
    received = []

    async def plan(
        size: Size,
        /,
        tree: Node,
        title: int | str,
        schema: datetime.date,
        _id: Literal["a", "b"] = "a",
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        limit: int = Field(5, le=10),
        note: str | None = None,
    ):
        received.append((size, tree, title, schema, _id, tags, limit, note))

    tree = {"title": "a", "children": [{"title": "b"}]}
    spec, _ = await run_tool(plan, size="l", tree=tree, title="x", schema="2027-01-04")
    assert received == [(Size.L, Node(**tree), "x", datetime.date(2027, 1, 4), "a", [], 5, None)]
    assert spec["parameters"]["required"] == ["size", "tree", "title", "schema"]
    assert (
        "less than or equal" in (await run_tool(plan, size="l", tree=tree, title=1, schema="2027-01-04", limit=11))[1]
    )


def wrap_function(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


class Shop:
    name = "corner"

    async def plain(self, item: str):
        return f"{item} at {self.name}"

    @tool(timeout=5)
    def decorated(self, item: str):
        return f"{item} at {self.name}"

    def __call__(self, item: str):
        return f"{item} at {self.name}"


@wrap_function
async def wrapped(item: str, shop: Fraction = "corner"):
    return f"{item} at {shop}"


@pytest.mark.parametrize("fn", [Shop().plain, Shop().decorated, Shop(), functools.partial(wrapped, shop="corner")])
async def test_bound_arguments_are_hidden(fn):
    spec, result_text = await run_tool(fn, item="pen")
    assert (list(spec["parameters"]["properties"]), result_text) == (["item"], "pen at corner")


def test_invalid_tool_function_error_names_the_cause():
    def stream():
        yield 1

    def take_lock(lock: threading.Event):
        pass

    for fn, cause in [
        (stream, "generator"),
        (wrapped, "Fraction"),
        (take_lock, "threading.Event"),
        (Shop.plain, "instance"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Agent("A", tools=[fn])


@pytest.mark.parametrize("schema", [Node, {"properties": {"title": {"type": "string"}}, "required": ["title"]}])
async def test_explicit_tool_validates_arguments(schema):
    explicit = Tool("set_title", "Set the title.", schema, lambda **args: args["title"].upper())
    spec, result_text = await run_tool(explicit, title="x")
    assert (spec["parameters"]["type"], result_text) == ("object", "X")
    assert (await run_tool(explicit, title=1))[1].startswith("Error: Invalid arguments: title")


@dataclasses.dataclass
class Price:
    amount: decimal.Decimal
    day: datetime.date


class SecretRepr:
    def __repr__(self):
        return "key=sk-1"


CIRCULAR_LIST = []
CIRCULAR_LIST += [CIRCULAR_LIST, CIRCULAR_LIST]


@pytest.mark.parametrize(
    ("value", "result_text"),
    [
        ({"city": "東京"}, '{"city": "東京"}'),
        (Price(decimal.Decimal("1.10"), datetime.date(2027, 1, 4)), '{"amount": "1.10", "day": "2027-01-04"}'),
        ({(1, 2): float("nan"), Size.S: "\ud800"}, '{"[1, 2]": "NaN", "s": "\ud800"}'),
        (b"\x89PNG" * 100, "[binary data, 400 bytes]"),
        (SecretRepr(), "[a value of type SecretRepr that cannot be shown]"),
        ("", "(no output)"),
    ],
)
async def test_results_are_serialized_as_text(value, result_text):
    assert (await run_tool(tool(lambda: value, name="get")))[1] == result_text


@pytest.mark.parametrize("make_result", [lambda: CIRCULAR_LIST, lambda: "x" * 5_000_000])
async def test_circular_or_oversized_result_is_truncated(make_result):
    result_text = (await run_tool(tool(make_result, name="get")))[1]
    assert len(result_text) < 65_000 and ("truncated" in result_text or "nested too deeply" in result_text)


async def test_image_result_is_sent_as_image_part():
    url = "data:image/png;base64,QUJD"
    model = ScriptedModel([call("take_screenshot"), "Nice."])
    await Agent("A", model=model, tools=[tool(lambda: {"shot": url}, name="take_screenshot")]).run("Go")
    *earlier, last = model.requests[1].messages
    assert "QUJD" not in json.dumps(earlier)
    assert last["content"][-1] == {"type": "image_url", "image_url": {"url": url}}


async def test_calls_of_one_reply_run_concurrently_with_caller_contextvars():
    tenant = contextvars.ContextVar("tenant")
    barrier = threading.Barrier(60)
    tenants = []

    def sync_tool():
        barrier.wait(10)
        tenants.append(tenant.get())

    async def async_tool():
        tenants.append(tenant.get())

    tenant.set("acme")
    model = ScriptedModel([[call("sync_tool")] * 60 + [call("async_tool")], "Done."])
    await Agent("A", model=model, tools=[sync_tool, async_tool]).run("Go")
    assert tenants == ["acme"] * 61


async def test_timed_out_tool_has_unknown_outcome():
    release = threading.Event()

    async def async_tool():
        await anyio.sleep_forever()

    for body in (lambda: release.wait(), async_tool):
        assert "may or may not" in (await run_tool(tool(body, name="slow", timeout=0.01)))[1]
    release.set()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tool_awaiting_cancelled_future_fails_without_cancelling_the_run(anyio_backend):
    async def await_cancelled_future():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    assert "CancelledError" in (await run_tool(await_cancelled_future))[1]


@pytest.mark.parametrize("in_thread", [False, True])
async def test_custom_events_are_delivered_while_tool_runs(in_thread):
    thread_event = threading.Event()
    task_event = anyio.Event()

    def sync_tool(ctx: Context):
        ctx.emit("progress", {"done": 1})
        return thread_event.wait(10)

    async def async_tool(ctx: Context):
        ctx.emit("progress", {"done": 1})
        await task_event.wait()
        return True

    agent = Agent(
        "A", model=ScriptedModel([call("sync_tool" if in_thread else "async_tool"), "."]), tools=[sync_tool, async_tool]
    )
    agent.events.on("custom", lambda event: (thread_event.set(), task_event.set()))
    with record(agent) as events:
        await agent.run("Go")
    events.assert_order("tool_started", "custom", "tool_finished")
    events.assert_emitted("custom", name="progress", data={"done": 1})
    events.assert_emitted("tool_finished", result="true")


async def test_timeout_is_unknown_even_if_tool_cleanup_raises():
    keys = []

    @tool(timeout=0.01)
    async def charge(ctx: Context) -> str:
        """Charge."""
        keys.append(ctx.idempotency_key)
        try:
            await anyio.sleep_forever()
        finally:
            raise ConnectionError

    agent = make_agent("A", call("charge"), "Not sure.", call("charge"), "ok", tools=[charge])
    with record(agent) as events:
        await agent.run("Try again", (await agent.run("Go")).session)
    assert [event.status for event in events.of("tool_finished")] == ["unknown", "unknown"]
    assert keys[0] == keys[1]


async def test_cancelled_tool_is_unknown_even_if_cleanup_raises():
    agent = make_agent_with_failing_cleanup(started := anyio.Event())
    with record(agent) as events:
        async with anyio.create_task_group() as group:
            group.start_soon(agent.run, "Go")
            await started.wait()
            group.cancel_scope.cancel()
    events.assert_emitted("tool_finished", status="unknown")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tool_cleanup_error_does_not_suppress_task_cancellation(anyio_backend):
    agent = make_agent_with_failing_cleanup(started := anyio.Event())
    with record(agent) as events:
        task = asyncio.create_task(agent.run("Go"))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
    events.assert_emitted("tool_finished", status="unknown")


async def test_timeout_inside_tool_is_reported_as_tool_error():
    async def fetch() -> None:
        """Fetch."""
        with anyio.fail_after(0):
            await anyio.sleep_forever()

    agent = make_agent("A", call("fetch"), "ok", tools=[fetch])
    assert (await agent.run("Go")).output == "ok"
    assert "TimeoutError" in get_tool_results(agent)[0]
