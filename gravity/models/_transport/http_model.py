"""Models that Gravity calls itself, over HTTP."""

import importlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic_core import to_jsonable_python

from gravity._runtime import portal
from gravity.aliases import Duration
from gravity.errors import ConfigError
from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.json_text import JsonObject, encode_json
from gravity.models._providers import Provider
from gravity.models._transport.endpoints import BaseURL, Endpoint, EndpointResolver
from gravity.models._transport.errors import find_secrets
from gravity.models._transport.process import BackgroundLoader
from gravity.models._transport.remote_model import RemoteModel
from gravity.models._transport.streaming import OnDeltas

http_loader: BackgroundLoader[Any] = BackgroundLoader(lambda: importlib.import_module("gravity.models._transport.http"))


class HTTPModel(RemoteModel):
    """A model whose request is one JSON body, sent by POST."""

    _provider: Provider
    _protocol_headers: ClassVar[dict[str, str]] = {}
    _param_types: ClassVar[dict[str, type]] = {}

    def __init__(
        self,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = 600.0,
        retries: int | None = None,
        max_concurrency: int | None = None,
        cache: bool = True,
        images: bool | None = None,
        provider_tools: Sequence[Mapping[str, Any]] = (),
        **params: Any,
    ) -> None:
        headers = {**self._protocol_headers, **(params.pop("extra_headers", None) or {}), **(headers or {})}
        params |= params.pop("extra_body", None) or {}
        if "api_base" in params:
            raise ConfigError(f"{type(self).__name__} takes base_url=, not api_base=.")
        super().__init__(
            name, timeout=timeout, retries=retries, images=images, max_concurrency=max_concurrency, params=params
        )
        if not isinstance(provider_tools, Sequence) or not all(isinstance(tool, Mapping) for tool in provider_tools):
            raise ConfigError("provider_tools must be a list of dicts, each a tool in the provider's own terms.")
        try:
            self._params = to_jsonable_python({key: value for key, value in params.items() if value is not None})
            self._provider_tools: list[JsonObject] = to_jsonable_python(list(provider_tools))
        except ValueError:
            raise ConfigError(f"The parameters of model {self.name!r} must be JSON data.") from None
        self._validate_params()
        self._cache = cache
        self.provider = self._provider.name or None
        plain_name = f"{self.provider}/{self.name}" if self.provider else self.name
        self._resolver = EndpointResolver(plain_name, self._provider, base_url, api_key, headers)

    @abstractmethod
    def _get_url(self, base_url: BaseURL, is_streamed: bool) -> str:
        """The URL of a request."""

    def _validate_params(self) -> None:
        """Check the members of the body that Gravity reads or adds to."""
        for name, expected_type in self._param_types.items():
            if name in self._params and type(self._params[name]) is not expected_type:
                raise ConfigError(f"{type(self).__name__} takes {name}= as a {expected_type.__name__}.")

    def get_base_url(self) -> BaseURL:
        """The base URL of a call that starts now."""
        return self._resolver.resolve().base_url

    def _resolve_endpoint(self) -> Endpoint:
        return self._resolver.resolve()

    async def _send_body(
        self, endpoint: Endpoint, body: JsonObject, decoder: Decoder, on_deltas: OnDeltas | None
    ) -> None:
        url = self._get_url(endpoint.base_url, on_deltas is not None)
        data = encode_json(body)

        async def post(send: OnDeltas) -> None:
            http = http_loader.value or await http_loader.get()
            await http.post(url, endpoint.headers, data, decoder, on_deltas and send)

        if on_deltas is None:
            await portal.run_on_asyncio(post)
        else:
            await portal.run_on_asyncio(post, on_deltas)

    def _list_secrets(self, endpoint: Endpoint) -> Iterator[str]:
        yield from super()._list_secrets(endpoint)
        headers = {name: value for name, value in endpoint.headers.items() if name != "content-type"}
        yield from find_secrets({"headers": headers, "provider_tools": self._provider_tools})
