"""`compare_scores`: the verdicts of a comparison, for scores from any trainer."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pcp_core.comparison import tables
from pcp_core.comparison.result import Comparison
from pcp_core.comparison.score_file import match_name, read_score_file
from pcp_core.comparison.statistics import check_level, compute_verdicts
from pcp_core.errors import PcpError
from pcp_core.reporting.tables import Table
from pcp_core.utils.files import check_writable

# Only names with one meaning. Any other word, as in `neg_mse` or `psnr_drop`, may reverse it.
_WORDS_BY_DIRECTION = {
    "higher": "accuracy acc auc auroc dice f1 fsim iou miou psnr recall ssim uiq",
    "lower": "crossentropy error fid loss lpips mae mse nll perplexity rmse",
}
_NEUTRAL_WORDS = "best border eval final inside mean rollout test top1 top5 train val validation"
_DIRECTIONS_BY_ARROW = {"↑": "higher", "↓": "lower"}


def compare_scores(
    path: str | os.PathLike[str],
    *,
    baseline: str | None = None,
    primary: str | None = None,
    higher: str | Sequence[str] = (),
    lower: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    decimal: str | None = None,
    level: float = 0.95,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Comparison:
    r"""Test the differences between arms, from a CSV file with one row for each run.

    Args:
        path: A file with the columns `arm`, `seed`, one for each metric and, optionally, `data`
            for the test set.
        baseline: The arm that the others are compared with. By default the first.
        primary: The metric that gets half of alpha. By default the first.
        higher: The metrics for which higher is better. Standard names, such as `psnr` or
            `val_loss`, and names with ↑ or ↓ need neither this nor `lower`.
        lower: The metrics for which lower is better.
        ignore: The columns of numbers that are no metrics.
        decimal: The decimal mark, `.` or `,`, for a file in which it is ambiguous.
        level: The simultaneous confidence level of all intervals.
        out: A directory for `results.md`, `results.tex`, `results.csv` and `results.json`.
        overwrite: Replace those files if they exist.

    Examples:
        >>> with open("scores.csv", "w") as file:
        ...     print("arm,seed,mae\na,0,5\na,1,7\na,2,9\nb,0,1\nb,1,3.1\nb,2,4.9", file=file)
        >>> pcp.compare_scores("scores.csv").verdicts[1].verdict
        'better'
    """
    check_level(level)
    if decimal not in (None, ".", ","):
        raise PcpError(f"decimal={decimal!r} is invalid; expected '.' or ','.")
    path = Path(path).expanduser()
    scores, arms, metrics, notes = read_score_file(path, _list_names(ignore), decimal)
    if len(arms) < 2:
        raise PcpError(f"{path} has only the arm '{arms[0]}'; expected two arms or more.")
    baseline = arms[0] if baseline is None else match_name(baseline, arms, "--baseline")
    arms.sort(key=lambda name: name != baseline)
    metric = metrics[0] if primary is None else match_name(primary, metrics, "--primary")
    primary_key = next((score.data, metric) for score in scores if score.metric == metric)
    directions = _resolve_directions(metrics, _list_names(higher), _list_names(lower))
    verdicts = compute_verdicts(scores, arms, directions, primary_key, level)
    paired_arms = {verdict.padding for verdict in verdicts if verdict.pairs}
    if unpaired := [name for name in arms[1:] if name not in paired_arms]:
        raise PcpError(
            f"The arm '{unpaired[0]}' has no score for a seed of the baseline '{baseline}'. Runs "
            "are paired by seed, so give all arms the same seeds."
        )
    directory = None if out is None else Path(out).expanduser()
    values = (directory, baseline, primary_key, level, verdicts, scores)
    result = Comparison(*values, directions=directions, notes=notes)
    if directory is not None:
        for target in (directory / f"results.{suffix}" for suffix in tables.RESULT_SUFFIXES):
            if target.exists() and target.samefile(path):
                raise PcpError(f"out={directory} would replace {path}. Choose another directory.")
            check_writable(target, overwrite)
        tables.write_tables(directory, result, build_score_tables(result))
    return result


def build_score_tables(result: Comparison) -> list[Table]:
    first, *others = tables.build_verdict_tables(result.verdicts)
    return [first, *tables.build_mean_tables(result.verdicts, {}) * bool(others), *others]


def _list_names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _resolve_directions(metrics: list[str], higher: list[str], lower: list[str]) -> dict[str, str]:
    stated: dict[str, str] = {}
    for direction, names in (("higher", higher), ("lower", lower)):
        for name in (match_name(name, metrics, f"--{direction}") for name in names):
            if stated.setdefault(name, direction) != direction:
                raise PcpError(f"The metric '{name}' is in both --higher and --lower.")
    directions = {name: stated.get(name) or _get_standard_direction(name) for name in metrics}
    if unknown := [f"'{name}'" for name, direction in directions.items() if not direction]:
        raise PcpError(
            f"It is not known whether higher or lower is better for {', '.join(unknown)}. Pass "
            "--higher NAME or --lower NAME for each, or --ignore NAME if it is no metric."
        )
    return directions


def _get_standard_direction(name: str) -> str:
    """Return the direction that `name` states or that its standard metric has, or else ''."""
    if len(arrows := _DIRECTIONS_BY_ARROW.keys() & set(name)) == 1:
        return _DIRECTIONS_BY_ARROW[arrows.pop()]
    text = re.sub(r"[(\[](db|%)[)\]]|%$|(?<=top)[ _-]", "", name.casefold())
    # A leading minus sign stays in its word.
    words = re.split(r"(?<=\w)[ _/.-]+", text.strip())
    stem = "".join(word for word in words if word not in _NEUTRAL_WORDS.split())
    return next((key for key, known in _WORDS_BY_DIRECTION.items() if stem in known.split()), "")
