"""A support desk to try Gravity on: `gravity demo`, or `desk()` in your own code."""

import json
import re
from typing import Any

from gravity import Agent, Context, Human, Model, ModelRequest, Store, Team, ToolError, tool
from gravity.testing import FunctionModel, Step, call

QUESTION = "I was charged twice for order 1042. Can you check what happened?"

_ORDERS: dict[int, dict[str, Any]] = {
    1042: {"item": "desk lamp", "price": 49.0, "times_charged": 2},
    1043: {"item": "notebook", "price": 12.5, "times_charged": 1},
}


def _get_order(order_id: int) -> dict[str, Any]:
    if order_id not in _ORDERS:
        raise ToolError(f"There is no order {order_id}. The orders on this account are 1042 and 1043.")
    return {"order_id": order_id, **_ORDERS[order_id]}


async def look_up_order(order_id: int) -> dict[str, Any]:
    """Look up an order, to check its price in dollars and how many times it was charged."""
    return _get_order(order_id)


@tool(needs_approval=True)
async def refund(ctx: Context, order_id: int, amount: float) -> str:
    """Pay money back. Only for a customer who asks for a refund."""
    order = _get_order(order_id)
    key = f"refunded_{order_id}"
    refunded = ctx.state.get(key, 0)
    refundable = order["price"] * order["times_charged"] - refunded
    if not 0 < amount <= refundable:
        raise ToolError(f"Nothing was refunded: ${refundable:.2f} of order {order_id} is left to refund.")
    ctx.update(**{key: refunded + amount})
    return f"Refunded ${amount:.2f} for order {order_id}."


async def search_known_issues(symptom: str) -> str:
    """Find the fix for a crash, an error or a login problem."""
    if re.search(r"crash|freez|clos", symptom, re.IGNORECASE):
        return "Version 4.1 of the app can crash. Updating to version 4.2 fixes it."
    if re.search(r"log ?in|sign ?in|password", symptom, re.IGNORECASE):
        return "Logins fail after a password change. Signing out on every device fixes it."
    return "No known issue matches. Restarting the app often helps."


def desk(model: str | Model | None = None, store: Store | None = None) -> Team:
    """Triage, Billing, Technical Support and a person for complaints. A refund waits for approval.

    Without `model`, every agent uses a stub model that matches keywords. Each message begins at Triage.
    """
    billing = Agent(
        "Billing",
        description="Charges, payments, invoices, orders and refunds.",
        instructions="You work in billing. Look up the customer's order, then say in two sentences what you found.",
        tools=[look_up_order, refund],
    )
    technical = Agent(
        "Technical Support",
        description="Crashes, errors, bugs and login problems in the app.",
        instructions="You work in technical support. Search the known issues, then give the fix in two sentences.",
        tools=[search_known_issues],
    )
    manager = Human("Manager", description="Complaints about staff, and customers who ask for a person.")
    triage = Agent(
        "Triage",
        instructions="You route customers. Call the one transfer tool that fits the customer's latest message.",
        handoffs=[billing, technical, manager],
    )
    return Team([triage], model=model or FunctionModel(_reply_by_keywords, name="stand-in"), store=store, sticky=False)


_PATTERNS_BY_TOOL = {
    "transfer_to_manager": r"complain|manager|human|person\b|unacceptable|rude",
    "transfer_to_billing": r"charg|bill|invoice|\bpa(y|id)|refund|money|order|price|^\W*\d+\W*$",
    "transfer_to_technical_support": r"crash|error|bug|freez|log ?in|sign ?in|password|broken|\bapp\b|work|install",
}
_ENGINE_TEXT = re.compile(r'<(\w+)[^<>]*>.*?</\1>|^You are ".*?$', re.DOTALL | re.MULTILINE)


def _reply_by_keywords(request: ModelRequest) -> Step:
    """Choose a reply as a model would, from the messages and the offered tools, but by keywords."""
    offered_tools = {definition["function"]["name"] for definition in request.tools}
    customer_texts = _get_customer_texts(request)
    latest_text = customer_texts[-1] if customer_texts else ""
    last_message = request.messages[-1]
    result = last_message["content"] if last_message["role"] == "tool" else None
    if "look_up_order" in offered_tools:
        return _reply_as_billing(customer_texts, result)
    if result:
        return str(result)
    if "search_known_issues" in offered_tools:
        return call("search_known_issues", symptom=latest_text[:200])
    scores = {name: len(re.findall(pattern, latest_text, re.IGNORECASE)) for name, pattern in _PATTERNS_BY_TOOL.items()}
    if not any(scores.values()):
        return "I can help with a charge, a refund, a problem with the app or a complaint. Which is it?"
    tool_name = max(scores, key=scores.__getitem__)
    if scores["transfer_to_manager"]:
        tool_name = "transfer_to_manager"
    return call(tool_name, reason=latest_text[:80])


def _get_customer_texts(request: ModelRequest) -> list[str]:
    """What the customer wrote, without what Gravity adds about the other agents."""
    fragments = []
    for message in request.messages:
        if message["role"] != "user":
            continue
        content = message["content"]
        if not isinstance(content, str):
            content = "\n\n".join(part.get("text", "") for part in content)
        fragments += _ENGINE_TEXT.sub("\0", content).split("\0")
    return [fragment.strip() for fragment in fragments if fragment.strip()]


def _reply_as_billing(customer_texts: list[str], result: str | None) -> Step:
    if result is None:
        order_ids = re.findall(r"(?<![$\d.])\d{4,9}\b", " ".join(customer_texts))
        if not order_ids:
            return "What is the order's number?"
        return call("look_up_order", order_id=int(order_ids[-1]))
    if result.startswith(("Denied", "Expired", "Cancelled")):
        return "I am sorry, the refund was not approved."
    if not result.startswith("{"):
        return result.splitlines()[-1]
    order = json.loads(result)
    request = next((text for text in reversed(customer_texts) if not text.strip("#. ").isdigit()), "")
    if re.search(r"refund|money back", request, re.IGNORECASE):
        return call("refund", order_id=order["order_id"], amount=order["price"])
    summary = f"Order {order['order_id']}, a {order['item']} at ${order['price']:.2f}, was charged"
    if order["times_charged"] == 1:
        return f"{summary} once, as it should be."
    return f"{summary} {order['times_charged']} times. I am sorry. Ask me for a refund, and I will return the extra."
