"""Separates a leading `<think>` block, which servers without a reasoning parser leave in the text, from the answer."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import NamedTuple

_OPEN_TAG = "<think>"
_CLOSE_TAG = "</think>"


class SplitText(NamedTuple):
    reasoning: str
    answer: str


class _State(Enum):
    BEFORE_ANSWER = auto()
    IN_BLOCK = auto()
    IN_ANSWER = auto()


class _Splitter:
    """An incremental parser. It buffers only whitespace and what may be the start of a tag."""

    def __init__(self) -> None:
        self.state = _State.BEFORE_ANSWER
        self.has_found_block = False
        self.partial_tag = ""
        self.leading_whitespace: list[str] = []

    def feed(self, text: str) -> SplitText:
        text = self.partial_tag + text
        self.partial_tag = ""
        reasoning: list[str] = []
        position = 0
        while position < len(text):
            if self.state is _State.IN_ANSWER:
                return SplitText("".join(reasoning), self._take_whitespace() + text[position:])
            if self.state is _State.BEFORE_ANSWER:
                position = self._read_opening(text, position)
            elif (end := text.find(_CLOSE_TAG, position)) >= 0:
                reasoning.append(text[position:end])
                position = end + len(_CLOSE_TAG)
                self.state = _State.BEFORE_ANSWER
            else:
                tag_start = text.rfind("<", position)
                if tag_start >= 0 and _CLOSE_TAG.startswith(text[tag_start:]):
                    self.partial_tag = text[tag_start:]
                reasoning.append(text[position : len(text) - len(self.partial_tag)])
                break
        return SplitText("".join(reasoning), "")

    def close(self) -> SplitText:
        """The buffered text. A block that was never closed is reasoning to its end."""
        text = self.partial_tag
        self.partial_tag = ""
        if self.state is _State.IN_BLOCK:
            return SplitText(text, "")
        return SplitText("", self._take_whitespace() + text)

    def _read_opening(self, text: str, start: int) -> int:
        """Consume whitespace and an opening tag from index `start`, and return the next index."""
        position = start
        while position < len(text) and text[position].isspace():
            position += 1
        if position > start:
            self.leading_whitespace.append(text[start:position])
        candidate = text[position : position + len(_OPEN_TAG)]
        if candidate == _OPEN_TAG:
            self.state = _State.IN_BLOCK
            self.has_found_block = True
        elif _OPEN_TAG.startswith(candidate):
            self.partial_tag = candidate
        else:
            self.state = _State.IN_ANSWER
            return position
        return position + len(candidate)

    def _take_whitespace(self) -> str:
        whitespace = "" if self.has_found_block else "".join(self.leading_whitespace)
        self.leading_whitespace.clear()
        return whitespace


def split_think_tags(text: str) -> SplitText:
    """The content of the leading `<think>` blocks of `text`, and the rest."""
    splitter = _Splitter()
    head = splitter.feed(text)
    tail = splitter.close()
    return SplitText(head.reasoning + tail.reasoning, head.answer + tail.answer)


class ThinkTagFilter:
    """Routes streamed text to `on_reasoning` inside a leading block, and to `on_text` after it."""

    def __init__(
        self, on_text: Callable[[str | None], Awaitable[None]], on_reasoning: Callable[[str], Awaitable[None]] | None
    ) -> None:
        self._on_text = on_text
        self._on_reasoning = on_reasoning
        self._splitter = _Splitter()
        self._is_in_answer = False

    @property
    def has_found_block(self) -> bool:
        return self._splitter.has_found_block

    @property
    def has_buffered_text(self) -> bool:
        return bool(self._splitter.partial_tag or self._splitter.leading_whitespace)

    def send(self, text: str | None) -> Awaitable[None]:
        if text is None:
            self._splitter = _Splitter()
            self._is_in_answer = False
        elif not self._is_in_answer:
            split = self._splitter.feed(text)
            self._is_in_answer = bool(split.answer)
            return self._forward(split)
        return self._on_text(text)

    async def flush(self) -> None:
        await self._forward(self._splitter.close())

    async def _forward(self, split: SplitText) -> None:
        if split.reasoning and self._on_reasoning is not None:
            await self._on_reasoning(split.reasoning)
        if split.answer:
            await self._on_text(split.answer)
