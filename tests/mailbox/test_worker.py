"""`Team.run_worker` on commands, and stores without a mailbox."""

import anyio
import pytest

from gravity import Approve, Limits, MemoryStore, SessionBusyError, Store, Team
from gravity.testing import call
from tests.helpers import make_agent
from tests.mailbox.scenario import PAY, SESSION, TIMEOUT, Barrier

NO_POLLING = 3600


async def test_a_worker_wakes_for_each_kind_of_command(scenario):
    scenario.configure(PAY, call("export"), "exported", "Did it come?")
    scenario.start(scenario.team.run_worker(poll_interval=NO_POLLING))
    await scenario.remote.submit("first", SESSION)
    await scenario.wait_for_events("request_opened")
    (request,) = await scenario.store.pending()
    await scenario.remote.submit(session=SESSION, answers={request.id: Approve()})
    await scenario.wait_for_events("request_opened", 2)
    await scenario.remote.send_signal(SESSION, "export-done", 1)
    await scenario.wait_for_events("run_completed")
    await scenario.remote.schedule_prompt(SESSION, "Follow up.", delay=0.05)
    await scenario.wait_for_events("run_completed", 2)
    assert await scenario.get_transcript() == ["first", "exported", "Did it come?"]


async def test_a_worker_takes_a_queued_message_when_the_holder_releases(scenario):
    barrier = Barrier("reply 1")
    scenario.configure(barrier, "reply 2")
    await scenario.start_turn(barrier)
    scenario.start(scenario.remote.run_worker(poll_interval=NO_POLLING))
    await scenario.remote.submit("second", SESSION)
    barrier.release()
    await scenario.wait_for_events("run_completed", 2)
    assert await scenario.get_transcript() == ["first", "reply 1", "second", "reply 2"]


async def test_a_worker_takes_a_message_that_arrives_while_it_reports_a_result(scenario):
    async def submit_second_message(result):
        await scenario.remote.submit("second", SESSION, message_id="m2")
        with anyio.move_on_after(0.05), scenario.session.watch() as watch:
            while True:  # the dispatcher lists the session while this task still counts as its worker
                await watch.wait()

    scenario.configure("reply 1", "reply 2")
    await scenario.remote.submit("first", SESSION)
    scenario.start(scenario.team.run_worker(on_result=submit_second_message, poll_interval=NO_POLLING))
    await scenario.wait_for_events("run_completed", 2)
    assert await scenario.get_transcript() == ["first", "reply 1", "second", "reply 2"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_idle_worker_does_not_spin_on_parked_commands(scenario, monkeypatch):
    barrier = Barrier(PAY)
    scenario.configure(barrier)
    turn = await scenario.start_turn(barrier)
    await scenario.remote.submit("parked", SESSION)
    barrier.release()
    await turn.get_result()
    await scenario.remote.submit("parked too", SESSION)
    await scenario.remote.schedule_prompt(SESSION, "Follow up.", delay=3600)
    assert await count_claims_of_idle_worker(scenario, monkeypatch, poll_interval=0.01) <= 1
    assert len(await scenario.store.read_commands(SESSION)) == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_idle_worker_does_not_spin_on_the_commands_of_another_team(scenario, monkeypatch):
    scenario.configure()
    other_team = Team([make_agent("Other", "reply")], store=scenario.open_store())
    claim = await scenario.store.claim(SESSION, 0)
    lock_token = scenario.store.session_lock.try_acquire(SESSION)
    await other_team.submit("first", SESSION)
    await scenario.store.release(SESSION)
    scenario.store.session_lock.release(lock_token)
    assert claim and await scenario.store.read_commands(SESSION)
    assert await count_claims_of_idle_worker(scenario, monkeypatch, poll_interval=NO_POLLING) <= 3
    assert [result.output for result in await other_team.sweep()] == ["reply"]


async def count_claims_of_idle_worker(scenario, monkeypatch, poll_interval):
    claimed_ids = []
    claim = scenario.store.claim

    async def record_claim(session_id, after):
        claimed_ids.append(session_id)
        return await claim(session_id, after)

    monkeypatch.setattr(scenario.store, "claim", record_claim)
    with anyio.move_on_after(0.4):
        await scenario.team.run_worker(poll_interval=poll_interval)
    return len(claimed_ids)


async def test_a_worker_sees_only_its_own_namespace(scenario):
    scenario.configure("reply")
    acme, globex = (scenario.make_team(scenario.store.with_namespace(name)) for name in ("acme", "globex"))
    await acme.submit("first", SESSION)
    await globex.cancel_turn(SESSION)
    assert await globex.sweep() == await scenario.team.sweep() == []
    assert [result.output for result in await acme.sweep()] == ["reply"]


class StoreWithoutMailbox(Store):
    """Has only the methods that a custom store needed in version 0.1."""

    def __init__(self):
        super().__init__()
        self._store = MemoryStore()

    async def claim(self, session_id, after):
        return await self._store.claim(session_id, after)

    async def append(self, batch):
        return await self._store.append(batch)

    async def release(self, session_id):
        await self._store.release(session_id)

    async def read(self, session_id, after, limit):
        return await self._store.read(session_id, after, limit)

    async def erase(self, session_id, epoch):
        return await self._store.erase(session_id, epoch)

    async def erase_idle(self, idle):
        return await self._store.erase_idle(idle)

    async def list_sessions(self, limit, after, recent):
        return await self._store.list_sessions(limit, after, recent)

    async def list_requests(self, limit, after):
        return await self._store.list_requests(limit, after)

    async def locate(self, request_id):
        return await self._store.locate(request_id)

    async def list_due(self, now):
        return await self._store.list_due(now)


class TestStoreWithoutMailbox:
    @pytest.fixture
    def open_store(self):
        store = StoreWithoutMailbox()
        return lambda: store

    @pytest.mark.parametrize("on_busy", ["queue", "steer", "interrupt"])
    async def test_a_message_waits_for_the_lease(self, scenario, on_busy):
        barrier = Barrier("reply 1")
        scenario.configure(barrier, "reply 2")
        turn = await scenario.start_turn(barrier)
        with pytest.raises(SessionBusyError):
            await scenario.remote.submit("refused", SESSION, on_busy=on_busy, limits=Limits(wait=0))
        second_turn = scenario.start(scenario.remote.run("second", SESSION, on_busy=on_busy))
        barrier.release()
        assert [(await task.get_result()).output for task in (turn, second_turn)] == ["reply 1", "reply 2"]

    async def test_commands_work_on_a_free_session(self, scenario):
        scenario.configure(PAY, call("export"), "exported", "Did it come?", PAY)
        await scenario.team.resolve(await scenario.open_approval(), Approve())
        await scenario.team.send_signal(SESSION, "export-done", 1)
        assert await scenario.sweep_outputs() == ["exported"]
        await scenario.team.schedule_prompt(SESSION, "Follow up.")
        assert (await scenario.team.resume(SESSION)).output == "Did it come?"
        await scenario.open_approval()
        with anyio.fail_after(TIMEOUT):
            assert (await scenario.team.cancel_turn(SESSION)).status == "cancelled"
