"""`compare`: trains a recipe with several arms and reports the differences."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from pcp_core.benchmark.costs import DEFAULT_STRATEGIES
from pcp_core.comparison.arms import Arm, ArmOverrides
from pcp_core.comparison.collection import collect_results
from pcp_core.comparison.continuation import record_sweep
from pcp_core.comparison.report import write_report
from pcp_core.comparison.result import Comparison
from pcp_core.comparison.statistics import check_level
from pcp_core.comparison.sweep import Sweep, Trial
from pcp_core.comparison.trials import run_trial
from pcp_core.comparison.workers import run_trials
from pcp_core.errors import PcpError
from pcp_core.plugins.registry import register_plugin
from pcp_core.plugins.strategy_parser import PaddingSpec, get_strategy, normalize_strategy_names
from pcp_core.recipes.loading import list_missing_paths, load_recipe
from pcp_core.recipes.schema import Recipe
from pcp_core.reporting.progress import Reporter, add_resume_hint
from pcp_core.runs.hardware import SLURM_STEP_VARIABLE, isolate_child_processes
from pcp_core.strategy import Padding, list_components

_DEFAULT_SEED_COUNT = 5


def compare(
    recipe: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    arms: ArmOverrides | None = None,
    paddings: str | Sequence[PaddingSpec] | None = None,
    seeds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    level: float = 0.95,
    trust_code: bool = False,
    progress: bool = True,
) -> Comparison:
    """Train each arm with each seed, test the differences and write a report.

    A repeated call resumes: it reuses finished runs and retries failed ones.

    Args:
        recipe: As for `run`, or the directory of a comparison.
        overrides: As for `run`.
        arms: The further overrides of each arm, by name. The first is the baseline. By default
            the arms stored in the directory, or else `zero`, `pcp`, `spcp` and `apcp`.
        paddings: Instead of `arms`, one arm for each strategy. The class of a strategy object
            is registered, as by `register_plugin`.
        seeds: The seed count, starting at the recipe's seed. By default the stored count, or 5.
        out: The output directory. By default, `comparisons/` and the recipe's name.
        jobs: Concurrent runs. By default one per GPU, or one per core that has 2 GiB free.
        shard: `(i, n)` trains only every `n`th run, from the `i`th on, counting from 0.
        level: The simultaneous confidence level of all intervals.
        trust_code: As for `run`.
        progress: Show progress on standard error.

    Examples:
        >>> options = {"paddings": "zero,apcp", "seeds": 2, "jobs": 1, "shard": (0, 4)}
        >>> pcp.compare("quickstart", ["schedule.steps=1"], progress=False, **options).pending
        ['apcp, seed 0', 'zero, seed 1', 'apcp, seed 1']
    """
    check_level(level)
    if not 0 <= shard[0] < shard[1]:
        raise PcpError(f"shard={shard} is invalid; expected (i, n) with i < n, counted from 0.")
    if jobs is not None and jobs < 1:
        raise PcpError(f"jobs={jobs} is invalid; expected a positive integer.")
    if arms is not None and paddings is not None:
        raise PcpError("Pass --arm or --padding, not both. An arm takes padding=STRATEGY.")
    if arms is None and any(text.startswith(("padding=", "padding.")) for text in overrides):
        raise PcpError("Pass the strategies with --padding, not as a padding= override.")
    names = None if paddings is None else _resolve_names(paddings)
    sweep = _resolve_sweep(os.fspath(recipe), overrides, out)
    if names is not None:
        sweep = replace(sweep, arms=_build_padding_arms(sweep.recipe, names))
    elif arms is not None:
        if not isinstance(arms, Mapping):
            raise PcpError(f"arms={arms!r} is invalid; expected a dict of names and overrides.")
        named = {name: Arm.from_overrides(name, sweep.recipe, arms[name]) for name in arms}
        sweep = replace(sweep, arms=named)
    sweep = replace(sweep, seed_count=sweep.seed_count if seeds is None else seeds)
    all_trials = sweep.list_trials()
    trials = [t for t in all_trials[shard[0] :: shard[1]] if not t.details_path.is_file()]
    recipes = [sweep.arms[name].recipe for name in dict.fromkeys(t.arm for t in trials)]
    if missing := dict.fromkeys(line for each in recipes for line in list_missing_paths(each)):
        raise PcpError("\n".join(missing))
    sweep = record_sweep(sweep, trust_code)
    reporter = Reporter(progress)
    reporter.log_message(f"{len(trials)} of {len(all_trials)} runs to train, in {sweep.path}")
    # Under `srun`, each task trains a separate shard, and is not a rank of a distributed run.
    with add_resume_hint("compare", sweep.path), isolate_child_processes({SLURM_STEP_VARIABLE: ""}):
        with reporter.show_progress("Comparing", len(trials)) as advance:
            train_trial = partial(run_trial, sweep, trust_code=trust_code)
            for trial in run_trials(sweep, trials, train_trial, jobs):
                reporter.log_message(f"{trial} {_describe_status(trial)}")
                advance()
        # The lock prevents a stale report of an earlier shard from replacing the last shard's.
        with FileLock(sweep.path / ".report-lock"):
            result, details = collect_results(sweep, level)
            write_report(sweep, result, details, trust_code)
    return result


def _resolve_names(paddings: str | Sequence[PaddingSpec] | Padding) -> tuple[str, ...]:
    """Return strings from which any process rebuilds `paddings`. Runs store nothing else."""
    if isinstance(paddings, str):
        return normalize_strategy_names(paddings)
    specs = [paddings] if isinstance(paddings, Padding) else paddings
    strategies = [get_strategy(spec) for spec in specs if spec != ""]
    for strategy in strategies:
        for component in list_components(strategy):
            register_plugin(type(component))
        try:
            if get_strategy(str(strategy)) != strategy:
                raise PcpError("It gives other options.")
        except PcpError as error:
            raise PcpError(
                f"The string '{strategy}' does not rebuild {strategy!r}. {error}"
            ) from error
    return tuple(map(str, strategies))


def _build_padding_arms(recipe: Recipe, names: Sequence[str]) -> dict[str, Arm]:
    if len(names) < 2:
        raise PcpError(f"--padding needs two strategies or more, as in zero,apcp; got {[*names]}.")
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise PcpError(f"The strategy '{duplicates[0]}' is named twice in --padding.")
    return {name: Arm(name, {"padding": name}, recipe) for name in names}


def _describe_status(trial: Trial) -> str:
    if trial.details_path.is_file():
        return "is done"
    return "failed" if trial.failure_path.is_file() else "is trained by another process"


def _resolve_sweep(
    name: str, overrides: Sequence[str], out: str | os.PathLike[str] | None
) -> Sweep:
    source_path = Path(name).expanduser()
    if Sweep.has_record(source_path):
        if out is not None:
            raise PcpError(f"A comparison resumes in its directory, not out={out}. Omit --out.")
        return Sweep.from_directory(source_path, overrides)
    recipe = load_recipe(name, overrides)
    path = Path("comparisons", source_path.stem) if out is None else Path(out).expanduser()
    if Sweep.has_record(path):
        stored = Sweep.from_directory(path)
        arms = {key: replace(arm, base=recipe) for key, arm in stored.arms.items()}
        return Sweep(path, recipe, arms, stored.seed_count)
    return Sweep(path, recipe, _build_padding_arms(recipe, DEFAULT_STRATEGIES), _DEFAULT_SEED_COUNT)
