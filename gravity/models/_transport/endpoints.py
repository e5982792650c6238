"""Where a model is served and with which credentials, from its arguments and the environment."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from gravity.errors import ConfigError, ModelError
from gravity.models._providers import Provider

_MIN_SECRET_SEGMENT_LENGTH = 16
_OPERATION_PATHS = ("/chat/completions", "/responses", "/messages")


class BaseURL(NamedTuple):
    """A parsed base URL. Only `host` may be shown."""

    host: str
    prefix: str
    query: str
    secrets: tuple[str, ...]


class Endpoint(NamedTuple):
    """The destination of one model call.

    Attributes:
        label: The model's name and host, for errors.
        identity: Stored with reasoning, which is sent back only to the same identity.
        key: Equal for calls that share a rate limit: those with one URL, model and API key.
        key_advice: How to supply the API key.
    """

    label: str
    identity: str
    key: tuple[str, str, str | None]
    base_url: BaseURL
    headers: dict[str, str]
    key_advice: str = ""


@lru_cache(256)
def parse_base_url(url: str, operations: tuple[str, ...] = _OPERATION_PATHS) -> BaseURL:
    """Parse a base URL as people paste it, which may end in one of `operations`."""
    try:
        parts = urlsplit(_strip_quotes(url))
        has_host = bool(parts.hostname) and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        has_host = False
    if not has_host or parts.scheme not in ("http", "https"):
        raise ConfigError("The base URL must be an http:// or https:// address, such as http://127.0.0.1:8000/v1.")
    path = parts.path.rstrip("/")
    for operation_path in operations:
        path = path.removesuffix(operation_path)
    secrets = [parts.username or "", parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    secrets += [segment for segment in path.split("/") if len(segment) >= _MIN_SECRET_SEGMENT_LENGTH]
    return BaseURL(
        host=parts.netloc.rpartition("@")[2],
        prefix=f"{parts.scheme}://{parts.netloc}{path}",
        query=parts.query and f"?{parts.query}",
        secrets=(*secrets, *map(unquote, secrets)),
    )


def parse_api_key(key: Any, source: str = "api_key") -> str | None:
    """Parse an API key as people paste it: with whitespace, quotes or `Bearer`. `source` names it in errors."""
    if key is None:
        return None
    if hasattr(key, "get_secret_value"):
        key = key.get_secret_value()
    if isinstance(key, str):
        key = _strip_quotes(_strip_quotes(key).removeprefix("Bearer "))
        if key.isascii() and key.isprintable():
            return str(key) or None
    raise ConfigError(f"{source} must be one line of ASCII text. Check what was pasted.")


def _strip_quotes(text: str) -> str:
    """Docker's `--env-file` and `set` on Windows leave the quotes in a variable's value."""
    return text.strip().strip("\"'`\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}").strip()


def _parse_headers(headers: Mapping[str, str]) -> dict[str, str]:
    parsed = {}
    for name, value in headers.items():
        is_one_line = isinstance(value, str) and value.strip().isprintable()
        if not is_one_line or not re.fullmatch(r"[\w-]+", name):
            raise ConfigError("Each header of a model must be a name and one line of text.")
        parsed[name.lower()] = value.strip()
    return parsed


class EndpointResolver:
    """Builds a model's `Endpoint`. An argument takes precedence over the provider's variables, read at each call."""

    def __init__(
        self, name: str, provider: Provider, base_url: str | None, api_key: Any, headers: Mapping[str, str]
    ) -> None:
        self._name = name
        self._provider = provider
        self._base_url = None if base_url is None else parse_base_url(str(base_url))
        self._api_key = parse_api_key(api_key)
        self._headers = _parse_headers(headers)
        # The provider's key and account headers must not reach a server that the code named.
        self._reads_environment = self._base_url is None or provider.owns_host(self._base_url.host)
        self._variables = provider.list_variables() if self._reads_environment else ()
        self._cached: tuple[tuple[str | None, ...], Endpoint] | None = None
        if not self._variables:
            self._cached = ((), self._build({}))

    def resolve(self) -> Endpoint:
        values = tuple(map(os.environ.get, self._variables))
        cached = self._cached
        if cached is None or cached[0] != values:
            environment = {name: value for name, value in zip(self._variables, values, strict=True) if value}
            try:
                cached = self._cached = (values, self._build(environment))
            except ConfigError as error:
                raise ModelError(f"Model {self._name!r} cannot be called. {error}") from None
        return cached[1]

    def _build(self, environment: dict[str, str]) -> Endpoint:
        base_url = self._base_url or self._read_base_url(environment)
        key_advice = "Pass api_key=."
        if self._variables:
            key_advice = f"Set {' or '.join(self._provider.key_variables)}, or pass api_key=."
        credentials = self._read_credentials(environment)
        headers = {"content-type": "application/json", **credentials}
        for header, variables in self._provider.header_variables:
            if variable := _find_first_set(variables, environment):
                headers |= _parse_headers({header: _strip_quotes(environment[variable])})
        headers |= self._headers
        has_user_info = "@" in base_url.prefix.split("/")[2]
        has_credentials = credentials or has_user_info or headers.keys() & {"authorization", self._provider.key_header}
        if self._variables and self._provider.requires_key and not has_credentials:
            raise ConfigError(f"The API key is missing. {key_advice}")
        if has_user_info and "authorization" in headers:
            raise ConfigError("Give either an API key or a user and password in the base URL: they use one header.")
        return Endpoint(
            label=f"{self._name!r} at {base_url.host}",
            identity=f"{self._name}@{self._base_url.host if self._base_url else ''}",
            key=(base_url.prefix, self._name, headers.get(self._provider.key_header) or headers.get("authorization")),
            base_url=base_url,
            headers=headers,
            key_advice=key_advice,
        )

    def _read_base_url(self, environment: dict[str, str]) -> BaseURL:
        variable = _find_first_set(self._provider.base_url_variables, environment)
        if variable is None:
            if self._provider.base_url is None:
                raise ConfigError(f"The base URL is missing. Set {self._provider.base_url_variables[0]}.")
            return parse_base_url(self._provider.base_url)
        try:
            return parse_base_url(environment[variable])
        except ConfigError as error:
            raise ConfigError(f"{error} Check {variable}.") from None

    def _read_credentials(self, environment: dict[str, str]) -> dict[str, str]:
        """The header that carries the API key, if there is a key."""
        key = self._api_key
        header = self._provider.key_header
        if key is None and (variable := _find_first_set(self._provider.key_variables, environment)):
            key = parse_api_key(environment[variable], variable)
            if variable == self._provider.bearer_variable:
                header = "authorization"
        if key is None:
            return {}
        return {header: f"Bearer {key}" if header == "authorization" else key}


def _find_first_set(variables: tuple[str, ...], environment: dict[str, str]) -> str | None:
    return next((variable for variable in variables if variable in environment), None)
