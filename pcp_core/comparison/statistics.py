"""Paired differences between arms, with simultaneous confidence intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from pcp_core.errors import PcpError

BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"
POWER = 0.8
_QUANTILE_COUNT = 500

SeedScores = dict[int, float]


class Score(NamedTuple):
    padding: str
    seed: int
    data: str
    metric: str
    value: float


@dataclass(frozen=True)
class Verdict:
    """One arm on one metric of one data set.

    Attributes:
        data: The test set.
        metric: The metric.
        padding: The name of the arm, which with `paddings` is its strategy.
        seeds: The number of runs with a score.
        mean: Their mean.
        deviation: Their standard deviation.
        pairs: The number of seeds in common with the baseline.
        wins: The number of those pairs in which it beat the baseline.
        difference: The mean of its score minus the baseline's, over those pairs.
        low: The lower bound of the difference's interval.
        high: The upper bound.
        verdict: `better`, `worse` or `not distinguishable`. `None` for the baseline, and for a
            metric that has no better direction.
        detectable: For `not distinguishable`, the true difference that this many pairs, with the
            observed deviation of their differences, detect with a power of 80%. `None` if there
            is one pair, or all differences are 0.
    """

    data: str
    metric: str
    padding: str
    seeds: int
    mean: float
    deviation: float | None
    pairs: int | None = None
    wins: int | None = None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str | None = None
    detectable: float | None = None


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise PcpError(f"level={level} is invalid; expected a value between 0 and 1, such as 0.95.")


def compute_verdicts(
    scores: Iterable[Score],
    arms: Sequence[str],
    directions: Mapping[str, str | None],
    primary: tuple[str, str],
    level: float,
) -> list[Verdict]:
    """Compare each of `arms` with the first, at the simultaneous confidence `level`.

    Bonferroni's bound needs no assumption on how the metrics are correlated. The primary data set
    and metric get half of alpha, and all others split the other half.
    """
    tables: dict[tuple[str, str], dict[str, SeedScores]] = defaultdict(dict)
    for score in scores:
        tables[score.data, score.metric].setdefault(score.padding, {})[score.seed] = score.value
    other_count = sum(key != primary and directions[key[1]] is not None for key in tables)
    verdicts = []
    for key, table in sorted(tables.items(), key=lambda item: item[0] != primary):
        weight = (0.5 if other_count else 1) if key == primary else 0.5 / max(other_count, 1)
        alpha = (1 - level) * weight / (len(arms) - 1)
        for arm in filter(table.__contains__, arms):
            values = list(table[arm].values())
            deviation = statistics.stdev(values) if len(values) > 1 else None
            baseline = {} if arm == arms[0] else table.get(arms[0], {})
            summary = Verdict(*key, arm, len(values), statistics.fmean(values), deviation)
            verdicts.append(_test_pairs(summary, table[arm], baseline, directions[key[1]], alpha))
    return verdicts


def _test_pairs(
    summary: Verdict, scores: SeedScores, baseline: SeedScores, direction: str | None, alpha: float
) -> Verdict:
    """Return `summary` with the paired t interval of `scores` minus `baseline`."""
    differences = [value - baseline[seed] for seed, value in scores.items() if seed in baseline]
    if not differences:
        return summary
    count, mean = len(differences), statistics.fmean(differences)
    paired = replace(summary, pairs=count, difference=mean)
    if direction is None:
        return paired
    sign = 1 if direction == "higher" else -1
    paired = replace(paired, wins=sum(sign * delta > 0 for delta in differences), verdict=UNDECIDED)
    if count < 2:
        return paired
    deviation = statistics.stdev(differences)
    if deviation < 1e-3 * abs(mean):
        deviation = max(deviation, _estimate_rounding_noise([*scores.values(), *baseline.values()]))
    standard_error = deviation / math.sqrt(count)
    margin = _compute_critical_value(count, alpha) * standard_error
    paired = replace(paired, low=mean - margin, high=mean + margin)
    if abs(mean) > margin:
        return replace(paired, verdict=BETTER if sign * mean > 0 else WORSE)
    return replace(paired, detectable=_compute_noncentrality(count, alpha) * standard_error or None)


def _compute_critical_value(pair_count: int, alpha: float) -> float:
    return -float(special.stdtrit(pair_count - 1, alpha / 2))


@cache
def _compute_noncentrality(pair_count: int, alpha: float) -> float:
    """Return the difference, in standard errors, that the t test detects with `POWER`.

    The test detects `d` if `d + z > t * s`, for a normal `z` and the relative sample deviation `s`.
    So `d` is a quantile of `t * s - z`. SciPy's noncentral t returns NaN for few pairs.
    """
    probabilities, degrees = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT, pair_count - 1
    deviations = np.sqrt(special.chdtri(degrees, probabilities) / degrees)
    margins = _compute_critical_value(pair_count, alpha) * deviations
    return float(np.quantile(margins[:, None] - special.ndtri(probabilities), POWER))


def _estimate_rounding_noise(values: list[float]) -> float:
    """Return a deviation floor: a discrete score can differ equally in all seeds by chance."""
    return min(high - low for low, high in pairwise(sorted(set(values)))) / math.sqrt(6)
