"""The team of the corpus. Stored requests hold its tool schemas, so its names and signatures must not change."""

import zlib
from dataclasses import replace
from typing import Annotated

import anyio
from pydantic import BaseModel, Field

from gravity import (
    END,
    PARENT,
    Agent,
    Ask,
    Context,
    Exchange,
    GuardError,
    Handoff,
    Human,
    OutcomeUnknownError,
    Reply,
    Router,
    Team,
    ToolError,
    handoff,
    tool,
)
from gravity.history import Call, last, none, summary, without_tools
from gravity.state import add, append
from gravity.testing import FunctionModel

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
CENTURY = 100 * 365 * 86_400
SUMMARY_MODEL = FunctionModel(
    lambda request: Reply("@summary0", usage={"input_tokens": 9, "output_tokens": 2, "cached_tokens": None}),
    name="summariser",
)


class State(BaseModel):
    notes: Annotated[list[str], append] = []
    total: Annotated[int, add, Field(le=10)] = 0
    topic: str = ""


class Ticket(BaseModel):
    subject: str


class Review(BaseModel):
    verdict: str
    score: int = 0


def redact_results(items):
    """Edit the result of each reply's first call, and keep its other calls."""
    return [
        replace(item, calls=(replace(item.calls[0], result="@redacted0"), *item.calls[1:])) if item.calls else item
        for item in items
    ]


def redact_users(items):
    return [replace(item, content="@masked0") if item.role == "user" else item for item in items]


def insert_exchanges(items):
    invented = Exchange("assistant", "Triage", "@invented1", (Call("lookup", '{"key": "@invented2"}', "@invented3"),))
    return [Exchange("user", content="@invented0"), *items[-2:], invented]


def repeat_exchanges(items):
    return [*items[-2:], *items[-1:], *(replace(item, content="@copy0") for item in items[-1:])]


FILTERS = {
    "all": None,
    "copy": list,
    "none": none,
    "last_1": last(1),
    "last_3": last(3),
    "without_tools": without_tools,
    "users": lambda items: [item for item in items if item.role == "user"],
    "alternate": lambda items: items[::2],
    "reverse": lambda items: items[:-4:-1],
    "redact_results": redact_results,
    "redact_users": redact_users,
    "insert": insert_exchanges,
    "repeat": repeat_exchanges,
    "summary": summary(SUMMARY_MODEL, keep=1),
}
EXITS = {"END": END, "PARENT": PARENT}


def make_tools(effects):
    """The tools of every agent. Those with an effect append it to `effects`."""

    async def lookup(ctx: Context, key: str) -> str:
        ctx.emit("looked_up", {"key": key} if key[-1] < "5" else None)
        return f"{key}r " + "detail " * (20 if key.endswith("7") else 0)

    async def remember(ctx: Context, key: str, amount: int) -> str:
        ctx.update(notes=key)
        ctx.update(total=amount)
        return ""

    async def take_photo(key: str) -> list:
        return [f"{key}r", IMAGE]

    async def pay(ctx: Context, key: str, failure: str = "") -> str:
        effects.append(["pay", key])
        errors = {"tool": ToolError(f"{key}e"), "crash": KeyError(key), "unknown": OutcomeUnknownError(f"{key}e")}
        if failure:
            raise errors[failure]
        return f"{key}r"

    @tool(timeout=0.001)
    async def hang(key: str) -> str:
        await anyio.sleep_forever()

    @tool(idempotent=True)
    async def synchronise(key: str) -> str:
        effects.append(["synchronise", key])
        await anyio.lowlevel.checkpoint()
        return f"{key}r"

    async def refund(ctx: Context, key: str, amount: int) -> list:
        effects.append(["refund", key, amount])
        ctx.update(topic=key)
        await anyio.lowlevel.checkpoint()
        return [f"{key}r", IMAGE] if amount == 9 else f"{key}r"

    async def ask_user(ctx: Context, key: str, expires_in: int | None = None) -> Ask:
        if key[-1] < "5":
            ctx.update(notes=key)
        return Ask(f"{key}q", schema=str if key[-1] in "02468" else None, expires_in=expires_in)

    async def hand_off(
        target: str, history: str = "all", returns: bool = False, payload: str | None = None, topic: str = ""
    ) -> Handoff:
        update = {"topic": topic} if topic else None
        return Handoff(EXITS.get(target, target), payload, history=FILTERS[history], returns=returns, update=update)

    return [
        *(lookup, remember, take_photo, pay, hang, synchronise, ask_user, hand_off),
        tool(refund, needs_approval=True),
        tool(refund, name="refund_soon", needs_approval=lambda ctx, args: args["amount"] > 2, expires_in=600),
        tool(refund, name="refund_later", needs_approval=True, expires_in=CENTURY),
    ]


def make_handoffs(effects):
    async def open_ticket(ctx, payload):
        effects.append(["open_ticket", payload.subject])
        if payload.subject.endswith("3"):
            raise ToolError(f"{payload.subject}e")
        ctx.update(notes=payload.subject)

    def decline_transfer() -> Handoff | None:
        return None

    return [
        handoff("Billing", payload=Ticket, on_handoff=open_ticket),
        handoff("Partner", history=none, needs_approval=True),
        handoff("Research", returns=True),
        handoff("Archive", history=without_tools),
        decline_transfer,
    ]


def check_input(ctx):
    if "forbidden" in f"{ctx.input} {ctx.payload} {ctx.note}":
        raise GuardError("Refused.")


def check_answer(ctx, output):
    if "forbidden" in str(output):
        raise GuardError("Refused.")


def dispatch(ctx):
    """Decide by the message alone. After a returning handoff, answer."""
    check_input(ctx)
    if ctx.state.get("topic") == f"routed {ctx.input}":
        return "@routed0"
    decisions = [
        "@routed1",
        Handoff("Billing", "@routed2", history=last(2)),
        Handoff("Research", "@routed3", returns=True),
        Handoff("Archive", history=redact_users, returns=True),
        Handoff("Writer", update={"notes": "@routed4"}),
        Handoff(END, {"routed": "@routed5"}),
    ]
    ctx.update(topic=f"routed {ctx.input}")
    return decisions[zlib.crc32(ctx.input.encode("utf-8", "replace")) % len(decisions)]


def make_team(model, store, effects, *, sticky=True, on_loop=None):
    """Each agent has `model` itself, so that a hand-written loop can run it too."""
    tools = make_tools(effects)
    common = {"model": model, "tools": tools, "state_type": State}
    members = [
        Agent("Triage", instructions="Route.", handoffs=make_handoffs(effects), guards=[check_input], **common),
        Agent("Billing", guards=[check_input], **common),
        Agent("Partner", **common),
        Agent("Research", handoffs=[PARENT, END], **common),
        Agent("Archive", history=last(3), **common),
        Agent("Historian", history=summary(SUMMARY_MODEL, keep=2, over=5), **common),
        Agent("Writer", model=model, answer_guards=[check_answer], then=Handoff("Editor", history=last(2))),
        Agent("Editor", model=model, output=Review),
        Agent("Intake", must_hand_off=True, **common),
        Agent("Supervisor", **common),
        Router("Dispatcher", dispatch, state_type=State),
        Human("Person"),
    ]
    return Team(members, store=store, sticky=sticky, on_loop=on_loop, state_type=State)
