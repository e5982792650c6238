"""An answer to `Ask` is validated in whichever process receives it."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated
from uuid import UUID

import pytest
from annotated_types import Predicate
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    HttpUrl,
    PrivateAttr,
    SecretStr,
    field_validator,
)

from gravity import Answer, Ask, ConfigError, InvalidAnswerError, MemoryStore, ToolError, tool
from gravity.testing import call
from tests.helpers import get_pending_id, get_tool_results, make_agent
from tests.tools.helpers import call_tool


class Iban(BaseModel):
    number: str

    @field_validator("number")
    @classmethod
    def check_country(cls, number):
        if not number.upper().startswith("DE"):
            raise ValueError("not a German IBAN")
        return number.upper()


class Invoice(BaseModel):
    total: Decimal | None
    _cache: int = PrivateAttr(0)


@dataclasses.dataclass
class Seats:
    count: int

    def __post_init__(self):
        assert self.count > 0


async def answer_in_turn(ask, wrong, right):
    """Answer through an agent that did not ask, and return the result that its model receives."""
    store = MemoryStore()
    result = await make_agent("A", call("ask"), tools=[tool(ask, name="ask")], store=store).run("Go", "s")
    other = make_agent("A", "Done.", tools=[tool(ask, name="ask")], store=store)
    with pytest.raises(InvalidAnswerError, match="still open"):
        await other.resume("s", {get_pending_id(result): Answer(wrong)})
    await other.resume("s", {get_pending_id(result): Answer(right)})
    return get_tool_results(other)[0]


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (Decimal, "banana", "10.50"),
        (Decimal, "NaN", 10.5),
        (Annotated[Decimal, Field(gt=0, decimal_places=2)], "-5", "5"),
        (Annotated[Decimal, Field(gt=0, decimal_places=2)], 0.001, 0.01),
        (list[Invoice], [{"total": "banana"}], [{"total": None}, {"total": "1"}]),
        (Fraction, "1/0", "1/3"),
        (complex, "banana", "1+2j"),
        (timedelta, "banana", "PT1H"),
        (UUID, "banana", str(UUID(int=1))),
        (IPv4Address, "banana", "10.0.0.1"),
        (IPv4Network, "banana", "10.0.0.0/8"),
        (HttpUrl, "banana", "https://example.com/"),
        (AwareDatetime, "2027-01-04T10:00:00", "2027-01-04T10:00:00Z"),
        (Annotated[date, Field(gt=date(2027, 1, 1))], "2026-01-04", "2027-01-04"),
        (float | str, [], "banana"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, [], "banana"),
        (Path, 1, "a/b"),
        (SecretStr, 1, "a"),
        (Sequence[int], ["a"], [1]),
        (deque[int], ["a"], [1]),
        (OrderedDict[str, int] | defaultdict[str, int] | Counter[str], {"a": "b"}, {"a": 1}),
    ],
)
async def test_standard_type_is_checked_from_the_stored_schema(kind, wrong, right):
    assert await answer_in_turn(lambda: Ask("Value?", schema=kind), wrong, right)


async def test_validators_are_found_through_the_return_annotation():
    async def ask() -> str | Ask[Iban] | None:
        return Ask("IBAN?", schema=Iban)

    assert await answer_in_turn(ask, {"number": "banana"}, {"number": "de89"}) == '{"number": "DE89"}'


async def test_annotation_alone_gives_the_schema():
    def ask() -> Ask[int]:
        return Ask("How many?")

    assert await answer_in_turn(ask, "banana", 2) == "2"


def check_prefix(prefix):
    def check(text):
        assert text.startswith(prefix)
        return text

    return AfterValidator(check)


type Order = Annotated[str, check_prefix("O-")]
type Ticket = Annotated[str, check_prefix("T-")]


async def test_annotated_types_with_equal_schemas_are_told_apart():
    def ask() -> Ask[Order] | Ask[Ticket] | Ask[str]:
        return Ask("Ticket?", schema=Ticket)

    assert "T-1" in await answer_in_turn(ask, "O-1", "T-1")


@pytest.mark.parametrize("kind", [Iban, list[Iban], Seats, Ticket, Annotated[str, Predicate(str.isdigit)]])
async def test_validators_without_an_annotation_are_a_config_error(kind, caplog):
    def ask() -> Ask:
        return Ask("Value?", schema=kind)

    with pytest.raises(ConfigError, match=r"Ask\["):
        await call_tool(ask)
    assert "Annotate the tool's return type as Ask[" in caplog.text


def test_answer_is_refused_once_the_annotation_is_gone():
    @tool
    def ask() -> Ask[Iban]: ...

    schema = ask.build_answer_schema(Ask("IBAN?", schema=Iban))
    with pytest.raises(ConfigError, match="check_country"):
        tool(lambda: None, name="ask").validate_answer(schema, {"number": "banana"})


def test_format_1_schemas_are_checked():
    @tool
    def ask() -> Ask[Iban]: ...

    decimal_schema = {"anyOf": [{"exclusiveMinimum": 0.0, "type": "number"}, {"type": "string"}, {"type": "null"}]}
    iban_schema = {"properties": {"number": {"type": "string"}}, "required": ["number"], "type": "object"}
    assert ask.validate_answer(decimal_schema, "1.50") == "1.50"
    for schema, wrong in [(decimal_schema, "banana"), (decimal_schema, "-1"), (iban_schema, {"number": "banana"})]:
        with pytest.raises(ToolError):
            ask.validate_answer(schema, wrong)
