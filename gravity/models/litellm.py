"""Every provider that litellm reaches."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from gravity._runtime import portal
from gravity.aliases import Duration
from gravity.errors import ConfigError
from gravity.models._codecs import chat_encoder
from gravity.models._codecs.attachments import Attachment
from gravity.models._codecs.chat_decoder import CHAT_CODEC, ChatDecoder
from gravity.models._codecs.decoder import Decoder
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.prompt import Prompt
from gravity.models._transport import litellm_client
from gravity.models._transport.endpoints import BaseURL, Endpoint, parse_api_key, parse_base_url
from gravity.models._transport.errors import find_secrets
from gravity.models._transport.litellm_loader import find_catalog_entry, litellm_loader, load_litellm
from gravity.models._transport.remote_model import RemoteModel
from gravity.models._transport.streaming import OnDeltas
from gravity.models.base import ModelRequest, Reply

_NO_TIMEOUT = 86_400
_MIN_SECRET_LENGTH = 6
_CAPABILITIES = {"image": "supports_vision", "file": "supports_pdf_input", "audio": "supports_audio_input"}


class LiteLLM(RemoteModel):
    """A model that litellm reaches by name, such as `bedrock/us.anthropic.claude-sonnet-5-6`.

    Args:
        name: A litellm model name.
        timeout: Seconds for one model call, retries included.
        retries: How often a retryable error is retried; twice by default.
        max_concurrency: The most requests at once to this model and server. Further calls wait.
        images: False sends placeholders for attachments, True never does. By default a text-only model gets them.
        **params: Arguments of `litellm.acompletion`, such as `api_key`, `api_base` or `temperature`.
    """

    _codec = CHAT_CODEC

    def __init__(
        self,
        name: str,
        *,
        timeout: Duration | None = 600.0,
        retries: int | None = None,
        max_concurrency: int | None = None,
        images: bool | None = None,
        **params: Any,
    ) -> None:
        super().__init__(
            name, timeout=timeout, retries=retries, images=images, max_concurrency=max_concurrency, params=params
        )
        if "provider_tools" in params:
            raise ConfigError("LiteLLM takes no provider_tools=. Use OpenAIResponses, Anthropic or Gemini for them.")
        if "/" in self.name:
            self.provider = self.name.partition("/")[0]
        if isinstance(params.get("cache"), bool):  # litellm's own `cache` is a dict, for its response cache
            del params["cache"]
        if api_key := parse_api_key(params.pop("api_key", None)):
            params["api_key"] = api_key
        base_url = BaseURL("", "", "", ())
        label = repr(self.name)
        if url := params.pop("base_url", None) or params.get("api_base"):
            base_url = parse_base_url(str(url), operations=("/chat/completions",))
            label += f" at {base_url.host}"
            params["api_base"] = base_url.prefix + base_url.query
            if base_url.query and self.provider == "openai":  # OpenAI's client would append its path to the query
                raise ConfigError("litellm cannot use a base URL with a query string. Use OpenAICompatible for it.")
        identity = f"{self.name}@{base_url.host}"
        self._endpoint = Endpoint(label, identity, (base_url.prefix, self.name, api_key), base_url, {})

    async def complete(self, request: ModelRequest) -> Reply:
        if litellm_loader.value is None:
            await portal.run_on_asyncio(lambda _: load_litellm())
        return await super().complete(request)

    @cached_property
    def _catalog_entry(self) -> dict[str, Any]:
        return find_catalog_entry(self.name)

    def _resolve_endpoint(self) -> Endpoint:
        return self._endpoint

    def _get_initial_dialect(self) -> Dialect:
        dialect = chat_encoder.get_chat_dialect(self.name, "response_format" in self._params)
        return dialect._replace(
            enforces_output=dialect.enforces_output and bool(self._catalog_entry.get("supports_response_schema")),
            needs_signatures=False,  # litellm adds them
            needs_reasoning_content=self.provider == "deepseek",
        )

    def _is_known_unreadable(self, attachment: Attachment) -> bool:
        # litellm silently drops images for DeepSeek's text models, listed or not. Its list of Ollama's is incomplete.
        entry = self._catalog_entry
        is_listed = (bool(entry) or self.provider == "deepseek") and "ollama" not in (self.provider or "")
        return is_listed and not entry.get("supports_vision") and not entry.get(_CAPABILITIES[attachment.kind])

    def _build_body(self, prompt: Prompt) -> JsonObject:
        body = chat_encoder.encode_request(self.name, prompt, self._params, [])
        extra_body = body.get("extra_body") or {}
        if "tool_choice" in extra_body and not prompt.request.is_first_call:
            body["extra_body"] = extra_body | {"tool_choice": chat_encoder.relax_tool_choice(extra_body["tool_choice"])}
        if self._has_thinking_budget():
            chat_encoder.disable_late_thinking(body)
        return body

    def _has_thinking_budget(self) -> bool:
        if self._params.get("reasoning_effort") and "thinking" not in self._params:
            return chat_encoder.is_claude(self.name) and not self._catalog_entry.get("supports_adaptive_thinking")
        return chat_encoder.has_thinking_budget(self.name, self._params)

    async def _send_body(
        self, endpoint: Endpoint, body: JsonObject, decoder: Decoder, on_deltas: OnDeltas | None
    ) -> None:
        assert isinstance(decoder, ChatDecoder)
        await litellm_client.send_request(body, (self.timeout or _NO_TIMEOUT) + 1, decoder, on_deltas)

    def _list_secrets(self, endpoint: Endpoint) -> Iterator[str]:
        yield from super()._list_secrets(endpoint)
        yield from (secret for secret in find_secrets(os.environ) if len(secret) >= _MIN_SECRET_LENGTH)
        settings = vars(litellm_loader.value)
        yield from find_secrets({name: value for name, value in settings.items() if name.endswith(("_key", "headers"))})
