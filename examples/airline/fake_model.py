"""A model that matches keywords, so that the service runs without a key."""

import re
from functools import partial

from gravity import Context, Model, ModelRequest
from gravity.testing import FunctionModel, call

AGENTS_BY_KEYWORD = {"complain": "Staff", "refund": "Refunds", "seat": "Bookings", "booking": "Bookings"}


def make_fake_model(ctx: Context) -> Model:
    return FunctionModel(partial(get_reply, ctx.input))


def get_reply(text: str, request: ModelRequest):
    last_message = request.messages[-1]
    if last_message["role"] == "tool":
        return last_message["content"]
    # The result of a call that was approved after the chat continued.
    if late_result := re.fullmatch(r"(?s).*Result: (.*)\n</agent_tool_call>", last_message["content"]):
        return late_result[1]
    target = next((target for word, target in AGENTS_BY_KEYWORD.items() if word in text.lower()), None)
    if target is None:
        return "I can help with bookings, refunds and complaints."
    if target != request.agent:
        return call(f"transfer_to_{target.lower()}")
    if match := re.search(r"(\d+) EUR for (\w+)", text):
        names = [tool["function"]["name"] for tool in request.tools]
        return call(next(name for name in names if name.startswith("refund")), ref=match[2], euros=int(match[1]))
    if match := re.search(r"(\w+) to seat (\w+)", text):
        return call("change_seat", ref=match[1], seat=match[2])
    return call("list_bookings")
