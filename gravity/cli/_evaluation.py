"""Running an evaluation of routing, and printing its report."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

from gravity.cli._app import App
from gravity.cli._errors import CommandError, describe_error
from gravity.cli._terminal import format_count, format_value, stderr, stdout
from gravity.cli._timeline import print_usage
from gravity.testing.routing import Cases, RoutingReport, RoutingResult, evaluate_routing, read_cases

_ERROR_COLUMN = "(error)"
_MAX_MESSAGE_LENGTH = 200
_LOGGED_STEP_COUNT = 10


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `gravity eval`. Without a `file`, the cases are the stored turns."""

    file: Path | None
    encoding: str | None
    limit: int | None
    repeats: int
    concurrency: int
    min_accuracy: float
    as_json: bool


def parse_accuracy(text: str) -> float:
    """A fraction such as `0.9`, or a percentage such as `90%`."""
    number = text.strip()
    try:
        value = float(number.removesuffix("%") + "e-2") if number.endswith("%") else float(number)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise CommandError(f"--min-accuracy takes a fraction such as 0.9, or a percentage such as 90%; got {text!r}.")
    return value


async def run_evaluation(app: App, options: EvaluationOptions) -> None:
    """Print the report. Raises `CommandError` if the accuracy is too low, or if every run raised."""
    report = await evaluate_routing(
        app.team,
        await _load_cases(app, options),
        repeats=options.repeats,
        concurrency=options.concurrency,
        on_progress=_print_progress,
    )
    if options.as_json:
        stdout.print_json(_dump_report(report))
    else:
        _print_report(report)
    if all(result.error for result in report.results):
        raise CommandError("Every run ended with an error, so nothing was measured.")
    if report.accuracy < options.min_accuracy:
        raise CommandError(f"The accuracy, {report.accuracy:.4g}, is below --min-accuracy {options.min_accuracy:g}.")


async def _load_cases(app: App, options: EvaluationOptions) -> Cases:
    if options.file:
        return read_cases(options.file, encoding=options.encoding)[: options.limit]
    store = app.team.store
    sessions = await store.sessions(limit=options.limit, recent=True)
    if not sessions:
        app.print_empty_notice("There are no sessions.")
    return [store.session(info.id) for info in sessions]


def _print_progress(finished_count: int, run_count: int) -> None:
    """A terminal gets one line that is rewritten, and a log gets a line for each tenth of the runs."""
    text = f"Evaluated {finished_count:,} of {run_count:,}"
    is_last = finished_count == run_count
    if sys.stderr.isatty():
        stderr.write(f"\r{text}\n" if is_last else f"\r{text}")
    elif is_last or finished_count % math.ceil(run_count / _LOGGED_STEP_COUNT) == 0:
        stderr.print_line(text)


def _print_report(report: RoutingReport) -> None:
    _print_confusion(report)
    failures = report.failures
    if failures:
        stdout.print_line()
        stdout.print_line(f"{format_count(len(failures), 'failure')}:", "bold")
    for failure in failures:
        _print_failure(failure)
    print_usage(report.usage)
    run_count = len(report.results)
    stdout.print_line()
    stdout.print_line(f"Accuracy: {report.accuracy:.1%} ({run_count - len(failures):,} of {run_count:,})", "bold")


def _print_confusion(report: RoutingReport) -> None:
    confusion = report.confusion
    expected_names = list(dict.fromkeys(expected for expected, _ in confusion))
    actual_names = list(dict.fromkeys([*expected_names, *(actual for _, actual in confusion)]))
    stdout.print_table(
        ["EXPECTED \\ ACTUAL", *(name or _ERROR_COLUMN for name in actual_names)],
        ([expected, *(str(confusion[expected, actual]) for actual in actual_names)] for expected in expected_names),
    )


def _print_failure(failure: RoutingResult) -> None:
    outcome = f"an error: {describe_error(failure.error)}" if failure.error else failure.actual
    stdout.print_line(f"{failure.source}: expected {failure.expected}, got {outcome}", "red")
    message = format_value(failure.message)
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[:_MAX_MESSAGE_LENGTH] + "…"
    stdout.print_line(f"  {message}")


def _dump_report(report: RoutingReport) -> dict[str, object]:
    usage = report.usage
    cost = usage.cost
    return {
        "accuracy": report.accuracy,
        "runs": len(report.results),
        "confusion": [
            {"expected": expected, "actual": actual, "count": count}
            for (expected, actual), count in report.confusion.items()
        ],
        "failures": [_dump_failure(failure) for failure in report.failures],
        "usage": {
            "requests": usage.requests,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost": None if cost is None else str(cost),
        },
    }


def _dump_failure(failure: RoutingResult) -> dict[str, object]:
    return {
        "source": failure.source,
        "message": failure.message,
        "expected": failure.expected,
        "actual": failure.actual,
        "path": failure.path,
        "error": describe_error(failure.error) if failure.error else None,
    }
