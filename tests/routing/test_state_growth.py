"""The journal grows with the size of each update, not with the size of the state."""

import itertools
from typing import Annotated

import pytest
from pydantic import BaseModel

from gravity import Agent, Context, Router, Team
from gravity.state import append
from gravity.testing import FunctionModel, call

TEXT = "x" * 200


class State(BaseModel):
    appended: Annotated[list[str], append] = []
    concatenated: Annotated[list[str], lambda old, new: old + new] = []
    merged: Annotated[dict[str, str], lambda old, new: old | new] = {}


def make_update(field, index):
    return {field: {str(index): TEXT} if field == "merged" else [f"{index} {TEXT}"]}


def make_member(source, field):
    """A member that updates `field` once in each turn."""
    indexes = itertools.count()
    replies = itertools.cycle([call("record"), "Noted."])

    async def record(ctx: Context) -> None:
        ctx.update(**make_update(field, next(indexes)))

    async def route(ctx):
        await record(ctx)
        return "Noted."

    return {
        "tool": Agent("Log", model=FunctionModel(lambda request: next(replies)), tools=[record]),
        "guard": Agent("Log", model=FunctionModel(lambda request: "Noted."), guards=[record]),
        "router": Router("Log", route),
    }[source]


@pytest.mark.parametrize(
    ("source", "field"),
    [("tool", "appended"), ("guard", "appended"), ("router", "appended"), ("tool", "concatenated"), ("tool", "merged")],
)
async def test_ten_times_the_updates_take_about_ten_times_the_journal(open_store, source, field):
    team = Team([make_member(source, field)], store=open_store(), state_type=State)
    sizes = []
    for turn_count in (10, 90):
        for _ in range(turn_count):
            await team.run("Record.", "s")
        sizes.append(sum(map(len, await team.store.read("s", 0, None))))
    assert sizes[1] < 12 * sizes[0]
    values = (await open_store().session("s").state())[field]
    assert [value.split()[0] for value in values] == [str(index) for index in range(100)]
