"""Collects the result of a comparison from its trials."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import mode

from pcp_core.comparison.arms import select_data_changes
from pcp_core.comparison.inspection import select_test_checksums
from pcp_core.comparison.labels import summarize_arms
from pcp_core.comparison.result import Comparison
from pcp_core.comparison.statistics import Score, compute_verdicts
from pcp_core.comparison.sweep import Sweep, Trial
from pcp_core.comparison.trials import Details
from pcp_core.recipes.schema import get_task_registry
from pcp_core.reporting.progress import select_scalar_scores
from pcp_core.runs.run_directory import list_comparable_checksums, read_state


def collect_results(sweep: Sweep, level: float) -> tuple[Comparison, dict[Trial, Details]]:
    """Return the comparison, and the details of the trials that it includes."""
    trials, task = sweep.list_trials(), get_task_registry().get_item(sweep.recipe.task.name)
    finished = [trial for trial in trials if trial.details_path.is_file()]
    outliers = set(_iterate_data_outliers(sweep, finished, task.target))
    completed, failed, pending = {}, {}, []
    for trial in trials:
        if trial in outliers:
            failed[str(trial)] = f"Its images differ from the other runs'. Remove {trial.path}."
        elif trial in finished:
            completed[trial] = Details(**read_state(trial.details_path))
        elif trial.failure_path.is_file():
            failed[str(trial)] = trial.failure_path.read_text("utf-8").partition("\n")[0]
        else:
            pending.append(str(trial))
    scores = [
        Score(trial.arm, trial.seed, name, metric, value)
        for trial, details in completed.items()
        for name, set_scores in details.scores.items()
        for metric, value in select_scalar_scores(set_scores).items()
        if math.isfinite(value)
    ]
    metrics, names = sweep.recipe.metrics or [""], list(sweep.arms)
    primary, directions = (scores[0].data if scores else "", metrics[0]), task.judged_metrics()
    verdicts = compute_verdicts(scores, names, directions, primary, level)
    notes = [f"{trial} failed: {reason}" for trial, reason in failed.items()]
    notes += [f"{len(pending)} runs are not finished."] * bool(pending)
    result = Comparison(
        *(sweep.path, names[0], primary, level, verdicts, scores, failed, pending),
        directions={name: direction for name in metrics if (direction := directions.get(name))},
        notes=notes,
        arms=summarize_arms(sweep),
    )
    return result, completed


def _iterate_data_outliers(
    sweep: Sweep, trials: list[Trial], target: str | None
) -> Iterator[Trial]:
    """Yield the trials whose images differ from most that should have the same."""
    records = {trial: trial.run_directory.read_record() for trial in trials}
    kinds = list_comparable_checksums(list(records.values()), target)
    groups: dict[str, dict[Trial, str]] = defaultdict(dict)
    for trial, record in records.items():
        key = json.dumps(select_data_changes(sweep.arms[trial.arm].changes))
        groups[key][trial] = str([record[k] for k in kinds] or trial.run_directory.read_splits())
        if "pixels" in record:
            groups["test images"][trial] = str(select_test_checksums(record["pixels"]))
    for fingerprints in groups.values():
        majority = mode(fingerprints.values())
        yield from (trial for trial, value in fingerprints.items() if value != majority)
