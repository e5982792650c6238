"""A routing case, and the files that hold them."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gravity.driver import Input
from gravity.errors import ConfigError

_DELIMITERS = ",;\t|"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MESSAGE_NAMES = ("message", "usermessage", "input", "text")
_AGENT_NAMES = ("expectedagent", "expected", "agent", "label")
_MAX_HEADER_ROW = 50


@dataclass(frozen=True)
class RoutingCase:
    """A message, and the member that should answer it.

    Attributes:
        source: Where the case comes from, for errors and reports: `cases.csv, line 7`.
    """

    message: Input
    expected: str
    source: str = ""


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


class _Columns(NamedTuple):
    message: int
    agent: int


def read_cases(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[RoutingCase]:
    """The cases in a CSV or JSON Lines file, whose columns or keys are `message` and `expected_agent`.

    `encoding` is needed only for a file that is not Unicode. `ConfigError` names the line of an invalid case.
    """
    file = Path(path)
    text = _read_text(file, encoding)
    is_json = file.suffix.lower() in _JSON_SUFFIXES or text.lstrip().startswith('{"')
    cases = list(_parse_json_lines(text, file) if is_json else _parse_csv(text, file))
    if not cases:
        raise ConfigError(f"{file} has no cases.")
    return cases


def _read_text(file: Path, encoding: str | None) -> str:
    try:
        data = file.read_bytes()
        text = data.decode(encoding or json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except LookupError:
        raise ConfigError(f"There is no encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{file}, line {line_number} is not {error.encoding} text. "
            "Save the file as CSV or JSON Lines in UTF-8, or give its encoding, such as cp1252."
        ) from None
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _build_case(message: object, expected: object, source: str) -> RoutingCase:
    if not isinstance(message, str | list) or not message or (isinstance(message, str) and message.isspace()):
        raise ConfigError(f"{source} has no message text.")
    if not isinstance(expected, str) or not expected.strip():
        raise ConfigError(f"{source} has no agent name as its expected_agent.")
    return RoutingCase(message.strip() if isinstance(message, str) else message, expected.strip(), source)


def _find_columns(names: Sequence[str]) -> _Columns | None:
    """Names are compared without case, spaces and punctuation."""
    normalized = [re.sub(r"[\W_]", "", name).casefold() for name in names]
    message_name = next((name for name in _MESSAGE_NAMES if name in normalized), None)
    agent_name = next((name for name in _AGENT_NAMES if name in normalized), None)
    if message_name is None or agent_name is None:
        return None
    return _Columns(normalized.index(message_name), normalized.index(agent_name))


def _parse_json_lines(text: str, file: Path) -> Iterator[RoutingCase]:
    for line_number, line in enumerate(text.split("\n"), 1):  # splitlines() would split at U+2028 in a string
        if not line.strip():
            continue
        source = f"{file}, line {line_number}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "it is too large or too deeply nested"
            raise ConfigError(
                f"{source} is not JSON ({reason}). Write one object on each line, not an array."
            ) from None
        if isinstance(value, list) and len(value) == 2:
            yield _build_case(value[0], value[1], source)
        elif isinstance(value, dict) and (columns := _find_columns(list(value))):
            members = list(value.values())
            yield _build_case(members[columns.message], members[columns.agent], source)
        else:
            raise ConfigError(f'{source} must be an object with the keys "message" and "expected_agent".')


def _parse_csv(text: str, file: Path) -> Iterator[RoutingCase]:
    for delimiter in _DELIMITERS:
        if header := _find_header(text, delimiter):
            return _parse_table(_read_rows(text, delimiter, file), header, file)
    # Without a header, the file is unambiguous only if it has exactly two columns.
    for delimiter in _DELIMITERS:
        try:
            rows = list(_read_rows(text, delimiter, file))
        except ConfigError:
            continue
        if all(len(row.cells) == 2 for row in rows):
            return (_build_case(cells[0], cells[1], f"{file}, line {line_number}") for line_number, cells in rows)
    raise ConfigError(f"{file} needs a header row with the columns message and expected_agent.")


def _find_header(text: str, delimiter: str) -> _Row | None:
    """A title may come before the header."""
    for line_number, line in enumerate(text.split("\n", _MAX_HEADER_ROW)[:_MAX_HEADER_ROW], 1):
        if len(line) > csv.field_size_limit():
            continue
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if _find_columns(cells):
            return _Row(line_number, cells)
    return None


def _read_rows(text: str, delimiter: str, file: Path) -> Iterator[_Row]:
    """The rows that are not blank, without their trailing blank cells. A row's number is that of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield _Row(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{file}, line {line_number} is not valid CSV ({error}). Check its quotes.") from None


def _parse_table(rows: Iterator[_Row], header: _Row, file: Path) -> Iterator[RoutingCase]:
    columns = _find_columns(header.cells)
    assert columns is not None
    for line_number, cells in rows:
        is_header = _find_columns(cells) == columns  # it is repeated where files were concatenated
        if line_number <= header.line_number or is_header:
            continue
        source = f"{file}, line {line_number}"
        if len(cells) > len(header.cells):
            raise ConfigError(
                f"{source} has {len(cells)} cells, and the header has {len(header.cells)}. "
                "Put quotes around a message that contains the delimiter."
            )
        padded = cells + [""] * (len(header.cells) - len(cells))
        yield _build_case(padded[columns.message], padded[columns.agent], source)
