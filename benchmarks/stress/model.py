"""The replies of the stress run's fake model, in the chat-completions protocol."""

import json
import re

INVALID_CALLS = [("no_such_tool", "{}"), ("refund", '{"order": '), ("refund", '{"order": [null]}'), ("", "\0")]

type ToolCall = tuple[str, str]
"""A tool's name and its arguments as text."""


def format_answer(order: int) -> str:
    return f"Order {order} is settled, and there is nothing more for you to do."


def choose_calls(body: dict, order: int) -> list[ToolCall]:
    """The model never repeats a call, so the engine is the cause of any repeated effect."""
    tool_names = [tool["function"]["name"] for tool in body["tools"]]
    if "refund" not in tool_names:
        return [(tool_names[0], "{}")]
    arguments = json.dumps({"order": order})
    earlier_calls = [call["function"] for message in body["messages"] for call in message.get("tool_calls") or ()]
    called_tools = {call["name"] for call in earlier_calls if call["arguments"] == arguments}
    if not called_tools:
        return [("reserve", arguments), ("notify", arguments)]
    if "refund" not in called_tools:
        return [("refund", arguments)]
    return []


def encode_reply(calls: list[ToolCall], order: int, stream: bool) -> str:
    """Return the body of a reply that makes `calls`, or that gives the answer if there are none."""
    if calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        message = {"tool_calls": [{"index": index, "function": function} for index, function in enumerate(functions)]}
        deltas = [message]
    else:
        message = {"content": format_answer(order)}
        deltas = [{"content": word} for word in re.findall(r"\S+ ?", message["content"])]
    if not stream:
        return json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]})
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    return "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
