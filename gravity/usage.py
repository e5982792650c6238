"""Tokens used and their cost, by agent and by model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NotRequired, TypedDict

from gravity._price_catalog import BilledTokens, find_list_price

type _CountName = Literal["input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"]


class Tokens(TypedDict):
    """What one model call used. None means that the provider did not report the count.

    Attributes:
        cached_tokens: The part of `input_tokens` that was read from the prompt cache.
        cache_write_tokens: The part of `input_tokens` that was written to the prompt cache.
        reasoning_tokens: The part of `output_tokens` that was reasoning.
        cost: US dollars as a decimal string: the provider's own figure, or the one from `Team(prices=)`.
    """

    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: NotRequired[int | None]
    reasoning_tokens: NotRequired[int | None]
    cost: NotRequired[str | None]


def count_billed_tokens(tokens: Tokens) -> BilledTokens:
    """Replace missing counts with zero, and cap each partial count at its total."""
    input_count = tokens["input_tokens"] or 0
    output_count = tokens["output_tokens"] or 0
    cache_read_count = min(tokens.get("cached_tokens") or 0, input_count)
    return BilledTokens(
        input=input_count,
        output=output_count,
        cache_read=cache_read_count,
        cache_write=min(tokens.get("cache_write_tokens") or 0, input_count - cache_read_count),
        reasoning=min(tokens.get("reasoning_tokens") or 0, output_count),
    )


@dataclass(slots=True)
class Charge:
    """One model call. `time`, in seconds since the epoch, and `provider`, a name prefix, select the list price."""

    agent: str
    model: str
    tokens: Tokens | None
    time: float = field(compare=False)
    provider: str | None = None
    _cost: Decimal | None = field(default=None, init=False, compare=False, repr=False)

    def compute_cost(self) -> Decimal | None:
        """Return the stored cost, else the cost at the list price, else None."""
        if self._cost is None:  # A session's budget reads every charge before each model call.
            self._cost = self._find_cost()
        return self._cost

    def _find_cost(self) -> Decimal | None:
        if self.tokens is None:
            return None
        stored_cost = self.tokens.get("cost")
        if stored_cost is not None:
            return Decimal(stored_cost)
        if self.tokens["input_tokens"] is None or self.tokens["output_tokens"] is None:
            return None
        list_price = find_list_price(self.model, self.provider)
        if list_price is None:
            return None
        return list_price.compute_cost(count_billed_tokens(self.tokens), self.time)


class Usage:
    """The model calls of a turn or a session. Combine several with `+` or `sum()`.

    A count is the sum of what providers reported, and None if none did.
    """

    __slots__ = ("_charges",)

    def __init__(self, charges: Iterable[Charge] = ()) -> None:
        self._charges = tuple(charges)

    @property
    def requests(self) -> int:
        """The number of model calls."""
        return len(self._charges)

    @property
    def unreported(self) -> int:
        """The number of model calls that came without usage. Above zero, the counts are lower bounds."""
        return sum(charge.tokens is None for charge in self._charges)

    @property
    def input_tokens(self) -> int | None:
        """All input tokens, including those read from or written to the prompt cache."""
        return self._sum_count("input_tokens")

    @property
    def output_tokens(self) -> int | None:
        """All output tokens, including reasoning."""
        return self._sum_count("output_tokens")

    @property
    def cached_tokens(self) -> int | None:
        """The part of `input_tokens` that was read from the provider's prompt cache."""
        return self._sum_count("cached_tokens")

    @property
    def cache_write_tokens(self) -> int | None:
        """The part of `input_tokens` that was written to the provider's prompt cache."""
        return self._sum_count("cache_write_tokens")

    @property
    def reasoning_tokens(self) -> int | None:
        """The part of `output_tokens` that was reasoning."""
        return self._sum_count("reasoning_tokens")

    @property
    def total_tokens(self) -> int | None:
        return _sum_reported((self.input_tokens, self.output_tokens))

    @property
    def cost(self) -> Decimal | None:
        """US dollars, or None if any call's price or token counts are unknown.

        The first use of a list price in a process loads the price data, which blocks for about half a second.
        """
        total = Decimal(0)
        for charge in self._charges:
            cost = charge.compute_cost()
            if cost is None:
                return None
            total += cost
        return total

    @property
    def by_agent(self) -> dict[str, Usage]:
        return self._group_by(lambda charge: charge.agent)

    @property
    def by_model(self) -> dict[str, Usage]:
        return self._group_by(lambda charge: charge.model)

    def _sum_count(self, name: _CountName) -> int | None:
        return _sum_reported(charge.tokens.get(name) for charge in self._charges if charge.tokens)

    def _group_by(self, get_key: Callable[[Charge], str]) -> dict[str, Usage]:
        groups: dict[str, list[Charge]] = {}
        for charge in self._charges:
            groups.setdefault(get_key(charge), []).append(charge)
        return {name: Usage(charges) for name, charges in groups.items()}

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(self._charges + other._charges)

    def __radd__(self, other: int) -> Usage:
        if other != 0:  # sum() starts from 0.
            return NotImplemented
        return self

    def __eq__(self, other: object) -> bool:
        """Two runs that made the same calls have equal usage, whenever they ran."""
        return isinstance(other, Usage) and self._charges == other._charges

    def __repr__(self) -> str:
        names = ("requests", "input_tokens", "output_tokens", "cached_tokens", "unreported")
        return f"Usage({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


def _sum_reported(counts: Iterable[int | None]) -> int | None:
    reported = [count for count in counts if count is not None]
    if not reported:
        return None
    return sum(reported)
