"""The limits on model calls, tokens and cost, and the pricing of a reply."""

import time
from decimal import Decimal

from gravity._engine.agent_run import AgentRun
from gravity._engine.cost_sums import sum_costs
from gravity._journal.codec import normalize_usage
from gravity.errors import ConfigError, LimitError
from gravity.limits import DEFAULT_LIMITS, Limits, load_limits
from gravity.models.base import Model, Reply
from gravity.models.fallback import Fallback
from gravity.prices import has_known_price
from gravity.usage import Charge, Tokens, Usage


def check_limits(run: AgentRun) -> None:
    """End the turn if it may make no further model call."""
    turn = run.state.turn
    limits = turn.limits
    step_count = turn.step_count + run.execution.model_calls_in_flight
    if step_count >= limits.max_turns:
        raise _build_limit_error(run, f"The turn used {step_count} model calls", "max_turns")
    if limits.max_tokens is not None and turn.token_count >= limits.max_tokens:
        raise _build_limit_error(run, f"The turn used {turn.token_count} tokens", "max_tokens")
    if limits.max_cost is not None:
        _check_cost(run, run.execution.cost_sums.get_sum(turn.charges), limits.max_cost, "The turn", "max_cost")
    if limits.max_session_cost is not None:
        cost = run.execution.cost_sums.get_sum(run.state.charges)
        _check_cost(run, cost, limits.max_session_cost, "The session", "max_session_cost")
    for scope in run.config.limit_scopes:
        _check_nested_team(run, scope.members, load_limits(scope.limits, DEFAULT_LIMITS), "max_turns" in scope.limits)


def _check_nested_team(run: AgentRun, members: frozenset[str], limits: Limits, has_max_turns: bool) -> None:
    charges = [charge for charge in run.state.turn.charges if charge.agent in members]
    if has_max_turns and len(charges) >= limits.max_turns:
        raise _build_limit_error(run, f"The turn used {len(charges)} model calls in a nested team", "max_turns")
    token_count = Usage(charges).total_tokens or 0
    if limits.max_tokens is not None and token_count >= limits.max_tokens:
        raise _build_limit_error(run, f"The turn used {token_count} tokens in a nested team", "max_tokens")
    if limits.max_cost is not None:
        _check_cost(run, sum_costs(charges), limits.max_cost, "A nested team", "max_cost")
    if limits.max_session_cost is not None:
        session_charges = [charge for charge in run.state.charges if charge.agent in members]
        _check_cost(run, sum_costs(session_charges), limits.max_session_cost, "A nested team", "max_session_cost")


def _check_cost(run: AgentRun, cost: Decimal, limit: Decimal | float, subject: str, setting: str) -> None:
    if cost >= Decimal(str(limit)):
        raise _build_limit_error(run, f"{subject} used {cost.normalize():f} US dollars", setting)


def _build_limit_error(run: AgentRun, usage: str, setting: str) -> LimitError:
    message = f"{usage}, so the turn was ended without an answer. To allow more, raise Limits({setting}=...)."
    return run.execution.mark_ends_turn(LimitError(message))


def has_budget(run: AgentRun) -> bool:
    limits = run.state.turn.limits
    if limits.max_cost is not None or limits.max_session_cost is not None:
        return True
    for scope in run.config.limit_scopes:
        if scope.limits.get("max_cost") or scope.limits.get("max_session_cost"):
            return True
    return False


async def check_price_known(run: AgentRun, model: Model) -> None:
    """A budget cannot bound a model whose calls have no cost, so that is a `ConfigError`."""
    if isinstance(model, Fallback):
        for member in model.models:
            await check_price_known(run, member)
        return
    if model.name in (run.config.prices or ()) or model.name in run.execution.priced_models:
        return
    if not await has_known_price(model.name, model.provider):
        raise ConfigError(
            f"A cost limit is set, but model {model.name!r} has no known price. "
            f"Pass Team(prices={{{model.name!r}: Price(input=..., output=...)}}), or remove the limit."
        )
    run.execution.priced_models.add(model.name)


def price_usage(run: AgentRun, reply: Reply) -> Tokens | None:
    """The usage to store for `reply`. It has the cost if the team gave a price, or a budget will read it."""
    usage = normalize_usage(reply.usage)
    if usage is None:
        return None
    name = reply.model or ""
    cost = None
    if run.config.prices and name in run.config.prices:
        cost = run.config.prices[name].compute_cost(usage)
    elif name in run.execution.priced_models:
        cost = Charge(run.name, name, usage, time.time(), reply.provider).compute_cost()
    if cost is not None:
        usage["cost"] = format(cost, "f")
    return usage
