"""What it costs to refuse a wrong value that is within the size limits: `python -m benchmarks.refusals [name ...]`.

Each case runs in a process of its own, under a cap on its address space. The wrong value is built first and is not
counted. A small wrong value is refused beforehand, so that imports are not counted either. It needs Linux.
"""

import asyncio
import contextlib
import json
import logging
import re
import resource
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import httpx
from pydantic import AfterValidator, BaseModel

from gravity import Agent, Answer, Approve, Ask, Context, GravityError, MemoryStore, Tool, tool
from gravity.state import append
from gravity.testing import ScriptedModel, call
lazy from gravity.web import App, Operator

ADDRESS_SPACE_CAP = 3 * 2**30
CASE_TIMEOUT = 120
MAX_MEGABYTES = 100
MAX_SECONDS = 1

type Attempt = Callable[[], Awaitable[bool]]
"""Offers the wrong value, and returns whether it was refused."""


class Line(BaseModel):
    sku: str
    count: int


class Order(BaseModel):
    lines: list[Line]


class Cart(BaseModel):
    lines: Annotated[list[Line], append] = []


class Sum(BaseModel):
    left: Expression


class Product(BaseModel):
    left: Expression


type Expression = Sum | Product | int


def reject_value(value: int) -> int:
    raise ValueError("wrong")


def place_order(lines: list[Line]) -> None: ...
def add_numbers(lines: list[Annotated[int, AfterValidator(reject_value)]]) -> None: ...
def evaluate(lines: Expression) -> None: ...


SCHEMA_TOOL = Tool(
    "place_order",
    "",
    {"properties": {"lines": {"anyOf": [{"type": "array", "items": Line.model_json_schema()}, {"type": "null"}]}}},
    lambda lines: None,
)


def make_empty_objects(count: int) -> list[Any]:
    return [{} for _ in range(count)]


def make_zeros(count: int) -> list[Any]:
    return [0] * count


def make_wrong_last_line(count: int) -> list[Any]:
    return [*({"sku": "a", "count": 1} for _ in range(count)), {}]


def make_nested_object(depth: int) -> Any:
    return {"left": make_nested_object(depth - 1)} if depth else "wrong"


def dump_compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


async def prepare_arguments(fn: Any, arguments: object) -> Attempt:
    model = ScriptedModel([call("run", dump_compact(arguments)), "Sorry."])
    agent = Agent("A", model=model, tools=[tool(fn, name="run")])

    async def attempt() -> bool:
        await agent.run("Go")
        return model.requests[1].messages[-1]["content"].startswith("Error")

    return attempt


async def prepare_output(text: str) -> Attempt:
    agent = Agent("A", model=ScriptedModel([text, '{"lines": []}']), output=Order)

    async def attempt() -> bool:
        return (await agent.run("Go")).usage.requests == 2

    return attempt


async def prepare_decision(asking_tool: Tool, decision: Answer | Approve) -> Attempt:
    model = ScriptedModel([call(asking_tool.name, lines=[]), "Done."])
    agent = Agent("A", model=model, tools=[asking_tool], store=MemoryStore())
    (request,) = (await agent.run("Go", "s")).pending
    return lambda: raises_error(agent.resume("s", {request.id: decision}))


async def prepare_answer(lines: list[Any]) -> Attempt:
    def ask() -> Ask[Order]:
        return Ask("Which?", schema=Order)

    return await prepare_decision(tool(ask), Answer({"lines": lines}))


async def prepare_edit(lines: list[Any]) -> Attempt:
    return await prepare_decision(tool(place_order, needs_approval=True), Approve({"lines": lines}))


async def prepare_update(lines: list[Any]) -> Attempt:
    def fill(ctx: Context) -> None:
        ctx.update(lines=lines)

    model = ScriptedModel([call("fill"), "Sorry."])
    agent = Agent("A", model=model, tools=[fill], state_type=Cart)

    async def attempt() -> bool:
        await agent.run("Go")
        return model.requests[1].messages[-1]["content"].startswith("Error")

    return attempt


async def prepare_input(items: list[Any]) -> Attempt:
    return lambda: raises_error(Agent("A", model=ScriptedModel(["Hello."])).run(items))


async def prepare_agui(count: int) -> Attempt:
    agent = Agent("A", model=ScriptedModel(["Hello."]), store=MemoryStore())
    app = App(agent, authorize=lambda request: Operator("operator"), sweep_every=None)
    body = dump_compact({"threadId": "t", "runId": "r", "messages": [], "tools": [{}] * count, "context": []}).encode()

    async def attempt() -> bool:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            response = await client.post("/agui", content=body, headers={"content-type": "application/json"})
        return response.status_code in (400, 413, 422)

    return attempt


async def raises_error(work: Awaitable[object]) -> bool:
    with contextlib.suppress(GravityError):
        await work
        return False
    return True


@dataclass(frozen=True)
class Case:
    prepare: Callable[[int], Awaitable[Attempt]]
    count: int


