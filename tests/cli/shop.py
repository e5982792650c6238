"""The app that the tests copy into a directory as app.py. Its model echoes, or makes the call that a message spells."""

import json
import os
from pathlib import Path
from typing import Literal

import anyio
from pydantic import BaseModel

from gravity import (
    Agent,
    Ask,
    GuardError,
    Handoff,
    Human,
    ModelError,
    Parallel,
    Price,
    Reply,
    Router,
    SQLiteStore,
    Team,
    Wait,
    tool,
)
from gravity.testing import FunctionModel, call


class Address(BaseModel):
    city: str


SCHEMAS = {
    "any": None,
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "size": Literal["Small", "Large"],
    "address": Address,
    "list": list[int],
    "maybe": int | None,
}


@tool(needs_approval=True)
def refund(order: str, amount: float = 49) -> str:
    with open("ledger", "a") as ledger:
        print(order, amount, file=ledger)
    return f"Refunded {amount:g} for {order}."


def ask(kind: str, expires_in: float | None = None) -> Ask:
    return Ask("Which one?", schema=SCHEMAS[kind], expires_in=expires_in)


def wait(kind: str) -> Wait:
    return Wait("shipped", schema=SCHEMAS[kind])


async def hang() -> str:
    await anyio.sleep_forever()


def crash() -> str:
    os._exit(9)


def fail(text: str) -> str:
    raise ValueError(text)


def make_reply(request):
    if Path("outage").exists():
        raise ModelError("The model is down.")
    if request.agent == "Triage":
        return call("transfer_to_billing")
    last = request.messages[-1]
    texts = [part for part in last["content"].split("\n\n") if not part.startswith(("<", "You are"))]
    if last["role"] == "user" and texts and texts[-1].startswith("/"):
        name, arguments = texts[-1][1:].split(" ", 1)
        return call(name, json.loads(arguments))
    usage = {"input_tokens": 1200, "output_tokens": 7, "cached_tokens": None}
    return Reply(f"Heard: {texts[-1] if texts else last['content']}", usage=usage)


def check_politeness(ctx):
    if "idiot" in ctx.input:
        raise GuardError("Please be polite.")


store = SQLiteStore("sessions.db")
model = FunctionModel(make_reply, name="echo")
tools = [ask, fail] if os.environ.get("NO_REFUNDS") else [ask, fail, refund]
billing = Agent("Billing", model=model, tools=tools, guards=[check_politeness], handoffs=[Human("Staff")], store=store)
team = Team([Agent("Triage", model=model, handoffs=[billing])])
in_memory = Team([billing.clone(store=None)])
renamed = Team([Agent("Accounts", model=model)], store=store)
jobs = Team([Agent("Jobs", model=model, tools=[wait, hang, refund])], store=store)
crashing = Team(
    [Agent("Jobs", model=model, tools=[tool(crash, idempotent=True)])], store=SQLiteStore("sessions.db", lease=0.2)
)
odd = Team([Agent("[red]a\u202eb", model=model)], store=store)
priced = Team([billing], prices={"echo": Price(input=2, output=10)})


def fan_out(ctx):
    return "Both are done." if ctx.payload else Parallel([Handoff("Worker", payload={"n": n}) for n in (1, 2)])


worker = Agent("Worker", model=FunctionModel(lambda request: "Checked one document."))
parallel = Team([Router("Map", fan_out), worker], store=store)
