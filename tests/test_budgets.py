"""The cost of turns and sessions, and `Limits(max_cost=, max_session_cost=)`."""

import subprocess
import sys
from decimal import Decimal

import pytest

from gravity import (
    Agent,
    Approve,
    ConfigError,
    Fallback,
    LimitError,
    Limits,
    ModelError,
    Price,
    Reply,
    Team,
    handoff,
    history,
)
from gravity.testing import call
from tests.helpers import CheckedModel, call_transfer, gated_pay, get_pending_id, lookup

CLAUDE = "anthropic/claude-sonnet-5-6"
TOKENS = {"input_tokens": 1000, "output_tokens": 100, "cached_tokens": None}
PRICES = {"local": Price(input=50, output=500)}
CALL_COST = Decimal("0.1")
CLAUDE_CALL_COST = Decimal("0.003")


def make_model(*steps, name="local", **token_changes):
    """Return a scripted model that reports `TOKENS` for each step, which is text or one call."""
    usage = TOKENS | token_changes
    replies = [
        Reply(step, usage=usage) if isinstance(step, str) else Reply(calls=[step], usage=usage) for step in steps
    ]
    return CheckedModel(*replies, name=name)


def make_team(model, **options):
    return Team([Agent("Billing", model=model, tools=[lookup, gated_pay])], **{"prices": PRICES, **options})


def make_lookup_model(**options):
    return make_model(*(call("lookup", key=str(index)) for index in range(10)), **options)


async def test_cost_is_split_by_agent_and_model_and_summed_over_the_session(store):
    billing = Agent("Billing", model=make_model("Refunded.", "Tomorrow.", name=CLAUDE))
    triage = Agent("Triage", handoffs=[billing], model=make_model(call_transfer("Billing")))
    team = Team([triage], store=store, prices=PRICES)
    first = await team.run("Refund me.", "chat")
    second = await team.run("When?", "chat")
    assert first.usage.by_agent["Triage"].cost == CALL_COST
    assert first.usage.by_model[CLAUDE].cost == second.usage.cost == CLAUDE_CALL_COST
    usage = await store.session("chat").get_usage()
    assert usage == first.usage + second.usage
    assert usage.cost == CALL_COST + 2 * CLAUDE_CALL_COST


async def test_a_changed_price_does_not_alter_stored_calls(store):
    await make_team(make_model("One."), store=store).run("Hi", "chat")
    await make_team(make_model("Two."), store=store, prices={"local": Price(input=0, output=0)}).run("Hi", "chat")
    assert (await store.session("chat").get_usage()).cost == CALL_COST


async def test_a_given_price_overrides_the_providers_figure_and_the_list_price():
    result = await make_team(make_model("Hi", name=CLAUDE, cost="7")).run("Hi")
    assert result.usage.cost == 7
    result = await make_team(make_model("Hi", name=CLAUDE, cost="7"), prices={CLAUDE: PRICES["local"]}).run("Hi")
    assert result.usage.cost == CALL_COST


async def test_the_provider_of_a_model_object_selects_its_list_price():
    model = make_model("Hi", name="mistral-large-latest")
    model.provider = "mistral"
    assert (await make_team(model).run("Hi")).usage.cost == Decimal("0.0026")


@pytest.mark.parametrize(("max_cost", "expected_call_count"), [(0, 0), (0.25, 3), (0.3, 3), (Decimal("0.31"), 4)])
async def test_max_cost_stops_before_the_next_call(max_cost, expected_call_count):
    model = make_lookup_model()
    with pytest.raises(LimitError, match="max_cost"):
        await make_team(model).run("Hi", limits=Limits(max_cost=max_cost))
    assert len(model.requests) == expected_call_count


@pytest.mark.parametrize("options", [{"name": CLAUDE}, {"name": "openrouter/acme/unlisted", "cost": "0.003"}])
async def test_max_cost_uses_list_prices_and_the_providers_figure(options):
    model = make_lookup_model(**options)
    with pytest.raises(LimitError, match=r"0\.006 US dollars"):
        await make_team(model).run("Hi", limits=Limits(max_cost=0.005))
    assert len(model.requests) == 2


