"""The programs in the manual and the examples of release 0.1, read from git, run on today's code."""

import ast
import io
import subprocess
import sys
import tarfile

import pytest

from tests.helpers import skip_unless_ci
from tests.test_docs import ROOT, run_page
from tests.test_examples import run_example

RELEASE_COMMIT = "4cb9379"


def run_git(*arguments):
    """Return the output, which is empty if the commit is absent, as in a shallow clone or a source distribution."""
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True).stdout


def list_pages():
    matches = run_git("grep", "-l", "^```python$", RELEASE_COMMIT, "--", "*.md").decode().splitlines()
    return [match.removeprefix(f"{RELEASE_COMMIT}:") for match in matches]


def read_expected_outputs():
    """By script, the piece of its output that the release's own test expected."""
    module = ast.parse(run_git("show", f"{RELEASE_COMMIT}:tests/test_examples.py"))
    assignments = {node.targets[0].id: node.value for node in module.body if isinstance(node, ast.Assign)}
    return ast.literal_eval(assignments["PRINTS"]) if assignments else {}


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """The released manual and examples, without the released package."""
    archive = run_git("archive", RELEASE_COMMIT, "README.md", "docs", "examples")
    if not archive:
        skip_unless_ci(f"commit {RELEASE_COMMIT} is not in this checkout; run git fetch --unshallow")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory)
    return directory


@pytest.mark.parametrize("page", list_pages())
def test_a_released_page_runs(release_directory, page, tmp_path, service):
    run_page(release_directory / page, tmp_path, service)


@pytest.mark.parametrize(("script", "expected_output"), list(read_expected_outputs().items()))
def test_a_released_example_prints_what_it_did(release_directory, script, expected_output, tmp_path):
    assert expected_output in run_example(release_directory / "examples" / script, tmp_path)


def test_the_tests_of_the_released_examples_pass(release_directory, service):
    service("GRAVITY_TEST_POSTGRES")
    command = [sys.executable, "-m", "pytest", "-o", "anyio_mode=auto", "examples"]
    process = subprocess.run(command, cwd=release_directory, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stdout + process.stderr
