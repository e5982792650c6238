"""The tests of a store's mailbox."""

import contextlib
import threading
from functools import partial

import anyio
import anyio.to_thread

from gravity.errors import LimitError
from gravity.stores.base import Store
from gravity.testing._conformance.base import (
    UNUSUAL_TEXTS,
    ConformanceBase,
    claim_session,
    list_ids,
    requires_feature,
    run_concurrently,
    store_session,
)

_TIMEOUT = 60


async def _add_command(store: Store, text: str, session_id: str = "s") -> int:
    return (await store.add_command(session_id, text, [text])).position


async def _read_texts(store: Store) -> list[str]:
    return [command.text for command in await store.read_commands("s")]


async def _is_refused(store: Store, is_bounded: bool) -> bool:
    try:
        await store.add_command("s", "extra", ["extra"], is_bounded=is_bounded)
    except LimitError:
        return True
    return False


async def _check_status(store: Store, expected: str) -> None:
    assert [info.status for info in await store.sessions()] == [expected]
    for status in ("idle", "ready", "running", "waiting", "failed"):
        assert await store.sessions(status=status) == (["s"] if status == expected else [])


class MailboxConformance(ConformanceBase):
    @requires_feature("has_mailbox")
    async def test_commands_are_read_in_order_and_positions_are_not_reused(self) -> None:
        async with self._open_stores(2) as (store, other):
            assert await store.read_commands("s") == []
            first = await _add_command(store, "one")
            second = await _add_command(other, "two")
            assert 0 < first < second
            assert await store.read_commands("s") == [(first, "one"), (second, "two")]
            assert await store.read_commands("s", first) == [(second, "two")]
            assert [(info.id, info.agent, info.length) for info in await store.sessions()] == [("s", "", 0)]
            assert await store.remove_command("s", second) and await store.remove_command("s", first)
            assert not await store.remove_command("s", first) and not await store.remove_command("unknown", first)
            assert await store.sessions() == await store.list_due(0.0) == []
            assert await _add_command(store, "one") > second

    @requires_feature("has_mailbox")
    async def test_a_repeated_key_returns_the_stored_command(self) -> None:
        async with self._open_stores(2) as (store, other):
            stored = [await store.add_command("s", "text", [key]) for key in UNUSUAL_TEXTS]
            assert await other.read_commands("s") == stored
            assert [await other.add_command("s", "again", ["new", key]) for key in UNUSUAL_TEXTS] == stored
            assert (await other.add_command("s", "added", ["new", "new"])).text == "added"
            assert (await other.add_command("t", "elsewhere", ["new"])).text == "elsewhere"

    @requires_feature("has_mailbox")
    async def test_one_of_several_concurrent_callers_adds_or_removes_a_command(self) -> None:
        async with self._open_stores(4) as stores:
            positions: set[int] = set()
            removals: list[bool] = []

            async def add(store: Store) -> None:
                positions.add(await _add_command(store, "same"))

            async def remove(store: Store) -> None:
                removals.append(await store.remove_command("s", min(positions)))

            await run_concurrently(*(partial(add, store) for store in stores))
            await run_concurrently(*(partial(remove, store) for store in stores))
            assert len(positions) == 1 and sorted(removals) == [False, False, False, True]

    @requires_feature("has_mailbox")
    async def test_a_reader_that_follows_positions_misses_no_concurrent_command(self) -> None:
        async with self._open_stores(4) as (store, *senders):
            texts: list[str] = []

            async def send(index: int) -> None:
                for number in range(15):
                    await _add_command(senders[index], f"{index}-{number}")

            async def follow() -> None:
                after = 0
                with anyio.fail_after(_TIMEOUT):
                    while len(texts) < 45:
                        await anyio.sleep(0)
                        for command in await store.read_commands("s", after):
                            texts.append(command.text)
                            after = command.position

            await run_concurrently(follow, *(partial(send, index) for index in range(3)))
            assert texts == await _read_texts(store)

    @requires_feature("has_mailbox")
    async def test_a_full_mailbox_refuses_commands(self) -> None:
        async with self.open_store(60) as store:

            async def add(number: int) -> None:
                await store.add_command("s", "text", [str(number)], is_bounded=number < 1_000)

            await run_concurrently(*(partial(add, number) for number in range(1_000)))
            assert await _is_refused(store, is_bounded=True)
            await add(0)  # a repetition is not refused
            await run_concurrently(*(partial(add, number) for number in range(1_000, 2_000)))
            assert await _is_refused(store, is_bounded=False)
            positions = [command.position for command in await store.read_commands("s")]
            assert await (await claim_session(store)).append(consumed=positions[:1_001])
            assert not await _is_refused(store, is_bounded=True)

    @requires_feature("has_mailbox")
    async def test_a_batch_consumes_commands_only_if_it_is_stored(self) -> None:
        async with self._open_stores(2) as (store, other):
            first = await _add_command(other, "one")
            second = await _add_command(other, "two")
            stale = await claim_session(store)
            writer = await claim_session(store)
            assert not await stale.append("event", consumed=[first])
            assert await _read_texts(other) == ["one", "two"]
            assert await writer.append(consumed=[first, second + 100])
            claim = await store.claim("s", 0)
            assert claim is not None and claim.has_commands
            assert await (await claim_session(store)).append("event", consumed=[second], release=True)
            claim = await other.claim("s", 0)
            assert claim is not None and not claim.has_commands

    @requires_feature("has_mailbox")
    async def test_commands_change_the_listed_status_and_make_a_session_due(self) -> None:
        async with self._open_stores(2) as (store, other):
            for status, while_parked in (("idle", "ready"), ("failed", "ready"), ("waiting", "waiting")):
                parked = await _add_command(other, "parked")
                await store_session(store, "s", status=status, parked_through=parked)
                await _check_status(other, while_parked)
                assert await other.list_due(0.0) == []
                newer = await _add_command(other, "newer")
                await _check_status(other, "ready")
                assert await other.list_due(0.0) == ["s"]
                assert await other.remove_command("s", newer)
                assert await other.list_due(0.0) == []
                assert await other.erase_idle(0) == 0
                assert await other.remove_command("s", parked)
                await _check_status(other, status)
            assert await other.erase_idle(0) == 0, "a wait for a signal has no request row, and must be kept"
            await _add_command(other, "during a turn")
            assert await (await claim_session(store)).append("event", status="running")
            await _check_status(other, "running")
            assert await other.list_due(0.0) == []

    @requires_feature("has_mailbox")
    async def test_due_at_applies_to_any_status_and_to_a_batch_without_events(self) -> None:
        async with self._open_stores(2) as (store, other):
            await store_session(store, "s")
            await store_session(store, "retry", status="ready", due_at=100.0)
            for session_id in ("s", "empty"):
                assert await (await claim_session(store, session_id)).append(due_at=100.0, release=True)
            assert await other.list_due(99.0) == []
            assert await other.erase_idle(0) == 0
            assert sorted(await other.list_due(100.0)) == ["empty", "retry", "s"]
            await _add_command(other, "one", "retry")
            assert await other.list_due(99.0) == ["retry"]
            assert await (await claim_session(store)).append(release=True)
            assert await other.erase_idle(0) == 1

    @requires_feature("has_mailbox")
    async def test_erase_removes_the_commands_and_their_keys(self) -> None:
        async with self.open_store(60) as store:
            await _add_command(store, "one")
            await store.session("s").delete()
            assert await _read_texts(store) == await list_ids(store) == []
            assert (await store.add_command("s", "two", ["one"])).text == "two"

    @requires_feature("has_mailbox")
    async def test_the_holder_is_notified_of_a_command_without_writing(self) -> None:
        async with self._open_stores(2) as (store, other):
            await claim_session(store)
            await _add_command(other, "between claim and subscription")
            notified = threading.Event()
            with contextlib.closing(store.subscribe_commands("s", notified.set)):
                assert await anyio.to_thread.run_sync(notified.wait, _TIMEOUT)
                notified.clear()
                await _add_command(other, "later")
                assert await anyio.to_thread.run_sync(notified.wait, _TIMEOUT)
            notified.clear()
            await _add_command(store, "after close")
            assert not notified.is_set()

    @requires_feature("has_mailbox")
    async def test_the_holder_is_notified_before_an_append_returns(self) -> None:
        async with self._open_stores(2) as (store, other):
            writer = await claim_session(store)
            notified = threading.Event()
            with contextlib.closing(store.subscribe_commands("s", notified.set)):
                assert await writer.append("event") and not notified.is_set()
                for release in (False, True):
                    notified.clear()
                    await _add_command(other, str(release))
                    assert await writer.append("event", release=release) and notified.is_set()

    @requires_feature("has_mailbox")
    async def test_a_command_that_races_with_the_release_leaves_the_session_due(self) -> None:
        async with self._open_stores(2) as (store, other):
            for number in range(20):
                parked = await _add_command(other, f"parked {number}")
                writer = await claim_session(store)
                release = partial(writer.append, "event", status="waiting", parked_through=parked, release=True)
                calls = [release, partial(_add_command, other, str(number))]
                await run_concurrently(*(calls if number % 2 else reversed(calls)))
                assert await other.list_due(0.0) == ["s"]

    @requires_feature("has_mailbox")
    async def test_waiters_notice_a_mailbox_change_and_a_release(self) -> None:
        async with self._open_stores(2) as (store, other):
            with anyio.fail_after(_TIMEOUT), store.session("s").watch() as watch:
                await claim_session(other)
                position = await _add_command(other, "one")
                add = partial(_add_command, other, "two")
                for change in (partial(other.remove_command, "s", position), add, partial(other.release, "s")):
                    while await watch.wait(0):
                        pass
                    await change()
                    assert await watch.wait()
                assert await store.wait_for_work()
