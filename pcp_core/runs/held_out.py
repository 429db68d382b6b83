"""Excludes a model's training images from its test sets."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pcp_core.data.sample_table import OpenOptions, SampleTable, open_table
from pcp_core.data.settings import Data
from pcp_core.data.splits import SplitNames, Splits, draw_splits, restore_splits
from pcp_core.errors import PcpError, format_truncated_list
from pcp_core.models import registry
from pcp_core.models.seen_images import SeenImages, get_saved_directory, get_seen_images
from pcp_core.recipes.loading import list_missing_paths
from pcp_core.recipes.schema import Recipe, get_task_registry
from pcp_core.runs.run_directory import RunDirectory


@dataclass(frozen=True)
class TrainingRecord:
    """What a run, or a registry entry created from one, stores about its data."""

    origin: str
    recipe: dict[str, Any]
    splits: SplitNames

    @property
    def data_settings(self) -> Data:
        return Data.validate_content(self.recipe["data"], Path(self.origin))

    @classmethod
    def from_run(cls, run: RunDirectory) -> "TrainingRecord":
        return cls(str(run.path), run.read_recipe(), run.read_splits())

    @classmethod
    def from_model(cls, model: nn.Module) -> "TrainingRecord | None":
        """Return the record of the run or registry entry that `model` was loaded from."""
        if (directory := get_saved_directory(model)) is None:
            return None
        if run := RunDirectory.from_model_path(directory):
            return cls.from_run(run)
        if not (directory / registry.ENTRY_FILE).is_file():
            return None
        if (entry := registry.read_entry(directory)).recipe is None:
            return None
        recipe = registry.read_local_recipe(directory) or entry.recipe
        if (path := directory / registry.SPLITS_FILE).is_file():
            return cls(entry.versioned_name, recipe, json.loads(path.read_bytes()))
        key = "test" if entry.recipe["data"]["test"] else "validation"
        splits = {key: entry.test_images} if entry.test_images else {}
        return cls(entry.versioned_name, recipe, splits)

    def has_split_of(self, data: Data) -> bool:
        """Return whether `data` specifies the stored split, possibly under another root."""
        ignored = {"root", "cache_mb", "value_range"}
        return self.data_settings.model_dump(exclude=ignored) == data.model_dump(exclude=ignored)


def resolve_data_needs(section: dict[str, Any], trust_code: bool) -> tuple[str | None, OpenOptions]:
    """Return the annotation that the task `section` needs, and how to open its sources."""
    task_class = get_task_registry().get_item(section["name"])
    values = {key: value for key, value in section.items() if key != "name"}
    options = task_class.Options.validate_content(values, Path("task"))
    target = "target" if task_class.needs_pairs(options) else task_class.target
    return target, OpenOptions(getattr(options, "scale", None), trust_code)


def open_splits(
    recipe: Recipe, record: TrainingRecord | None = None, *, trust_code: bool = False
) -> Splits:
    """Return the splits of `record` if the recipe describes them, and otherwise draw them."""
    if missing := list_missing_paths(recipe):
        raise PcpError("\n".join(missing))
    target, options = resolve_data_needs(recipe.task.model_dump(), trust_code)
    if record and record.splits and record.has_split_of(recipe.data):
        return restore_splits(recipe.data, target, record.splits, record.origin, options)
    has_test_sources = isinstance(recipe.data.test, dict)
    if record and not record.splits and target == "label" and not has_test_sources:
        raise PcpError(
            f"{record.origin} does not record its test images. Evaluate its original run, "
            "or pass a directory as data."
        )
    return draw_splits(recipe.data, target, options)


def hash_seen_images(splits: Splits) -> SeenImages:
    tables = {"train": splits.train, "validation": splits.validation}
    return {role: set(table.hash_images().values()) for role, table in tables.items()}


def find_seen_images(model: nn.Module, recipe: Recipe) -> SeenImages:
    """Return the image hashes stored in `model`, or else hash the files in its record."""
    if (seen := get_seen_images(model)) or not (record := TrainingRecord.from_model(model)):
        return seen
    # The record came with the model, so a callable in it is never run.
    target, options = resolve_data_needs(record.recipe["task"], trust_code=False)
    # Fall back to the recipe's data if the recorded directory has moved.
    for data in (record.data_settings, recipe.data) if record.splits else ():
        with suppress(PcpError):
            arguments = data.get_sources()["train"], target, data.classes, data.split_seed, options
            table = open_table(*arguments, check_layout=False)
            return _hash_stored_names(table, record)
    return {}


def _hash_stored_names(table: SampleTable, record: TrainingRecord) -> SeenImages:
    drawn_keys = record.data_settings.get_drawn_amounts().keys()
    names = {key: set(record.splits.get(key, ())) for key in drawn_keys}
    # A registry entry may list only its test images.
    remaining_names = set(table.get_names(table.rows)).difference(*names.values())
    names["train"] = set(record.splits.get("train", remaining_names))
    names.pop("test", None)
    rows = {key: [i for i, name in enumerate(table.names) if name in names[key]] for key in names}
    return {key: set(table.reader.hash_images(rows[key]).values()) for key in rows}


def check_unseen(tables: dict[str, SampleTable], seen: SeenImages) -> None:
    """Raise if `tables` contain images that trained the model or selected its checkpoint."""
    for name, table in tables.items():
        for role, hashes in seen.items():
            if (name, role) != ("validation", "validation") and (rows := table.find_images(hashes)):
                raise PcpError(
                    f"{len(rows)} of the {len(table.rows)} images in the set '{name}' were in the "
                    f"model's {role} set, so its scores would be too high: "
                    f"{format_truncated_list(table.get_names(rows))}. Restore the data and split "
                    "that the model was trained with, or use other images."
                )
