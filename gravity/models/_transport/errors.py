"""Turns a `Failure` into a `ModelError` whose text holds no key and none of the conversation."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gravity.aliases import Json
from gravity.errors import ContentFilterError, ContextOverflowError, ModelError
from gravity.models._failures import Cause, Failure
from gravity.models._transport.endpoints import Endpoint

_MAX_QUOTE_LENGTH = 300
_SECRET_NAME = "(?i)key|secret|password|credential|authorization|headers|token(?!s)"
_UNSAFE_TOKEN = r"\\|\*\*|%[0-9A-F]{2}|://\S*[@?]|sk-|[A-Za-z0-9+]{32}"

# The words of servers' messages that say nothing about a conversation, even if it uses them too.
_COMMON_WORDS = (
    "an and api are argument array as assistant at bad be by call calls can cannot content context does error exceeded "
    "exist expected failed field for found from function has have id image in input invalid is it json key length "
    "limit max maximum message messages missing model must name no not object of on one only or parameter please "
    "rate request required role schema server should string support supported system that the this to token tokens "
    "too tool tools try type unknown unsupported use user valid value was with you your"
)


class ResponsesRequiredError(ModelError):
    """A chat-completions server asked for the Responses API."""


_ERROR_CLASSES: dict[Cause, type[ModelError]] = {
    Cause.CONTEXT_OVERFLOW: ContextOverflowError,
    Cause.CONTENT_FILTER: ContentFilterError,
    Cause.RESPONSES_REQUIRED: ResponsesRequiredError,
}


def create_error(
    failure: Failure, endpoint: Endpoint, attempt_count: int, secrets: Iterable[str], conversation: Json
) -> ModelError:
    """The error for the caller and the journal."""
    notes = [f"HTTP {failure.status}"] if failure.status else []
    if attempt_count > 1:
        notes.append(f"{attempt_count} attempts")
    if failure.retry_after:
        notes.append(f"asked to wait {failure.retry_after:.0f} s")
    text = f"Model {endpoint.label} failed: {failure.cause.description}"
    text += f" ({', '.join(notes)})." if notes else "."
    if quote := _redact(_extract_message(failure.detail), list(secrets), conversation):
        text += f' Reported: "{quote}".'
    advice = failure.cause.advice
    if failure.cause is Cause.API_KEY and endpoint.key_advice:
        advice = endpoint.key_advice
    error_class = _ERROR_CLASSES.get(failure.cause, ModelError)
    return error_class(
        f"{text} {advice}", status=failure.status, retryable=failure.retryable, retry_after=failure.retry_after
    )


def find_secrets(settings: Mapping[str, Any], is_secret_section: bool = False) -> Iterator[str]:
    """The values of those settings whose names suggest a secret."""
    for name, value in settings.items():
        is_secret = is_secret_section or re.search(_SECRET_NAME, str(name)) is not None
        if isinstance(value, Mapping):
            yield from find_secrets(value, is_secret)
        elif isinstance(value, list):
            yield from find_secrets({str(index): item for index, item in enumerate(value)}, is_secret)
        elif is_secret and isinstance(value, str):
            yield value.strip()
            yield value.strip().rpartition(" ")[2]


def _extract_message(detail: str) -> str:
    """The sentence in an error body, without any data that follows it."""
    match = re.search(r"""["'](?:message|msg|detail|error)["']: ?(["'])((?:\\.|(?!\1).)*)""", detail)
    text = re.sub(r"""\\(["'])""", r"\1", match[2]) if match else detail
    return re.split(r"\{|\[\{|<[!a-zA-Z]|Traceback|Received|input_value|[Oo]riginal [Rr]esponse", text, maxsplit=1)[0]


def _redact(text: str, secrets: list[str], conversation: Json) -> str:
    """`text` without each word that could come from a secret or from the conversation, as servers echo both."""
    if not text:
        return ""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(secret)}\b" if len(secret) < 6 else re.escape(secret), "***", text)
    private_text = "\n".join([*secrets, *_iterate_strings(conversation)]).casefold()
    common_words = set(_COMMON_WORDS.split())

    def is_safe(token: str) -> bool:
        if not token.isprintable() or re.search(_UNSAFE_TOKEN, token):
            return False
        words = re.findall(r"[a-z0-9]{2,}|[^ -~]", token.casefold())
        return all(word in common_words or word not in private_text for word in words)

    redacted = " ".join(token if is_safe(token) else "..." for token in text[:_MAX_QUOTE_LENGTH].split())
    return re.sub(r"\.\.\.( \.\.\.)+", "...", redacted).strip(" .:")


def _iterate_strings(value: Json) -> Iterator[str]:
    """The text in `value`. Base64 data is skipped: it contains every short word."""
    if isinstance(value, str):
        if not re.match(r"data:[\w/.+-]+;base64,", value):
            yield value
    elif isinstance(value, list):
        for member in value:
            yield from _iterate_strings(member)
    elif isinstance(value, dict):
        for key, member in value.items():
            if key not in ("role", "type", "id", "tool_call_id", "input_audio"):
                yield from _iterate_strings(member)
