"""`evaluate`: scores of any model on any data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pcp_core.data.cards import ROOT_REMEDY, describe_missing_sources
from pcp_core.data.image_set import CacheBudget, ImageSet
from pcp_core.data.sample_table import SampleTable, open_table
from pcp_core.data.settings import Source
from pcp_core.errors import PcpError
from pcp_core.inference import preparation
from pcp_core.inference.preparation import TaskSettings
from pcp_core.inference.scoring import score_sets
from pcp_core.models.seen_images import get_saved_directory, get_seen_images
from pcp_core.models.timm_models import resolve_model_info
from pcp_core.recipes.loading import load_recipe, resolve_recipe
from pcp_core.recipes.schema import Recipe
from pcp_core.reporting.progress import Reporter
from pcp_core.runs import held_out
from pcp_core.runs.hardware import DeviceContext
from pcp_core.runs.held_out import TrainingRecord


def evaluate(
    model: nn.Module | str | os.PathLike[str],
    data: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    overrides: Sequence[str] = (),
    *,
    masks: str | os.PathLike[str] | None = None,
    targets: str | os.PathLike[str] | None = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    progress: bool = True,
) -> dict[str, dict[str, Any]]:
    """Score a model, and return the scores of each data set. The model is not modified.

    Args:
        model: A model, or its name as for `create_model`.
        data: Directories, `module:callable` references, or parquet files and `hf:` names, of
            which the test split is scored. By default the recipe's test sets, which are rejected
            if they contain training images.
        overrides: Such as `["task.scale=3", "metrics=[psnr]", "split=validation"]`.
        masks: The mask directory, if `data` is one image directory.
        targets: The directory of clean images, if `data` is one directory of degraded ones.
        recipe: Provides the task, metrics and test sets. By default, that of the model's run.
        trust_code: Let the model and the data be Python code that a file names.
        progress: Show progress on standard error.

    Examples:
        >>> scores = pcp.evaluate("bicubic", recipe="quickstart", progress=False)
        >>> sorted(scores["test"])
        ['psnr', 'ssim']
    """
    paths = [os.fspath(p) for p in ([data] if isinstance(data, str | os.PathLike) else data)]
    arguments = {"masks": masks, "targets": targets}
    directories = {key: os.fspath(path) for key, path in arguments.items() if path is not None}
    for key, path in directories.items():
        if len(paths) != 1:
            raise PcpError(f"{key}={path} requires exactly one image directory, but data={paths}.")
    if isinstance(recipe, str | os.PathLike):
        recipe = load_recipe(os.fspath(recipe), overrides)
    model = preparation.copy_or_load_model(model, overrides, recipe, trust_code=trust_code)
    record = None if paths else TrainingRecord.from_model(model)
    if recipe is None and record is not None:
        # The recipe's original model source and training devices may no longer exist.
        content = {**record.recipe, "model": str(get_saved_directory(model)), "hardware": {}}
        recipe = resolve_recipe(content, record.origin, Path.cwd(), overrides)
    stored_task = resolve_model_info(model).task
    settings = TaskSettings.from_recipe_or_overrides(recipe, stored_task, overrides)
    context = DeviceContext.from_hardware(settings.hardware)
    reporter = Reporter(progress and context.rank == 0)
    classes: list[str] = []
    if paths:
        tables = _open_tables(paths, directories, settings, reporter, trust_code)
        # Explicit `data` may be the training set on purpose, so an overlap is only logged.
        train_hashes = get_seen_images(model).get("train", set())
        for name, table in tables.items():
            if rows := table.find_images(train_hashes):
                overlap = f"{len(rows)} of {len(table.rows)} images"
                reporter.log_message(f"{name}: the model was trained on {overlap}.")
    elif recipe is not None:
        tables, classes = _open_test_sets(model, recipe, record, trust_code)
    else:
        raise PcpError("Name the data to score on (data=), or pass a recipe (recipe=).")
    model, task = preparation.prepare_inference(model, settings, context, classes)
    image_sets = {name: ImageSet(table, task, CacheBudget(0)) for name, table in tables.items()}
    return score_sets(context, model, image_sets, settings.metrics or list(task.metrics), reporter)


def _open_test_sets(
    model: nn.Module, recipe: Recipe, record: TrainingRecord | None, trust_code: bool
) -> tuple[dict[str, SampleTable], list[str]]:
    """Return the recipe's held-out sets by name, and its training classes."""
    data, seen = recipe.data, held_out.find_seen_images(model, recipe)
    if seen and data.test and isinstance(data.test, dict):
        # The model stores its training hashes and classes, so the train source is not opened.
        sources = {name: data.get_sources()[f"test.{name}"] for name in data.test}
        by_key = {f"data.test.{name}": source for name, source in sources.items()}
        _check_paths_exist(by_key, Path(data.root), ROOT_REMEDY)
        target, options = held_out.resolve_data_needs(recipe.task.model_dump(), trust_code)
        tables = {
            name: open_table(source, target, data.classes, data.split_seed, options)
            for name, source in sources.items()
        }
        classes = []
    else:
        splits = held_out.open_splits(recipe, record, trust_code=trust_code)
        tables, classes = splits.get_held_out_tables(), splits.list_classes()
    held_out.check_unseen(tables, seen)
    return tables, classes


def _check_paths_exist(sources: dict[str, Source], root: Path, remedy: str) -> None:
    if messages := describe_missing_sources(sources, root, remedy):
        raise PcpError("\n".join(messages))


def _open_tables(
    paths: list[str],
    directories: dict[str, str],
    settings: TaskSettings,
    reporter: Reporter,
    trust_code: bool,
) -> dict[str, SampleTable]:
    """Return the table of each of `paths` by name, and log each split that is auto-selected."""
    stems = [Path(path).name for path in paths]
    names = stems if len(set(stems)) == len(stems) and all(stems) else paths
    options, sources, tables = settings.get_source_options() | directories, {}, {}
    for name, path in zip(names, paths, strict=True):
        source = Source.validate_content({**options, "path": path}, Path("overrides"))
        sources[name] = source.resolve_paths(Path.cwd())
    _check_paths_exist(sources, Path.cwd(), "")
    target, open_options = held_out.resolve_data_needs(settings.task, trust_code)
    for (name, source), path in zip(sources.items(), paths, strict=True):
        has_splits = not (source.is_image_directory or source.is_code or source.is_generated)
        if not has_splits and "split" in options:
            raise PcpError(f"split={source.split} is for Hub and parquet data, and {path} is not.")
        if has_splits and "split" not in options:
            from pcp_core.data.hub import choose_test_split  # `datasets` takes a second to import

            source.split = choose_test_split(source)
            reporter.log_message(f"{name}: scoring the split '{source.split}'.")
        tables[name] = open_table(source, target, None, 0, open_options)
    return tables
