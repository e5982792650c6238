"""A change to an agent or to limits takes effect as written, or raises."""

import copy
import dataclasses
import operator

import pytest

from gravity import Agent, ConfigError, LimitError, Limits, Team
from gravity.testing import call
from tests.helpers import call_transfer, lookup, make_agent

CHANGES = {
    "append": lambda items: items.append(lookup),
    "extend": lambda items: items.extend([lookup]),
    "insert": lambda items: items.insert(0, lookup),
    "clear": lambda items: items.clear(),
    "assign": lambda items: operator.setitem(items, slice(0, 1), [lookup]),
}


def test_appending_to_handoffs_raises_and_says_to_use_a_name():
    faq = Agent("FAQ", handoffs=[])
    with pytest.raises((ConfigError, AttributeError, TypeError), match="name"):
        faq.handoffs.append(Agent("Triage", handoffs=[faq]))
    assert len(faq.handoffs) == 0


@pytest.mark.parametrize("attribute", ["handoffs", "tools", "guards", "answer_guards"])
@pytest.mark.parametrize("change", CHANGES)
def test_no_list_of_an_agent_can_be_changed(attribute, change):
    with pytest.raises((ConfigError, AttributeError, TypeError)):
        CHANGES[change](getattr(Agent("FAQ", **{attribute: []}), attribute))


def test_a_later_change_to_the_given_list_is_not_listed():
    handoffs = ["Billing"]
    faq = Agent("FAQ", handoffs=handoffs)
    handoffs.append("Triage")
    assert list(faq.handoffs) == list(faq.clone().handoffs) == ["Billing"]


@pytest.mark.parametrize("replace", [dataclasses.replace, copy.replace], ids=["dataclasses", "copy"])
async def test_replaced_limits_override_only_what_was_given(replace):
    limits = replace(Limits(max_depth=3), max_result=1_000)
    team = Team([make_agent("Support", call("lookup", key="a"), "Found.", tools=[lookup])], limits=Limits(max_turns=1))
    with pytest.raises(LimitError, match="max_turns"):
        await team.run("Find it.", limits=limits)


@pytest.mark.parametrize("replace", [dataclasses.replace, copy.replace], ids=["dataclasses", "copy"])
async def test_a_replaced_limit_overrides_the_teams_even_with_the_default_value(replace):
    limits = replace(Limits(max_result=1_000), max_depth=16)
    triage = make_agent("Triage", call_transfer("Billing"), handoffs=[make_agent("Billing", "Paid.")])
    assert (await Team([triage], limits=Limits(max_depth=0)).run("Pay.", limits=limits)).output == "Paid."
