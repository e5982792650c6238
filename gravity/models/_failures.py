"""Classification of a failed attempt at a model call."""

import re
import time
from collections.abc import Mapping
from enum import Enum
lazy from email.utils import mktime_tz, parsedate_tz

from gravity._validation.json_data import dump_json
from gravity.aliases import Json

_MAX_DETAIL_LENGTH = 4000
_RESUME = "Call resume() to try again."


class Cause(Enum):
    """Why an attempt failed: a description, advice for the user, and whether a retry may succeed."""

    API_KEY = ("the API key is missing or invalid", "Pass api_key=, or with litellm set the provider's key variable.")
    ACCESS_DENIED = ("access was denied", "Check that the API key may use this model.")
    MODEL_NOT_FOUND = (
        "the model or its address was not found: it is unknown or retired",
        "Check the model name, its provider prefix and the base URL.",
    )
    CONTEXT_OVERFLOW = (
        "the request does not fit the model's context window",
        "Give the agent history=last(n) or history=summary(...), or use a larger model.",
    )
    CONTENT_FILTER = ("the provider's content filter refused the input", "Send another message.")
    ATTACHMENT = ("an attachment was refused", "Check its format and size, and that the model accepts its type.")
    QUOTA = ("the account's quota or credit is used up", "Check its billing and spend limits, then call resume().")
    INVALID_REQUEST = (
        "the server refused the request",
        "Check the model's name and parameters, and the agent's tools.",
    )
    RESPONSES_REQUIRED = (
        "the server takes this request only through the Responses API",
        "Use OpenAIResponses(...) or the name 'openai/responses/...'.",
    )
    REDIRECT = ("the server answered with a redirect, which is not followed", "Set the base URL to its target.")
    TLS = ("the TLS handshake or certificate check failed", "Check the URL's scheme, or set SSL_CERT_FILE.")
    NOT_JSON = ("the reply is not JSON", "Check that the base URL is the API's; it usually ends in /v1.")
    REPLY_TOO_LARGE = ("the reply is too large", "Set an output token limit, such as max_tokens=, on the model.")
    CLIENT_ERROR = ("the request could not be built or its reply read", "Check the model's parameters and the input.")
    RATE_LIMIT = ("the provider's rate limit was reached", "Wait, then call resume().", True)
    SERVER_ERROR = ("the server reported an error", _RESUME, True)
    FAILED_GENERATION = ("the model did not finish a valid reply", _RESUME, True)
    UNREACHABLE = (
        "could not connect to the server",
        "Check that it is running and the base URL, then call resume().",
        True,
    )
    PROXY = ("could not connect through the proxy", "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY.", True)
    DISCONNECTED = ("the connection was dropped before the reply was complete", _RESUME, True)
    TRUNCATED_STREAM = ("the stream was cut off before its finish reason", _RESUME, True)
    EMPTY_REPLY = ("the server's answer was empty: it held no choices", _RESUME, True)
    MALFORMED_REPLY = ("the reply is malformed: not valid JSON, or not of this protocol", _RESUME, True)

    def __init__(self, description: str, advice: str, retryable: bool = False) -> None:
        self.description = description
        self.advice = advice
        self.retryable = retryable


