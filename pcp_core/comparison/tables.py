"""Formats and writes the tables of a comparison."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

from pcp_core.comparison.result import Comparison, Scores
from pcp_core.comparison.statistics import BETTER, WORSE, Verdict
from pcp_core.reporting import tables as formats
from pcp_core.reporting.tables import Table
from pcp_core.utils.files import write_json, write_text

RESULT_SUFFIXES = ("csv", "md", "tex", "json")
_MAX_DECIMALS = 6
_MAX_FIXED_VALUE = 1e6


def label_verdicts(result: Comparison) -> list[Verdict]:
    """Return the verdicts with each arm's label instead of its name."""
    return [replace(v, padding=result.get_label(v.padding)) for v in result.verdicts]


def build_arm_tables(result: Comparison) -> list[Table]:
    """Return a table of what each arm ran, if that is known."""
    column_count = 3 if any(summary.settings for summary in result.arms.values()) else 2
    rows = [[name, *summary[1:column_count]] for name, summary in result.arms.items()]
    return [Table("Arms", ["arm", "padding", "settings"][:column_count], rows)] if rows else []


def list_table_notes(result: Comparison) -> list[str]:
    """Return the sentences that explain the verdict tables."""
    notes = []
    for direction in ("higher", "lower"):
        if metrics := [name for name, value in result.directions.items() if value == direction]:
            notes.append(f"{direction.capitalize()} is better for {', '.join(metrics)}.")
    if any(verdict.detectable for verdict in result.verdicts):
        notes.append(
            "Detectable: the true difference that these seeds would detect with a power of "
            f"{result.power:.0%}."
        )
    return [" ".join(notes)] if notes else []


def build_verdict_tables(verdicts: Iterable[Verdict]) -> list[Table]:
    """Return one table per test set and metric."""
    groups, tables = defaultdict(list), []
    for verdict in verdicts:
        groups[verdict.data, verdict.metric].append(verdict)
    for (data, metric), group in groups.items():
        header = ["arm", "seeds", "mean", "deviation", "difference", "interval", "wins", "verdict"]
        header += ["detectable"] * any(verdict.detectable for verdict in group)
        rows = [_format_row(verdict, group)[: len(header)] for verdict in group]
        tables.append(Table(f"{metric} on {data}" if data else metric, header, rows))
    return tables


def _format_row(verdict: Verdict, group: list[Verdict]) -> list[str]:
    def format_difference(value: float | None, sign: str = "+") -> str:
        margin = None if verdict.high is None else verdict.high - (verdict.difference or 0)
        return _format_number(value, margin, group, sign)

    bounds = map(format_difference, (verdict.low, verdict.high))
    return [
        verdict.padding,
        str(verdict.seeds),
        _format_number(verdict.mean, verdict.deviation, group),
        _format_number(verdict.deviation, verdict.deviation, group),
        format_difference(verdict.difference),
        "" if verdict.low is None else " to ".join(bounds),
        "" if verdict.wins is None else f"{verdict.wins} of {verdict.pairs}",
        verdict.verdict or "",
        format_difference(verdict.detectable, sign=""),
    ]


def build_mean_tables(verdicts: Sequence[Verdict], references: Mapping[str, Scores]) -> list[Table]:
    """Return one table per test set, with each metric's mean followed by its verdict."""
    tables = []
    for data in dict.fromkeys(verdict.data for verdict in verdicts):
        columns: dict[str, dict[str, Verdict]] = defaultdict(dict)
        for verdict in verdicts:
            if verdict.data == data:
                columns[verdict.metric][verdict.padding] = verdict
        rows = {name: [name] for name, scores in references.items() if data in scores}
        rows |= {name: [name] for column in columns.values() for name in column}
        for metric, column in columns.items():
            for name, row in rows.items():
                entry = column.get(name)
                mean = entry.mean if entry else references.get(name, {}).get(data, {}).get(metric)
                suffix = f" ({entry.verdict})" if entry and entry.verdict in (BETTER, WORSE) else ""
                deviation = entry.deviation if entry else None
                row.append(_format_number(mean, deviation, column.values()) + suffix)
        title = f"Means on {data}" if data else "Means"
        tables.append(Table(title, ["arm", *columns], list(rows.values())))
    return tables


def _format_number(
    value: float | None, uncertainty: float | None, group: Collection[Verdict], sign: str = ""
) -> str:
    """Show two significant digits of the smallest deviation in `group`.

    If that takes too many digits, use an exponent, and show those of `uncertainty`.
    """
    if value is None:
        return ""
    min_mean = min((abs(verdict.mean) for verdict in group if verdict.mean), default=1)
    deviations = [v.deviation for v in group if v.deviation]
    # A deviation far below the mean is rounding noise.
    resolution = max(min(deviations, default=min(min_mean / 100, 1e-3)), min_mean * 1e-5)
    decimals = max(1 - _get_exponent(resolution), 1)
    if not math.isfinite(value) or (decimals <= _MAX_DECIMALS and abs(value) < _MAX_FIXED_VALUE):
        return f"{value:{sign}.{decimals}f}"
    if value == 0:
        return "0"
    digits = _get_exponent(value) - _get_exponent(uncertainty or value / 100) + 1
    mantissa, exponent = f"{value:{sign}.{min(max(digits, 1), _MAX_DECIMALS)}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def write_tables(directory: Path, result: Comparison, tables: list[Table], **content: Any) -> None:
    """Write `results.*`. `content` is added to the JSON file."""
    header = [field.name for field in fields(Verdict)]
    write_arm_csv(directory / "results.csv", result, header, map(astuple, result.verdicts))
    notes = result.notes + list_table_notes(result)
    write_text(directory / "results.md", formats.format_markdown_document(notes, tables))
    write_text(directory / "results.tex", formats.format_latex_document(notes, tables))
    write_json(directory / "results.json", result.to_dict() | content)


def write_arm_csv(
    path: Path, result: Comparison, header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Write `rows`, followed by what the arm in their column `padding` ran, if that is known."""
    if result.arms:
        index = header.index("padding")
        rows = [[*row, *result.arms[row[index]][1:]] for row in rows]
        header = [*header, "effective_padding", "settings"]
    formats.write_csv(path, header, rows)
