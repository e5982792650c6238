"""A model gets the values of what a tool returned."""

import array
import collections
import contextlib
import dataclasses
import enum
import ipaddress
import json
import sqlite3
import threading
import types

import attrs
import pytest
from pydantic import BaseModel, SecretStr

from gravity import END, Agent, Ask, Handoff
from gravity._handoffs.control import find_control_values
from gravity._validation.results import read_result
from tests.helpers import IMAGE_PART
from tests.tools.helpers import call_tool

Pair = collections.namedtuple("Pair", "left right")


@attrs.define
class Attributed:
    name: str
    _key: str = "s3cret"


@dataclasses.dataclass
class Record:
    name: object
    _key: str = "s3cret"


class Plain:
    def __init__(self):
        self.name = "a"
        self.api_key = "s3cret"
        self._cache = "s3cret"


class Slotted:
    __slots__ = ("_key", "name", "unset")

    def __init__(self):
        self.name = "a"
        self._key = "s3cret"


class Login(BaseModel):
    password: SecretStr


class Printable(Plain):
    def __str__(self):
        return "printed"


class Color(enum.Flag):
    RED = 1


def select_rows(query):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(query).fetchall()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (select_rows("select 1 as id, 'a' as name"), [{"id": 1, "name": "a"}]),
        (select_rows("select 1 as id, 2 as id"), [{"id": 1, "id (2)": 2}]),
        (Pair(1, 2), {"left": 1, "right": 2}),
        (Attributed("a"), {"name": "a"}),
        (Record("a"), {"name": "a"}),
        (Plain(), {"name": "a", "api_key": "[hidden]"}),
        (Slotted(), {"name": "a"}),
        (types.SimpleNamespace(name="a", _key="s3cret"), {"name": "a"}),
        (Login(password="s3cret"), {"password": "**********"}),
        ({"a": 1}.keys(), ["a"]),
        ({"a": Pair(1, 2)}.values(), [{"left": 1, "right": 2}]),
        ({"a": 1}.items(), [["a", 1]]),
        (collections.deque([Record("a")]), [{"name": "a"}]),
        (collections.UserList([Record("a")]), [{"name": "a"}]),
        (range(2), [0, 1]),
        (array.array("i", [1]), [1]),
        ({1: "a", "1": "b"}, {"1": "a", "1 (2)": "b"}),
        ([Printable(), Color.RED, ipaddress.ip_network("10.0.0.0/8")], ["printed", 1, "10.0.0.0/8"]),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_ordinary_object_gives_its_public_values(value, expected):
    assert json.loads(await call_tool(lambda: value)) == expected


async def test_unreadable_object_is_reported_to_the_model_and_the_log(caplog):
    def generate_rows():
        yield 1
        raise OSError("s3cret")

    result = await call_tool(lambda: {"id": 7, "lock": threading.Lock(), "rows": generate_rows()})
    assert json.loads(result) == {
        "id": 7,
        "lock": "[a value of type lock that cannot be shown]",
        "rows": "[a value of type generator that cannot be shown]",
    }
    assert "_thread.lock" in caplog.text and "s3cret" not in caplog.text


PDF_URL = "data:application/pdf;base64,JVBERi0="
PDF_PART = {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}}
AUDIO_PART = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}}


@pytest.mark.parametrize(
    ("value", "text", "attachment"),
    [
        (PDF_PART, "[file 1]", PDF_PART),
        (PDF_URL, "[file 1]", PDF_PART),
        ({"type": "input_file", "filename": "document.pdf", "file_data": PDF_URL}, "[file 1]", PDF_PART),
        (
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}},
            "[file 1]",
            PDF_PART,
        ),
        (["Recorded.", AUDIO_PART], '["Recorded.", "[audio 1]"]', AUDIO_PART),
        ({"clip": "data:audio/mpeg;base64,AAAA"}, '{"clip": "[audio 1]"}', AUDIO_PART),
        ({"type": "image", "mimeType": "image/png", "data": "AAAA"}, "[image 1]", IMAGE_PART),
        ({**IMAGE_PART, "caption": "A cat"}, '{"attachment": "[image 1]", "caption": "A cat"}', IMAGE_PART),
    ],
)
def test_attachment_is_separated_from_the_text(value, text, attachment):
    assert read_result(value) == (text, [attachment])


async def test_model_is_not_sent_a_pdf_as_text():
    assert await call_tool(lambda: ["Invoice:", PDF_PART]) == '["Invoice:", "[file 1]"]'


@pytest.mark.parametrize("value", [{"type": "file", "file": {"url": "a.txt"}}, ["data: 5 rows"], {"type": "image"}])
def test_data_that_resembles_an_attachment_stays_data(value):
    assert read_result(value) == (json.dumps(value), None)


def test_nested_control_values_are_found_once():
    values = [Handoff("B"), Ask("Sure?"), Agent("B"), END]
    nested = ["text", {"next": values[0]}, Record((values[1],)), [[values[2], values[0]]], [[[END]]]]
    nested.append(nested)
    assert find_control_values(nested) == values
    assert find_control_values([{"id": number} for number in range(10)]) == []
