"""Finds a model's list price in the data bundled with genai-prices. Nothing here uses the network."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

# Importing genai-prices takes about half a second, so it waits for the first lookup.
lazy from genai_prices import data_snapshot, types

# `dataclass` evaluates its annotations, which would resolve the lazy import. An alias defers that.
type _Provider = types.Provider
type _ModelInfo = types.ModelInfo

_PROVIDER_IDS = {
    "anthropic": "anthropic",
    "azure": "azure",
    "azure_ai": "azure",
    "baseten": "baseten",
    "bedrock": "aws",
    "bedrock_converse": "aws",
    "cerebras": "cerebras",
    "cloudflare": "cloudflare",
    "cohere": "cohere",
    "cohere_chat": "cohere",
    "databricks": "databricks",
    "deepseek": "deepseek",
    "fireworks_ai": "fireworks",
    "gemini": "google",
    "groq": "groq",
    "minimax": "minimax",
    "mistral": "mistral",
    "moonshot": "moonshotai",
    "novita": "novita",
    "openai": "openai",
    "openrouter": "openrouter",
    "ovhcloud": "ovhcloud",
    "perplexity": "perplexity",
    "together_ai": "together",
    "vertex_ai": "google",
    "vertex_ai_beta": "google",
    "xai": "x-ai",
    "zai": "zai",
}
"""The genai-prices provider for each prefix of a model name. Servers that users host themselves are absent."""

_PROPRIETARY_FAMILIES = {
    "openai": re.compile(r"(ft:)?(gpt-\d|o\d|chatgpt-)"),
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-"),
    "x-ai": re.compile(r"grok-"),
}
"""Families that cannot be self-hosted, so that a name without a prefix still identifies its provider."""

_API_ROUTE = re.compile(r"^(responses|chat_completions|converse|invoke)/")
_FINE_TUNE_OWNER = re.compile(r"^(ft:[^:]+):.*")
_REGION_AND_VENDOR = re.compile(r"^(.*/)?([a-z-]+\.){0,2}")
_VERSION_SUFFIX = re.compile(r"([-@](latest|preview|default|\d{3,4}|\d{8}|\d\d-\d\d)|-v1(:\d)?|[-@:.])+$")


@dataclass(frozen=True, slots=True)
class BilledTokens:
    """The token counts of one call, made consistent: each partial count is at most its total."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int


@dataclass(frozen=True, slots=True)
class ListPrice:
    """A model's entry in genai-prices."""

    provider: _Provider
    model: _ModelInfo

    def compute_cost(self, tokens: BilledTokens, time: float) -> Decimal:
        """Return US dollars at the rates that applied at `time`, in seconds since the epoch."""
        usage = types.Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            output_reasoning_tokens=tokens.reasoning,
        )
        timestamp = datetime.fromtimestamp(time, UTC)
        return self.model.calc_price(usage, self.provider, genai_request_timestamp=timestamp).total_price


@lru_cache(maxsize=1024)
def find_list_price(model_name: str, prefix: str | None) -> ListPrice | None:
    """Return the entry for exactly this model, or None. `prefix` names the provider if `model_name` does not."""
    if prefix is not None and not model_name.startswith(f"{prefix}/"):
        model_name = f"{prefix}/{model_name}"
    provider_id = _find_provider_id(model_name.lower())
    if provider_id is None:
        return None
    reference = _API_ROUTE.sub("", model_name.lower().split("/", 1)[-1])
    if provider_id == "openai" and reference.startswith("gpt-oss"):
        return None  # Open weights: `openai/gpt-oss-*` is the model's name on self-hosted servers.
    try:
        provider, model = data_snapshot.get_snapshot().find_provider_model(reference, None, provider_id, None)
    except LookupError:
        return None
    if not _is_same_model(reference, model):
        return None
    return ListPrice(provider, model)


def _find_provider_id(model_name: str) -> str | None:
    prefix, separator, _ = model_name.partition("/")
    if separator:
        return _PROVIDER_IDS.get(prefix)
    for provider_id, family in _PROPRIETARY_FAMILIES.items():
        if family.match(model_name):
            return provider_id
    return None


def _is_same_model(reference: str, model: types.ModelInfo) -> bool:
    """Reject substring matches: genai-prices would price an unlisted `x-ultra` as `x`."""
    is_substring_match = model.is_match(f"{reference}-unlisted") or model.is_match(f"unlisted-{reference}")
    if not is_substring_match:
        return True
    listed_names = {_strip_version(name) for name in (model.id, *_list_literals(model.match))}
    return _strip_version(reference) in listed_names


def _strip_version(name: str) -> str:
    """Remove what does not select another model: a region, a vendor, a snapshot date or a fine-tune's owner."""
    name = _FINE_TUNE_OWNER.sub(r"\1", name.lower())
    return _VERSION_SUFFIX.sub("", _REGION_AND_VENDOR.sub("", name))


def _list_literals(clause: types.MatchLogic) -> Iterator[str]:
    match clause:
        case types.ClauseOr(clauses) | types.ClauseAnd(clauses):
            for inner_clause in clauses:
                yield from _list_literals(inner_clause)
        case (
            types.ClauseEquals(text)
            | types.ClauseStartsWith(text)
            | types.ClauseEndsWith(text)
            | types.ClauseContains(text)
        ):
            yield text
