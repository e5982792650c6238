"""The built-in stores give the same results, also where the conformance suite leaves a custom store free."""

import random

import pytest

from gravity import Agent, ConfigError, MemoryStore, Team, tool
from gravity.stores.base import Batch, Listed
from gravity.testing import CrashingStore, FunctionModel, call
from tests.stores.refunds import append_events

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])

SESSION_IDS = ("a", "a/1", "a/2", "b")
REQUEST_IDS = tuple(f"r{index}" for index in range(6))
STATUSES = ("ready", "running", "waiting", "failed", "idle")


async def apply_random_operation(store, seed):
    rng = random.Random(seed)
    session_id = rng.choice(SESSION_IDS)
    if rng.random() < 0.05:
        return await store.prune(idle=0)
    if rng.random() < 0.1:
        return await store.session(session_id).delete()
    claim = await store.claim(session_id, 0)
    events = [f"event {seed}"] * rng.randrange(0 if claim.facts else 1, 3)
    journal = claim.facts + events
    opened = [
        Listed(request_id, session_id, len(journal), journal[-1], rng.choice([None, 50.0, 150.0]))
        for request_id in rng.sample(REQUEST_IDS, rng.randrange(2))
    ]
    batch = Batch(session_id, claim.epoch, len(claim.facts), events, rng.choice("AB"), rng.choice(STATUSES), opened)
    batch.closed = rng.sample(REQUEST_IDS, rng.randrange(3))
    batch.release = rng.random() < 0.8
    batch.due_at = rng.choice([None, 50.0, 150.0])
    return await store.append(batch)


async def read_everything(store):
    return {
        "sessions": [(info.id, info.agent, info.status, info.length) for info in await store.sessions()],
        "recent": await store.sessions(recent=True, after="a/1"),
        "filtered": await store.sessions(prefix="a/", status="failed"),
        "requests": await store.list_requests(None, None),
        "locations": [await store.locate(request_id) for request_id in REQUEST_IDS],
        "due": await store.list_due(100.0),
    }


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_random_operations_give_the_same_results_as_in_memory(store):
    memory = MemoryStore()
    for seed in range(300):
        assert await apply_random_operation(store, seed) == await apply_random_operation(memory, seed), seed
        assert await read_everything(store) == await read_everything(memory), seed


async def test_an_alias_locates_an_idle_session(store):
    team = Team([Agent("A")], model=FunctionModel(lambda request: "Hi"), store=store)
    await team.run("Hello", "s")
    await team.submit(session="s", alias="alias")
    assert await store.locate("alias") == "s"


async def test_a_ready_session_is_not_due_before_its_time(store):
    await append_events(store, "s", "one", status="ready", due_at=100.0)
    assert await store.list_due(99.0) == []
    assert await store.list_due(100.0) == ["s"]


@pytest.mark.parametrize("is_custom", [False, True])
async def test_the_inbox_is_filtered_by_session_prefix(store, is_custom, monkeypatch):
    monkeypatch.setattr("gravity.stores.base.PAGE_SIZE", 2)
    store = CrashingStore(store) if is_custom else store
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    team = Team([Agent("A", tools=[pay])], model=FunctionModel(lambda request: call("pay")), store=store)
    long_id = "acme/" + "x" * 300
    for session_id in ("acme/1", "acme2", "Acme/1", "acme/%", "zeta/1", f"{long_id}1", f"{long_id}2", "acme/2"):
        await team.run("Pay.", session_id)
    requests = await store.pending()
    for prefix in ("", "acme/", "acme/%", "acme_", long_id, f"{long_id}2", "none"):
        expected = [request for request in requests if request.session_id.startswith(prefix)]
        assert await store.pending(prefix=prefix) == expected
        assert await store.pending(prefix=prefix, limit=2, after=expected[0] if expected else None) == expected[1:3]


@pytest.mark.parametrize("arguments", [{"status": "broken"}, {"prefix": 7}, {"after": 7}, {"limit": -1}], ids=str)
async def test_a_wrong_listing_argument_is_named(store, arguments):
    [name] = arguments
    with pytest.raises(ConfigError, match=name):
        await store.sessions(**arguments)


@pytest.mark.parametrize("change", ["append", "delete"])
async def test_recent_pages_continue_when_the_last_item_changes(store, change):
    for session_id in "abcd":
        await append_events(store, session_id, "one")
    page = await store.sessions(recent=True, limit=2)
    assert page == ["d", "c"]
    await (append_events(store, "c", "two") if change == "append" else store.session("c").delete())
    assert await store.sessions(recent=True, after=page[-1]) == ["b", "a"]
