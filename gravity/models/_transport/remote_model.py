"""The base class of every model behind a network: common options, and the hooks that a protocol fills in."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from gravity._validation.json_data import to_seconds
from gravity.aliases import Duration
from gravity.errors import ConfigError
from gravity.models._transport.call import CallSettings, RemoteCall, Transport
from gravity.models._transport.endpoints import Endpoint
from gravity.models._transport.errors import find_secrets
from gravity.models._transport.rate_limits import rate_limits
from gravity.models.base import Model, ModelRequest, Reply

_DEFAULT_RETRIES = 2


class RemoteModel(Model, Transport):
    """Validates the options that all remote models take. `params` holds the other keyword arguments."""

    enforces_output = True
    _reserved_params: ClassVar[frozenset[str]] = frozenset({"model", "messages", "tools", "stream"})

    def __init__(
        self,
        name: str,
        *,
        timeout: Duration | None,
        retries: int | None,
        images: bool | None,
        max_concurrency: int | None,
        params: dict[str, Any],
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError("A model's name must be text that is not empty, such as 'openai/gpt-6.1-terra'.")
        self.name = name.strip()
        self.timeout = None if timeout is None else to_seconds(timeout, "timeout")
        self.retries = _parse_retries([retries, params.pop("max_retries", None), params.pop("num_retries", None)])
        if max_concurrency is not None and (type(max_concurrency) is not int or max_concurrency < 1):
            raise ConfigError("max_concurrency must be a whole number, 1 or more, or None.")
        if reserved := sorted(params.keys() & self._reserved_params):
            hint = " Give tools that the provider runs as provider_tools=." if reserved[0] == "tools" else ""
            raise ConfigError(
                f"Remove {reserved[0]}= from model {self.name!r}: Gravity sets it for each request.{hint}"
            )
        if params.get("n") not in (None, 1):
            raise ConfigError(f"Remove n= from model {self.name!r}: an agent uses one reply.")
        super().__init__()
        self._images = images
        self._max_concurrency = max_concurrency
        self._params = params

    @abstractmethod
    def _resolve_endpoint(self) -> Endpoint:
        """The destination of a call that starts now."""

    async def complete(self, request: ModelRequest) -> Reply:
        settings = CallSettings(self.timeout, self.retries, self._images, self._max_concurrency)
        return await RemoteCall(self, self._resolve_endpoint(), settings, request).run()

    def get_rate_limit_delay(self) -> float:
        """The seconds for which a `Retry-After` still holds back calls to this model."""
        return rate_limits.get().get_delay(self._resolve_endpoint().key)

    def _list_secrets(self, endpoint: Endpoint) -> Iterator[str]:
        yield from endpoint.base_url.secrets
        yield from find_secrets(self._params)


def _parse_retries(spellings: list[Any]) -> int:
    values = [value for value in spellings if value is not None] or [_DEFAULT_RETRIES]
    if any(type(value) is not int or value < 0 for value in values) or len(set(values)) > 1:
        raise ConfigError("retries must be one whole number, 0 or more. max_retries and num_retries mean the same.")
    return int(values[0])
