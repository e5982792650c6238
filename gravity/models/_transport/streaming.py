"""Delivery of a reply's text and reasoning to a request's callbacks."""

from collections.abc import Awaitable, Callable

from gravity.models._codecs.decoder import Delta, ReasoningDelta
from gravity.models.base import ModelRequest

type OnDeltas = Callable[[list[Delta]], Awaitable[None]]


class DeltaStream:
    """Forwards deltas, and tracks the text that the consumer holds, so that it can be retracted."""

    def __init__(self, request: ModelRequest) -> None:
        self._on_text = request.on_text
        self._on_reasoning = request.on_reasoning
        self._sent_text: list[str] = []

    async def send(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, ReasoningDelta):
                if self._on_reasoning is not None:
                    await self._on_reasoning(delta.text)
            elif self._on_text is not None:
                self._sent_text.append(delta)
                await self._on_text(delta)

    async def send_reasoning(self, deltas: list[Delta]) -> None:
        """`send`, for a reply whose raw text is not what the consumer should see."""
        await self.send([delta for delta in deltas if isinstance(delta, ReasoningDelta)])

    async def replace_text(self, text: str) -> None:
        """Leave the consumer with exactly `text`."""
        if self._on_text is None or "".join(self._sent_text) == text:
            return
        if self._sent_text:
            self._sent_text.clear()
            await self._on_text(None)
        if text:
            await self.send([text])
