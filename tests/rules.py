"""Checks that hold for every request and every journal, written from the providers' rules and not from the engine."""

import json
import re
from collections import defaultdict
from itertools import pairwise

OPENING = {"run_started", "run_resumed"}
CLOSING = {"run_completed", "run_suspended", "run_failed", "run_cancelled"}
FIELDS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "tool_calls"},
    "tool": {"role", "content", "tool_call_id"},
}
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_request(request):
    messages = request.messages
    roles = [message["role"] for message in messages]
    assert "system" not in roles[1:], roles
    assert roles[roles[0] == "system"] == "user", roles
    assert roles[-1] in ("user", "tool"), roles
    for pair in pairwise(roles):
        assert pair not in (("user", "user"), ("assistant", "assistant"), ("tool", "user")), roles
    for tool in request.tools:
        assert NAME.fullmatch(tool["function"]["name"])
    call_ids, unanswered_ids = set(), []
    for message in messages:
        assert message.keys() <= FIELDS[message["role"]], message
        if message["role"] == "tool":
            assert unanswered_ids and message["tool_call_id"] == unanswered_ids.pop(0), messages
        else:
            assert not unanswered_ids, messages
        for call in message.get("tool_calls", ()):
            assert request.tools, "native calls in a request without tools"
            assert re.fullmatch(r"[A-Za-z0-9]{9}", call["id"]) and call["id"] not in call_ids, call
            assert NAME.fullmatch(call["function"]["name"]), call
            assert isinstance(json.loads(call["function"]["arguments"]), dict), call
            call_ids.add(call["id"])
            unanswered_ids.append(call["id"])
        content = message["content"]
        if isinstance(content, list):
            assert content and all(part["text"].strip() for part in content if part["type"] == "text"), message
        elif content is None:
            assert message.get("tool_calls"), message
        else:
            assert content.strip(), message
    assert not unanswered_ids, messages


def check_runs(events):
    """Every run begins with one opening event and ends with one closing event."""
    runs = defaultdict(list)
    for event in events:
        if event.run_id is not None:
            runs[event.run_id].append(event.type)
    for types in runs.values():
        assert types[0] in OPENING and types[-1] in CLOSING, types
        assert not (OPENING | CLOSING) & set(types[1:-1]), types
