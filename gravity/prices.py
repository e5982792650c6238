"""Prices that an application supplies, and the check that a budget can be enforced."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

import anyio.to_thread

from gravity._price_catalog import find_list_price
from gravity.errors import ConfigError
from gravity.usage import Tokens, count_billed_tokens

_TOKENS_PER_RATE = 1_000_000
_MAX_RATE = Decimal(10**9)


@dataclass(frozen=True, slots=True, init=False)
class Price:
    """A model's rates in US dollars per million tokens, for `Team(prices=)`.

    Attributes:
        input: The rate of input tokens that are neither read from nor written to the prompt cache.
        output: The rate of output tokens, reasoning included.
        cache_read: The rate of input tokens read from the prompt cache. By default, `input`.
        cache_write: The rate of input tokens written to the prompt cache. By default, `input`.
    """

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal

    def __init__(
        self,
        *,
        input: Decimal | float | str,
        output: Decimal | float | str,
        cache_read: Decimal | float | str | None = None,
        cache_write: Decimal | float | str | None = None,
    ) -> None:
        if cache_read is None:
            cache_read = input
        if cache_write is None:
            cache_write = input
        object.__setattr__(self, "input", _parse_rate("input", input))
        object.__setattr__(self, "output", _parse_rate("output", output))
        object.__setattr__(self, "cache_read", _parse_rate("cache_read", cache_read))
        object.__setattr__(self, "cache_write", _parse_rate("cache_write", cache_write))

    def compute_cost(self, tokens: Tokens) -> Decimal:
        """Return the cost of one call in US dollars. A count that the provider did not report is zero."""
        billed = count_billed_tokens(tokens)
        uncached_count = billed.input - billed.cache_read - billed.cache_write
        total = (
            uncached_count * self.input
            + billed.cache_read * self.cache_read
            + billed.cache_write * self.cache_write
            + billed.output * self.output
        )
        return total / _TOKENS_PER_RATE


async def has_known_price(model_name: str, provider: str | None = None) -> bool:
    """Return whether calls to `model_name` have a cost without `Team(prices=)`. Prices load on a worker thread."""
    list_price = await anyio.to_thread.run_sync(find_list_price, model_name, provider)
    reports_own_cost = provider == "openrouter" or model_name.startswith("openrouter/")
    return list_price is not None or reports_own_cost


def _parse_rate(parameter: str, value: object) -> Decimal:
    try:
        rate = Decimal(str(value))  # Through str, 0.1 is one tenth and not its binary approximation.
        if 0 <= rate <= _MAX_RATE:
            return abs(rate)
    except InvalidOperation:
        pass
    raise ConfigError(
        f"Price({parameter}=) must be a number of US dollars per million tokens from 0 to {_MAX_RATE:,}, not {value!r}."
    )
