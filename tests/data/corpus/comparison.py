"""Compares what today's code gives for a case with what is expected of it.

There are two ways to accept a difference, and neither changes the corpus:

- Gravity's own wording in a view or a message changed: add a row to `REWORDINGS`.
- A bug fix changed the behaviour: record the new values, with the reason, through `amend`.
"""

import difflib
import functools
import json
import re
from dataclasses import dataclass

from gravity import SQLiteStore

from .files import AMENDMENTS_PATH, list_cases, read_lines, write_database
from .snapshots import Resumer, read_session

REWORDINGS: list[tuple[str, str]] = [
    (r"(no member named 'Nobody'\.) Did you mean 'Person'\?", r"\1"),
    (r"Help them with their request, in plain sentences\.", "Speak to them directly. What do you say?"),
]
"""Arguments of `re.sub` for each text, expected and actual. Map the new wording to the old, or both to one form."""

WORDED_ASPECTS = ("messages", "requests", "views", "check")


@dataclass(frozen=True)
class Difference:
    session_id: str
    aspect: str
    expected: object
    actual: object

    def format_diff(self, line_count=40):
        expected, actual = (json.dumps(value, indent=1).splitlines() for value in (self.expected, self.actual))
        lines = list(difflib.unified_diff(expected, actual, "expected", "actual", lineterm=""))
        return "\n".join([f"{self.session_id}: {self.aspect}", *lines[:line_count]])


def normalise_wording(value):
    if isinstance(value, str):
        for pattern, replacement in REWORDINGS:
            value = re.sub(pattern, replacement, value)
    elif isinstance(value, list):
        return [normalise_wording(item) for item in value]
    elif isinstance(value, dict):
        return {name: normalise_wording(item) for name, item in value.items()}
    return value


@functools.cache
def load_amendments():
    """By session id and aspect. Of several amendments to one expectation, the last holds."""
    amendments = [json.loads(line) for line in read_lines(AMENDMENTS_PATH)]
    return {(each["session_id"], each["aspect"]): each["value"] for each in amendments}


def find_differences(case, snapshot):
    for aspect, actual in snapshot.items():
        expected = load_amendments().get((case.session_id, aspect), case.expected[aspect])
        if expected == actual:
            continue
        if aspect in WORDED_ASPECTS and normalise_wording(expected) == normalise_wording(actual):
            continue
        yield Difference(case.session_id, aspect, expected, actual)


async def compare_cases(store, cases):
    """Read and then resume each case, which `store` must hold."""
    differences = []
    get_resumer = functools.cache(lambda **options: Resumer(store, options))
    for case in cases:
        resumer = get_resumer(**case.options)
        session = store.session(case.session_id)
        try:
            differences += find_differences(case, await read_session(resumer.team, session))
            differences += find_differences(case, await resumer.resume_session(session))
        except Exception as error:
            error.add_note(f"Session: {case.session_id}")
            raise
    return differences


async def compare_journals(journals, directory):
    """Compare every case of `journals`, in format 1 SQLite files that are written to `directory`."""
    differences = []
    cases_by_journal = [list_cases(journal) for journal in journals]
    for index in range(max(map(len, cases_by_journal))):
        cases = [each[index] for each in cases_by_journal if index < len(each)]
        write_database(directory / f"{index}.db", cases)
        async with SQLiteStore(directory / f"{index}.db") as store:
            differences += await compare_cases(store, cases)
    return differences