class Failure(Exception):
    """One failed attempt. `detail` is the server's own text and may hold anything, so this never leaves the package."""

    def __init__(
        self,
        cause: Cause,
        detail: str = "",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(cause.name)
        self.cause = cause
        self.detail = detail[:_MAX_DETAIL_LENGTH]
        self.status = status
        self.retry_after = retry_after
        self.retryable = cause.retryable if retryable is None else retryable

    def mentions(self, pattern: str) -> bool:
        return _contains(self.detail, pattern)


_QUOTA = (
    r"insufficient_quota|credit_balance_exhausted|_spend_limit_(exceeded|reached)|organization_usage_limit_exceeded"
    r"|billing_(error|hard_limit_reached|not_active)|credit balance is too low|specified (workspace )?API usage limits"
    r"|quotaId\W+\w*PerDay|credits are depleted|exceeded its (monthly )?spending cap"
)
_CONTEXT_OVERFLOW = (
    r"context[ _-]?(length|window|size|limit)|(prompt|input) is too long|maximum (prompt|model) length"
    r"|input token count.{0,40}exceeds|too many input tokens|too large for model|request_too_large"
)
_API_KEY = (
    r"(missing|invalid|incorrect|no)\W(\w+\W){0,2}(api.?key|credentials)|locate credentials"
    r"|api.?key.{0,30}(not valid|invalid|expired|must be set|is required|not set|missing)"
)
_MODEL_NOT_FOUND = (
    r"model.{0,120}(not.found|not exist|decommissioned|been (deprecated|retired)|no longer available)"
    r"|(unknown|invalid|no such) model|model identifier is invalid|provider not provided"
)
_CONTENT_FILTER = (
    r"content_filter|(content|bio|cyber)_?policy|ResponsibleAIPolicyViolation|content management policy"
    r"|content exists risk|data_?inspection_?failed|(input|prompt|content) was flagged|violat\w+ (our )?usage"
)
_MEDIA = r"(images?|vision|multimodal|audio|pdf|documents?)"
_UNREADABLE_ATTACHMENT = (
    rf"{_MEDIA}( inputs?)? (is |are )?(not supported|unsupported)|support {_MEDIA}|not (a )?multimodal"
    rf"|(failed|unable) to (load|decode|process|download) (\w+ )?{_MEDIA}"
)
_ATTACHMENT = rf"(?<![a-z]){_MEDIA}(?![a-z])|base64|invalid_file|input_file|file_data|inline_?data|mime.?type"
_FAILED_GENERATION = r"tool_use_failed|json_validate_failed|output_parse_failed"

_STATUS_BY_ERROR_TYPE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "server_error": 500,
    "vector_store_timeout": 500,
}
_INVALID_REQUEST_TYPE = re.compile(r"invalid|image|_policy|data_residency")


def classify_error(status: int | None, text: str, headers: Mapping[str, str] | None = None) -> Failure:
    """The failure for an error response with this `status` and body."""
    headers = headers or {}
    cause = _find_cause(status, text[:_MAX_DETAIL_LENGTH])
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return Failure(
        cause,
        "" if cause is Cause.REDIRECT else text,
        status=status,
        retry_after=_parse_retry_after(headers, text),
        retryable=False if cause is Cause.QUOTA else retryable,
    )


def classify_embedded_error(error: Json) -> Failure:
    """The failure for an `error` member inside a response with status 200."""
    text = dump_json({"error": error})
    if not isinstance(error, dict):
        return classify_error(None, text)
    codes = [str(error.get(key))[:100] for key in ("code", "status", "status_code", "type")]
    for code in codes:
        if re.fullmatch("[45][0-9][0-9]", code):
            return classify_error(int(code), text)
    implied_status = None
    for code in codes:
        if implied_status := _STATUS_BY_ERROR_TYPE.get(code, 400 if _INVALID_REQUEST_TYPE.search(code) else None):
            break
    cause = _find_cause(implied_status, text[:_MAX_DETAIL_LENGTH])
    return Failure(cause, text, retry_after=_parse_retry_after({}, text))


def _contains(text: str, pattern: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None


def _find_cause(status: int | None, text: str) -> Cause:
    if status == 402 or _contains(text, _QUOTA):
        return Cause.QUOTA
    if status is not None and 300 <= status < 400:
        return Cause.REDIRECT
    if cause := {401: Cause.API_KEY, 407: Cause.PROXY, 413: Cause.CONTEXT_OVERFLOW, 429: Cause.RATE_LIMIT}.get(
        status or 0
    ):
        return cause
    is_client_error = status is not None and status < 500 and status not in (408, 409)
    if _contains(text, _FAILED_GENERATION):
        return Cause.FAILED_GENERATION
    if _contains(text, _CONTEXT_OVERFLOW):
        return Cause.CONTEXT_OVERFLOW
    if _contains(text, _API_KEY):
        return Cause.API_KEY
    if (is_client_error or status is None) and _contains(text, _CONTENT_FILTER):
        return Cause.CONTENT_FILTER
    if status == 403:
        return Cause.ACCESS_DENIED
    if _contains(text, _UNREADABLE_ATTACHMENT):
        return Cause.ATTACHMENT
    if status in (404, 405, 410) or _contains(text, _MODEL_NOT_FOUND):
        return Cause.MODEL_NOT_FOUND
    if not is_client_error:
        return Cause.SERVER_ERROR
    return Cause.ATTACHMENT if _contains(text, _ATTACHMENT) else Cause.INVALID_REQUEST


def _parse_retry_after(headers: Mapping[str, str], text: str) -> float | None:
    """The seconds to wait, from the headers or from Google's `retryDelay` in the body."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name, "").strip()
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value):
            return float(value) * unit
    if match := re.search(r"retryDelay\W{1,8}([0-9]{1,12}(\.[0-9]+)?)s", text):
        return float(match[1])
    try:
        date = parsedate_tz(value) if value else None
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except ValueError, OverflowError:
        return None
