"""All that an author wrote about a tool or a parameter reaches the model."""

import inspect
from typing import Annotated

import pytest
from pydantic import Field

from gravity import Context, tool
from tests.tools.helpers import get_definition

GOOGLE = """Delete a file.

Args:
    ctx: The run.
    path (str): The file, as in
        format: a/b.

        Never a directory.
    force:
        Skip the check.
    retired: No longer used.

Warning:
    It cannot be undone.

Ask first.

Returns:
    The freed bytes.
"""
NUMPY = """Delete a file.

Parameters
----------
path : str
    The file, as in
    format: a/b.

    Never a directory.
force : bool, optional
    Skip the check.
retired : int
    No longer used.

Warnings
--------
It cannot be undone.

Ask first.

Returns
-------
path
    The freed bytes.
"""
SPHINX = """Delete a file.

:param str path: The file, as in
    format: a/b.

    Never a directory.
:param force: Skip the check.
:type force: bool
:param retired: No longer used.
:returns: The freed bytes.

.. warning:: It cannot be undone.

Ask first.
"""


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX], ids=["google", "numpy", "sphinx"])
async def test_docstring_is_split_without_loss(docstring):
    def delete(ctx: Context, path: str, force: bool = False): ...

    delete.__doc__ = docstring
    definition = await get_definition(delete)
    properties = definition["parameters"]["properties"]
    assert properties["path"]["description"] == "The file, as in\nformat: a/b.\n\nNever a directory."
    assert properties["force"]["description"] == "Skip the check."
    for text in ("Delete a file.", "It cannot be undone.", "Ask first.", "The freed bytes.", "No longer used."):
        assert text in definition["description"]
    assert "Skip the check" not in definition["description"] and "The run" not in definition["description"]


async def test_docstring_may_begin_with_its_parameters():
    def delete(path: str):
        """Args:
        path: The file.
        """

    assert (await get_definition(delete))["parameters"]["properties"]["path"]["description"] == "The file."


async def test_annotation_and_docstring_both_describe_a_parameter():
    def pay(amount: Annotated[int, Field(description="In cents.")], payee: Annotated[str, "An IBAN."] | None = None):
        """Pay.

        Args:
            amount: At most 500.
        """

    definition = await get_definition(pay)
    assert definition["description"] == "Pay."
    descriptions = [each["description"] for each in definition["parameters"]["properties"].values()]
    assert descriptions == ["In cents. At most 500.", "An IBAN."]


async def test_class_and_inherited_docstrings_describe_a_tool():
    class Base:
        def find(self):
            """Find it."""

    class Finder(Base):
        """Searches the catalogue."""

        def find(self): ...

        def __call__(self):
            """Slow at night."""

    assert (await get_definition(Finder().find))["description"] == "Find it."
    assert (await get_definition(Finder()))["description"] == "Searches the catalogue.\n\nSlow at night."


def test_tool_keeps_the_signature_of_its_function():
    def add(first: int, second: int = 1) -> int: ...

    assert inspect.signature(tool(add)) == inspect.signature(add)
