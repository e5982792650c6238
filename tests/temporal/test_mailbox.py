"""Reaching a session whose turn runs on a worker."""

import asyncio

import pytest
from temporalio.api.enums.v1 import EventType

from gravity import Approve, ConfigError, Context, InvalidAnswerError, SessionWaitingError, Team, Wait
from gravity.temporal import TemporalTeam
from gravity.testing import call
from tests.helpers import get_request_text, make_agent
from tests.temporal.conftest import make_gated_tool, run_worker, wait_for_event

pytestmark = pytest.mark.timeout(90)


class BlockedReply:
    """A step of a script. It replies with `step` once `release` is set."""

    def __init__(self, step):
        self.step = step
        self.started = asyncio.Event()
        self.release = asyncio.Event()

    async def __call__(self, request):
        self.started.set()
        await self.release.wait()
        return self.step


def play_steps(*steps):
    remaining = list(steps)

    async def reply(request):
        step = remaining.pop(0)
        return await step(request) if isinstance(step, BlockedReply) else step

    return reply


async def wait_for_commands(session, count):
    with session.watch() as watch:
        while len(await session.store.read_commands(session.id)) < count:
            await watch.wait(1)


async def wait_for_output(session, output):
    async for event in session.follow():
        if event.type == "run_completed" and event.output == output:
            return


async def list_texts(session):
    return [message["content"] for message in await session.messages()]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_messages_submitted_during_a_turn_get_one_reply_before_a_later_run(connect_team):
    blocked = BlockedReply("First.")
    team = await connect_team(play_steps(blocked, "Both.", "Last."))
    async with run_worker(team):
        first = asyncio.create_task(team.run("a", "s"))
        await blocked.started.wait()
        assert [(await team.submit(text, "s")).status for text in "bc"] == ["waiting", "waiting"]
        last = asyncio.create_task(team.run("d", "s"))
        blocked.release.set()
        assert [(await first).output, (await last).output] == ["First.", "Last."]
    assert await list_texts(team.store.session("s")) == ["a", "First.", "b", "c", "Both.", "d", "Last."]


async def test_a_steering_message_joins_the_turn(connect_team):
    blocked = BlockedReply("Too early.")
    team = await connect_team(play_steps(blocked, "Both."))
    async with run_worker(team):
        first = asyncio.create_task(team.run("a", "s"))
        await blocked.started.wait()
        second = asyncio.create_task(team.run("b", "s", on_busy="steer"))
        await wait_for_commands(team.store.session("s"), 1)
        blocked.release.set()
        assert [(await first).output, (await second).output] == ["Both.", "Both."]


async def test_an_interrupting_message_cancels_the_turn(connect_team):
    blocked = BlockedReply("Never.")
    team = await connect_team(play_steps(blocked, "New."))
    async with run_worker(team):
        first = asyncio.create_task(team.run("a", "s"))
        await blocked.started.wait()
        assert (await team.run("b", "s", on_busy="interrupt")).output == "New."
        assert (await first).status == "cancelled"


async def test_cancel_turn_stops_the_worker_and_keeps_the_queue(connect_team):
    blocked = BlockedReply("Never.")
    team = await connect_team(play_steps(blocked, "Next."))
    async with run_worker(team):
        first = asyncio.create_task(team.run("a", "s"))
        await blocked.started.wait()
        queued = await team.submit("b", "s")
        assert (await team.cancel_turn("s", by="ada")).status == (await first).status == "cancelled"
        await wait_for_output(queued.session, "Next.")
        assert (await team.cancel_turn("s")).status == "completed"


async def test_only_one_of_the_calls_with_one_message_id_is_no_duplicate(connect_team):
    team = await connect_team(["Hello."])
    assert not (await team.submit("Hi", "early", message_id="m")).duplicate
    assert (await team.submit("Hi", "early", message_id="m")).duplicate
    await team.cancel_turn("early")
    async with run_worker(team):
        results = await asyncio.gather(*(team.run("Hi", "s", message_id="m") for _ in range(3)))
        results.append(await team.run("Hi", "s", message_id="m"))
    assert (
        sorted((result.output, result.duplicate) for result in results) == [("Hello.", False)] + [("Hello.", True)] * 3
    )


