"""Arguments with one possible meaning run, and others go back to the model."""

import json
import socket
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gravity import ConfigError, Tool
from tests.tools.helpers import call_tool


class Line(BaseModel):
    sku: str
    count: int = 1
    tags: list[str] = []


def search(
    labels: list[str] = (), limit: int = 10, line: Line | None = None, page: int | None = 1, text: str | None = "-"
):
    return {"labels": labels, "limit": limit, "line": line, "page": page, "text": text}


DEFAULTS = {"labels": [], "limit": 10, "line": None, "page": 1, "text": "-"}
LINE = {"sku": "a", "count": 1, "tags": ["x"]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"labels": '["a", "b"]'}), {"labels": ["a", "b"]}),
        (json.dumps({"labels": "['a', 'b']"}), {"labels": ["a", "b"]}),
        (json.dumps({"labels": "[]", "text": "[]"}), {"text": "[]"}),
        (json.dumps({"limit": None, "page": None}), {"page": None}),
        (json.dumps({"limit": "null", "page": "None", "text": "null"}), {"page": None, "text": "null"}),
        (json.dumps({"line": json.dumps({"sku": "a", "count": None, "tags": '["x"]'})}), {"line": LINE}),
        (json.dumps(json.dumps({"limit": 3})), {"limit": 3}),
        ('```json\n{"limit": 3}\n```', {"limit": 3}),
        ('{}{"limit": 3}', {"limit": 3}),
        ('{"limit": 3}{"limit": 3}', {"limit": 3}),
        ("{'limit': 3, 'page': None}", {"limit": 3, "page": None}),
        ('{"text": "a\nb"}', {"text": "a\nb"}),
        ("null", {}),
        ("[]", {}),
    ],
)
async def test_arguments_with_one_meaning_run(arguments, expected):
    assert json.loads(await call_tool(search, arguments)) == DEFAULTS | expected


@pytest.mark.parametrize(
    "arguments",
    [
        '{"labels": "a, b"}',
        '{"limit": 3, "limit": 4}',
        "{'limit': 3, 'limit': 4}",
        '{"limit": 3}{"limit": 4}',
        '{"line": {"sku": null}}',
        '{"unknown": null}',
        '{"line": {"sku": "a", "quantity": 5}}',
        "{'labels': {'a', 'b'}}",
        json.dumps({"labels": '{"a": 1}'}),
    ],
)
async def test_ambiguous_or_wrong_arguments_go_back_to_the_model(arguments):
    assert (await call_tool(search, arguments)).startswith("Error: ")


async def test_unknown_member_is_ignored_only_where_the_model_says_so():
    class LenientLine(Line):
        model_config = ConfigDict(extra="ignore")

    arguments = '{"sku": "a", "quantity": 5}'
    assert "quantity: Extra" in await call_tool(Tool("run", "", Line, lambda **args: "ran"), arguments)
    assert await call_tool(Tool("run", "", LenientLine, lambda **args: "ran"), arguments) == "ran"


class Cat(BaseModel):
    kind: Literal["cat"]
    toys: list[str]


class Dog(BaseModel):
    kind: Literal["dog"]
    toys: str


async def test_union_member_is_repaired_by_its_own_schema():
    def adopt(pets: list[Cat | Dog]):
        return [pet.toys for pet in pets]

    pets = [{"kind": "cat", "toys": '["ball"]'}, {"kind": "dog", "toys": '["ball"]'}]
    assert json.loads(await call_tool(adopt, json.dumps({"pets": pets}))) == [["ball"], '["ball"]']


def make_schema_tool(**properties):
    return Tool("run", "Run.", {"type": "object", "properties": properties}, lambda **args: args)


