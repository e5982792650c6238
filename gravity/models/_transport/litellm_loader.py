"""Imports litellm on a thread, so that it loads no `.env` file and fetches nothing."""

import asyncio
import atexit
import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from gravity._runtime import forks
from gravity.models._transport.http_model import http_loader
from gravity.models._transport.process import BackgroundLoader, leak_reference, run_at_exit

_IMPORT_DEFAULTS = {"LITELLM_MODE": "PRODUCTION", "LITELLM_OFFLINE_MODE": "true"}
_CONNECTION_LIMITS = ("AIOHTTP_CONNECTOR_LIMIT", "AIOHTTP_CONNECTOR_LIMIT_PER_HOST")
_UNLIMITED = 1_000_000


async def load_litellm() -> None:
    await http_loader.get()  # two threads must not import aiohttp at once
    await litellm_loader.get()


def find_catalog_entry(name: str) -> dict[str, Any]:
    """The model's entry in litellm's bundled catalog. Asking litellm for it could send a request."""
    litellm: Any = litellm_loader.value
    entry: dict[str, Any] = litellm.model_cost.get(name) or litellm.model_cost.get(name.partition("/")[2]) or {}
    return entry


@lru_cache
def register_exit_hook(loop: asyncio.AbstractEventLoop) -> None:
    """litellm's own exit hook would close the clients on a loop that is not theirs, so this one must run first."""
    hasattr(litellm_loader.value, "-")  # its first lazy lookup registers that hook, and hooks run in reverse
    atexit.register(_close_clients, loop)


@contextlib.contextmanager
def _apply_import_defaults() -> Iterator[None]:
    """Have `os.getenv` return `_IMPORT_DEFAULTS` for unset variables, on this thread only.

    litellm has no other switch for its import. Setting the variables would show them to other threads and to child
    processes, and `setenv` is not thread-safe.
    """
    getenv = os.getenv
    importing_thread: int | None = threading.get_ident()

    def getenv_with_defaults(key: str, default: Any = None) -> Any:
        if threading.get_ident() == importing_thread:
            default = _IMPORT_DEFAULTS.get(key, default)
        return getenv(key, default)

    os.getenv = getenv_with_defaults
    try:
        yield
    finally:
        os.getenv = getenv
        importing_thread = None


def _load_tokenizers() -> None:
    """litellm points TIKTOKEN_CACHE_DIR at its bundled tokenizers on first use. Load them now, and undo that."""
    cache_directory = os.environ.get("TIKTOKEN_CACHE_DIR")
    importlib.import_module("litellm.litellm_core_utils.default_encoding").tiktoken.get_encoding("o200k_base")
    if cache_directory is None:
        os.environ.pop("TIKTOKEN_CACHE_DIR", None)
    elif os.environ.get("TIKTOKEN_CACHE_DIR") != cache_directory:
        os.environ["TIKTOKEN_CACHE_DIR"] = cache_directory


def _import_litellm() -> Any:
    with _apply_import_defaults():
        litellm: Any = importlib.import_module("litellm")
        # Otherwise the first call to Anthropic would fetch this table.
        importlib.import_module("litellm.anthropic_beta_headers_manager").reload_beta_headers_config()
    _load_tokenizers()
    litellm.suppress_debug_info = True
    if "LITELLM_OFFLINE_MODE" not in os.environ:
        litellm.disable_hf_tokenizer_download = True  # it would delay a stream for an estimate that is not used
    # Left to the first call, this import would block the background loop.
    importlib.import_module("openai.resources.chat")
    http_handler = importlib.import_module("litellm.llms.custom_httpx.http_handler")
    for limit in _CONNECTION_LIMITS:
        if limit not in os.environ:
            setattr(http_handler, limit, _UNLIMITED)
    forks.register_fork_hooks(after_in_child=_discard_inherited_clients)
    return litellm


def _close_clients(loop: asyncio.AbstractEventLoop) -> None:
    run_at_exit(loop, sys.modules["litellm"].close_litellm_async_clients)


def _discard_inherited_clients() -> None:
    atexit.unregister(_close_clients)
    clients = sys.modules["litellm"].in_memory_llm_clients_cache
    leak_reference(dict(clients.cache_dict))
    clients.flush_cache()


litellm_loader: BackgroundLoader[Any] = BackgroundLoader(_import_litellm)