async def test_resolve_during_a_turn_returns_that_turn_and_not_the_next(connect_team):
    release = asyncio.Event()

    async def look_up() -> str:
        await release.wait()
        return "found"

    team = await connect_team([[call("pay"), call("look_up")], "Paid.", "Next."], tools=[make_gated_tool([]), look_up])
    async with run_worker(team):
        session = (await team.submit("Pay", "s")).session
        opened = await wait_for_event(session, "request_opened")
        await team.submit("More", "s")
        answer = asyncio.create_task(team.resolve(opened.request_id, Approve()))
        stored = [wait_for_commands(session, 2), wait_for_event(session, "request_resolved")]
        _, waiters = await asyncio.wait(map(asyncio.create_task, stored), return_when=asyncio.FIRST_COMPLETED)
        for waiter in waiters:
            waiter.cancel()
        release.set()
        assert (await answer).output == "Paid."
        await wait_for_output(session, "Next.")


async def test_run_raises_for_open_requests_also_behind_a_message_that_waits_for_them(connect_team):
    blocked = BlockedReply(call("pay"))
    team = await connect_team(play_steps(blocked, "Both."), tools=[make_gated_tool([])])
    async with run_worker(team):
        first = asyncio.create_task(team.run("Pay", "s"))
        await blocked.started.wait()
        await team.submit("b", "s")
        blocked.release.set()
        assert len((await first).pending) == 1
        with pytest.raises(SessionWaitingError):
            await team.run("c", "s")
        result = await team.run("d", "s", on_pending="cancel")
    assert (await list_texts(result.session))[-3:] == ["b", "d", "Both."]


async def test_a_signal_continues_the_turn_and_stays_out_of_temporal(connect_team):
    def ship() -> Wait:
        return Wait("shipped", schema=int)

    team = await connect_team([call("ship"), "Shipped."], tools=[ship])
    async with run_worker(team):
        paused = await team.run("Ship it", "s")
        assert [request.kind for request in paused.pending] == ["signal"]
        with pytest.raises(InvalidAnswerError):
            await team.send_signal("s", "shipped", "soon")
        await team.send_signal("s", "shipped", 7, message_id="hook")
        assert (await team.send_signal("s", "shipped", 7, message_id="hook")).duplicate
        await wait_for_output(paused.session, "Shipped.")
    history = await team.client.get_workflow_handle(team.workflow_id("s")).fetch_history()
    assert not any(b"shipped" in event.SerializeToString() for event in history.events)


async def test_prompts_fire_once_each_in_a_session_that_temporal_has_not_run(connect_team):
    team = await connect_team(["One.", "Two."])
    await team.schedule_prompt("s", "Greet them.")
    await team.schedule_prompt("s", "Follow up.", delay=1)
    async with run_worker(team):
        await team.client.get_workflow_handle(team.workflow_id("s")).result()
    assert [event.text for event in await team.store.session("s").events() if event.type == "prompt_fired"] == [
        "Greet them.",
        "Follow up.",
    ]
    assert "Follow up." in get_request_text(team.team.agents["Desk"])


async def test_a_prompt_that_a_tool_schedules_is_a_timer_which_a_message_cancels(connect_team):
    async def remind(ctx: Context) -> str:
        await team.team.schedule_prompt(ctx.session_id, "Follow up.", delay=3600, cancel_on_message=True)
        return "scheduled"

    team = await connect_team([call("remind"), "Will do.", "Bye."], tools=[remind])
    async with run_worker(team):
        await team.run("Remind me", "s")
        handle = team.client.get_workflow_handle(team.workflow_id("s"))
        async for event in handle.fetch_history_events(wait_new_event=True):
            if event.event_type == EventType.EVENT_TYPE_TIMER_STARTED:
                break
        assert event.timer_started_event_attributes.start_to_fire_timeout.seconds > 3000
        await team.run("Never mind", "s")
        await handle.result()


async def test_namespaces_share_no_queue_and_no_workflow(address, store):
    names = ("https://a.example", "https://b.example")
    teams = [Team([make_agent("Desk", name)], store=store.with_namespace(name)) for name in names]
    first, second = [await TemporalTeam.connect(team, address) for team in teams]
    assert first.task_queue != second.task_queue
    async with run_worker(first), run_worker(second):
        results = await asyncio.gather(first.run("Hi", "s"), second.run("Hi", "s"))
        assert tuple(result.output for result in results) == names
        with pytest.raises(ConfigError, match="another store"):
            await first.run("Hi", results[1].session)
        with pytest.raises(ConfigError, match="another database or namespace"):
            await TemporalTeam(teams[1], second.client, task_queue=first.task_queue).run("More", "s")
    assert await store.sessions() == []
