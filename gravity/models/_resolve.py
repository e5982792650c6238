"""Routes a plain model name to its protocol."""

import os
import sys
from functools import lru_cache

from gravity.errors import ConfigError
from gravity.models._providers import ANTHROPIC, GEMINI, OPENAI, PROVIDERS, Provider
from gravity.models._transport.errors import ResponsesRequiredError
from gravity.models._transport.remote_model import RemoteModel
from gravity.models.anthropic import Anthropic
from gravity.models.base import Model, ModelRequest, Reply
from gravity.models.chat_completions import ProviderChatModel
from gravity.models.gemini import Gemini
from gravity.models.litellm import LiteLLM
from gravity.models.responses import OpenAIResponses

# Attributes of the litellm module that are empty until an application sets them.
_LITELLM_SETTINGS = (
    *("callbacks", "failure_callback", "pre_call_rules", "post_call_rules"),
    *("_async_input_callback", "_async_failure_callback"),
    *("api_key", "openai_key", "anthropic_key", "openrouter_key", "groq_key", "xai_key", "secret_manager_client"),
    *("api_base", "headers", "organization", "project", "ssl_certificate", "aclient_session"),
    *("cache", "max_budget", "model_alias_map", "model_fallbacks", "custom_provider_map"),
    *("use_litellm_proxy", "proxy_auth"),
)
# litellm adds "cache" to these by itself, when it first calls Gemini.
_LITELLM_CALLBACK_LISTS = ("input_callback", "success_callback", "_async_success_callback")


def resolve_model(model: str | Model) -> Model:
    """`model` itself, or the model that it names."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        return _create_model(model.strip())
    raise ConfigError(f"A model must be a model name or a Model; got a {type(model).__name__}.")


@lru_cache(256)
def _create_model(name: str) -> Model:
    prefix, _, model_name = name.partition("/")
    if prefix in PROVIDERS and model_name:
        return NamedModel(PROVIDERS[prefix], model_name)
    return LiteLLM(name)


def is_litellm_configured() -> bool:
    """Whether a direct call would bypass the application's litellm callbacks, budgets, keys or proxy."""
    if os.environ.get("USE_LITELLM_PROXY", "").strip().lower() == "true":
        return True
    module = sys.modules.get("litellm")
    if module is None:
        return False
    settings = vars(module)
    if settings.get("ssl_verify", True) is not True or any(map(settings.get, _LITELLM_SETTINGS)):
        return True
    return any(callback != "cache" for name in _LITELLM_CALLBACK_LISTS for callback in settings.get(name) or ())


class NamedModel(Model):
    """The model of a plain name whose provider Gravity calls directly. The route is chosen at each call."""

    enforces_output = True

    def __init__(self, provider: Provider, model_name: str) -> None:
        self.name = f"{provider.name}/{model_name}"
        self.provider = provider.name
        self._litellm_model = LiteLLM(self.name)
        self._direct_model = _create_direct_model(provider, model_name)
        self._chat_model = None
        if provider is OPENAI and not model_name.startswith("responses/"):
            self._chat_model = ProviderChatModel(model_name, provider)
        self._urls_requiring_responses: set[str] = set()

    async def complete(self, request: ModelRequest) -> Reply:
        if is_litellm_configured():
            return await self._litellm_model.complete(request)
        if self._chat_model is not None:
            base_url = self._chat_model.get_base_url()
            if not OPENAI.owns_host(base_url.host) and base_url.prefix not in self._urls_requiring_responses:
                try:
                    return await self._chat_model.complete(request)
                except ResponsesRequiredError:
                    self._urls_requiring_responses.add(base_url.prefix)
        return await self._direct_model.complete(request)


def _create_direct_model(provider: Provider, model_name: str) -> RemoteModel:
    if provider is OPENAI:
        return OpenAIResponses(model_name)
    if provider is ANTHROPIC:
        return Anthropic(model_name)
    if provider is GEMINI:
        return Gemini(model_name)
    return ProviderChatModel(model_name, provider)
