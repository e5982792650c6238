"""Time each feature and routing pattern through each entry point, on small and large conversations."""

import argparse
import gc
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Annotated, NamedTuple

import anyio
from pydantic import BaseModel

from benchmarks import report
from benchmarks.conversation import ANSWER, CHAIN, CUSTOMER, HISTORY, INVOICE, QUESTION
from benchmarks.environment import create_data_directory
from benchmarks.runner import print_progress
from gravity import (
    Agent,
    Approve,
    Context,
    Emitter,
    Handoff,
    MemoryStore,
    Middleware,
    PostgresStore,
    Result,
    Router,
    SQLiteStore,
    Store,
    Team,
    handoff,
    history,
    patterns,
    tool,
)
from gravity.state import append
from gravity.testing import FunctionModel, call

_RING_SIZES = (20, 200)


class SupportCase(BaseModel):
    number: int


class TypedAnswer(BaseModel):
    text: str


class LookupState(BaseModel):
    numbers: Annotated[list[int], append] = []


class PassThroughMiddleware(Middleware):
    async def wrap_model_call(self, ctx, request, call_next):
        return await call_next(request)

    async def wrap_tool_call(self, ctx, call, call_next):
        return await call_next(call)


class AgentFactory:
    """Builds the conversation's agents, and counts their model calls."""

    def __init__(self, store: Store | None = None, *, result_size: int = 0, needs_approval: bool = False) -> None:
        self.store = store
        self.model_call_count = 0
        self.events = Emitter()
        self.events.on("*", lambda event: None)
        self._padding = " More detail." * (result_size // 13)
        self._needs_approval = needs_approval

    def build_model(self, first_step, steps_by_result: dict | None = None) -> FunctionModel:
        """The model replies with `first_step`, and after a tool with the step whose key its result contains."""

        async def get_reply(request):
            self.model_call_count += 1
            last_message = request.messages[-1]
            if last_message["role"] != "tool":
                return first_step
            return next(step for text, step in steps_by_result.items() if text in last_message["content"][:1200])

        return FunctionModel(get_reply)

    def build_triage(self, step=None, **options) -> Agent:
        return self._build_agent("triage", CUSTOMER, step or call("transfer_to_billing"), **options)

    def build_billing(self, step=ANSWER, **options) -> Agent:
        return self._build_agent("billing", INVOICE, step, **options)

    def build_team(self, target="billing", step=None, **options) -> Team:
        return Team([self.build_triage(step, handoffs=[target], **options), self.build_billing(**options)])

    def _build_agent(self, name: str, result: str, step, tool_kind: str = "async", **options) -> Agent:
        model = self.build_model(call("find", number=7), {result: step, ANSWER: ANSWER})
        options = {"store": self.store, "events": self.events, **options}
        return Agent(name, model=model, instructions="Help.", tools=[self._build_tool(result, tool_kind)], **options)

    def _build_tool(self, result: str, tool_kind: str):
        async def find_async(number: int) -> str:
            return result + self._padding

        def find_sync(number: int) -> str:
            return result + self._padding

        async def find_and_update_state(ctx: Context, number: int) -> str:
            ctx.update(numbers=number)
            return result + self._padding

        function = {"async": find_async, "sync": find_sync, "stateful": find_and_update_state}[tool_kind]
        needs_approval = self._needs_approval and result is INVOICE
        return tool(function, name="find", description="Look it up.", needs_approval=needs_approval)


def build_with_async_listener(factory: AgentFactory) -> Team:
    async def ignore_event(event):
        pass

    events = Emitter()
    events.on("*", ignore_event)
    return factory.build_team(events=events)


def build_with_summary(factory: AgentFactory) -> Team:
    summary = history.summary(factory.build_model("They were charged twice."), keep=1)
    return factory.build_team(handoff("billing", history=summary))


def build_with_router(factory: AgentFactory) -> Team:
    async def route_to_billing(ctx):
        return Handoff("billing")

    triage = factory.build_triage(call("transfer_to_router"), handoffs=["router"])
    return Team([triage, Router("router", route_to_billing), factory.build_billing()])


def build_with_guards(factory: AgentFactory) -> Team:
    async def allow_all(ctx, output=None):
        pass

    return factory.build_team(guards=[allow_all], answer_guards=[allow_all])


def build_with_typed_output(factory: AgentFactory) -> Team:
    billing = factory.build_billing(TypedAnswer(text=ANSWER).model_dump_json(), output=TypedAnswer)
    return Team([factory.build_triage(handoffs=["billing"]), billing])


def build_ring(factory: AgentFactory, agent_count: int) -> Team:
    """Each member can hand off to the next, and the ninth answers."""
    agents = []
    for index in range(agent_count):
        target = f"desk{(index + 1) % agent_count}"
        step = ANSWER if index == len(CHAIN) - 1 else call(f"transfer_to_{target}")
        agents.append(Agent(f"desk{index}", model=factory.build_model(step), handoffs=[target]))
    return Team(agents, events=factory.events)


type BuildTeam = Callable[[AgentFactory], Team]

PLAIN_HANDOFF = "Plain handoff"
REBUILT_AGENTS = "Agents built for each request"
FEATURES: dict[str, BuildTeam] = {
    PLAIN_HANDOFF: AgentFactory.build_team,
    "Typed payload": lambda factory: factory.build_team(
        handoff("billing", payload=SupportCase), call("transfer_to_billing", number=7)
    ),
    "History filter": lambda factory: factory.build_team(handoff("billing", history=history.last(3))),
    "Summary": build_with_summary,
    "Returning handoff": lambda factory: factory.build_team(handoff("billing", returns=True)),
    "Router": build_with_router,
    "Swarm": lambda factory: patterns.swarm([factory.build_triage(), factory.build_billing()]),
    "Supervisor": lambda factory: patterns.supervisor(factory.build_triage(), [factory.build_billing()]),
    "Pipeline": lambda factory: patterns.pipeline(
        [factory.build_triage("A customer on the gold plan."), factory.build_billing()]
    ),
    "Sync tools": lambda factory: factory.build_team(tool_kind="sync"),
    "Typed state": lambda factory: factory.build_team(tool_kind="stateful", state_type=LookupState),
    "Typed output": build_with_typed_output,
    "Guards": build_with_guards,
    "Empty middleware": lambda factory: factory.build_team(middleware=[PassThroughMiddleware()]),
    "Async listener": build_with_async_listener,
    REBUILT_AGENTS: AgentFactory.build_team,
}


async def call_run(team: Team, messages) -> Result:
    return await team.run(messages)


async def call_stream(team: Team, messages) -> Result:
    async with team.stream(messages) as stream:
        async for _ in stream:
            pass
    return stream.result


async def call_resume(team: Team, messages) -> Result:
    session = team.store.session()
    await team.submit(messages, session)
    return await team.resume(session)


async def call_resolve(team: Team, messages) -> Result:
    [request] = (await team.run(messages)).pending
    return await team.resolve(request.id, Approve())


async def call_in_own_loop(team: Team, messages) -> Result:
    result = await team.agents["triage"].run(messages)
    while result.handoff:
        result = await team.agents[result.handoff.target].resume(result.session)
    return result


@dataclass(frozen=True)
class EntryPoint:
    """How a team is called. `call_team=None` means `run_sync`."""

    call_team: Callable[[Team, object], Awaitable[Result]] | None = call_run
    create_store: Callable[[], Store] = MemoryStore
    backend: str = "asyncio"


class Cell(NamedTuple):
    feature: str
    entry_point: str = "run"
    large: bool = False


def measure_model_call(
    build_team: BuildTeam, entry_point: EntryPoint, duration: float, *, large: bool = False, rebuild: bool = False
) -> float:
    """Return microseconds of CPU time for each model call. `large` adds 200 messages and 20 kB tool results."""
    needs_approval = entry_point.call_team is call_resolve
    factory = AgentFactory(entry_point.create_store(), result_size=20_800 * large, needs_approval=needs_approval)
    messages = [*HISTORY[:200], {"role": "user", "content": QUESTION}] if large else QUESTION
    shared_team = build_team(factory)
    cpu_time = 0.0

    def check_answer(result: Result) -> None:
        assert getattr(result.output, "text", result.output) == ANSWER, result

    def generate_teams() -> Iterator[Team]:
        """Yield a team for each conversation, the first two to warm up, and then set `cpu_time`."""
        nonlocal cpu_time
        yield from (shared_team, shared_team)
        factory.model_call_count = 0
        deadline = time.perf_counter() + duration
        start = time.process_time()
        while factory.model_call_count == 0 or time.perf_counter() < deadline:
            yield build_team(factory) if rebuild else shared_team
        cpu_time = time.process_time() - start

    async def run_conversations() -> None:
        async with factory.store:
            for team in generate_teams():
                check_answer(await entry_point.call_team(team, messages))

    if entry_point.call_team:
        anyio.run(run_conversations, backend=entry_point.backend)
    else:
        for team in generate_teams():
            check_answer(team.run_sync(messages))
    return cpu_time / factory.model_call_count * 1e6


def list_entry_points(data_directory: str, postgres_dsn: str | None) -> dict[str, EntryPoint]:
    entry_points = {
        "run": EntryPoint(),
        "run_sync": EntryPoint(None),
        "stream": EntryPoint(call_stream),
        "resume": EntryPoint(call_resume),
        "resolve": EntryPoint(call_resolve),
        "Own loop": EntryPoint(call_in_own_loop),
        "trio": EntryPoint(backend="trio"),
        "SQLite": EntryPoint(create_store=lambda: SQLiteStore(f"{data_directory}/features.db")),
    }
    if postgres_dsn:
        entry_points["PostgreSQL"] = EntryPoint(create_store=lambda: PostgresStore(postgres_dsn))
    return entry_points


def measure_features(entry_points: dict[str, EntryPoint], duration: float, round_count: int) -> str:
    samples: dict[Cell, list[float]] = defaultdict(list)
    for round_index in range(round_count):
        for feature, build_team in FEATURES.items():
            print_progress(f"{feature}: round {round_index + 1} of {round_count}")
            for name, entry_point in entry_points.items():
                for large in (False, True):
                    options = {"large": large, "rebuild": feature == REBUILT_AGENTS}
                    samples[Cell(feature, name, large)].append(
                        measure_model_call(build_team, entry_point, duration, **options)
                    )
    medians = {cell: median(values) for cell, values in samples.items()}
    rows = []
    for feature in FEATURES:
        row = [feature, f"{medians[Cell(feature)] / medians[Cell(PLAIN_HANDOFF)]:.2f}"]
        for name in entry_points:
            row.append(" / ".join(report.format_number(medians[Cell(feature, name, large)]) for large in (False, True)))
        rows.append(row)
    return report.format_table(["Feature", "To plain", *entry_points], rows)


def measure_ring(agent_count: int, duration: float, round_count: int) -> str:
    samples = [
        measure_model_call(lambda factory: build_ring(factory, agent_count), EntryPoint(), duration)
        for _ in range(round_count)
    ]
    return f"{report.format_number(median(samples), 'µs')} in a team of {agent_count} agents"


def build_sections(duration: float, round_count: int, postgres_dsn: str | None = None) -> dict[str, str]:
    with create_data_directory() as data_directory:
        table = measure_features(list_entry_points(data_directory, postgres_dsn), duration, round_count)
    ring_costs = ", and ".join(measure_ring(size, 5 * duration, round_count) for size in _RING_SIZES)
    return {"features": f"{table}\n\nA handoff costs {ring_costs}. Measured on {report.describe_machine()}."}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    report.add_mode_arguments(parser, "one short round")
    arguments = parser.parse_args()
    gc.freeze()  # Otherwise one short round would be charged for a collection of all imported modules.
    duration = 0.02 if arguments.quick else 0.06
    round_count = 1 if arguments.quick else 3
    sections = build_sections(duration, round_count, os.environ.get("GRAVITY_TEST_POSTGRES"))
    report.publish_sections(sections, arguments.write)
    print("Microseconds of CPU time for each model call, small / large, with an in-process model.")


if __name__ == "__main__":
    main()
