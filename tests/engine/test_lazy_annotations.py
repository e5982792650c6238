"""An unquoted annotation may name a type that is imported only for type checking."""

from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from gravity import Agent, ConfigError, Team, handoff, tool
from gravity.testing import ScriptedModel, call

if TYPE_CHECKING:
    from fractions import Fraction

    import gravity
    from gravity import Context


async def test_tool_resolves_only_annotations_of_model_arguments():
    def bare(ctx: Context, times: int) -> Fraction:
        return ctx.deps * times

    def generic(ctx: Context[Fraction], times: int):
        return ctx.deps * times

    def dotted(ctx: gravity.Context[Fraction], times: int):
        return ctx.deps * times

    def optional(times: int, ctx: Context | None = None):
        return ctx.deps * times

    for fn in (bare, generic, dotted, optional):
        model = ScriptedModel([call(fn.__name__, times=2), "Done."])
        await Agent("A", model=model, tools=[fn]).run("Go", deps="ab")
        assert model.requests[0].tools[0]["function"]["parameters"]["properties"] == {"times": {"type": "integer"}}
        assert model.requests[1].messages[-1]["content"] == "abab"


async def test_imported_context_accepts_unresolved_type_argument():
    from gravity import Context as Ctx

    def get_deps(ctx: Ctx[Fraction]):
        return ctx.deps

    model = ScriptedModel([call("get_deps"), "Done."])
    await Agent("A", model=model, tools=[get_deps]).run("Go", deps="found")
    assert model.requests[1].messages[-1]["content"] == "found"


def test_unresolved_annotation_error_names_the_parameter():
    def one(share: Fraction): ...

    def many(share: list[Fraction]): ...

    for fn in (one, many):
        with pytest.raises(ConfigError, match=r"Fraction.*'share'.*TYPE_CHECKING"):
            tool(fn)


async def test_hook_annotations_need_not_resolve():
    class Note(BaseModel):
        text: str

    notes = []

    def instructions(ctx: Context[Fraction]) -> Fraction:
        return "Be brief."

    def record_note(ctx: Context[Fraction], note: Note) -> Fraction:
        notes.append(note)

    second = Agent("B", model=ScriptedModel(["Done."]), instructions=instructions)
    route = handoff(second, payload=Note, on_handoff=record_note)
    first = Agent("A", model=ScriptedModel([call("transfer_to_b", text="hi")]), handoffs=[route])
    assert (await Team([first]).run("Go")).path == ["A", "B"]
    assert notes == [Note(text="hi")]
