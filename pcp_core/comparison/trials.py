"""Runs one trial, and computes what the report shows of it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.comparison.arms import Arm
from pcp_core.comparison.fingerprints import create_code_error, hash_named_code, list_changed_code
from pcp_core.comparison.result import Scores
from pcp_core.comparison.sweep import Sweep, Trial
from pcp_core.data.image_set import CacheBudget, ImageSet
from pcp_core.inference.preparation import TaskSettings, prepare_inference
from pcp_core.inference.scoring import predict_batch, score_sets
from pcp_core.models.spec import ModelSpec
from pcp_core.models.store import load
from pcp_core.reporting.progress import Reporter
from pcp_core.runs.hardware import DeviceContext
from pcp_core.runs.held_out import TrainingRecord, open_splits
from pcp_core.runs.run_directory import write_state
from pcp_core.task import Task, Variant
from pcp_core.training.run import run_recipe

_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class Details:
    scores: Scores
    error_map: Tensor | None
    mapped_images: int
    pictures: list[dict[str, Tensor]]
    input_shape: list[int]


def run_trial(sweep: Sweep, trial: Trial, *, trust_code: bool) -> None:
    arm, provenance = sweep.arms[trial.arm], sweep.provenances[trial.arm]
    # Each run imports a file again, which may have been edited since the comparison started.
    actual_code = hash_named_code(arm.recipe, provenance.architecture)
    if changes := list_changed_code(provenance.code, actual_code):
        raise create_code_error(arm.name, changes)
    recipe = arm.recipe.model_copy(update={"seed": trial.seed})
    flags = {"resume": True, "trust_code": trust_code, "progress": False}
    result = run_recipe(recipe, "", trial.path, split_source=sweep.find_split_source(arm), **flags)
    model = load(trial.run_directory.model_path, trust_code=trust_code)
    context, model, image_sets = _prepare_scoring(sweep, arm, model, {}, trust_code)
    scores = {name: result.scores[name] for name in image_sets}
    images = next(iter(image_sets.values()))
    for variant in images.task.variants():
        if variant.model is None:
            for name, set_scores in _score_variant(sweep, arm, model, variant, trust_code).items():
                scores[f"{name}, {variant.name}"] = set_scores
    indices = range(0, len(images), max(len(images) // _SAMPLE_COUNT, 1))[:_SAMPLE_COUNT]
    samples = [[t[0] for t in predict_batch(context, model, images, [index])] for index in indices]
    panels = [{k: v.clone() for k, v in images.task.pictures(*s).items()} for s in samples]
    input_shape = [1, *samples[0][0].shape]
    details = Details(scores, *_compute_error_map(context, model, images), panels, input_shape)
    write_state(trial.details_path, vars(details))


def score_references(sweep: Sweep, arm: Arm, task: Task, trust_code: bool) -> dict[str, Scores]:
    """Return the scores of each variant of `task` that names a reference model."""
    scores = {}
    for variant in task.variants():
        if variant.model is not None:
            spec = ModelSpec(name=variant.model, arguments=task.model_arguments(), pretrained=True)
            scores[variant.name] = _score_variant(
                sweep, arm, spec.load_model(), variant, trust_code
            )
    return scores


def _score_variant(
    sweep: Sweep, arm: Arm, model: nn.Module, variant: Variant, trust_code: bool
) -> Scores:
    context, model, image_sets = _prepare_scoring(sweep, arm, model, variant.options, trust_code)
    allowed = variant.metrics
    metrics = [name for name in sweep.recipe.metrics or [] if allowed is None or name in allowed]
    return score_sets(context, model, image_sets, metrics, Reporter(False)) if metrics else {}


def _prepare_scoring(
    sweep: Sweep, arm: Arm, model: nn.Module, task_options: dict[str, Any], trust_code: bool
) -> tuple[DeviceContext, nn.Module, dict[str, ImageSet]]:
    recipe, first_run = arm.recipe, sweep.find_split_source(arm)
    record = TrainingRecord.from_run(first_run) if first_run else None
    splits = open_splits(recipe, record, trust_code=trust_code)
    context = DeviceContext.from_hardware(recipe.hardware)
    settings = TaskSettings.from_recipe(recipe)
    settings.task |= task_options
    model, task = prepare_inference(model, settings, context, splits.list_classes())
    budget, tables = CacheBudget(recipe.data.cache_mb << 20), splits.get_held_out_tables()
    return context, model, {name: ImageSet(table, task, budget) for name, table in tables.items()}


def _compute_error_map(
    context: DeviceContext, model: nn.Module, images: ImageSet
) -> tuple[Tensor | None, int]:
    """Return the mean error map over the images of the most common shape, and their count."""
    task = images.task
    if type(task).error_map is Task.error_map:
        return None, 0
    shapes = [task.evaluation_pair(images[index])[1].shape for index in range(len(images))]
    ((most_common_shape, image_count),) = Counter(shapes).most_common(1)
    total = torch.zeros(())
    for index, shape in enumerate(shapes):
        if shape == most_common_shape:
            _, target, output = predict_batch(context, model, images, [index])
            total = total + task.error_map(output[0], target[0])
    return total / image_count, image_count
