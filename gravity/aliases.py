"""Type aliases that appear in public signatures."""

from datetime import timedelta
from typing import Any

type Json = Any
"""Plain JSON data whose shape the application decides, such as a payload."""

type Duration = float | timedelta
"""Seconds, or a `timedelta`."""
