"""Several models, tried in order."""

import copy
import logging
from collections.abc import Awaitable

from gravity.errors import ConfigError, ContentFilterError, ContextOverflowError, ModelError
from gravity.models._resolve import resolve_model
from gravity.models._transport.remote_model import RemoteModel
from gravity.models.base import Model, ModelRequest, OnText, Reply, call_model

logger = logging.getLogger("gravity.models")


class Fallback(Model):
    """Calls each model in turn until one replies. Each has its own retries, timeout and name in the usage."""

    timeout = None
    enforces_output = True  # call_model decides for each member

    def __init__(self, *models: str | Model) -> None:
        if not models:
            raise ConfigError("Fallback needs at least one model.")
        self.models = tuple(map(resolve_model, models))
        self.name = " | ".join(model.name for model in self.models)

    async def complete(self, request: ModelRequest) -> Reply:
        text_stream = None
        if request.on_text is not None:
            text_stream = _RetractableText(request.on_text)
            request = copy.replace(request, on_text=text_stream.send)
        errors: list[ModelError] = []
        for model in self.models:
            if errors:
                logger.warning("Falling back to model %r.", model.name)
                if text_stream is not None:
                    await text_stream.retract()
            try:
                if len(errors) + 1 < len(self.models):
                    _raise_if_rate_limited(model)
                return await call_model(model, request)
            except ModelError as error:
                errors.append(error)
        raise _find_common_class(errors)(
            "Every model failed. " + " ".join(f"({number}) {error}" for number, error in enumerate(errors, 1)),
            status=errors[-1].status,
            retryable=any(error.retryable for error in errors),
            retry_after=errors[-1].retry_after,
        )


class _RetractableText:
    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._has_text = False

    def send(self, text: str | None) -> Awaitable[None]:
        self._has_text = text is not None
        return self._on_text(text)

    async def retract(self) -> None:
        if self._has_text:
            await self.send(None)


def _raise_if_rate_limited(model: Model) -> None:
    """A member without retries is meant to give way at once, so it does not wait for another call's `Retry-After`."""
    if isinstance(model, RemoteModel) and model.retries == 0 and (delay := model.get_rate_limit_delay()):
        message = f"Model {model.name!r} was skipped: its rate limit holds for {delay:.0f} s more."
        raise ModelError(message, status=429, retryable=True, retry_after=delay)


def _find_common_class(errors: list[ModelError]) -> type[ModelError]:
    for error_class in (ContextOverflowError, ContentFilterError):
        if all(isinstance(error, error_class) for error in errors):
            return error_class
    return ModelError
