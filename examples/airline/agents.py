"""The tools and the team. A session's id is `customer/chat`."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Annotated

from pydantic import Field, PositiveInt

from gravity import Agent, Context, Human, Model, PostgresStore, Team, Tool, tool

from .bookings import Bookings


async def list_bookings(ctx: Context[Bookings]) -> list[dict]:
    """List the customer's bookings, with fares and refunds in euros."""
    return await ctx.deps.list_all()


@tool(idempotent=True)
async def change_seat(ctx: Context[Bookings], ref: str, seat: Annotated[str, Field(pattern=r"^\d\d?[A-F]$")]) -> str:
    """Move a booking to another seat, such as 12A."""
    await ctx.deps.change_seat(ref, seat)
    return f"{ref} now has seat {seat}."


async def refund(ctx: Context[Bookings], ref: str, euros: PositiveInt) -> str:
    """Refund a booking, once a member of staff approves."""
    await ctx.deps.refund(ref, euros, ctx.idempotency_key)
    return f"Refunded {euros} EUR for {ref}."


async def check_refund(ctx: Context[Bookings], args: dict) -> bool:
    """Every refund needs approval, but an impossible one fails before it reaches the inbox."""
    await ctx.deps.check_refund(args["ref"], args["euros"])
    return True


REFUND_OPTIONS = {"needs_approval": check_refund, "expires_in": timedelta(days=7), "idempotent": True}
REFUND_TOOLS = (
    tool(name="refund_booking", **REFUND_OPTIONS)(refund),
    # Its name in the last release: offered to no model, and kept for the requests that still wait.
    tool(name="refund", when=lambda ctx: False, **REFUND_OPTIONS)(refund),
)


def build_team(
    dsn: str, model: str | Model | Callable[[Context], Model], refund_tools: Sequence[Tool] = REFUND_TOOLS
) -> Team:
    staff = Human("Staff", description="A person, for complaints.")
    bookings = Agent(
        "Bookings",
        description="Shows bookings and changes seats.",
        instructions="You look after an airline's bookings. Use your tools, and answer briefly.",
        tools=[list_bookings, change_seat],
        handoffs=["Refunds", staff],
    )
    refunds = Agent(
        "Refunds",
        description="Refunds bookings.",
        instructions="You refund an airline's bookings. Look the fare up, and say that it is paid only once it is.",
        tools=[list_bookings, *refund_tools],
        handoffs=["Bookings", staff],
    )
    triage = Agent(
        "Triage",
        instructions="You are an airline's front desk. Transfer the customer, or ask what they need.",
        handoffs=[bookings, refunds, staff],
    )
    return Team(
        [triage],
        model=model,
        store=PostgresStore(dsn),
        deps=lambda session_id: Bookings(dsn, customer=session_id.partition("/")[0]),
        on_loop="Staff",
    )
