"""A typed answer has one reading, and loses nothing."""

import dataclasses
import json
from datetime import date
from typing import Literal, TypedDict

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel

from gravity import ModelError
from tests.helpers import make_agent


class Verdict(BaseModel):
    approve: bool = False


class Review(BaseModel):
    verdicts: list[Verdict] = Field(alias="all")


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    verdict: Verdict | None = None


@dataclasses.dataclass
class Point:
    x: int = 0


class Size(TypedDict, total=False):
    width: int


YES = '{"approve": true}'
NO = '{"approve": false}'
APPROVED = Verdict(approve=True)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Verdict, f"Here it is: {YES} Let me know!", APPROVED),
        (Verdict, f"```json\n{YES}\n```", APPROVED),
        (Verdict, f'The 5" rule [1] and {{name}} apply [see above]:\n```\n{YES}\n```\n- [ ] done', APPROVED),
        (Verdict, f'```json\n{YES}\n```\nFinal: {{"approve":true}}', APPROVED),
        (Review, f'{{"all": [{YES}]}}', Review(all=[APPROVED])),
        (Open, '{"note": "```{}```"}', Open(note="```{}```")),
        (Point, '{"x": 1}', Point(1)),
        (RootModel[dict[str, int]], '{"a": 1}', RootModel[dict[str, int]]({"a": 1})),
        (list[int], "The ids are [1, 2].", [1, 2]),
        (int, "The answer is 42.", 42),
        (int, "Counted:\n```json\n42\n```", 42),
        (bool, "True", True),
        (Verdict | None, "Nothing to review:\n```json\nnull\n```", None),
        (Literal["yes", "no"], "yes", "yes"),
        (Literal["yes", "no"], 'Answer: "yes"', "yes"),
        (Literal["yes", "no"], "Decided:\n```\nyes\n```", "yes"),
        (Literal["yes", "no"] | None, "null", None),
        (date, "2027-01-04", date(2027, 1, 4)),
        (str | None, "Run this:\n```\nls\n```", "Run this:\n```\nls\n```"),
    ],
)
async def test_reply_with_one_reading_is_the_answer(kind, text, expected):
    assert (await make_agent("A", text, output=kind).run("Go")).output == expected


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Verdict, f"Draft:\n```json\n{YES}\n```\nFinal: {NO}"),
        (Verdict, f"```json\n{YES}\n```\n```json\n{NO}\n```"),
        (Verdict, f'```json\n{YES}\n```\nFinal: {{"approve": fal'),
        (Verdict, f"```json\n{YES}\n```\nFinal: {{approve: False}}"),
        (Verdict, f'```json\n{YES}\n```\nFinal: {{"approve": "never"}}'),
        (Verdict, '{"approve": false, "approve": true}'),
        (Verdict, '{"approved": true}'),
        (Verdict, f'{{"properties": {YES}}}'),
        (Verdict, f"See [{YES}]"),
        (Verdict | None, f"```json\n{YES}\n```\nFinal: null"),
        (Review, '{"all": [{"approve": true, "unless": "it rains"}]}'),
        (Review, json.dumps({"all": [{}] * 5000 + [{"unless": 1}]})),
        (Open, '{"verdict": {"approved": true}}'),
        (dict, '5" ' + '{"a": ' * 150 + "1" + "}" * 150 + ' 7"'),
        (Point, '{"y": 1}'),
        (Size, '{"height": 1}'),
        (int, "```\n41\n```\nNo, it is 42."),
        (int, "The answer is 1,000."),
        (bool, "That is not true."),
        (Literal["yes", "no"], "```\nyes\n```\nOn reflection, no."),
    ],
    ids=lambda value: str(value)[:60],
)
async def test_ambiguous_or_lossy_reply_goes_back_to_the_model(kind, text):
    with pytest.raises(ModelError, match="4"):
        await make_agent("A", *[text] * 4, output=kind).run("Go")


async def test_correction_names_the_discarded_member():
    agent = make_agent("A", '{"approved": true}', YES, output=Verdict)
    assert (await agent.run("Go")).output == APPROVED
    assert "approved: Extra inputs" in agent.model.requests[1].messages[-1]["content"]
    assert Verdict.model_validate({"approved": True}) == Verdict()
