"""Every Python block of the manual runs: in order, in one namespace for each page, with top-level await."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "examples").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
RUNNER = """
import ast, asyncio, inspect, sys

async def main(source):
    outcome = eval(compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(sys.modules["page"]))
    if inspect.iscoroutine(outcome):
        await outcome

sys.modules["page"] = type(sys)("page")
asyncio.run(main(sys.stdin.buffer.read()))
"""


def extract_code(page):
    """Return the page with all but its Python blocks blanked, so that tracebacks have the page's line numbers."""
    pieces = BLOCK.split(page.read_text(encoding="utf-8"))
    return "".join(f"\n{piece}" if index % 2 else "\n" * piece.count("\n") for index, piece in enumerate(pieces))


def run_page(page, working_directory, service):
    code = extract_code(page)
    for variable in re.findall(r"GRAVITY_TEST_\w+", code):
        service(variable)
    process = subprocess.run(
        [sys.executable, "-c", RUNNER, page],
        input=code.encode(),
        cwd=working_directory,
        capture_output=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr.decode()


@pytest.mark.parametrize("page", [p for p in PAGES if extract_code(p).strip()], ids=lambda p: str(p.relative_to(ROOT)))
def test_page_code_runs(page, tmp_path, service):
    run_page(page, tmp_path, service)


def test_readme_link_targets_exist():
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []
