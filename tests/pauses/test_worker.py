"""Work that has no caller gets done, or is shown as failed."""

from contextlib import aclosing, asynccontextmanager, suppress

import anyio
import pytest

from gravity import (
    Agent,
    Approve,
    ConfigError,
    Limits,
    MemoryStore,
    ModelError,
    Router,
    SQLiteStore,
    StoreError,
    Team,
    tool,
)
from gravity.testing import CrashingStore, FunctionModel, call
from tests.data.corpus.files import list_cases, load_journals, write_database
from tests.data.corpus.snapshots import Resumer
from tests.helpers import WAIT_TIMEOUT, CrashOnEventStore, call_transfer, gated_pay, get_pending_id, make_agent

RATE_LIMIT = ModelError("Too many requests.", status=429, retryable=True)
PAY = call(gated_pay.name, amount=5)


def make_team(store, *steps, **options):
    return Team([make_agent("Support", *steps, **options)], store=store)


def make_flaky_hook(value):
    """A hook that raises at its first call, and returns `value` from then on."""
    errors = [ConnectionError("The service is down.")]

    def hook(*args):
        if errors:
            raise errors.pop()
        return value

    return hook


async def get_listed_status(store):
    (info,) = await store.sessions()
    return info.status


@asynccontextmanager
async def start_worker(team, **options):
    with anyio.fail_after(WAIT_TIMEOUT):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: team.run_worker(**options))
            yield
            group.cancel_scope.cancel()


async def wait_for_output(team, session_id):
    async with aclosing(team.store.session(session_id).follow()) as events:
        async for event in events:
            if event.type == "run_completed":
                return event.output


async def test_a_retryable_error_is_retried_after_about_a_second(store, advance_clock):
    team = make_team(store, RATE_LIMIT, "Hello.")
    await team.submit("Hi.", "s")
    await team.sweep()
    assert await team.sweep() == []
    assert (await team.peek("s")).status == "waiting"
    advance_clock(2)
    assert [result.output for result in await team.sweep()] == ["Hello."]


async def test_a_retry_waits_for_retry_after(store, advance_clock):
    team = make_team(store, ModelError("Too many requests.", retryable=True, retry_after=120), "Hello.")
    await team.submit("Hi.", "s")
    await team.sweep()
    advance_clock(60)
    assert await team.sweep() == []
    advance_clock(120)
    assert [result.output for result in await team.sweep()] == ["Hello."]


async def test_retries_back_off_for_an_hour_and_then_the_work_is_failed_until_resumed(store, advance_clock):
    team = make_team(store, *[RATE_LIMIT] * 200)
    await team.submit("Hi.", "s")
    for _ in range(110):
        await team.sweep()
        advance_clock(30)
    assert await get_listed_status(store) != "failed"
    for _ in range(40):
        await team.sweep()
        advance_clock(30)
    assert 5 < len(team.agents["Support"].model.requests) < 100
    assert await get_listed_status(store) == "failed"
    result = await team.peek("s")
    assert (result.status, result.error[0]) == ("failed", "ModelError")
    assert (await make_team(store, "Hello.").resume("s")).output == "Hello."
    assert await get_listed_status(store) == "idle"


@pytest.mark.parametrize(
    ("options", "error_name"),
    [({}, "ModelError"), ({"instructions": lambda ctx: 7}, "ConfigError")],
    ids=["model_error", "config_error"],
)
async def test_an_error_that_will_not_pass_fails_the_work_at_once(store, advance_clock, options, error_name):
    team = make_team(store, ModelError("Invalid key.", status=401), **options)
    await team.submit("Hi.", "s")
    await team.sweep()
    result = await team.peek("s")
    assert (result.status, result.error[0]) == ("failed", error_name)
    assert await get_listed_status(store) == "failed"
    advance_clock(600)
    assert await make_team(store, "Hello.").sweep() == []
    assert (await make_team(store, "Hello.").resume("s")).output == "Hello."


@pytest.mark.parametrize("hook", ["instructions", "guard", "answer_guard", "history", "when", "router", "deps"])
async def test_a_hooks_error_is_retried_with_backoff(store, advance_clock, hook):
    options = {
        "instructions": {"instructions": make_flaky_hook("Help.")},
        "guard": {"guards": [make_flaky_hook(None)]},
        "answer_guard": {"answer_guards": [make_flaky_hook(None)]},
        "history": {"history": make_flaky_hook([])},
        "when": {"tools": [tool(gated_pay, when=make_flaky_hook(True))]},
        "router": {"then": Router("Router", make_flaky_hook("Hello."))},
    }
    agent = make_agent("Support", "Hello.", "Hello.", **options.get(hook, {}))
    team = Team([agent], store=store, deps=make_flaky_hook("database") if hook == "deps" else None)
    await team.submit("Hi.", "s")
    await team.sweep()
    assert await team.sweep() == []
    advance_clock(2)
    assert [result.output for result in await team.sweep()] == ["Hello."]


