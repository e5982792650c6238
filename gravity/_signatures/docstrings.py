"""Moves the descriptions of parameters out of a docstring in Google, NumPy, Sphinx or Epydoc style.

Every other line stays in the tool's description, so nothing that the author wrote is lost.
"""

import inspect
import re
from collections.abc import Collection
from typing import NamedTuple

_SECTION_NAMES = "(?:(?:keyword|other) )?(?:args|arguments|params|parameters)|attributes"
_HEADER = re.compile(rf"(?:{_SECTION_NAMES})(?P<colon>:?)", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE_ENTRY = re.compile(r"(?:[-*] )?`?(?P<names>\w+)`?\s*(?:\((?P<type>.*?)\))?\s*(?::| - )\s*(?P<text>.*)")
_NUMPY_ENTRY = re.compile(r"(?P<names>\w+(?:, *\w+)*)\s*(?::\s*(?P<type>.*))?(?P<text>)")
_FIELD_ENTRY = re.compile(
    r"[:@](?:param|parameter|arg|argument|key|keyword)\s+(?:(?P<type>[^:]*)\s)?(?P<names>\w+)\s*:\s*(?P<text>.*)"
)
_TYPE_FIELD = re.compile(r"[:@]type\s+(?P<names>\w+)\s*:\s*(?P<type>.*)(?P<text>)")


class Docstring(NamedTuple):
    description: str
    parameter_descriptions: dict[str, str]


class _Block(NamedTuple):
    """A line, with the more deeply indented lines that follow it."""

    heading: str
    lines: list[str]


def parse_docstring(docstring: str, names: Collection[str], untyped_names: Collection[str] = ()) -> Docstring:
    """Split off the entries for the parameters in `names`. An entry's type is kept only for `untyped_names`."""
    parser = _Parser(names, untyped_names)
    text = inspect.cleandoc(docstring).strip()
    description = "\n".join(parser.remove_entries(text.splitlines()))
    if not parser.has_entries:
        return Docstring(text, {})
    return Docstring(re.sub(r"\n{3,}", "\n\n", description).strip(), parser.descriptions)


class _Parser:
    def __init__(self, names: Collection[str], untyped_names: Collection[str]) -> None:
        self._names = names
        self._untyped_names = untyped_names
        self.descriptions: dict[str, str] = {}
        self.has_entries = False

    def remove_entries(self, lines: list[str]) -> list[str]:
        kept: list[str] = []
        entry_patterns = [_FIELD_ENTRY, _TYPE_FIELD]
        blocks = _split_blocks(lines)
        while blocks:
            block = blocks.pop(0)
            header = _HEADER.fullmatch(block.heading)
            is_underlined = bool(blocks and _UNDERLINE.fullmatch(blocks[0].heading))
            if header and is_underlined:
                entry_patterns = [_NUMPY_ENTRY]
                blocks[:1] = _split_blocks(blocks[0].lines[1:])
            elif header and header["colon"] and any(line.strip() for line in block.lines[1:]):
                kept += self._remove_indented_entries(block)
            elif header and header["colon"]:  # the entries are not indented
                entry_patterns = [_GOOGLE_ENTRY]
            elif is_underlined or not any(self._take_entry(block, pattern) for pattern in entry_patterns):
                kept += block.lines
                if is_underlined:
                    entry_patterns = [_FIELD_ENTRY, _TYPE_FIELD]
        return kept

    def _remove_indented_entries(self, section: _Block) -> list[str]:
        remaining = [entry for entry in _split_blocks(section.lines[1:]) if not self._take_entry(entry, _GOOGLE_ENTRY)]
        lines = [line for entry in remaining for line in entry.lines]
        return [section.lines[0], *lines] if any(line.strip() for line in lines) else []

    def _take_entry(self, block: _Block, pattern: re.Pattern[str]) -> bool:
        match = pattern.fullmatch(block.heading)
        if match is None:
            return False
        names = [name.strip() for name in match["names"].split(",")]
        if not all(name in self._names for name in names):
            return False
        self.has_entries = True
        text = inspect.cleandoc("\n".join([match["text"], *block.lines[1:]])).strip()
        for name in names:
            # NumPy style lists the allowed values in place of a type, as in `{"asc", "desc"}`.
            keeps_type = match["type"] and (name in self._untyped_names or "{" in match["type"])
            parts = [self.descriptions.get(name), text, f"({match['type']})" if keeps_type else None]
            if description := " ".join(filter(None, parts)):
                self.descriptions[name] = description
        return True


def _split_blocks(lines: list[str]) -> list[_Block]:
    blocks: list[_Block] = []
    block_indent = 0
    for line in lines:
        indent = len(line) - len(line.lstrip())
        continues_block = not line.strip() or indent > block_indent
        if blocks and continues_block:
            blocks[-1].lines.append(line)
        elif line.strip():
            blocks.append(_Block(line.strip(), [line]))
            block_indent = indent
    return blocks
