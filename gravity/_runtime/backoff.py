"""Exponential back-off."""

import random
from dataclasses import dataclass

_MAX_EXPONENT = 64


@dataclass(frozen=True, slots=True)
class Backoff:
    """Delays that start at `initial` seconds and double, up to `maximum`.

    `jitter` is the largest fraction by which a delay is shortened at random, so that clients do not retry in step.
    """

    initial: float
    maximum: float
    jitter: float = 0.0

    def get_delay(self, attempt: int) -> float:
        """The seconds to wait after failed attempt number `attempt`, counted from 0."""
        delay = min(self.initial * 2.0 ** min(attempt, _MAX_EXPONENT), self.maximum)
        return delay * (1 - self.jitter * random.random())
