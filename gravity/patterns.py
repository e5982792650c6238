"""Ready-made topologies. Each returns a `Team` of copies of the agents, and takes the options of `Team`."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Unpack

from gravity._validation.sequences import read_sequence
from gravity.agent import Agent, Member
from gravity.errors import ConfigError
from gravity.handoff import HandoffOptions, handoff
from gravity.limits import Limits
from gravity.team import Team, TeamOptions

__all__ = ["pipeline", "supervisor", "swarm"]


def swarm(agents: Iterable[Member | Team], **options: Unpack[TeamOptions]) -> Team:
    """Every agent can hand to every other member.

    Hand-backs are allowed, up to `max_depth` handoffs in a turn. To allow fewer, give `Limits(max_visits=...)`.
    """
    members = read_sequence(agents, "agents")
    options["limits"] = _merge_limits(options, Limits(max_visits=1_000))
    return Team([_add_handoffs(member, members) for member in members], **options)


def supervisor(
    lead: Agent, workers: Iterable[Member | Team], *, parallel: bool = False, **options: Unpack[TeamOptions]
) -> Team:
    """`lead` gives tasks to the workers, gets their answers back as results, and answers the user.

    With `parallel`, the tasks of one reply run at the same time.
    """
    if not isinstance(lead, Agent):
        raise ConfigError(f"The lead must be an Agent, not {lead!r:.100}.")
    members = read_sequence(workers, "workers")
    return Team([_add_handoffs(lead, members, returns=True, parallel=parallel), *members], **options)


def pipeline(agents: Iterable[Member | Team], **options: Unpack[TeamOptions]) -> Team:
    """Each agent answers, and then the next one takes over. Every message starts again at the first."""
    members = read_sequence(agents, "agents")
    stages = []
    for member, following in pairwise(members):
        if not isinstance(member, Agent):
            raise ConfigError(f"Every stage but the last must be an Agent, whose answer is passed on; got {member!r}.")
        if member._config.then and member._config.then.target != following.name:
            raise ConfigError(f"{member.name!r} has a then= that is not the next stage. Leave it out.")
        stages.append(member.clone(then=member.then or following.name))
    if len({member.name for member in members}) < len(members):
        raise ConfigError("An agent can be one stage of a pipeline only. Use agent.clone(name=...) for another.")
    options.setdefault("sticky", False)
    if len(members) > Limits.max_depth:
        options["limits"] = _merge_limits(options, Limits(max_depth=len(members) + Limits.max_depth))
    return Team([*stages, *members[-1:]], **options)


def _merge_limits(options: TeamOptions, defaults: Limits) -> Limits:
    limits = options.get("limits") or Limits()
    return limits.over(defaults) if isinstance(limits, Limits) else limits  # the team names a wrong type


def _add_handoffs(
    member: Member | Team, others: Iterable[Member | Team], **options: Unpack[HandoffOptions]
) -> Member | Team:
    """`member`, with a handoff to each of the others that it does not declare already."""
    if not isinstance(member, Agent):
        return member
    known = {
        member.name,
        *(declared.target for declared, kind in member._config.iter_declared_handoffs() if kind != "then"),
    }
    added = [handoff(other, **options) for other in others if getattr(other, "name", None) not in known]
    return member.clone(handoffs=[*member.handoffs, *added])
