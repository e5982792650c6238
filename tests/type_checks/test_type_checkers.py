"""Strict mypy and pyright accept users' correct programs, and report each line that has a `type: ignore` comment."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.helpers import skip_unless_ci
from tests.test_docs import ROOT, extract_code

PROGRAMS = [
    ROOT / "examples" / "typed_support.py",
    *(Path(__file__).with_name(f"{name}.py") for name in ("inferred_programs", "tool_signatures", "wrong_programs")),
]


@pytest.fixture
def programs(tmp_path):
    """`PROGRAMS`, and the code of the tutorial as the body of an async function."""
    tutorial = tmp_path / "tutorial.py"
    code = textwrap.indent(extract_code(ROOT / "docs" / "tutorial.md"), "    ")
    directive = "# mypy: disable-error-code=var-annotated"  # the tutorial has an empty dict without an annotation
    tutorial.write_text(f"{directive}\nasync def main() -> None:{code}", encoding="utf-8")
    return [*PROGRAMS, tutorial]


def run_checker(*command):
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_programs_pass_strict_mypy(programs):
    # --strict reports a `type: ignore` comment on a line without that error.
    run_checker(sys.executable, "-m", "mypy", "--strict", "--explicit-package-bases", *programs)


def test_programs_pass_pyright(programs, tmp_path):
    pyright = shutil.which("pyright", path=ROOT / "node_modules" / ".bin")
    if pyright is None:
        skip_unless_ci("pyright is not installed; run `make node-tools`")
    config = tmp_path / "pyrightconfig.json"
    config.write_text(json.dumps({"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}))
    run_checker(pyright, "--project", config, "--pythonpath", sys.executable, *programs)
