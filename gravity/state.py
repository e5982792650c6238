"""Reducers for the fields of a session's state.

A reducer is a pure function `(old, new) -> value` in a field's annotation: `log: Annotated[list[str], append] = []`.
"""

from gravity._validation.reducers import add, append

__all__ = ["add", "append"]
