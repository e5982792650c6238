"""Reading and writing JSON bodies, and mapping errors to HTTP statuses."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

import gravity

type Seq = Annotated[int, Field(ge=0, lt=2**53)]

_MIN_TOKEN_LIMIT = 500_000
_BYTES_PER_TOKEN = 16
_JSON_TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[,{\[]', re.DOTALL)
"""A string, a comma or an opening bracket. The closing quote is optional, so that no input causes a rescan."""
_MAX_KEY_COUNT = 100
_MAX_KEY_LENGTH = 200
_MAX_MESSAGE_LENGTH = 2_000


@dataclass(frozen=True)
class _ClientError:
    """A status, and the message for a customer. Gravity's own messages may name tools, agents and operators."""

    status: int
    customer_message: str


_CLIENT_ERRORS: dict[type[Exception], _ClientError] = {
    gravity.MessageConflictError: _ClientError(409, "The thread has a different message with that id. Use a new id."),
    gravity.AlreadyResolvedError: _ClientError(409, "That request is closed already."),
    gravity.SessionWaitingError: _ClientError(
        409, "The conversation waits for an answer, so the message was not stored."
    ),
    gravity.SessionBusyError: _ClientError(409, "The conversation is busy. Try again."),
    gravity.InvalidAnswerError: _ClientError(422, "The answer does not fit the request, which is still open."),
    gravity.HandoffLoopError: _ClientError(409, "The request could not be carried out."),
    gravity.LimitError: _ClientError(413, "The message is too large."),
    gravity.ConfigError: _ClientError(422, "The request could not be carried out."),
}


def to_client_error(error: Exception, is_operator: bool) -> HTTPException | None:
    """The 4xx for an error that the request caused, or None for any other error."""
    for error_type, client_error in _CLIENT_ERRORS.items():
        if isinstance(error, error_type):
            message = str(error)[:_MAX_MESSAGE_LENGTH] if is_operator else client_error.customer_message
            return HTTPException(client_error.status, message)
    return None


def make_json_response(data: Any, status: int = 200) -> Response:
    return Response(json.dumps(data, separators=(",", ":")), status, media_type="application/json")


async def read_body[Model: BaseModel](request: Request, model: type[Model]) -> Model:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as application/json.")
    try:
        data = json.loads(await read_text(request), parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    except ValueError, RecursionError, ClientDisconnect:
        raise HTTPException(400, "The body is not valid JSON.") from None
    return validate_data(model, data)


def validate_data[Model: BaseModel](model: type[Model], data: object) -> Model:
    # Each unknown key would be copied into an error of its own.
    if isinstance(data, dict) and (len(data) > _MAX_KEY_COUNT or any(len(key) > _MAX_KEY_LENGTH for key in data)):
        raise HTTPException(422, f"An object may have {_MAX_KEY_COUNT} keys, of {_MAX_KEY_LENGTH} characters each.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise HTTPException(422, _describe_first_error(error)) from None


async def read_text(request: Request) -> str:
    max_bytes = request.app.state.max_body
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(413, f"The body is larger than {max_bytes:,} bytes.")
    # Parsed, the three bytes `{},` take 72, so the size alone does not bound the memory.
    max_tokens = max(_MIN_TOKEN_LIMIT, max_bytes // _BYTES_PER_TOKEN)
    if len(body) > max_tokens and any(itertools.islice(_JSON_TOKEN.finditer(body), max_tokens, None)):
        raise HTTPException(413, f"The body has more than {max_tokens:,} JSON strings, commas and opening brackets.")
    return body.decode("utf-8-sig", "surrogatepass")


def _describe_first_error(error: ValidationError) -> str:
    first = error.errors(include_url=False, include_input=False)[0]
    location = ".".join(map(str, first["loc"])) or "body"
    return f"{location}: {first['msg']}"


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)
