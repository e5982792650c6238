"""Tables and charts, for the terminal and for docs/performance.md."""

import argparse
import math
import os
import platform
import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib.metadata import version

from benchmarks.environment import PEER_REQUIREMENTS, ROOT
from benchmarks.runner import Comparison, print_progress

PAGE_PATH = ROOT / "docs/performance.md"
CHART_PATHS = {"providers": ROOT / "docs/performance.svg", "engine": ROOT / "docs/performance-engine.svg"}

_CHART_WIDTH = 780
_BAR_LEFT = 330
_BAR_MAX_WIDTH = 380
_ROW_HEIGHT = 28


def add_mode_arguments(parser: argparse.ArgumentParser, quick_help: str) -> None:
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--quick", action="store_true", help=quick_help)
    modes.add_argument("--write", action="store_true", help="replace the figures in docs/")


def format_number(value: float, unit: str = "") -> str:
    """Return three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,g} {unit}".strip()


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table whose columns also align in a terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def describe_machine() -> str:
    return f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def publish_sections(sections: dict[str, str], write: bool) -> None:
    """Print the sections. With `write`, also put each between `<!-- name -->` and `<!-- /name -->` in the page."""
    print_progress("")
    for name, text in sections.items():
        print(text, end="\n\n", flush=True)
        if write:
            before, _, after = re.split(f"<!-- /?{name} -->", PAGE_PATH.read_text())
            PAGE_PATH.write_text(f"{before}<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->{after}")


def build_sections(name: str, comparisons: list[Comparison]) -> dict[str, str]:
    measured = {framework for comparison in comparisons for framework in comparison.measurements}
    frameworks = [
        framework for framework in ("gravity", "baseline", "bare", *PEER_REQUIREMENTS) if framework in measured
    ]
    medians = [
        [_format_label(comparison), *(_format_median(comparison, framework) for framework in frameworks)]
        for comparison in comparisons
    ]
    sections = {
        f"{name}-medians": f"{format_table(['Workload', *frameworks], medians)}\n\n{_list_versions(frameworks)}"
    }
    referenced = [comparison for comparison in comparisons if comparison.best_reference]
    if referenced:
        sections[f"{name}-ratios"] = _format_ratios(referenced)
    return sections


def _format_ratios(comparisons: list[Comparison]) -> str:
    rows = [
        [
            comparison.workload.title,
            comparison.workload.transport,
            _format_median(comparison, "gravity"),
            f"{comparison.best_reference}, {_format_median(comparison, comparison.best_reference)}",
            f"{comparison.ratio:.3f}",
            f"{min(comparison.ratios):.3f} to {max(comparison.ratios):.3f}",
            f"{comparison.workload.target:g}, {'met' if comparison.meets_target else 'missed'}",
        ]
        for comparison in comparisons
    ]
    table = format_table(["Workload", "Model", "Gravity", "Reference", "Ratio", "Spread", "Target"], rows)
    met_count = sum(comparison.meets_target for comparison in comparisons)
    round_count = max(len(comparison.ratios) for comparison in comparisons)
    return f"{table}\n\nTargets met: {met_count} of {len(comparisons)}. Rounds: {round_count}."


def _list_versions(frameworks: list[str]) -> str:
    versions = [f"{name} {version(name)}" for name in ("gravity-handoff", "aiohttp", "litellm")]
    for framework in frameworks:
        versions += [re.sub(r"(\[.*\])?==", " ", requirement) for requirement in PEER_REQUIREMENTS.get(framework, ())]
    return f"Measured on {describe_machine()}, with {', '.join(dict.fromkeys(versions))}."


def _format_label(comparison: Comparison) -> str:
    return f"{comparison.workload.title} ({comparison.workload.transport})"


def _format_median(comparison: Comparison, framework: str) -> str:
    if framework not in comparison.measurements:
        return "-"
    if math.isinf(comparison.get_median(framework)):
        return "stopped"
    return format_number(comparison.get_median(framework), comparison.workload.unit)


def render_chart(comparisons: list[Comparison]) -> str:
    """Return an SVG with one bar for each workload. Its background is white, so it is legible in dark themes too."""
    height = _ROW_HEIGHT * len(comparisons) + 76
    largest_ratio = max(1, *(max(comparison.ratio, comparison.workload.target) for comparison in comparisons))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_CHART_WIDTH} {height}" width="{_CHART_WIDTH}" '
        'role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        "<title>Gravity's cost as a share of the best peer's, for each workload</title>",
        f'<rect width="{_CHART_WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-size="15" font-weight="600">Gravity\'s cost as a share of the best peer\'s</text>',
        f'<text x="16" y="{height - 14}" font-size="12" fill="#59636e">Shorter is better. Grey: the reference in the '
        "table. Tick: the target. Orange: target missed.</text>",
    ]
    for index, comparison in enumerate(comparisons):
        lines += _render_bar(comparison, top=44 + index * _ROW_HEIGHT, scale=_BAR_MAX_WIDTH / largest_ratio)
    return "\n".join([*lines, "</svg>\n"])


def _render_bar(comparison: Comparison, top: int, scale: float) -> list[str]:
    color = "#2563eb" if comparison.meets_target else "#d97706"
    bar_width = comparison.ratio * scale
    target_offset = comparison.workload.target * scale
    value_left = _BAR_LEFT + max(bar_width, target_offset) + 8
    return [
        f'<text x="{_BAR_LEFT - 10}" y="{top + 14}" text-anchor="end">{escape(_format_label(comparison))}</text>',
        f'<rect x="{_BAR_LEFT}" y="{top}" width="{scale:.1f}" height="18" fill="#e4e7eb"/>',
        f'<rect x="{_BAR_LEFT}" y="{top}" width="{bar_width:.1f}" height="18" fill="{color}"/>',
        f'<rect x="{_BAR_LEFT + target_offset:.1f}" y="{top - 2}" width="1.5" height="22"/>',
        f'<text x="{value_left:.1f}" y="{top + 14}">{comparison.ratio:.2f}</text>',
    ]