def list_value_cases(kind: str, prepare: Callable[[list[Any]], Awaitable[Attempt]]) -> dict[str, Case]:
    """The longest lists that fit the limit on size, and the longest that fits the limit on containers."""
    return {
        f"{kind}: 1,300,000 empty objects": Case(lambda count: prepare(make_empty_objects(count)), 1_300_000),
        f"{kind}: 249,000 empty objects": Case(lambda count: prepare(make_empty_objects(count)), 249_000),
        f"{kind}: 1,300,000 zeros": Case(lambda count: prepare(make_zeros(count)), 1_300_000),
        f"{kind}: the last of 150,000 items is wrong": Case(
            lambda count: prepare(make_wrong_last_line(count)), 150_000
        ),
    }


CASES = {
    **list_value_cases("arguments", lambda lines: prepare_arguments(place_order, {"lines": lines})),
    **list_value_cases("JSON Schema arguments", lambda lines: prepare_arguments(SCHEMA_TOOL, {"lines": lines})),
    "arguments: 300,000 unknown names": Case(
        lambda count: prepare_arguments(place_order, dict.fromkeys(map(str, range(count)), 0)), 300_000
    ),
    "arguments: a validator refuses 1,900,000 items": Case(
        lambda count: prepare_arguments(add_numbers, {"lines": make_zeros(count)}), 1_900_000
    ),
    "arguments: 249,000 empty objects, encoded twice": Case(
        lambda count: prepare_arguments(place_order, {"lines": dump_compact(make_empty_objects(count))}), 249_000
    ),
    "arguments: 990,000 brackets in strings": Case(
        lambda count: prepare_arguments(place_order, {"lines": ["["] * count}), 990_000
    ),
    "arguments: a recursive union, 90 levels deep": Case(
        lambda count: prepare_arguments(evaluate, {"lines": make_nested_object(count)}), 90
    ),
    **list_value_cases("typed output", lambda lines: prepare_output(dump_compact({"lines": lines}))),
    "typed output: 500,000 fences in prose": Case(lambda count: prepare_output("```{ [a" * count), 500_000),
    "typed output: 600,000 nested arrays between quotes in prose": Case(
        lambda count: prepare_output(f'5" {{"lines": [{"[[]]," * count}[]]}} 7"'), 600_000
    ),
    **list_value_cases("answer", prepare_answer),
    **list_value_cases("edited arguments", prepare_edit),
    **list_value_cases("state update", prepare_update),
    "input: 10,000,000 empty parts": Case(lambda count: prepare_input([{}] * count), 10_000_000),
    "input: a message of 10,000,000 empty parts": Case(
        lambda count: prepare_input([{"role": "user", "content": [{}] * count}]), 10_000_000
    ),
    "input: the last of 249,000 messages is wrong": Case(
        lambda count: prepare_input([{"role": "user", "content": "Hello"}] * count + [{}]), 249_000
    ),
    "input: the last of 100,000 messages with parts is wrong": Case(
        lambda count: prepare_input([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}] * count + [{}]),
        100_000,
    ),
    "POST /agui: 2,500,000 empty tools": Case(prepare_agui, 2_500_000),
}


def read_memory_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


async def run_case(case: Case, count: int) -> dict[str, float]:
    """The rise of the resident set's peak, and the processor time, of one refusal in this process."""
    await (await case.prepare(2))()
    attempt = await case.prepare(count)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline = read_memory_megabytes("VmRSS")
    start = time.process_time()
    is_refused = await attempt()
    seconds = time.process_time() - start
    assert is_refused, "the wrong value was accepted"
    return {"megabytes": read_memory_megabytes("VmHWM") - baseline, "seconds": seconds}


def measure_case(name: str) -> str:
    """The cells of the case's row, measured in a subprocess."""
    command = [sys.executable, "-m", "benchmarks.refusals", "--in-process", name]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=CASE_TIMEOUT)
    except subprocess.TimeoutExpired:
        return f" | over {CASE_TIMEOUT} | missed"
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        return f" | | failed with status {process.returncode}: {last_line[:80]}"
    cost = json.loads(process.stdout)
    is_within_bounds = cost["megabytes"] < MAX_MEGABYTES and cost["seconds"] < MAX_SECONDS
    return f"{cost['megabytes']:.0f} | {cost['seconds']:.2f} | {'met' if is_within_bounds else 'missed'}"


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--in-process"]:
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_CAP, ADDRESS_SPACE_CAP))
        logging.disable()
        case = CASES[arguments[1]]
        print(json.dumps(asyncio.run(run_case(case, case.count))))
        return
    print(f"| Wrong value | Peak MB | CPU seconds | Under {MAX_MEGABYTES} MB and {MAX_SECONDS} s |\n|---|---|---|---|")
    for name in CASES:
        if not arguments or any(word in name for word in arguments):
            print(f"| {name} | {measure_case(name)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
