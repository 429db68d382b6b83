"""`run`: trains a recipe and writes its run directory."""

import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from pcp_core.converter.conversion import freeze
from pcp_core.errors import PcpError, format_error
from pcp_core.inference.scoring import predict_batch, score_sets
from pcp_core.recipes import loading
from pcp_core.recipes.schema import Recipe
from pcp_core.reporting.figures import draw_sample_grid, write_figure
from pcp_core.reporting.progress import Reporter, add_resume_hint
from pcp_core.runs.experiment import Experiment, build_experiment
from pcp_core.runs.hardware import launch_fabric
from pcp_core.runs.held_out import TrainingRecord
from pcp_core.runs.run_directory import RunDirectory, check_unused, list_comparable_checksums
from pcp_core.training.batches import Batches
from pcp_core.training.optimization import LayerRates
from pcp_core.training.trainer import Trainer
from pcp_core.training.user_code import build_loss
from pcp_core.utils.extras import import_extra


@dataclass(frozen=True)
class RunResult:
    """A finished run.

    Attributes:
        folder: The run directory. `create_model` and the commands accept it as a model.
        best_step: The step with the best validation score, whose weights were saved.
        scores: Those weights' scores on the validation images and on each test set.
        seconds: Time spent in training `steps`, and the part of it spent waiting for `data`.
    """

    folder: Path
    best_step: int
    scores: dict[str, dict[str, Any]]
    seconds: dict[str, float]


def run(
    recipe: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    trust_code: bool = False,
    progress: bool = True,
) -> RunResult:
    """Train the model of `recipe`, and score the best checkpoint on the test sets.

    Args:
        recipe: A YAML file, a built-in recipe's name, or the directory of a run to resume.
        overrides: Such as `["padding=spcp", "optimizer.lr=1e-3"]`.
        out: A new directory for the run. By default one is created under `runs`.
        resume: If `out` contains a run of the same recipe, resume it.
        trust_code: Let the recipe name Python code, such as a model's or a loss's.
        progress: Show progress on standard error.

    Examples:
        >>> pcp.run("quickstart", ["schedule.steps=1"], out="run", progress=False).best_step
        1
    """
    name, out = os.fspath(recipe), None if out is None else Path(out).expanduser()
    existing = RunDirectory(Path(name).expanduser())
    if existing.has_record and name not in loading.get_recipe_registry().registrations:
        name = str(existing.recipe_path)
        if out is not None:
            raise PcpError(f"A run resumes in its directory, not out={out}. To repeat, run {name}.")
        out, resume = existing.path, True
    elif resume and out is None:
        raise PcpError("--resume requires --out, the run directory.")
    settings, stem = loading.load_recipe(name, overrides), Path(name).stem
    return run_recipe(settings, stem, out, resume=resume, trust_code=trust_code, progress=progress)


def run_recipe(
    recipe: Recipe,
    name: str,
    out: Path | None,
    *,
    resume: bool,
    trust_code: bool,
    progress: bool,
    split_source: RunDirectory | None = None,
) -> RunResult:
    """Start or resume a run. A new run reuses the splits of `split_source`, if there is one."""
    fabric, schedule = launch_fabric(recipe.hardware), recipe.schedule
    if schedule.batch_size % (fabric.world_size * schedule.micro_batches):
        raise PcpError(
            f"schedule.batch_size={schedule.batch_size} must be a multiple of {fabric.world_size} "
            f"processes times schedule.micro_batches={schedule.micro_batches}."
        )
    reporter = Reporter(progress and fabric.is_global_zero)
    resumed = RunDirectory(out) if out and resume and RunDirectory(out).has_record else None
    if resumed:
        _check_same_recipe(resumed, recipe)
        if results := resumed.read_results():
            return RunResult(resumed.path, **results)
    elif out is not None:
        check_unused(out)
    with torch.random.fork_rng([]):
        split_source = resumed or split_source
        record = TrainingRecord.from_run(split_source) if split_source else None
        experiment = build_experiment(recipe, reporter, record, trust_code=trust_code)
        if split_source:
            _check_same_data(split_source, experiment)
        _check_model_compatibility(experiment)
        fabric.barrier()
        directory = resumed or _create_directory(fabric, experiment, out, name)
        reporter.log_message(f"Run directory: {directory.path}")
        lock = directory.acquire_lock() if fabric.is_global_zero else nullcontext()
        with lock, add_resume_hint("run", directory.path):
            return _train_and_test(fabric, experiment, directory, reporter)


