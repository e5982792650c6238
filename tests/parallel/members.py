"""The members that the tests of parallel handoffs build their teams from."""

from typing import Annotated

from pydantic import BaseModel

from gravity import END, Agent, Handoff, Parallel, Router, tool
from gravity.state import append
from gravity.testing import FunctionModel, call
from tests.rules import check_request


class Notes(BaseModel):
    notes: Annotated[list[int], append] = []
    latest: int = -1


def make_fan_out(target, count, **options):
    """Return a router that opens `count` branches with the payloads `{"n": index}`, and ends with their answers."""

    def decide(ctx):
        if ctx.payload is not None:
            return Handoff(END, ctx.payload)
        return Parallel([Handoff(target, {"n": n}) for n in range(count)], **options)

    return Router("Map", decide)


def make_worker(*tools, name="Worker", **options):
    """Return an agent that calls each tool once, and then answers with the number in its payload."""

    def reply(request):
        check_request(request)
        if tools and request.messages[-1]["role"] != "tool":
            return [call(getattr(each, "name", None) or each.__name__) for each in tools]
        return request.messages[0]["content"]

    model = FunctionModel(reply)
    return Agent(name, instructions=lambda ctx: str(ctx.payload["n"]), tools=tools, model=model, **options)


def make_fan_out_tool(*handoffs):
    return tool(lambda: Parallel(handoffs), name="fan_out")


async def run_by_hand(members, session, result):
    by_name = {member.name: member for member in members}
    while result.handoff:
        result = await by_name[result.handoff.target].resume(session)
    return result


async def list_events(session, event_type):
    return [event for event in await session.events() if event.type == event_type]
