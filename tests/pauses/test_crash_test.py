"""`gravity.testing.crash_test`: it passes a correct team, and fails one that repeats an effect."""

import pytest

from gravity import Agent, Answer, Ask, ConfigError, Context, Deny, LimitError, StoreError, Team, handoff, tool
from gravity.testing import Crash, CrashingStore, FunctionModel, ScriptedModel, call, crash_test
from tests.pauses.harness import PAY
from tests.rules import check_request


def make_refund_builder(*, retries=False, keyed=False, audits=False, **options):
    """Triage hands off to Billing, which refunds. With `retries`, the model repeats an `unknown` call."""

    def reply(request):
        check_request(request)
        last = request.messages[-1]
        if last["role"] == "tool" and not (retries and "unknown" in last["content"]):
            return "That is all."
        return call("transfer_to_billing") if request.agent == "Triage" else call("refund")

    def build(store, effect):
        def refund(ctx: Context):
            effect("refund", key=ctx.idempotency_key if keyed else None)

        guards = [lambda ctx: effect("audit")] if audits else []
        billing = Agent("Billing", tools=[tool(refund, **options)], guards=guards)
        triage = Agent("Triage", handoffs=[handoff(billing, on_handoff=lambda: effect("ticket"))])
        return Team([triage], model=FunctionModel(reply), store=store)

    return build


def ask_once(request):
    return "Thanks." if request.messages[-1]["role"] == "tool" else call("ask")


def make_question_builder(reply):
    def build(store, effect):
        def ask():
            effect("asked")
            return Ask("Why?")

        return Team([Agent("A", tools=[ask])], model=FunctionModel(reply), store=store)

    return build


async def test_correct_team_passes_with_crash_before_and_after_each_write():
    report = await crash_test(make_refund_builder(needs_approval=True), "Refund me")
    assert report.expected == {"ticket": 1, "refund": 1}
    writes = len(report.crashes) // 2
    assert writes > 5 and set(report.crashes) == {Crash(n + 1, stored) for n in range(writes) for stored in (0, 1)}
    assert {counts["refund"] for counts in report.crashes.values()} == {0, 1}


@pytest.mark.parametrize("fault", [{"idempotent": True}, {"retries": True, "needs_approval": True}])
async def test_repeated_effect_is_reported_unless_idempotency_key_is_used(fault):
    with pytest.raises(AssertionError, match=r"'refund' happened 2 times, not 1, with a crash before write \d+"):
        await crash_test(make_refund_builder(**fault), "Refund me")
    report = await crash_test(make_refund_builder(**fault, keyed=True), "Refund me")
    assert max(counts["refund"] for counts in report.crashes.values()) == 1


async def test_model_that_insists_on_interrupted_ungated_call_repeats_no_effect():
    report = await crash_test(make_refund_builder(retries=True), "Refund me")
    assert max(counts["refund"] for counts in report.crashes.values()) == 1


async def test_repeated_effect_outside_tool_is_reported():
    with pytest.raises(AssertionError, match="'audit' happened 2 times"):
        await crash_test(make_refund_builder(audits=True), "Refund me")


async def test_effect_that_occurs_twice_without_crash_is_not_reported():
    report = await crash_test(make_question_builder(ask_once), ["Hi", "And again"], answer=lambda request: Deny())
    assert report.expected == {"asked": 2}


async def test_answers_come_from_caller_and_rounds_are_bounded():
    once = make_question_builder(ask_once)
    with pytest.raises(ConfigError, match="answer="):
        await crash_test(once, "Hi")
    assert (await crash_test(once, "Hi", answer=lambda request: Answer("So."))).expected == {"asked": 1}
    report = await crash_test(make_refund_builder(needs_approval=True), "Refund me", answer=lambda request: Deny())
    assert report.expected == {"ticket": 1}
    with pytest.raises(LimitError):
        await crash_test(make_question_builder(lambda request: call("ask")), "Hi", answer=lambda request: Answer("So."))


async def test_recovery_error_names_crash_point():
    def reply(request):
        assert "unknown" not in request.messages[-1]["content"]
        return ask_once(request)

    with pytest.raises(AssertionError, match="crash after write"):
        await crash_test(make_question_builder(reply), "Hi", answer=lambda request: Deny())


@pytest.mark.parametrize(
    ("build", "expected_text"),
    [
        (lambda store, effect: Team([Agent("A", model=FunctionModel(str))]), "store"),
        (lambda store, effect: Team([Agent("A", model=FunctionModel(str))], store=store), "effect"),
        (lambda store, effect: Team([Agent("A", model=ScriptedModel(["Hi"]))], store=store), "FunctionModel"),
    ],
)
async def test_invalid_build_function_is_rejected(build, expected_text):
    with pytest.raises(ConfigError, match=expected_text):
        await crash_test(build, "Hi")


@pytest.mark.parametrize("stored", [False, True])
async def test_crashing_store_honours_stored_and_rejects_later_writes(harness, stored):
    worker_store = CrashingStore(harness.store, Crash(1, stored))
    for _ in range(2):
        with pytest.raises(StoreError):
            await harness.make_team(PAY, store=worker_store).run("Go", "s")
    assert [event.type for event in await harness.session.events()] == ["run_started", "user_message"] * stored
