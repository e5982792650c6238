"""What a stored session reads as, and what it does on resume, as JSON data by aspect.

Every text that a user, a model or a tool wrote in the corpus holds a marker such as `@user12`. The markers in a
request show what its model was told, whatever Gravity's own wording is.
"""

import json
import re
import time
from collections import Counter

from gravity import Agent, Answer, Approve, GravityError
from gravity.testing import FunctionModel, call

from .adapter import internals
from .team import make_team

MARKER = re.compile(r"@[a-z]+\d+[a-z]?")
REQUEST_FIELDS = ("id", "kind", "agent", "tool", "args", "message", "schema", "expires_at", "opened_at")


def find_markers(value):
    return MARKER.findall(json.dumps(value))


def to_data(value):
    return json.loads(json.dumps(value, default=lambda model: model.model_dump()))


def describe_result(result):
    return {
        "status": result.status,
        "output": result.output,
        "last_agent": result.last_agent.name,
        "path": list(result.path),
        "pending": [[request.kind, request.tool] for request in result.pending],
        "usage": [result.usage.requests, result.usage.input_tokens, result.usage.output_tokens],
        "error": result.error and result.error[0],
    }


async def read_visible_entries(session):
    """A call's result may hold Gravity's own wording, so only its markers count."""
    visible = to_data(await internals.get_visible_entries(session))
    for entries in visible.values():
        for entry in entries:
            for tool_call in entry["calls"]:
                tool_call["result"] = find_markers(tool_call["result"])
    return visible


async def read_views(team, session, agents):
    requests = {agent: await team.view(session, agent) for agent in agents}
    return {agent: {"messages": request.messages, "native": request.native} for agent, request in requests.items()}


async def read_session(team, session):
    """The aspects that can be read without changing the session."""
    events = await session.events()
    message_ids = [event.message_id for event in events if getattr(event, "message_id", None)]
    # Supervisor is seldom involved, so its view is usually that of an agent that sees only what is public.
    involved = dict.fromkeys([*(event.agent for event in events), "Supervisor"])
    views = await read_views(team, session, [name for name in involved if isinstance(team.agents.get(name), Agent)])
    snapshot = {
        "messages": await session.messages(),
        "state": await session.state(),
        "requests": [{name: getattr(request, name) for name in REQUEST_FIELDS} for request in await session.pending()],
        "status": await internals.get_status(session),
        "next_step": await internals.get_next_step(session),
        "peek": describe_result(await team.peek(session)),
        "peek_by_id": {each: describe_result(await team.peek(session, message_id=each)) for each in message_ids},
        "check": await team.check(session),
        "visible_entries": await read_visible_entries(session),
        "view_markers": {agent: find_markers(view["messages"]) for agent, view in views.items()},
        "views": views,
    }
    return to_data(snapshot)


class Resumer:
    """A team whose model does not read its request: Triage and Intake hand off with a filter, and others answer."""

    def __init__(self, store, options):
        self.effects = []
        self.requests = []
        self.reply_counts = Counter()
        self.team = make_team(FunctionModel(self.make_reply), store, self.effects, **options)

    def make_reply(self, request):
        self.requests.append([request.agent, find_markers(request.messages)])
        self.reply_counts[request.agent] += 1
        if request.agent == "Editor":
            return '{"verdict": "@resumed1"}'
        if request.agent == "Intake" or (request.agent == "Triage" and self.reply_counts["Triage"] == 1):
            return call("hand_off", target="Supervisor", history="last_3")
        return "@resumed0"

    async def resume_session(self, session):
        """Resume with every open request granted, and then send one more message."""
        for recorded in (self.effects, self.requests, self.reply_counts):
            recorded.clear()
        start = len(await session.events())
        answers = {
            request.id: Approve() if request.kind == "approval" else Answer("@resumed2")
            for request in await session.pending()
            if request.kind != "human" and (request.expires_at is None or request.expires_at > time.time())
        }
        results = [
            await describe_outcome(self.team.resume(session, answers)),
            await describe_outcome(self.team.run("@resumed3", session, on_pending="cancel")),
        ]
        snapshot = {
            "resume_results": results,
            "resume_effects": sorted(self.effects),
            "resume_state": await session.state(),
            "resume_markers": self.requests,
            "resume_events": [f"{event.agent} {event.type}" for event in await session.events(start)],
        }
        return to_data(snapshot)


async def describe_outcome(pending_result):
    try:
        return describe_result(await pending_result)
    except GravityError as error:
        return {"raised": type(error).__name__}
