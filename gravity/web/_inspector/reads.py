"""Reading the team and one session."""

import asyncio
from collections.abc import Iterator
from typing import Any

from gravity import Agent, Event, Human, Member, Model, Router, Session, Team, Usage, events
from gravity.transcript import extract_messages
from gravity.web._http import Seq
from gravity.web._inspector.command import Command, CommandContext, SessionCommand
from gravity.web._inspector.errors import remove_python_advice
from gravity.web._state import ConversationState

_EVENTS_PER_PAGE = 5_000
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_BLOCK_TYPES = ("summary_text", "reasoning_text", "reasoning.text")


class GetTeam(Command):
    async def execute(self, context: CommandContext) -> object:
        team = context.team
        return {
            "entry": team.name,
            "members": [
                {"name": name, "description": member.description, "kind": _get_member_kind(member)}
                for name, member in team.agents.items()
            ],
            "durable": team.store.durable,
            "operator": context.operator.name,
            "prefix": context.operator.prefix,
        }


class ReadEvents(SessionCommand):
    """The last page also has `now`, the session's current state."""

    after: Seq = 0

    async def execute(self, context: CommandContext) -> object:
        team = context.team
        session = await self.open_session(context, must_exist=False)
        page = await session.events(self.after, limit=_EVENTS_PER_PAGE)
        if not page:
            return {"events": []}
        state = await ConversationState.load(team, session, self.after)
        for event in page:
            state.apply_event(event)
        rows = [_dump_event(team, event) for event in page]
        if len(page) == _EVENTS_PER_PAGE and await session.events(state.seq, limit=1):
            return {"events": rows, "more": True}
        return {"events": rows, "now": await _dump_state(session, state)}


class GetView(SessionCommand):
    """What `agent` would be shown now, or in `branch` as of the event `at`."""

    agent: str
    at: Seq | None = None
    branch: str | None = None

    async def execute(self, context: CommandContext) -> object:
        session = await self.open_session(context, must_exist=False)
        model_request = await context.team.view(session, self.agent, at=self.at, branch=self.branch)
        return {
            "messages": model_request.messages,
            "tools": model_request.tools,
            "computed": _list_computed_inputs(context.team.agents[self.agent]),
        }


class GetUsage(SessionCommand):
    async def execute(self, context: CommandContext) -> object:
        session = await self.open_session(context, must_exist=False)
        # In a thread, because the first cost in a process loads the price data.
        return await asyncio.to_thread(_list_usage_rows, await session.get_usage())


def _get_member_kind(member: Member) -> str:
    if isinstance(member, Human):
        return "human"
    if isinstance(member, Router):
        return "router"
    return "agent"


def _dump_event(team: Team, event: Event) -> dict[str, Any]:
    row = event.to_dict()
    row["transcript"] = [{"agent": message.agent, "text": message.text} for message in extract_messages(team, event)]
    if isinstance(event, events.ModelFinished):
        row["reasoning"] = "\n\n".join(dict.fromkeys(_iter_reasoning(row.pop("native")))) or None
    elif isinstance(event, events.RunFailed):
        row["message"] = remove_python_advice(event.message)
    return row


def _iter_reasoning(native: object) -> Iterator[str]:
    """The readable reasoning in a reply's provider data. Signatures and encrypted blocks stay on the server."""
    if isinstance(native, list):
        for item in native:
            yield from _iter_reasoning(item)
    elif isinstance(native, dict):
        is_reasoning_block = native.get("thought") is True or native.get("type") in _REASONING_BLOCK_TYPES
        for key, value in native.items():
            is_reasoning = key in _REASONING_KEYS or (is_reasoning_block and key == "text")
            if is_reasoning and isinstance(value, str):
                yield value
            else:
                yield from _iter_reasoning(value)


async def _dump_state(session: Session, state: ConversationState) -> dict[str, Any]:
    return {
        "state": await session.state(),
        "running": state.is_running,
        "failure": state.error_type,
        "failed": state.has_failed,
        "retry_at": state.retry_at,
        "delegated": state.is_delegated,
    }


def _list_computed_inputs(member: Member) -> list[str]:
    """The parts of a model request that the application's code computes, and that no event stores."""
    if not isinstance(member, Agent):
        return []
    is_computed = {
        "instructions": callable(member.instructions),
        "history window": member.history is not None,
        "model": callable(member.model) and not isinstance(member.model, Model),
    }
    return [name for name, value in is_computed.items() if value]


def _list_usage_rows(usage: Usage) -> list[dict[str, Any]]:
    rows = [
        _dump_usage(f"{agent} · {model}", model_usage)
        for agent, agent_usage in usage.by_agent.items()
        for model, model_usage in agent_usage.by_model.items()
    ]
    return [*rows, _dump_usage("Whole session", usage)]


def _dump_usage(name: str, usage: Usage) -> dict[str, Any]:
    cost = usage.cost
    return {
        "name": name,
        "calls": usage.requests,
        "unreported": usage.unreported,
        "tokens": [usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens],
        "cost": None if cost is None else float(cost),
    }
