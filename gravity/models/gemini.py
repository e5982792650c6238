"""Gemini's generateContent API."""

from typing import ClassVar
from urllib.parse import quote

from gravity.errors import ConfigError
from gravity.models._codecs.attachments import Attachment, read_media
from gravity.models._codecs.dialect import Dialect
from gravity.models._codecs.gemini_decoder import GEMINI_CODEC
from gravity.models._codecs.gemini_encoder import convert_to_camel_case, encode_request
from gravity.models._codecs.json_text import JsonObject
from gravity.models._codecs.prompt import Prompt
from gravity.models._providers import GEMINI
from gravity.models._transport.endpoints import BaseURL
from gravity.models._transport.http_model import HTTPModel


class Gemini(HTTPModel):
    """A model behind the Gemini API.

    It takes the [options of every direct model](models.md#options). The key is read from `GOOGLE_API_KEY` or
    `GEMINI_API_KEY`. Other keywords are members of the request's body, such as
    `generationConfig={"maxOutputTokens": 2000}`.
    """

    _codec = GEMINI_CODEC
    _provider = GEMINI
    _param_types: ClassVar[dict[str, type]] = {"generationConfig": dict, "toolConfig": dict}
    _reserved_params = frozenset({"model", "contents", "systemInstruction", "system_instruction", "tools", "stream"})

    def _validate_params(self) -> None:
        self._params = convert_to_camel_case(self._params)
        super()._validate_params()
        if self._params.get("generationConfig", {}).get("candidateCount", 1) != 1:
            raise ConfigError(f"Remove candidateCount from model {self.name!r}: an agent uses one reply.")

    def _get_url(self, base_url: BaseURL, is_streamed: bool) -> str:
        resource = self.name if self.name.startswith(("models/", "tunedModels/")) else f"models/{self.name}"
        url = f"{base_url.prefix}/{quote(resource)}"
        if is_streamed:
            return f"{url}:streamGenerateContent?alt=sse{base_url.query.replace('?', '&', 1)}"
        return f"{url}:generateContent{base_url.query}"

    def _get_initial_dialect(self) -> Dialect:
        config = self._params.get("generationConfig", ())
        return Dialect(enforces_output="responseSchema" not in config and "responseJsonSchema" not in config)

    def _build_body(self, prompt: Prompt) -> JsonObject:
        return encode_request(prompt, self._params, self._provider_tools, self._cache)

    def _can_send(self, attachment: Attachment) -> bool:
        return read_media(attachment.part) is not None
