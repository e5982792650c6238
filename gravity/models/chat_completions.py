"""Any server that speaks OpenAI's chat completions."""

from collections.abc import Mapping
from typing import Any

from gravity.aliases import Duration
from gravity.models._codecs import chat_encoder
from gravity.models._codecs.chat_decoder import CHAT_CODEC
from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.prompt import Prompt
from gravity.models._failures import Cause, Failure
from gravity.models._providers import OPENROUTER, PROVIDERS, UNKNOWN_PROVIDER, Provider
from gravity.models._transport.endpoints import BaseURL, Endpoint, parse_base_url
from gravity.models._transport.http_model import HTTPModel
from gravity.models._transport.streaming import OnDeltas


class _ChatModel(HTTPModel):
    _codec = CHAT_CODEC

    def _get_url(self, base_url: BaseURL, is_streamed: bool) -> str:
        return f"{base_url.prefix}/chat/completions{base_url.query}"

    def _get_initial_dialect(self) -> Dialect:
        dialect = chat_encoder.get_chat_dialect(self.name, "response_format" in self._params)
        if self._provider.name == "deepseek":
            return dialect._replace(needs_reasoning_content=True, enforces_output=False)
        return dialect

    def _build_body(self, prompt: Prompt) -> JsonObject:
        body = chat_encoder.encode_request(self.name, prompt, self._params, self._provider_tools)
        if chat_encoder.has_thinking_budget(self.name, self._params):
            chat_encoder.disable_late_thinking(body)
        needs_cache_markers = self.provider == OPENROUTER.name and self.name.startswith("anthropic/")
        if needs_cache_markers and self._cache and prompt.dialect.sends_cache_options:
            body["messages"] = chat_encoder.add_cache_markers(body["messages"])
        return body

    async def _send_body(
        self, endpoint: Endpoint, body: JsonObject, decoder: Decoder, on_deltas: OnDeltas | None
    ) -> None:
        try:
            await super()._send_body(endpoint, body, decoder, on_deltas)
        except Failure as failure:
            if failure.status in (400, 404) and failure.mentions(r"v1/responses|responses api"):
                raise Failure(Cause.RESPONSES_REQUIRED, failure.detail, status=failure.status) from None
            raise


class ProviderChatModel(_ChatModel):
    """The chat-completions model of a plain name, with its provider's environment variables."""

    def __init__(self, name: str, provider: Provider) -> None:
        self._provider = provider
        super().__init__(name)


class OpenAICompatible(_ChatModel):
    """A model on a server that speaks OpenAI's chat completions.

    Args:
        name: The model's name on that server.
        base_url: The API's address, which usually ends in `/v1`.
        api_key: Sent as a bearer token. Without it no key is sent, and none is read from the environment.
        headers: More HTTP headers.
        timeout: Seconds for one model call, retries included.
        retries: How often a retryable error is retried; twice by default.
        max_concurrency: The most requests at once to this model and server. Further calls wait.
        cache: False leaves out the cache markers that Claude needs on OpenRouter.
        images: False sends placeholders for attachments, True never does. By default a refused one is replaced.
        **params: More members of the request's body, such as `temperature`.
    """

    _provider = UNKNOWN_PROVIDER

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = 600.0,
        retries: int | None = None,
        max_concurrency: int | None = None,
        cache: bool = True,
        images: bool | None = None,
        **params: Any,
    ) -> None:
        host = parse_base_url(str(base_url)).host
        super().__init__(
            name,
            base_url=base_url,
            api_key=api_key,
            headers=headers,
            timeout=timeout,
            retries=retries,
            max_concurrency=max_concurrency,
            cache=cache,
            images=images,
            **params,
        )
        self.provider = next((provider.name for provider in PROVIDERS.values() if provider.owns_host(host)), None)