async def test_json_schema_tool_repairs_arguments():
    explicit = make_schema_tool(count={"type": "integer"}, on={"type": "boolean"}, ids={"type": "array"})
    result = await call_tool(explicit, '{"count": "3", "on": "true", "ids": null}')
    assert json.loads(result) == {"count": 3, "on": True}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^[\p{L} ]+$"}, "Zoë Ångström", "R2"),
        ({"pattern": r"^(?<year>\d{4})(?!-)"}, "2027", "27"),
        ({"pattern": r"^(?P<year>\d{4})"}, "2027", "27"),
        ({"pattern": r"^[\w-.]+\_\Z"}, "a.b_", "a b"),
        ({"format": "time"}, "14:30:00Z", "25:00:00Z"),
        ({"format": "time"}, "14:30:00", "noon"),
        ({"format": "time"}, "23:59:60.5+00:00", "14:30:61Z"),
        ({"format": "date-time"}, "2027-01-04t14:30:00z", "2027-13-04T14:30:00Z"),
        ({"format": "date"}, "2027-01-04", "2027-02-30"),
        ({"format": "duration"}, "P1Y2M3DT4H", "banana"),
        ({"format": "uri", "type": "string"}, "notes/a b.txt", 1),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "integer"}, 10**30, 1.5),
    ],
)
async def test_json_schema_accepts_what_the_specification_allows(schema, valid, invalid):
    explicit = make_schema_tool(value=schema)
    assert json.loads(await call_tool(explicit, json.dumps({"value": valid}))) == {"value": valid}
    assert (await call_tool(explicit, json.dumps({"value": invalid}))).startswith("Error: Invalid arguments: value")


@pytest.mark.parametrize("dialect", ["http://json-schema.org/draft-07/schema#", "https://example.invalid/dialect"])
async def test_json_schema_may_name_any_dialect(dialect):
    schema = {"$schema": dialect, "properties": {"count": {"type": "integer"}}}
    assert await call_tool(Tool("run", "Run.", schema, lambda count: count), '{"count": 2}') == "2"


async def test_json_schema_reference_is_never_fetched(tmp_path, caplog):
    target = tmp_path / "schema.json"
    target.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for reference in (f"http://127.0.0.1:{listener.getsockname()[1]}/schema", target.as_uri()):
            assert "ConfigError" in await call_tool(make_schema_tool(value={"$ref": reference}), '{"value": 1}')
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "$ref" in caplog.text


def test_invalid_json_schema_is_refused_at_construction():
    with pytest.raises(ConfigError, match="not a valid JSON Schema"):
        make_schema_tool(value={"type": "text"})


class StrictLine(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    size: tuple[int, int] = Field(alias="wh")


async def test_large_arguments_are_validated_like_small_ones():
    def total(lines: Annotated[list[Line], AfterValidator(lambda lines: sorted(lines, key=lambda line: line.sku))]):
        return [lines[0].sku, len(lines)]

    def get_day(lines: list[StrictLine]):
        return lines[-1].day.day

    lines = [{"sku": str(number)} for number in range(5000, 0, -1)]
    assert await call_tool(total, json.dumps({"lines": lines})) == '["1", 5000]'
    assert await call_tool(total, json.dumps({"lines": json.dumps(lines)})) == '["1", 5000]'
    assert "lines.5000.sku: Field required" in await call_tool(total, json.dumps({"lines": [*lines, {}, {}]}))
    assert await call_tool(get_day, json.dumps({"lines": [{"day": "2027-01-04", "wh": [1, 2]}] * 5000})) == "4"


async def test_validation_of_large_arguments_stops_at_the_first_wrong_item():
    checked = []

    def reject(value):
        checked.append(value)
        raise ValueError("wrong")

    def add(values: list[Annotated[int, AfterValidator(reject)]]): ...

    assert "values.0: Value error, wrong" in await call_tool(add, json.dumps({"values": [1] * 10_000}))
    assert len(checked) == 1


async def test_container_limit_counts_structure_and_not_text():
    def count(items: list):
        return len(items)

    assert "250,000 objects and arrays" in await call_tool(count, json.dumps({"items": [{}] * 250_000}))
    assert await call_tool(count, json.dumps({"items": [{}] * 249_998})) == "249998"
    assert await call_tool(count, json.dumps({"items": ['\\"' + "{[" * 300_000, "\\"]})) == "2"


class Sum(BaseModel):
    left: Expression
    right: int


class Product(BaseModel):
    left: Expression
    right: int


type Expression = Sum | Product | int


async def test_deeply_nested_union_is_refused_in_bounded_time():
    def evaluate(expression: Expression):
        return "evaluated"

    def nest(leaf, depth):
        return leaf if depth == 0 else {"left": nest(leaf, depth - 1), "right": 1}

    assert await call_tool(evaluate, json.dumps({"expression": nest(1, 8)})) == "evaluated"
    assert "Invalid arguments" in await call_tool(evaluate, json.dumps({"expression": nest("banana", 60)}))
