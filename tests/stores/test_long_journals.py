"""Journals that are read in several pages and replayed in several slices."""

import gc

import anyio
import pytest

from gravity import Agent, MemoryStore, Team
from gravity.testing import CrashingStore, FunctionModel
from tests.stores.refunds import append_events

TURN_COUNT = 1_100


def make_team(store):
    return Team([Agent("A")], model=FunctionModel(lambda request: "Hi"), store=store)


async def store_long_session(store, text="Hello"):
    """Return the number of events."""
    source = MemoryStore()
    await make_team(source).run(text, "s")
    events = await source.read("s", 0, None) * TURN_COUNT
    await append_events(store, "s", *events)
    return len(events)


async def test_a_long_session_is_read_whole(store):
    length = await store_long_session(store)
    assert [event.seq for event in await store.session("s").events()] == list(range(1, length + 1))
    assert [event.seq for event in await store.session("s").events(5, limit=4_000)] == list(range(6, 4_006))
    await make_team(store).run("Hello again", "s")
    assert len(await store.session("s").messages()) == 2 * TURN_COUNT + 2
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize("backend", ["memory"])
async def test_other_tasks_run_during_a_replay(store, monkeypatch):
    monkeypatch.setattr("gravity.stores._replay._SLICE_SECONDS", 0)
    length = await store_long_session(store)
    switch_count = 0

    async def count_switches():
        nonlocal switch_count
        while True:
            await anyio.lowlevel.checkpoint()
            switch_count += 1

    async with anyio.create_task_group() as group:
        group.start_soon(count_switches)
        await store.session("s").state()
        group.cancel_scope.cancel()
    assert switch_count > length / 100


@pytest.mark.parametrize("backend", ["memory"])
async def test_objects_that_the_application_froze_stay_frozen(store):
    await store_long_session(store)
    gc.freeze()
    try:
        await store.session("s").events()
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("backend", ["memory"])
async def test_a_session_that_is_replaced_between_pages_is_not_mixed_with_its_successor(store):
    class ReplacingStore(CrashingStore):
        is_replaced = False

        async def read(self, session_id, after, limit):
            if after and not self.is_replaced:
                self.is_replaced = True
                await store.session("s").delete()
                await store_long_session(store, "Successor")
            return await super().read(session_id, after, limit)

    await store_long_session(store)
    messages = await ReplacingStore(store).session("s").messages()
    assert {message["content"] for message in messages} == {"Successor", "Hi"}


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("session_count", "max_bytes", "expects_replay"), [(2, None, False), (4, 1, False), (5, 1, True)]
)
async def test_large_sessions_that_take_turns_stay_cached(store, monkeypatch, session_count, max_bytes, expects_replay):
    class RecordingStore(CrashingStore):
        async def claim(self, session_id, after):
            positions.append(after)
            return await super().claim(session_id, after)

    if max_bytes:
        monkeypatch.setattr("gravity.stores._state_cache._MAX_BYTES", max_bytes)
    positions = []
    team = make_team(RecordingStore(store))
    photo = {
        "type": "image_url",
        "image_url": {"url": "data:image/jpeg;base64," + "AAAA" * (1 if max_bytes else 300_000)},
    }
    for _ in range(20):
        for index in range(session_count):
            await team.run([photo], f"s{index}")
    assert (0 in positions[session_count:]) == expects_replay
