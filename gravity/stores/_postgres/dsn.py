"""Translating libpq's connection strings for asyncpg, which would send a parameter it does not know to the server."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_plus, urlencode, urlsplit

from gravity.errors import ConfigError

_DEFAULT_CONNECT_TIMEOUT = 5.0
_MAX_CONNECT_TIMEOUT = 3600.0

_KEYWORD = re.compile(r"\s*([A-Za-z_][\w.]*)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))\s*", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]*))(?::([0-9]*))?")

# The store's own timeouts detect a dead connection, and the driver always uses UTF-8.
_IGNORED = frozenset(
    {"client_encoding", "keepalives", "keepalives_count", "keepalives_idle", "keepalives_interval"}
    | {"sslcompression", "tcp_user_timeout"}
)
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable",),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("oauth_client_id", "oauth_client_secret", "oauth_issuer", "oauth_scope"), ()),
    **dict.fromkeys(("require_auth", "requirepeer", "scram_client_key", "scram_server_key"), ()),
    **dict.fromkeys(("sslcrldir", "sslkeylogfile"), ()),
}
"""The libpq parameters that asyncpg lacks, each with the values that ask for nothing beyond what it does."""


@dataclass(frozen=True, slots=True)
class ConnectionSettings:
    address: str
    """The part of the DSN that may be shown."""
    driver_dsn: str = field(repr=False)
    connect_timeout: float
    uses_system_certificates: bool


def parse_dsn(dsn: object) -> ConnectionSettings:
    """Raises `ConfigError`, which quotes no value of `dsn`."""
    parameters = {name: value for name, value in _split_dsn(dsn).items() if value and name not in _IGNORED}
    _remove_unsupported(parameters)
    _translate_synonyms(parameters)
    connect_timeout = _parse_connect_timeout(parameters.pop("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT")))
    uses_system_certificates = _remove_system_certificates(parameters)
    _normalise_hosts(parameters)
    return ConnectionSettings(
        _describe_address(parameters),
        f"postgresql://?{urlencode(sorted(parameters.items()))}",
        connect_timeout,
        uses_system_certificates,
    )


def _split_dsn(dsn: object) -> dict[str, str]:
    hint = "Percent-encode any of @ / ? # [ ] in a URL's password, and put a keyword's value in single quotes."
    if isinstance(dsn, str):
        text = dsn.strip()
        with contextlib.suppress(ValueError):
            if text.startswith(("postgresql://", "postgres://")):
                return _split_url(text)
            return _split_keywords(text)
        if scheme := re.match(r"([a-z+0-9:]{1,30})://", text):
            if scheme[1] not in ("postgresql", "postgres"):
                hint = f"Write 'postgresql' in place of the scheme {scheme[1]!r}."
        elif text.startswith(("'", '"')):
            hint = "Remove the quotes around it."
    raise ConfigError(
        "dsn must be a URL such as postgresql://user:password@host:5432/database, or keywords such as "
        f"'host=localhost dbname=app'. {hint}"
    )


def _split_url(url: str) -> dict[str, str]:
    """Raises `ValueError` also if a part of the password could be mistaken for something that is shown."""
    base, _, query = url.partition("?")
    authority, _, database = base.partition("://")[2].partition("/")
    credentials, _, hosts = authority.rpartition("@")
    urlsplit(f"//{credentials}@host")  # refuses brackets
    matches = [_HOST_AND_PORT.fullmatch(host) for host in hosts.split(",")]
    if "#" in url or "@" in credentials + database or not all(matches):
        raise ValueError
    user, _, password = credentials.partition(":")
    parameters = {
        "user": unquote(user),
        "password": unquote(password),
        "host": ",".join(unquote(match[1] or match[2]) for match in matches if match),
        "port": ",".join(match[3] or "" for match in matches if match),
        "dbname": unquote(database),
    }
    for pair in filter(None, query.split("&")):
        name, value = pair.split("=", 1)
        decode = unquote if name.endswith("password") else unquote_plus
        parameters[unquote(name)] = decode(value)
    return parameters


def _split_keywords(text: str) -> dict[str, str]:
    parameters: dict[str, str] = {}
    position = 0
    while position < len(text) or not parameters:
        match = _KEYWORD.match(text, position)
        if match is None:
            raise ValueError
        parameters[match[1]] = re.sub(r"\\(.)", r"\1", match[2] or match[3] or "", flags=re.DOTALL)
        position = match.end()
    return parameters


def _remove_unsupported(parameters: dict[str, str]) -> None:
    for name, accepted in _UNSUPPORTED.items():
        if name in parameters and parameters.pop(name) not in accepted:
            alternative = f", or set it to {' or '.join(accepted)}" if accepted else ""
            raise ConfigError(
                f"The driver, asyncpg, does not support the DSN parameter {name} as given. Remove it{alternative}. "
                "To authenticate the server, use sslmode=verify-full."
            )


def _translate_synonyms(parameters: dict[str, str]) -> None:
    if name := parameters.pop("fallback_application_name", None):
        parameters.setdefault("application_name", name)
    if parameters.pop("requiressl", None) == "1":
        parameters.setdefault("sslmode", "require")
    if parameters.get("ssl") == "true":
        del parameters["ssl"]
        parameters.setdefault("sslmode", "require")
    if address := parameters.pop("hostaddr", None):
        if parameters.get("sslmode") == "verify-full" and parameters.get("host", address) != address:
            raise ConfigError("The driver, asyncpg, cannot verify host while it connects to hostaddr. Give only host.")
        parameters["host"] = address


def _parse_connect_timeout(text: str | None) -> float:
    """As in libpq, 0 or less stands for no limit."""
    if not text:
        return _DEFAULT_CONNECT_TIMEOUT
    if not re.fullmatch(r"\s*-?[0-9]+(\.[0-9]+)?\s*", text):
        raise ConfigError("connect_timeout, in the DSN or in PGCONNECT_TIMEOUT, must be a number of seconds.")
    return min(float(text), _MAX_CONNECT_TIMEOUT) if float(text) > 0 else _MAX_CONNECT_TIMEOUT


def _remove_system_certificates(parameters: dict[str, str]) -> bool:
    if parameters.get("sslrootcert") != "system":
        return False
    if parameters.get("sslmode", "verify-full") != "verify-full" or parameters.keys() & {"sslcert", "sslcrl"}:
        raise ConfigError("sslrootcert=system needs sslmode=verify-full, and does not work with sslcert or sslcrl.")
    del parameters["sslrootcert"]
    return True


def _normalise_hosts(parameters: dict[str, str]) -> None:
    """asyncpg needs brackets around an IPv6 address, and either no port or one for each host."""
    if hosts := parameters.get("host"):
        parameters["host"] = ",".join(
            f"[{host}]" if host.count(":") > 1 and not host.startswith(("/", "[")) else host or "localhost"
            for host in hosts.split(",")
        )
    ports = parameters.pop("port", "").split(",")
    if not all(re.fullmatch("[0-9]{0,5}", port) and int(port or 0) < 2**16 for port in ports):
        raise ConfigError("The DSN's port must be a number up to 65535.")
    if any(ports):
        parameters["port"] = ",".join(port or os.environ.get("PGPORT", "5432") for port in ports)


def _describe_address(parameters: dict[str, str]) -> str:
    port = f":{parameters['port']}" if "port" in parameters else ""
    database = f"/{parameters['dbname']}" if "dbname" in parameters else ""
    return f"postgresql://{parameters.get('host', '')}{port}{database}"
