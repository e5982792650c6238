"""The cost of model calls: list prices, stored costs and `Price`."""

import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from gravity import ConfigError, Price, Usage
from gravity.prices import has_known_price
from gravity.usage import Charge

CLAUDE = "anthropic/claude-sonnet-5-6"
JANUARY_2027 = datetime(2027, 1, 5, 12, tzinfo=UTC).timestamp()


def make_tokens(input_tokens=1000, output_tokens=100, cached_tokens=None, **optional):
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, "cached_tokens": cached_tokens, **optional}


def make_usage(model=CLAUDE, agent="billing", time=JANUARY_2027, **counts):
    return Usage([Charge(agent, model, make_tokens(**counts), time)])


def test_list_price_distinguishes_cache_reads_and_writes():
    usage = make_usage(cached_tokens=600, cache_write_tokens=300, reasoning_tokens=40)
    # 100 uncached at $2, 600 read at $0.10, 300 written at $2.50 and 100 output at $10, per million
    assert usage.cost == Decimal("0.00201")
    assert (usage.cache_write_tokens, usage.reasoning_tokens, usage.total_tokens) == (300, 40, 1100)


def test_list_price_is_the_one_at_the_time_of_the_call():
    december = datetime(2026, 12, 20, tzinfo=UTC).timestamp()
    assert make_usage("gemini/gemini-3.8-flash", time=december).cost == Decimal("0.001125")
    assert make_usage("gemini/gemini-3.8-flash").cost == Decimal("0.00225")


def test_long_prompt_tier_applies_to_each_call_and_not_to_the_sum():
    call = make_usage("openai/gpt-6.1-terra", input_tokens=200_000, output_tokens=0)
    assert (call + call).cost == Decimal("0.4")
    assert make_usage("openai/gpt-6.1-terra", input_tokens=400_000, output_tokens=0).cost == Decimal("0.8")


@pytest.mark.parametrize("stored_cost", ["0.5", "0"])
def test_stored_cost_overrides_the_list_price(stored_cost):
    assert make_usage(cost=stored_cost).cost == Decimal(stored_cost)


@pytest.mark.parametrize(
    "unknown",
    [make_usage("hosted_vllm/llama"), make_usage(output_tokens=None), Usage([Charge("billing", CLAUDE, None, 0.0)])],
)
def test_one_unknown_cost_makes_the_total_unknown(unknown):
    usage = make_usage(agent="triage") + unknown
    assert usage.cost is None
    assert usage.by_agent["billing"].cost is None
    assert usage.by_agent["triage"].cost == Decimal("0.003")


def test_usages_add_and_sum():
    first = make_usage(reasoning_tokens=10)
    second = make_usage("local", cost="0.25")
    total = sum([first, second, Usage()])
    assert total == first + second
    assert (total.requests, total.reasoning_tokens, total.cache_write_tokens) == (2, 10, None)
    assert total.cost == Decimal("0.253")
    assert total.by_model["local"].cost == Decimal("0.25")
    assert Usage().cost == 0
    with pytest.raises(TypeError):
        first + 1
    with pytest.raises(TypeError):
        1 + first


def test_equality_ignores_when_the_calls_were_made():
    assert make_usage(time=1.0) == make_usage(time=2.0)
    assert make_usage() != make_usage(input_tokens=1)


def test_partial_counts_above_their_totals_are_capped():
    tokens = make_tokens(cached_tokens=5000, cache_write_tokens=5000, reasoning_tokens=5000)
    assert make_usage(**tokens).cost == Decimal("0.0011")
    assert Price(input=2, output=10, cache_read=0.1).compute_cost(tokens) == Decimal("0.0011")


@pytest.mark.parametrize(
    "model_name",
    [
        CLAUDE,
        "anthropic/claude-haiku-4-5-20251001",
        "azure/gpt-6.1-terra",
        "bedrock/converse/us.anthropic.claude-sonnet-5-6",
        "claude-sonnet-5-6",
        "deepseek/deepseek-flash",
        "gemini/gemini-3.8-flash",
        "gpt-6.1-terra",
        "groq/openai/gpt-oss-120b",
        "mistral/mistral-large-latest",
        "openai/ft:gpt-4o-mini-2024-07-18:acme::abc123",
        "openai/responses/gpt-6.1-terra",
        "vertex_ai/claude-haiku-4-5@20251001",
        "xai/grok-4.7",
    ],
)
async def test_listed_models_have_a_price(model_name):
    assert await has_known_price(model_name)
    assert make_usage(model_name).cost > 0


@pytest.mark.parametrize(
    "model_name",
    [
        "",
        "anthropic/claude-haiku-4-5-turbo",
        "azure/my-deployment",
        "deepseek-flash",
        "gemini/gemini-3.8-flash-ultra",
        "google/gemma-4-31b-it",
        "hosted_vllm/gpt-6.1-terra",
        "ollama_chat/deepseek-r1",
        "openai/gpt-oss-120b",
        "openai/my-claude-sonnet-5-6",
        "vertex_ai/distilled-claude-haiku-4-5",
    ],
)
async def test_similar_and_self_hosted_models_have_no_price(model_name):
    assert not await has_known_price(model_name)
    assert make_usage(model_name).cost is None


async def test_provider_selects_the_price_of_a_name_without_its_prefix():
    assert await has_known_price("deepseek-flash", "deepseek")
    assert await has_known_price("deepseek/deepseek-flash", "deepseek")
    assert not await has_known_price("gpt-6.1-terra", "hosted_vllm")
    charge = Charge("billing", "openai/gpt-oss-120b", make_tokens(), JANUARY_2027, "groq")
    assert Usage([charge]).cost == make_usage("groq/openai/gpt-oss-120b").cost


async def test_openrouter_needs_no_list_price_because_it_reports_the_cost():
    assert await has_known_price("openrouter/acme/unlisted")


def test_price_computes_exact_decimals():
    price = Price(input=0.1, output="0.3", cache_read=Decimal("0.01"), cache_write=1)
    assert price.compute_cost(make_tokens(cached_tokens=500, cache_write_tokens=200)) == Decimal("0.000265")


def test_cache_rates_default_to_the_input_rate():
    assert Price(input=2, output=0) == Price(input=2, output=0, cache_read=2, cache_write=2)


@pytest.mark.parametrize("parameter", ["input", "output", "cache_read", "cache_write"])
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), True, "$3", [1], "1e999999"])
def test_invalid_rate_names_its_parameter(parameter, value):
    with pytest.raises(ConfigError, match=rf"Price\({parameter}=\)"):
        Price(**{"input": 1, "output": 1, parameter: value})


def test_prices_load_only_for_a_list_price_and_without_the_network():
    program = f"""
import sys
from gravity.usage import Charge, Usage

network_events = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and network_events.append(event))
usage = Usage([Charge("billing", {CLAUDE!r}, {make_tokens()!r}, 0.0)])
repr(usage + usage), usage.by_model, usage == usage
assert Usage([Charge("billing", {CLAUDE!r}, {make_tokens(cost="1")!r}, 0.0)]).cost == 1
assert "genai_prices" not in sys.modules
assert usage.cost > 0
assert not network_events
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