def _check_same_recipe(directory: RunDirectory, recipe: Recipe) -> None:
    path, origin = directory.path, str(directory.recipe_path)
    stored = loading.resolve_recipe(directory.read_recipe(), origin, path, ())
    if changed := " and ".join(loading.list_changed_sections(stored, recipe)):
        raise PcpError(f"{path} was started with another {changed}. Start a new run.")


def _check_same_data(source: RunDirectory, experiment: Experiment) -> None:
    expected, actual = source.read_record(), experiment.checksums
    for kind in list_comparable_checksums([expected, actual], experiment.task.target):
        for name, checksum in expected[kind].items():
            if actual[kind].get(name) != checksum:
                raise PcpError(f"The {name} images are not those that {source.path} started with.")


def _check_model_compatibility(experiment: Experiment) -> None:
    """Compute one loss, so that an unusable setting fails before the directory is created."""
    LayerRates(experiment.model, experiment.recipe.optimizer)
    (batches := Batches(experiment)).check_transform()
    x, target = batches.sample_pair(0)
    try:
        with torch.no_grad():
            output = experiment.task.run_model(experiment.model.eval(), x[None])
            experiment.task.loss(output, target[None])
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
        raise PcpError(
            f"model={experiment.recipe.model.name!r} does not suit the task's input shape "
            f"{list(x.shape)} and target shape {list(target.shape)} ({format_error(error)})."
        ) from error
    build_loss(experiment, x.device)(output, target[None])
    if any(logger.name == "tensorboard" for logger in experiment.recipe.loggers):
        import_extra("tensorboard", "loggers=tensorboard")


def _create_directory(
    fabric: Fabric, experiment: Experiment, out: Path | None, name: str
) -> RunDirectory:
    path = None
    if fabric.is_global_zero:
        tables = {key: images.table for key, images in experiment.image_sets.items()}
        splits = {key: table.get_names(table.rows) for key, table in tables.items()}
        recipe = experiment.recipe.model_dump(mode="json")
        path = RunDirectory.create_new(out, name, recipe, splits, experiment.checksums).path
    return RunDirectory(Path(fabric.broadcast(str(path))))


def _train_and_test(
    fabric: Fabric, experiment: Experiment, directory: RunDirectory, reporter: Reporter
) -> RunResult:
    if fabric.is_global_zero:
        pairs = map(Batches(experiment).sample_pair, range(12))
        samples = [experiment.task.pictures(x, target, None) for x, target in pairs]
        draw_sample_grid(directory.path / "samples.png", samples)
    trainer = Trainer(fabric, experiment, directory, reporter)
    trainer.run_training()
    torch.manual_seed(experiment.recipe.seed)  # for a stochastic strategy, after any resumption
    image_sets = {name: images for name, images in experiment.image_sets.items() if name != "train"}
    metrics, state = experiment.recipe.metrics or [], trainer.state
    scores = score_sets(trainer.context, freeze(experiment.model), image_sets, metrics, reporter)
    seconds = {"steps": state.step_seconds, "data": state.data_seconds}
    results: dict[str, Any] = {"best_step": state.best_step, "scores": scores, "seconds": seconds}
    if fabric.is_global_zero:
        _draw_results(trainer, scores)
        directory.write_results(results)
    fabric.barrier()
    return RunResult(directory.path, **results)


def _draw_results(trainer: Trainer, scores: dict[str, Any]) -> None:
    _, validation_set, *test_sets = trainer.experiment.image_sets.values()
    images, path = test_sets[0] if test_sets else validation_set, trainer.directory.path
    samples: list[dict[str, torch.Tensor]] = []
    for index in range(0, len(images), max(len(images) // 12, 1)):
        if sum(map(len, samples)) < 12:
            batch = predict_batch(trainer.context, trainer.model, images, [index])
            samples.append(images.task.pictures(*(tensor[0] for tensor in batch)))
    draw_sample_grid(path / "predictions.png", samples)
    for name, set_scores in scores.items():
        file_name = "chart-" + re.sub(r"\W+", "-", name) + ".png"
        with write_figure(path / file_name, (11, 5)) as figure:
            images.task.chart(set_scores, figure)
