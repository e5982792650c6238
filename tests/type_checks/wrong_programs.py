"""Mistakes that both type checkers must report. Each is marked with mypy's error code."""

from examples.typed_support import Refund, Shop, billing, build_instructions, check_refund, get_total, shop, team
from gravity import Agent, Context, Team
from gravity.events import ToolFinished


def print_tool(event: ToolFinished) -> None: ...


def load_number(session_id: str) -> int:
    return 7


def check_text(ctx: Context[Shop], text: str) -> None: ...


team.events.on("handoff_started", print_tool)  # type: ignore[arg-type]
team.events.once("handoff_started", print_tool)  # type: ignore[arg-type]
team.events.on("handoff_started")(print_tool)  # type: ignore[arg-type]
team.events.on("handoff_started", lambda event: event.tool)  # type: ignore[union-attr]

Team[Shop, Refund]([billing], deps="Tea House")  # type: ignore[arg-type]
Team[Shop, Refund]([billing], deps=load_number)  # type: ignore[arg-type]
Agent[int, Refund]("Billing", instructions=build_instructions)  # type: ignore[arg-type]
Agent[Shop, Refund]("Billing", output=int)  # type: ignore[arg-type]
Agent[Shop, Refund]("Billing", answer_guards=[check_refund, check_text])  # type: ignore[list-item]
Agent("Billing", instruction="Decide.")  # type: ignore[arg-type]

get_total(Context(deps=shop), "1042")  # type: ignore[arg-type]
get_total(Context[int](deps=7), 1042)  # type: ignore[arg-type]


async def run_with_mistakes() -> None:
    await billing.run("Hello", deps="Tea House")  # type: ignore[arg-type]
    await team.resume("customer-7", deps=7)  # type: ignore[arg-type]
    await team.submit("Hello", "customer-7", deps=shop)  # type: ignore[arg-type]
    await team.run("Hello", on_pending="drop")  # type: ignore[arg-type]
    result = await team.run("Hello")
    print(result.output.dollars)  # type: ignore[attr-defined]
    print(team.run_sync("Hello").output.upper())  # type: ignore[attr-defined]
    async with team.stream("Hello") as stream:
        async for event in stream:
            if event.type == "text_delta":
                print(event.target)  # type: ignore[attr-defined]
    for stored in await result.session.events():
        print(stored.target)  # type: ignore[union-attr]
