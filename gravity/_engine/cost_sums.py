"""The cost of a list of charges, which a budget reads before each model call."""

from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from gravity.usage import Charge


def sum_costs(charges: Iterable[Charge]) -> Decimal:
    """A charge of unknown cost counts as 0."""
    return sum((charge.compute_cost() or Decimal(0) for charge in charges), Decimal(0))


class _PrefixSum(NamedTuple):
    charges: list[Charge]
    """Kept so that no other list can take its `id`."""
    length: int
    cost: Decimal


class CostSums(dict[int, _PrefixSum]):
    """Running sums of lists that only grow, by the `id` of the list, so that each charge is added once."""

    def get_sum(self, charges: list[Charge]) -> Decimal:
        known = self.get(id(charges)) or _PrefixSum(charges, 0, Decimal(0))
        cost = known.cost + sum_costs(charges[known.length :])
        self[id(charges)] = _PrefixSum(charges, len(charges), cost)
        return cost
