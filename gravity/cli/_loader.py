"""Importing the team that `module:attribute` names."""

import contextlib
import importlib
import operator
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from gravity import Member, Team
from gravity.cli._errors import CommandError, format_location

_MAX_SUGGESTIONS = 5


@dataclass(frozen=True)
class AppName:
    """The APP argument, and the namespace of its store that `--namespace` selects."""

    spec: str
    namespace: str | None = None


def load_team(name: AppName) -> Team:
    return select_namespace(import_team(name.spec), name.namespace)


def select_namespace(team: Team, namespace: str | None) -> Team:
    return team if namespace is None else team.clone(store=team.store.with_namespace(namespace))


def import_team(spec: str) -> Team:
    """A single member becomes a team with the members that it hands off to."""
    source, _, attribute = spec.strip().rpartition(":")
    if not source or not attribute:
        raise CommandError(f"APP must be module:attribute, such as app:team for `team` in app.py; got {spec!r}.")
    module = _import_module(source)
    try:
        value = operator.attrgetter(attribute)(module)
    except AttributeError:
        suggestion = _suggest_specs(source, module)
        raise CommandError(f"Module {source!r} has no attribute {attribute!r}.{suggestion}") from None
    if isinstance(value, Team):
        return value
    if isinstance(value, Member):
        return Team([value])
    advice = " Call it in the module, and name the result." if callable(value) else _suggest_specs(source, module)
    raise CommandError(f"{spec} is of type {type(value).__name__}, and not a Team or an Agent.{advice}")


def load_integration(module_name: str, function_name: str) -> Any:
    """A function of a module that needs an extra. Without the extra, the module's error says how to install it."""
    try:
        return getattr(importlib.import_module(f"gravity.{module_name}"), function_name)
    except ImportError as error:
        raise CommandError(str(error)) from error


def _suggest_specs(source: str, module: ModuleType) -> str:
    for kind in (Team, Member):
        specs = [f"{source}:{name}" for name, value in vars(module).items() if isinstance(value, kind)]
        if specs:
            return f" Did you mean {' or '.join(specs[:_MAX_SUGGESTIONS])}?"
    return ""


def _import_module(source: str) -> ModuleType:
    """`source` is a module's name or a file's path."""
    sys.path.insert(0, os.getcwd())
    name = source
    if source.endswith(".py") or "/" in source:
        name = _make_importable(Path(source))
    try:
        # What a module prints while it is imported must not mix with the output of --json.
        with contextlib.redirect_stdout(sys.stderr):
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise CommandError(f"There is no module {name!r} in {os.getcwd()}, and none is installed.") from None
        location = "" if isinstance(error, SyntaxError) else format_location(error)
        raise CommandError(f"Importing {source!r} failed. {type(error).__name__}: {error}{location}") from error


def _make_importable(path: Path) -> str:
    """Add the directory above the file's packages to `sys.path`, and return the file's module name."""
    file = Path(os.path.abspath(path if path.suffix == ".py" else f"{path}.py"))
    if not file.is_file():
        raise CommandError(f"There is no file {file}.")
    root = next((directory for directory in file.parents if not (directory / "__init__.py").exists()), file.parent)
    sys.path.insert(0, str(root))
    return ".".join(file.relative_to(root).with_suffix("").parts)
