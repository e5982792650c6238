"""Programs without type arguments, which both type checkers must accept."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from gravity import END, Agent, AnyEvent, Context, Event, Handoff, Human, Limits, Router, Team, handoff, history
from gravity.events import HandoffStarted
from gravity.patterns import pipeline, supervisor, swarm


@dataclass
class Database:
    name: str


class Rating(BaseModel):
    stars: int


def open_database(session_id: str) -> Database:
    return Database(session_id)


async def connect_database(session_id: str) -> Database:
    return Database(session_id)


async def check_database(ctx: Context[Database]) -> bool:
    return bool(ctx.deps.name)


def route_message(ctx: Context) -> Handoff | str:
    return Handoff(END, ctx.payload) if ctx.payload else "Hello."


def print_event(event: Event) -> None: ...


def print_any_event(event: AnyEvent) -> None: ...


plain = Agent(
    "Plain",
    model=lambda ctx: "openai/small" if ctx.state["is_cheap"] else "openai/large",
    instructions=lambda ctx: f"Help {ctx.deps.name} with {ctx.payload['topic']}.",
    guards=[lambda ctx: "password" not in ctx.input],
    answer_guards=[lambda ctx, output: "secret" not in output.lower()],
    history=history.last(3),
)
rater = Agent("Rater", output=Rating, answer_guards=[lambda ctx, rating: rating.stars > 0], history=history.none)
lister = Agent("Lister", output=list[Rating], guards=[check_database], then=rater)
labeller = Agent("Labeller", output=Literal["spam", "ham"], tools=[lister, rater.as_tool(name="rate"), open_database])
optional = Agent("Optional", output=Rating | None, history=history.summary("openai/small"))
desk = Agent("Desk", handoffs=[plain, "Rater", END, handoff(lister, when=lambda ctx: ctx.state["is_open"])])
router = Router("Router", route_message)
members = [plain, rater, lister]

mixed = Team([desk, rater, lister, router, Human("Staff"), Router("Echo", lambda ctx: ctx.deps.name), Team([labeller])])
with_value = Team(members, deps=Database("main"), limits=Limits(max_visits=2), on_loop=rater)
with_function = Team(members, deps=open_database)
with_async_function = Team(members, deps=connect_database)
with_lambda = Team(members, deps=lambda session_id: Database(session_id))
with_model_function = Team(members, model=lambda ctx: ctx.deps.model_name)
with_dict = Team(members, deps={"tenant": "a"})
declared: Team[Database, Rating] = Team(members, deps=connect_database)
patterns = [swarm(members, deps=open_database), supervisor(desk, members), pipeline([plain, rater], sticky=False)]

mixed.events.on("*", print)
mixed.events.on("*", print_event)
mixed.events.on("*", print_any_event)
mixed.events.on("run_failed", print_event)
mixed.events.on("handoff_started", lambda event: print(event.target))
for event_type in ["run_started", "run_completed"]:
    mixed.events.on(event_type, print_event)


async def run_programs() -> None:
    assert_type((await plain.run("Hello", deps=Database("main"))).output, Any)
    assert_type((await rater.run("Hello", deps={"any": "value"})).output, Rating)
    assert_type((await lister.run("Hello", deps=Database("main"))).output, list[Rating])
    assert_type(labeller.run_sync("Hello").output, Literal["spam", "ham"])
    assert_type(optional.run_sync("Hello").output, Rating | None)
    assert_type(rater.clone(name="Critic").run_sync("Hello").output, Rating)
    assert_type((await mixed.run("Hello", deps=7, state={"is_open": True})).output, Any)
    for team in patterns:
        await team.run("Hello", deps=Database("other"))
    await with_value.run("Hello", deps=Database("other"))
    await with_function.run("Hello", deps=Database("other"))
    await with_async_function.run("Hello", deps=Database("other"))
    await with_lambda.run("Hello", deps=Database("other"))
    await with_dict.run("Hello", deps={"tenant": "b"})
    await declared.submit("Hello", "customer-7", message_id="m1")
    await declared.run_worker(on_result=lambda result: print(result.output.stars))
    result = await desk.run("Hello")
    while result.handoff:
        result = await mixed.agents[result.handoff.target].resume(result.session)
    async for event in result.session.follow():
        if event.type == "handoff_started":
            assert_type(event, HandoffStarted)