async def test_a_config_error_from_the_deps_function_fails_the_work(store):
    def build_deps(session_id):
        raise ConfigError("There is no such tenant.")

    await make_team(store).submit("Hi.", "s")
    await Team([make_agent("Support")], store=store, deps=build_deps).sweep()
    assert await get_listed_status(store) == "failed"


async def test_a_submitted_answer_is_retried(store, advance_clock):
    team = make_team(store, PAY, RATE_LIMIT, "Paid.", tools=[gated_pay])
    await team.submit(session="s", answers={get_pending_id(await team.run("Pay.", "s")): Approve()})
    await team.sweep()
    advance_clock(2)
    assert [result.output for result in await team.sweep()] == ["Paid."]


async def test_the_reply_to_an_expiry_is_retried(store, advance_clock):
    team = make_team(store, PAY, RATE_LIMIT, "It expired.", tools=[tool(gated_pay, expires_in=60)])
    await team.run("Pay.", "s")
    advance_clock(61)
    await team.sweep()
    advance_clock(2)
    assert [result.output for result in await team.sweep()] == ["It expired."]


async def test_a_recovery_is_retried(store, advance_clock):
    with pytest.raises(StoreError):
        await make_team(CrashOnEventStore(store, "model_finished"), "Hello.").run("Hi.", "s")
    team = make_team(store, RATE_LIMIT, "Hello.")
    await team.sweep()
    advance_clock(2)
    assert [result.output for result in await team.sweep()] == ["Hello."]


async def test_an_error_after_a_handoff_is_retried(store, advance_clock):
    team = make_team(store, call_transfer("Billing"), handoffs=[make_agent("Billing", RATE_LIMIT, "Paid.")])
    await team.submit("Pay.", "s")
    await team.sweep()
    advance_clock(2)
    assert [result.output for result in await team.sweep()] == ["Paid."]


async def test_each_turn_has_its_own_hour_of_retries(store, advance_clock):
    team = make_team(store, RATE_LIMIT, "Hello.", RATE_LIMIT, "Hello.")
    for _ in range(2):
        await team.submit("Hi.", "s")
        await team.sweep()
        advance_clock(2)
        assert [result.output for result in await team.sweep()] == ["Hello."]
        advance_clock(7_200)


async def test_an_error_that_reached_its_caller_is_not_retried(store, advance_clock):
    team = make_team(store, RATE_LIMIT, "Hello.")
    with pytest.raises(ModelError):
        await team.run("Hi.", "s")
    advance_clock(60)
    assert await team.sweep() == []


async def test_prune_keeps_work_that_awaits_a_retry(store):
    team = make_team(store, RATE_LIMIT)
    await team.submit("Hi.", "s")
    await team.sweep()
    assert await store.prune(idle=0) == 0
    assert len(await store.sessions()) == 1


async def test_the_upgrade_revives_no_stopped_session(tmp_path):
    stopped_cases = [[case for case in list_cases(each) if case.status == "stopped"] for each in load_journals()]
    cases = [each[0] for each in stopped_cases if each and not each[0].expected["requests"]]
    assert len(cases) > 20
    write_database(tmp_path / "old.db", cases)
    async with SQLiteStore(tmp_path / "old.db") as store:
        await Resumer(store, {}).team.sweep()
        lengths = {info.id: info.length for info in await store.sessions()}
    assert lengths == {case.session_id: len(case.events) for case in cases}


async def sweep_each_session(team):
    """Sweep as a scheduler does that calls `sweep_session` concurrently."""

    async def sweep_session(session_id):
        with suppress(StoreError):
            await team.sweep_session(session_id)

    async with anyio.create_task_group() as group:
        for session_id in await team.store.sessions():
            group.start_soon(sweep_session, session_id)


@pytest.mark.parametrize("sweep", [Team.sweep, sweep_each_session])
async def test_only_the_session_that_kills_its_worker_is_given_up(advance_clock, sweep):
    store = MemoryStore()

    def make_worker():
        crashing_store = CrashingStore(store)

        async def reply(request):
            is_fatal = request.messages[-1]["content"] == "fatal"
            for _ in range(100 if is_fatal else 200):
                await anyio.lowlevel.checkpoint()
            crashing_store.dead |= is_fatal
            return "Hello."

        return Team([Agent("Support", model=FunctionModel(reply))], store=crashing_store)

    for session_id in [*"abcdefghij", "fatal", *"klmnopqrst"]:
        await make_worker().submit(session_id, session_id)
    for _ in range(40):
        with suppress(StoreError):
            await sweep(make_worker())
        advance_clock(60)
    assert {info.id: info.status for info in await store.sessions() if info.status != "idle"} == {"fatal": "failed"}
    assert (await make_worker().peek("fatal")).status == "failed"


