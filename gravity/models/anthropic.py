"""Anthropic's Messages API."""

from typing import ClassVar

from gravity.models._codecs.attachments import Attachment, read_media
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.messages_decoder import MESSAGES_CODEC
from gravity.models._codecs.messages_encoder import can_encode, encode_request
from gravity.models._codecs.prompt import Prompt
from gravity.models._providers import ANTHROPIC
from gravity.models._transport.endpoints import BaseURL
from gravity.models._transport.http_model import HTTPModel


class Anthropic(HTTPModel):
    """A model behind Anthropic's Messages API, with prompt caching.

    It takes the [options of every direct model](models.md#options). The key is read from `ANTHROPIC_API_KEY`. Other
    keywords are members of the request's body, such as `thinking={"type": "adaptive"}`. `max_tokens` is 64,000 by
    default.
    """

    _codec = MESSAGES_CODEC
    _provider = ANTHROPIC
    _protocol_headers: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}
    _param_types: ClassVar[dict[str, type]] = {
        "max_tokens": int,
        "thinking": dict,
        "tool_choice": dict,
        "output_config": dict,
    }
    _reserved_params = frozenset({"model", "messages", "system", "tools", "stream"})

    def _get_url(self, base_url: BaseURL, is_streamed: bool) -> str:
        return f"{base_url.prefix.removesuffix('/v1')}/v1/messages{base_url.query}"

    def _get_initial_dialect(self) -> Dialect:
        return Dialect(enforces_output="format" not in self._params.get("output_config", ()))

    def _build_body(self, prompt: Prompt) -> JsonObject:
        return encode_request(self.name, prompt, self._params, self._provider_tools, self._cache)

    def _can_send(self, attachment: Attachment) -> bool:
        media = read_media(attachment.part)
        return attachment.kind != "audio" and media is not None and can_encode(media)
