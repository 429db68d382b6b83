"""Builds the data, task and model that a recipe describes."""

import hashlib
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pcp_core.converter.conversion import Conversion
from pcp_core.converter.plan import Plan
from pcp_core.data.image_set import CacheBudget, ImageSet
from pcp_core.data.splits import count_classes
from pcp_core.errors import PaddingWarning, format_truncated_list
from pcp_core.models.heads import get_class_count, replace_head
from pcp_core.models.info import model_info, set_model_info
from pcp_core.models.names import SAVED_KINDS, resolve_model_kind
from pcp_core.models.seen_images import set_seen_images
from pcp_core.models.spec import ModelSpec
from pcp_core.recipes.code import check_code_trusted
from pcp_core.recipes.schema import Model, Recipe, build_task
from pcp_core.reporting.progress import Reporter
from pcp_core.runs import held_out
from pcp_core.runs.held_out import TrainingRecord
from pcp_core.task import Task


@dataclass(frozen=True)
class Experiment:
    recipe: Recipe
    task: Task
    model: nn.Module
    image_sets: dict[str, ImageSet]
    """By split name: `train`, `validation`, then the test sets."""
    checksums: dict[str, dict[str, str]]
    """Per split: `data` covers names, shapes and labels, and `pixels` the image content."""


def build_experiment(
    recipe: Recipe, reporter: Reporter, record: TrainingRecord | None = None, *, trust_code: bool
) -> Experiment:
    """Build the experiment of `recipe`, reusing the splits of `record` if there is one."""
    check_code_trusted(recipe, trust_code)
    section = recipe.task.model_dump()
    splits = held_out.open_splits(recipe, record, trust_code=trust_code)
    classes, tables = splits.list_classes(), splits.get_tables()
    torch.manual_seed(recipe.seed)
    task_arguments = build_task(section, classes, {}).model_arguments()
    model = _build_model(recipe.model, task_arguments, classes, trust_code)
    previously_seen = held_out.find_seen_images(model, recipe)
    if record is None:
        held_out.check_unseen(splits.tests, previously_seen)
    set_seen_images(model, previously_seen, held_out.hash_seen_images(splits))
    info = model_info(model)
    task = build_task(section, classes, info.preprocessing or {}, recipe.data.value_range)
    info = replace(info, preprocessing=task.preprocessing, labels=classes or None, task=section)
    set_model_info(model, info)
    budget = CacheBudget(recipe.data.cache_mb << 20)
    image_sets = {name: ImageSet(table, task, budget) for name, table in tables.items()}
    for name, images in image_sets.items():
        counts = count_classes(images.table)
        summary = format_truncated_list((f"{label} {counts[label]}" for label in classes), 20)
        reporter.log_message(f"{name}: {len(images)} images" + (f" ({summary})" if counts else ""))
    checksums: dict[str, dict[str, str]] = {"data": {}, "pixels": {}}
    with reporter.show_progress("Reading images", sum(map(len, image_sets.values()))) as advance:
        for name, images in image_sets.items():
            checksums["data"][name] = images.validate_samples(advance)
    for name, table in tables.items():
        image_hashes = b"".join(table.hash_images().values())
        checksums["pixels"][name] = hashlib.sha256(image_hashes).hexdigest()
    if recipe.padding is not None or recipe.layers:
        example = task.evaluation_pair(image_sets["validation"][0])[0][None].nan_to_num(0.0)
        plan = Plan.model_validate({"padding": recipe.padding, "layers": recipe.layers})
        for message in plan.apply_to(Conversion(model, example)):
            warnings.warn(message, PaddingWarning, stacklevel=2)
    return Experiment(recipe, task, model, image_sets, checksums)


def _build_model(
    settings: Model, task_arguments: dict[str, Any], classes: list[str], trust_code: bool
) -> nn.Module:
    kind = resolve_model_kind(settings.name, allow_bare_directory=False)
    is_saved = kind in SAVED_KINDS
    model = ModelSpec(
        name=settings.name,
        arguments=({} if is_saved or kind == "code" else task_arguments) | settings.arguments,
        pretrained=settings.pretrained,
        weights=None if settings.weights is None else Path(settings.weights),
        trust_code=trust_code,
        allow_bare_directory=False,
    ).load_model()
    if is_saved and (count := task_arguments.get("num_classes")):
        has_other_labels = classes and model_info(model).labels not in (None, classes)
        if has_other_labels or get_class_count(model) not in (None, count):
            return replace_head(model, count, classes)
    return model
