import numpy as np
import pytest
from scipy import stats

from pcp_core.comparison.statistics import Score, compute_verdicts

DIRECTIONS = {"up": "higher", "down": "lower", "undirected": None}


def compute_array_verdicts(values, level=0.95):
    """Return verdicts for `values`, a `[strategy, seed]` array per metric, the primary first."""
    scores = [
        Score(f"s{strategy}", seed, "test", metric, float(value))
        for metric, table in values.items()
        for (strategy, seed), value in np.ndenumerate(table)
        if not np.isnan(value)
    ]
    primary_metric = next(iter(values))
    paddings = [f"s{index}" for index in range(len(values[primary_metric]))]
    return compute_verdicts(scores, paddings, DIRECTIONS, ("test", primary_metric), level)


def test_intervals_match_scipy_at_bonferroni_level():
    table = np.random.default_rng(0).normal(size=(4, 6))
    test = stats.ttest_rel(table[2], table[0])
    for values, alpha in [
        ({"up": table}, 0.05 / 3),
        ({"up": table, "undirected": table}, 0.05 / 3),
        ({"up": table, "down": table}, 0.025 / 3),
    ]:
        actual = compute_array_verdicts(values)[2]
        assert (actual.low, actual.high) == pytest.approx(
            tuple(test.confidence_interval(1 - alpha))
        )
        assert actual.mean == pytest.approx(table[2].mean())
        assert actual.wins == (table[2] > table[0]).sum()


NOISE_SAMPLERS = {
    "normal": lambda random, shape: random.normal(size=shape),
    "unequal": lambda random, shape: random.normal(size=shape) * [[1], [0.1], [1], [9]],
    "heavy tails": lambda random, shape: random.standard_t(3, shape),
    "skewed": lambda random, shape: random.exponential(size=shape),
    "counts": lambda random, shape: random.binomial(30, 0.95, shape) / 30,
}


@pytest.mark.parametrize("seeds", [2, 5])
@pytest.mark.parametrize("noise", NOISE_SAMPLERS)
def test_false_positive_rate_is_at_most_alpha(noise, seeds):
    random, trial_count, false_positive_count = np.random.default_rng(0), 400, 0
    for _ in range(trial_count):
        seed_effects = random.integers(0, 9, seeds)
        values = {
            metric: seed_effects + NOISE_SAMPLERS[noise](random, (4, seeds))
            for metric in ("up", "down")
        }
        false_positive_count += any(
            v.verdict in ("better", "worse") for v in compute_array_verdicts(values, level=0.9)
        )
    assert (
        stats.binomtest(false_positive_count, trial_count, 0.1, alternative="greater").pvalue > 0.01
    )


def test_pairing_detects_difference_below_seed_deviation():
    random = np.random.default_rng(0)
    table = 100 * random.normal(size=5) + random.normal(size=(3, 5)) + [[0], [9], [-9]]
    actual = [
        v.verdict for v in compute_array_verdicts({"up": table, "down": table, "undirected": table})
    ]
    assert actual == [None, "better", "worse", None, "worse", "better", None, None, None]


def test_differences_use_only_complete_pairs():
    table = np.array([[1, 2, np.nan, 4], [2, np.nan, 99, 6], [np.nan, np.nan, np.nan, 5]])
    _, two_pairs, one_pair = compute_array_verdicts({"up": table})
    assert (two_pairs.seeds, two_pairs.pairs, two_pairs.difference) == (3, 2, 1.5)
    assert (one_pair.pairs, one_pair.low, one_pair.verdict) == (1, None, "not distinguishable")


def test_constant_differences_must_exceed_score_resolution():
    def compute_verdict(rows):
        return compute_array_verdicts({"up": np.array(rows)})[1].verdict

    assert compute_verdict([[0.8, 0.9], [0.9, 1.0]]) == "not distinguishable"
    assert compute_verdict([[1, 1, 1], [1, 1, 1]]) == "not distinguishable"
    assert compute_verdict([[1.01, 1.02, 1.04], [2.01, 2.02, 2.04]]) == "better"


@pytest.mark.parametrize(("seeds", "arm_count"), [(2, 2), (3, 8), (5, 4), (30, 2)])
def test_detectable_difference_has_stated_power(seeds, arm_count):
    random = np.random.default_rng(0)
    table = random.normal(size=(arm_count, seeds))
    table[1] += table[0].mean() - table[1].mean()
    detectable = compute_array_verdicts({"up": table, "down": table})[1].detectable
    differences = random.normal(detectable, (table[1] - table[0]).std(ddof=1), (20_000, seeds))
    test = stats.ttest_1samp(differences, 0, axis=1)
    is_better = (test.pvalue < 0.025 / (arm_count - 1)) & (test.statistic > 0)
    assert is_better.mean() == pytest.approx(0.8, abs=0.01)


def test_detectable_difference_needs_undecided_verdict_and_deviation():
    table = np.array([[1, 2, 3], [9, 10.1, 11], [1, 2, 3], [2, np.nan, np.nan], [2, 1, 4]])
    actual = [v.detectable is not None for v in compute_array_verdicts({"up": table})]
    assert actual == [False, False, False, False, True]