async def test_max_cost_holds_after_a_pause_and_starts_again_with_each_turn(store):
    team = make_team(make_model(call("pay", amount=1), "Next turn."), store=store)
    waiting = await team.run("Pay.", "chat", limits=Limits(max_cost=0.1))
    with pytest.raises(LimitError, match="max_cost"):
        await team.resolve(get_pending_id(waiting), Approve())
    assert (await team.run("Hi", "chat", limits=Limits(max_cost=0.1))).output == "Next turn."


async def test_max_session_cost_counts_earlier_turns_of_that_session_only(store):
    model = make_model("One.", "Two.", "Other.", name=CLAUDE)
    await make_team(model, store=store).run("Hi", "chat")
    team = make_team(model, store=store, limits=Limits(max_session_cost=0.005))
    await team.run("Hi", "chat")
    with pytest.raises(LimitError, match="max_session_cost"):
        await team.run("Hi", "chat")
    assert (await team.run("Hi", "other")).output == "Other."


async def test_a_summary_counts_toward_the_budget():
    billing = Agent("Billing", model=make_model("Never."))
    with_summary = handoff(billing, history=history.summary(make_model("A summary."), keep=0))
    triage = Agent("Triage", handoffs=[with_summary], model=make_model(call_transfer("Billing")))
    with pytest.raises(LimitError, match=r"0\.2 US dollars"):
        await Team([triage], prices=PRICES).run("Hi", limits=Limits(max_cost=0.15))
    assert billing.model.requests == []


@pytest.mark.parametrize("setting", ["max_cost", "max_session_cost"])
async def test_a_budget_on_an_unpriced_model_is_refused_before_any_call(setting):
    priced = make_model("Hi")
    unpriced = make_model("Hi", name="hosted_vllm/llama")
    for model in (unpriced, Fallback(priced, unpriced)):
        with pytest.raises(ConfigError, match=r"hosted_vllm/llama.*prices="):
            await make_team(model).run("Hi", limits=Limits(**{setting: 1}))
    assert priced.requests == unpriced.requests == []


async def test_a_fallback_is_priced_as_the_member_that_replied():
    model = Fallback(CheckedModel(ModelError("Down."), name=CLAUDE), make_model("Hi"))
    assert (await make_team(model).run("Hi", limits=Limits(max_cost=1))).usage.cost == CALL_COST


@pytest.mark.parametrize("setting", ["max_cost", "max_session_cost"])
@pytest.mark.parametrize("value", [-1, float("nan"), True, "a dollar"])
def test_an_invalid_budget_names_its_setting(setting, value):
    with pytest.raises(ConfigError, match=setting):
        Limits(**{setting: value})


@pytest.mark.parametrize("prices", [{"local": 3}, {1: PRICES["local"]}, [PRICES["local"]]])
def test_invalid_prices_are_refused(prices):
    with pytest.raises(ConfigError, match="prices must map"):
        make_team(make_model(), prices=prices)


def test_prices_load_only_for_a_budget_and_off_the_event_loop():
    program = f"""
import asyncio, sys, threading
from gravity import Agent, Limits, MemoryStore, Price, Reply, Team
from gravity.testing import FunctionModel

loading_threads = set()

def record_import(event, arguments):
    if event == "import" and arguments[0].startswith("genai_prices.data"):
        loading_threads.add(threading.current_thread())

def make_team(name):
    model = FunctionModel(lambda request: Reply("Hi", usage={TOKENS!r}), name=name)
    return Team([Agent("Billing", model=model)], store=store, prices={{"local": Price(input=1, output=1)}})

async def main():
    repr(await make_team({CLAUDE!r}).run("Hi", "chat"))
    assert "genai_prices" not in sys.modules
    await make_team({CLAUDE!r}).run("Hi", "chat", limits=Limits(max_session_cost=1))
    assert loading_threads and threading.main_thread() not in loading_threads, loading_threads

store = MemoryStore()
sys.addaudithook(record_import)
asyncio.run(main())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
