"""Calling the application's functions."""

import inspect
from collections.abc import Callable
from typing import Any


async def call_hook(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that may be sync or async."""
    value = function(*args)
    return await value if inspect.isawaitable(value) else value
