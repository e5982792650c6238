"""`ctx.state` is read-only at every depth, and an update changes only what it names."""

import copy
import json
import operator
import pickle
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, field_validator, model_validator

from gravity import ConfigError, Context, LimitError, tool
from gravity.state import append
from gravity.testing import call
from tests.helpers import get_tool_results, make_agent

STATE = {"cart": [{"sku": "a", "tags": ["x"]}]}


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["cart"].append(1),
        lambda state: state["cart"].sort(),
        lambda state: operator.iadd(state["cart"], [1]),
        lambda state: operator.delitem(state["cart"], 0),
        lambda state: operator.setitem(state["cart"][0], "sku", "b"),
        lambda state: state["cart"][0].setdefault("count", 1),
        lambda state: state.get("cart")[0]["tags"].pop(),
        lambda state: state.clear(),
    ],
)
def test_change_in_place_names_update(change):
    with pytest.raises(ConfigError, match=r"ctx\.update"):
        change(Context(state=STATE).state)


def test_state_reads_as_plain_data():
    state = Context(state=STATE).state
    assert state == STATE and json.dumps(state) == json.dumps(STATE) and repr(state) == repr(STATE)
    assert isinstance(state["cart"], list) and isinstance(state["cart"][0], dict)


@pytest.mark.parametrize(
    "make_copy", [copy.copy, copy.deepcopy, lambda value: value.copy(), lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copy_of_the_state_can_be_changed_and_stored(make_copy):
    ctx = Context(state=STATE)
    cart = make_copy(ctx.state["cart"])
    cart[0]["tags"].append("y")
    ctx.update(cart=cart + ctx.state["cart"])
    assert ctx.state["cart"] == [{"sku": "a", "tags": ["x", "y"]}, {"sku": "a", "tags": ["x"]}]


def test_update_with_too_many_containers_is_refused():
    with pytest.raises(LimitError, match="250,000"):
        Context().update(items=[{}] * 250_000)


async def test_update_does_not_validate_other_fields_twice():
    class Order(BaseModel):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)] = 0
        note: str = ""

        @model_validator(mode="after")
        def check_note(self):
            assert len(self.note) < 10
            return self

    def write_note(ctx: Context):
        ctx.update(note="gift")

    agent = make_agent("A", call("write_note"), "Done.", tools=[tool(write_note)], state_type=Order)
    result = await agent.run("Go", state={"cents": 5})
    assert await result.session.state() == {"cents": 500, "note": "gift"}


async def test_append_validates_only_the_new_items():
    validated = []

    def record_item(item):
        validated.append(item)
        return item

    class Notes(BaseModel):
        lines: Annotated[list[Annotated[str, AfterValidator(record_item)]], append] = []
        other: list[Annotated[str, AfterValidator(record_item)]] = []

    def write_note(ctx: Context):
        validated.clear()
        ctx.update(lines="new")
        return [sorted(set(validated)), ctx.state["lines"]]

    agent = make_agent("A", call("write_note"), "Done.", tools=[write_note], state_type=Notes)
    await agent.run("Go", state={"lines": ["old"], "other": ["unrelated"]})
    assert json.loads(get_tool_results(agent)[0]) == [["new"], ["old", "new"]]


class Limited(BaseModel):
    lines: Annotated[list[str], append, Field(max_length=1)] = []


class CheckedByField(BaseModel):
    other: int = 0
    lines: Annotated[list[str], append] = []

    @field_validator("lines")
    @classmethod
    def check_length(cls, lines, info):
        assert len(lines) <= info.data["other"]
        return lines


class CheckedByModel(BaseModel):
    other: int = 5
    lines: Annotated[list[str], append] = []

    @model_validator(mode="after")
    def check_length(self):
        assert len(self.lines) <= self.other
        return self


@pytest.mark.parametrize(
    ("state_type", "other"), [(Limited, {}), (CheckedByField, {"other": 1}), (CheckedByModel, {"other": 1})]
)
async def test_rule_about_a_whole_list_still_sees_the_stored_items(state_type, other):
    def write_note(ctx: Context):
        ctx.update(lines="new")

    agent = make_agent("A", call("write_note"), "Done.", tools=[write_note], state_type=state_type)
    await agent.run("Go", state={"lines": ["old"], **other})
    assert "was refused" in get_tool_results(agent)[0]


@pytest.mark.parametrize("name", ["token", "cache"])
async def test_value_that_would_not_be_stored_is_refused(name):
    class Login(BaseModel):
        token: SecretStr | None = None
        cache: str = Field("", exclude=True)

    def log_in(ctx: Context):
        ctx.update(**{name: "abc"})

    agent = make_agent("A", call("log_in"), "Done.", tools=[log_in], state_type=Login)
    await agent.run("Go")
    assert "would be lost" in get_tool_results(agent)[0]
