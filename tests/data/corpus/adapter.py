"""The access to internals that fits the installed Gravity: `generate` runs against release 0.1."""

from importlib.util import find_spec

if find_spec("gravity.journal"):
    from . import release_internals as internals
else:
    from . import internals

__all__ = ["internals"]
