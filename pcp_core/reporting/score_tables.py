"""Tables of a model's scores, and of the matrices among them."""

from collections.abc import Iterator
from typing import Any

from pcp_core.reporting.tables import Table

Scores = dict[str, dict[str, Any]]


def build_score_table(scores: Scores, title: str = "") -> Table:
    """Return one row for each data set, with a column for each scalar metric."""
    from pcp_core.reporting.progress import select_scalar_scores  # `pcp --help` needs no rich

    scalars = {name: select_scalar_scores(values) for name, values in scores.items()}
    metrics = list(dict.fromkeys(metric for values in scalars.values() for metric in values))
    rows = [
        [name, *(f"{values[metric]:.5g}" if metric in values else "" for metric in metrics)]
        for name, values in scalars.items()
    ]
    return Table(title, ["data", *metrics], rows)


def build_score_tables(scores: Scores) -> list[Table]:
    """Return the table of scalars and one table for each matrix. Curves are omitted."""
    matrices = (
        table
        for name, values in scores.items()
        for metric, value in values.items()
        for table in _iterate_matrix_tables(f"{metric} on {name}", value, [])
    )
    return [build_score_table(scores, "Scores"), *matrices] if scores else []


def _iterate_matrix_tables(title: str, value: Any, siblings: list[Any]) -> Iterator[Table]:
    if isinstance(value, dict):
        for child in value.values():
            yield from _iterate_matrix_tables(title, child, list(value.values()))
    elif _is_matrix(value):
        rows = [
            [label, *(f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in row)]
            for label, row in zip(_find_labels(len(value), siblings), value, strict=True)
        ]
        yield Table(title, ["", *_find_labels(len(value[0]), siblings)], rows)


def _is_matrix(value: Any) -> bool:
    is_rectangular = _is_list_of(value, list) and len(set(map(len, value))) == 1
    return is_rectangular and all(_is_list_of(row, int | float | None) for row in value)


def _is_list_of(value: Any, item_type: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, item_type) for item in value)


def _find_labels(count: int, siblings: list[Any]) -> list[str]:
    """Return the list of `count` strings that is stored next to a matrix, or else indices."""
    candidates = (value for value in siblings if _is_list_of(value, str) and len(value) == count)
    return next(candidates, list(map(str, range(count))))
