"""A turn that uses every kind of routing gives the same result after a crash at any write."""

from typing import Annotated

import pytest
from pydantic import BaseModel

from gravity import Agent, Handoff, MemoryStore, Router, StoreError, Team, handoff, history
from gravity.state import append
from gravity.testing import Crash, CrashingStore, FunctionModel
from tests.helpers import call_transfer, dump_messages
from tests.rules import check_request


class HopLog(BaseModel):
    hops: Annotated[list[str], append] = []


def make_stateless_agent(name, reply, **options):
    def check_and_reply(request):
        check_request(request)
        assert name == "Front" or "card-4242" not in dump_messages(request)
        return reply([message["content"] for message in request.messages if message["role"] == "tool"])

    return Agent(name, model=FunctionModel(check_and_reply), **options)


def build_team(store):
    edit = make_stateless_agent("Edit", lambda results: "edited")
    draft = make_stateless_agent("Draft", lambda results: "drafted", then=Handoff(edit, update={"hops": "then"}))
    check = make_stateless_agent("Check", lambda results: "checked", history=history.last(2))
    lead = make_stateless_agent(
        "Lead",
        lambda results: " and ".join(results) or [call_transfer("Draft"), call_transfer("Check")],
        tools=[draft, handoff(Handoff(check, update={"hops": "worker"}), returns=True)],
    )
    summary = history.summary(FunctionModel(lambda request: "gist"), keep=0)
    router = Router("Router", lambda ctx: Handoff("Front", update={"hops": "router"}))
    front = make_stateless_agent(
        "Front", lambda results: call_transfer("Lead"), handoffs=[handoff(lead, history=summary)]
    )
    return Team([router, front], store=store, state_type=HopLog)


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize("stored", [False, True])
async def test_crash_at_any_write_gives_same_result(stored):
    reference_store = CrashingStore(MemoryStore())
    await build_team(reference_store).run("card-4242", "s", message_id="m")
    assert reference_store.writes > 5
    for write in range(1, reference_store.writes + 1):
        store = MemoryStore()
        with pytest.raises(StoreError):
            await build_team(CrashingStore(store, Crash(write, stored))).run("card-4242", "s", message_id="m")
        result = await build_team(CrashingStore(store)).run("card-4242", "s", message_id="m")
        assert result.output == "edited and checked", write
        assert result.path == ["Router", "Front", "Lead", "Draft", "Edit", "Lead", "Check", "Lead"], write
        assert await result.session.state() == {"hops": ["router", "then", "worker"]}, write
