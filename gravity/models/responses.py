"""OpenAI's Responses API."""

from typing import ClassVar

from gravity.models._codecs.attachments import Attachment, read_media
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.prompt import Prompt
from gravity.models._codecs.responses_decoder import RESPONSES_CODEC
from gravity.models._codecs.responses_encoder import encode_request
from gravity.models._providers import OPENAI
from gravity.models._transport.endpoints import BaseURL
from gravity.models._transport.http_model import HTTPModel


class OpenAIResponses(HTTPModel):
    """A model behind OpenAI's Responses API. OpenAI stores nothing unless you pass `store=True`.

    It takes the [options of every direct model](models.md#options). The key is read from `OPENAI_API_KEY`. Other
    keywords are members of the request's body, such as `reasoning={"effort": "low", "summary": "auto"}`.
    """

    _codec = RESPONSES_CODEC
    _provider = OPENAI
    _param_types: ClassVar[dict[str, type]] = {"text": dict, "include": list}
    _reserved_params = frozenset({"model", "input", "instructions", "tools", "stream", "background"})

    def _get_url(self, base_url: BaseURL, is_streamed: bool) -> str:
        return f"{base_url.prefix}/responses{base_url.query}"

    def _get_initial_dialect(self) -> Dialect:
        return Dialect(enforces_output="format" not in self._params.get("text", ()))

    def _build_body(self, prompt: Prompt) -> JsonObject:
        model = self.name.removeprefix("responses/")
        return encode_request(model, prompt, self._params, self._provider_tools, self._cache)

    def _can_send(self, attachment: Attachment) -> bool:
        return attachment.kind != "audio" and read_media(attachment.part) is not None
