"""Terminal output. Everything that the command prints is escaped here, so that no text can control the terminal."""

import functools
import json
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style

# Control characters, line separators, bidirectional marks, surrogates and invisible characters.
_UNSAFE_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff\U000e0000-\U000e007f]"
)
_MAX_COLUMN_WIDTH = 40
_MAX_TIMESTAMP = 2**35
_dump_json = json.JSONEncoder(ensure_ascii=False).encode


def escape_line(text: str) -> str:
    """`text` on one line, with each unsafe character as a backslash escape."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_block(text: str, indent: str = "  ") -> str:
    """`text` with its line breaks. Later lines are indented, so that none looks like the command's own output."""
    return f"\n{indent}".join(escape_line(line.expandtabs(4)) for line in re.split(r"\r?\n", text))


def format_value(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else _dump_json(value)


def format_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(timestamp, _MAX_TIMESTAMP)))


def format_count(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def pad_cell(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def compute_column_width(cells: Iterable[str]) -> int:
    """A cell over `_MAX_COLUMN_WIDTH` shifts its own row. It is never truncated, since ids must be copyable."""
    return max((width for width in map(cell_len, cells) if width <= _MAX_COLUMN_WIDTH), default=0)


class OutputStream:
    """Standard output or error. Lines are styled and written directly: rich's layout takes seconds for 10,000."""

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name = name

    @property
    def _file(self) -> TextIO:
        file: TextIO = getattr(sys, self._name)
        return file

    @functools.cached_property
    def _has_color(self) -> bool:
        console = Console(file=self._file)
        if console.no_color or console.legacy_windows:
            return False
        return bool(console.color_system)

    def apply_style(self, escaped_text: str, style: str) -> str:
        if not self._has_color:
            return escaped_text
        return Style.parse(style).render(escaped_text, color_system=ColorSystem.STANDARD)

    def write(self, escaped_text: str) -> None:
        """Write text whose untrusted parts have passed through `escape_line` or `escape_block`."""
        self._file.write(escaped_text)
        self._file.flush()

    def print_line(self, text: str = "", style: str = "none") -> None:
        self.write(self.apply_style(escape_line(text), style) + "\n")

    def print_json(self, value: object) -> None:
        self.write(json.dumps(value) + "\n")

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = [header, *([escape_line(cell) for cell in row] for row in rows)]
        widths = [compute_column_width(set(column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(pad_cell, row, widths, strict=True)).rstrip(" ") for row in table]
        lines[0] = self.apply_style(lines[0], "bold")
        self.write("\n".join(lines) + "\n")


stdout = OutputStream("stdout")
stderr = OutputStream("stderr")
