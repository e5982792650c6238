"""Shows how today's code differs from the corpus, and records the differences that a bug fix explains.

    python -m tests.data.corpus.amend --seeds 0 50                     # count the differences by aspect
    python -m tests.data.corpus.amend views --show 3                   # and print three of one aspect
    python -m tests.data.corpus.amend views --reason "What was fixed"  # accept all of that aspect

Read the differences before accepting them. The tests refuse an amendment that shows an agent more than it saw.
"""

import argparse
import asyncio
import json
import logging
import lzma
import tempfile
from collections import Counter
from pathlib import Path

from .comparison import compare_journals
from .files import AMENDMENTS_PATH, load_journals, read_lines


def record_amendments(differences, reason):
    lines = list(read_lines(AMENDMENTS_PATH))
    for each in differences:
        amendment = {"session_id": each.session_id, "aspect": each.aspect, "reason": reason, "value": each.actual}
        lines.append(json.dumps(amendment).encode())
    AMENDMENTS_PATH.write_bytes(lzma.compress(b"\n".join(lines)))
    read_lines.cache_clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("aspects", nargs="*", help="by default, all")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, None], metavar=("START", "STOP"))
    parser.add_argument("--show", type=int, default=0, metavar="COUNT", help="print COUNT differences of each aspect")
    parser.add_argument("--reason", help="record the differences as amendments, with this reason")
    arguments = parser.parse_args()
    if arguments.reason and not arguments.aspects:
        parser.error("--reason needs the aspects that it explains.")
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        differences = asyncio.run(compare_journals(load_journals(*arguments.seeds), Path(directory)))
    differences = [each for each in differences if not arguments.aspects or each.aspect in arguments.aspects]
    counts = Counter()
    for difference in differences:
        counts[difference.aspect] += 1
        if counts[difference.aspect] <= arguments.show:
            print(difference.format_diff(), end="\n\n")
    print(f"Differences by aspect: {dict(counts)}")
    if arguments.reason:
        record_amendments(differences, arguments.reason)


if __name__ == "__main__":
    main()