async def test_a_slow_turn_delays_no_other_work_recovery_or_deadline(open_store, advance_clock):
    has_begun = anyio.Event()

    async def reply(request):
        if request.messages[-1]["content"] == "slow":
            has_begun.set()
            await anyio.sleep_forever()
        return PAY if request.messages[-1]["content"] == "Pay." else "Done."

    agent = Agent("Support", model=FunctionModel(reply), tools=[tool(gated_pay, expires_in=5)])
    team = Team([agent], store=open_store())
    await team.submit("slow", "slow")
    async with start_worker(team):
        await has_begun.wait()
        await team.run("Pay.", "expiring")
        with pytest.raises(StoreError):
            await Team([agent], store=CrashOnEventStore(open_store(), "model_finished")).run("Hi.", "crashed")
        advance_clock(6)
        await team.submit("Hi.", "submitted")
        for session_id in ("submitted", "crashed", "expiring"):
            assert await wait_for_output(team, session_id) == "Done."


async def test_a_worker_runs_at_most_concurrency_turns_and_fills_each_free_slot():
    team = Team([Agent("Support")], model=FunctionModel(lambda request: reply()))
    releases = []
    two_are_running = anyio.Event()

    async def reply():
        releases.append(anyio.Event())
        if len(releases) == 2:
            two_are_running.set()
        if len(releases) <= 2:
            await releases[-1].wait()
        return "Hello."

    for session_id in "abcde":
        await team.submit("Hi.", session_id)
    completions = []
    four_are_done = anyio.Event()
    team.events.on("run_completed", completions.append)
    team.events.on("run_completed", lambda event: len(completions) == 4 and four_are_done.set())
    async with start_worker(team, concurrency=2):
        await two_are_running.wait()
        await anyio.wait_all_tasks_blocked()
        assert len(releases) == 2
        releases[0].set()
        await four_are_done.wait()


async def test_a_cancelled_worker_leaves_its_turn_to_the_next(store):
    has_begun = anyio.Event()

    async def hang(request):
        has_begun.set()
        await anyio.sleep_forever()

    team = Team([Agent("Support", model=FunctionModel(hang))], store=store)
    await team.submit("Hi.", "s")
    async with start_worker(team):
        await has_begun.wait()
    assert [result.output for result in await make_team(store, "Hello.").sweep()] == ["Hello."]


async def test_a_worker_retries_and_outlives_a_failed_session(advance_clock):
    team = make_team(MemoryStore(), ModelError("Invalid key.", status=401), RATE_LIMIT, "Hello.")
    await team.submit("Hi.", "failing")
    team.events.on("run_failed", lambda event: advance_clock(2))
    async with start_worker(team, concurrency=1):
        await team.submit("Hi.", "retried")
        assert await wait_for_output(team, "retried") == "Hello."


@pytest.mark.parametrize("has_answers", [True, False])
async def test_submitted_limits_apply(store, has_answers):
    team = make_team(store, PAY, "Paid.", tools=[gated_pay])
    answers = {get_pending_id(await team.run("Pay.", "s")): Approve()}
    if not has_answers:
        await team.submit(session="s", answers=answers)
    await team.submit(session="s", answers=answers if has_answers else None, limits=Limits(max_turns=1))
    await team.sweep()
    result = await team.peek("s")
    assert (result.status, result.error and result.error[0]) == ("failed", "LimitError")


async def test_a_message_that_arrives_during_on_result_does_not_wait_for_the_poll_interval(store):
    team = make_team(store, "First.", "Second.", "Third.")
    outputs = {"s": [], "other": []}
    other_finished = anyio.Event()
    finished = anyio.Event()

    async def on_result(result):
        outputs[result.session.id].append(result.output)
        if result.session.id == "other":
            other_finished.set()
        elif len(outputs["s"]) == 1:
            await team.submit("Again.", "s")
            await team.submit("Hi.", "other")  # its result shows that the worker has listed both sessions
            await other_finished.wait()
        else:
            finished.set()

    await team.submit("Hi.", "s")
    async with start_worker(team, on_result=on_result, poll_interval=600):
        with anyio.move_on_after(3):
            await finished.wait()
    assert outputs["s"] == ["First.", "Third."]
