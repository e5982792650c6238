"""What an approver is shown of a call's arguments, and when two calls are the same."""

import dataclasses
import enum
import json
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, field_serializer

from gravity import Tool, tool


class Account:
    """Has no JSON form."""

    def __init__(self, name):
        self._name = name


class Speed(enum.Enum):
    FAST = "fast"


class Memo(BaseModel):
    text: str = Field("", alias="memoText")
    id: UUID = Field(default_factory=uuid4)
    tags: list[str] = Field(default_factory=list)
    internal: int = Field(0, exclude=True)

    @field_serializer("text")
    def hide_text(self, text):
        return "hidden"


@dataclasses.dataclass
class Stamp:
    label: str = ""
    id: UUID = dataclasses.field(default_factory=uuid4)


class Trace(TypedDict):
    id: Annotated[UUID, Field(default_factory=uuid4)]


@tool
def pay(
    amount: Annotated[Decimal, AfterValidator(lambda amount: amount * 10)] = Decimal(1),
    close: bool = True,
    codes: frozenset[str] = frozenset(),
    pin: SecretStr | None = None,
    memo: Memo | None = None,
    stamps: list[Stamp] = (),
    account: Annotated[str, AfterValidator(Account)] | None = None,
    due: datetime | None = None,
    speed: Speed = Speed.FAST,
    anything=None,
    key: Annotated[UUID, Field(default_factory=uuid4)] = Field(),  # noqa: B008
): ...


SCHEMA_TOOL = Tool(
    "order",
    "Order.",
    {
        "properties": {
            "count": {"type": "number", "default": 1},
            "note": {"type": "string", "default": None},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        },
        "$defs": {"line": {"type": "object", "properties": {"gift": {"type": "boolean", "default": False}}}},
    },
    lambda **args: args,
)


def get_identity(some_tool, arguments):
    return some_tool.parameters.get_identity(json.dumps(arguments))


@pytest.mark.parametrize(
    ("some_tool", "first", "second"),
    [
        (pay, {"amount": 10}, {"amount": 10.0}),
        (pay, {"amount": 10}, {"amount": "10.00"}),
        (pay, {}, {"close": True, "speed": "fast"}),
        (pay, {"amount": 0.01}, {"amount": "0.0100"}),
        (pay, {"amount": "1e9999"}, {"amount": "10.0e9998"}),
        (pay, {}, {"close": None}),
        (pay, {"codes": ["a", "b"]}, {"codes": '["b", "a", "a"]'}),
        (pay, {"anything": {"a": [1], "b": 0}}, {"anything": {"b": -0.0, "a": [1.0]}}),
        (pay, {"memo": {}}, {"memo": {"tags": [], "memoText": ""}}),
        (pay, {"stamps": [{}]}, {"stamps": [{"label": ""}]}),
        (pay, {"pin": "1"}, {"pin": "1"}),
        (pay, {"account": "a"}, {"account": "a"}),
        (pay, {"due": "2027-01-04T12:00:00Z"}, {"due": "2027-01-04T13:00:00+01:00"}),
        (SCHEMA_TOOL, {"lines": [{}]}, {"lines": [{"gift": False}], "count": 1.0}),
        (SCHEMA_TOOL, {"count": 2}, {"count": "2", "note": None}),
    ],
)
def test_equal_arguments_have_one_identity(some_tool, first, second):
    assert get_identity(some_tool, first) == get_identity(some_tool, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"amount": 1}, {"amount": 10}),
        ({"anything": 1}, {"anything": True}),
        ({"anything": 1}, {"anything": "1"}),
        ({"anything": "NaN"}, {"anything": {"$number": "NaN"}}),
        ({"anything": 10**40}, {"anything": 10**40 + 1}),
        ({"anything": [1, 2]}, {"anything": [2, 1]}),
        ({"pin": "1234"}, {"pin": "4321"}),
        ({"account": "a"}, {"account": "b"}),
        ({"memo": {"memoText": "a"}}, {"memo": {"memoText": "b"}}),
        ({"memo": {"internal": 1}}, {"memo": {"internal": 2}}),
        ({"key": str(UUID(int=1))}, {"key": str(UUID(int=2))}),
        ({"amount": "wrong"}, {"amount": "also wrong"}),
    ],
)
def test_different_arguments_have_different_identities(first, second):
    assert get_identity(pay, first) != get_identity(pay, second)


def test_identity_ignores_a_value_generated_in_a_typed_dict():
    @tool
    def send(trace: Trace): ...

    assert get_identity(send, {"trace": {}}) == get_identity(send, {"trace": {}})


ARGUMENTS = json.dumps(
    {"amount": 5, "codes": ["b", "a"], "pin": "1234", "memo": {"memoText": "rent"}, "stamps": [{}], "account": "a"}
)


def test_dump_shows_the_arguments_that_will_run():
    parsed = pay.parameters.parse(ARGUMENTS)
    assert pay.parameters.dump(parsed) == {
        "amount": "50",
        "close": True,
        "codes": ["a", "b"],
        "pin": "1234",
        "memo": {"memoText": "rent", "id": str(parsed["memo"].id), "tags": [], "internal": 0},
        "stamps": [{"label": "", "id": str(parsed["stamps"][0].id)}],
        "account": "a",
        "due": None,
        "speed": "fast",
        "anything": None,
        "key": str(parsed["key"]),
    }


@pytest.mark.parametrize("text", ["{}", ARGUMENTS])
def test_dump_can_be_edited_and_sent_back(text):
    shown = pay.parameters.dump(pay.parameters.parse(text))
    edited = pay.parameters.parse(json.dumps(shown | {"close": False}))
    assert (edited["close"], str(edited["key"])) == (False, shown["key"])


def test_dump_does_not_consume_an_iterable():
    @tool
    def total(values: Iterable[int]): ...

    parsed = total.parameters.parse('{"values": [1, 2]}')
    assert total.parameters.dump(parsed) == {"values": [1, 2]}
    assert list(parsed["values"]) == [1, 2]


def test_restore_keeps_generated_values_and_applies_validators_once():
    parsed = pay.parameters.parse(ARGUMENTS)
    restored = pay.parameters.restore(ARGUMENTS, pay.parameters.dump(parsed))
    assert {**restored, "account": None} == {**parsed, "account": None}


def test_restore_fails_after_a_validator_has_changed():
    @tool
    def pay_at_most_ten(amount: Annotated[int, AfterValidator(lambda amount: min(amount, 10))]): ...

    assert pay_at_most_ten.parameters.restore('{"amount": 50}', {"amount": 50}) is None


def test_json_schema_tool_shows_and_runs_its_defaults():
    shown = SCHEMA_TOOL.parameters.dump(SCHEMA_TOOL.parameters.parse('{"lines": [{}]}'))
    assert shown == {"count": 1, "lines": [{"gift": False}]}
    assert SCHEMA_TOOL.parameters.restore('{"lines": [{}]}', shown) == shown
