"""Prepares a trained model and its task for scoring or prediction."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field
from torch import nn

from pcp_core.converter.conversion import freeze
from pcp_core.converter.examples import iterate_candidate_shapes
from pcp_core.converter.selection import unwrap_model
from pcp_core.data.settings import Source, ValueRange
from pcp_core.errors import PcpError
from pcp_core.layers.layout import to_channels_last
from pcp_core.models.cards import get_card_registry
from pcp_core.models.input_shape import UnsupportedInputError, find_input_error, infer_input_shape
from pcp_core.models.names import resolve_model_kind
from pcp_core.models.spec import ModelSpec
from pcp_core.models.timm_models import resolve_model_info
from pcp_core.recipes import schema
from pcp_core.recipes.loading import apply_override, iterate_task_errors
from pcp_core.recipes.schema import Hardware, Recipe, build_task, get_task_registry
from pcp_core.runs.hardware import DeviceContext
from pcp_core.task import Task
from pcp_core.utils.schema import Settings

PathLike = str | os.PathLike[str]


class TaskSettings(Settings):
    """The inference settings, from a recipe or else from overrides."""

    task: dict[str, Any]
    metrics: list[str] | None = Field(default=None, min_length=1)
    hardware: Hardware = Hardware()
    value_range: ValueRange | None = None
    subset: str | None = None
    split: str | None = None
    limit: int | None = Field(default=None, ge=1)
    streaming: bool | None = None
    image_column: str | None = None
    mask_column: str | None = None
    label_column: str | None = None
    target_column: str | None = None
    arguments: dict[str, Any] | None = None

    @classmethod
    def get_field_hint(cls, key: str, siblings: Mapping[str, Any]) -> Any:
        return schema.TaskChoice if key == "task" else super().get_field_hint(key, siblings)

    def get_task_class(self) -> type[Task]:
        return get_task_registry().get_item(self.task["name"])

    def get_source_options(self) -> dict[str, Any]:
        """Return the keys of a `Source` that the overrides set."""
        return self.model_dump(include=set(Source.model_fields), exclude_none=True)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        sections = recipe.model_dump(include={"task", "metrics", "hardware"})
        return cls(**sections, value_range=recipe.data.value_range)

    @classmethod
    def from_recipe_or_overrides(
        cls, recipe: Recipe | None, default_task: dict[str, Any] | None, overrides: Sequence[str]
    ) -> Self:
        """Return the settings of `recipe`, or else `default_task` with `overrides` applied."""
        if recipe:
            return cls.from_recipe(recipe)
        content = {"task": dict(default_task or {})}
        for override in overrides:
            # The keys may be spelled as in a recipe.
            apply_override(content, re.sub(r"^data\.(test\.)?", "", override), cls)
        content["task"] = schema.expand_bare_name(content.get("task", {}))
        settings = cls.validate_content(content, Path("overrides"))
        if "name" not in settings.task:
            task_names = ", ".join(get_task_registry().registrations)
            raise PcpError(f"The model's task is not known. Add task=NAME, one of {task_names}.")
        if errors := list(
            iterate_task_errors(settings.task, settings.metrics, selects_checkpoint=False)
        ):
            raise PcpError("\n".join(errors))
        return settings


def copy_or_load_model(
    model: nn.Module | PathLike,
    overrides: Sequence[str],
    recipe: Recipe | None = None,
    *,
    trust_code: bool = False,
) -> nn.Module:
    """Return a copy of a module, or load a name for the task of `recipe` or `overrides`."""
    if isinstance(model, nn.Module):
        return copy.deepcopy(unwrap_model(model))
    spec = ModelSpec(name=os.fspath(model), pretrained=True, trust_code=trust_code)
    return add_task_arguments(spec, overrides, recipe).load_model()


def add_task_arguments(
    spec: ModelSpec, overrides: Sequence[str], recipe: Recipe | None
) -> ModelSpec:
    """Return `spec` with the card arguments that task options, such as `task.scale`, change."""
    if resolve_model_kind(spec.name) != "card":
        return spec
    default_task = {"name": get_card_registry().get_item(spec.name.partition(".")[0]).task}
    settings = TaskSettings.from_recipe_or_overrides(recipe, default_task, overrides)
    task_class = settings.get_task_class()
    if task_class.target == "label":  # a trained classifier retains its classes
        return spec
    optional = {k for k, v in task_class.Options.model_fields.items() if not v.is_required()}
    required = {key: value for key, value in settings.task.items() if key not in optional}
    actual, default = (build_task(s, [], {}).model_arguments() for s in (settings.task, required))
    changed = {key: value for key, value in actual.items() if value != default.get(key)}
    return replace(spec, arguments=changed | spec.arguments)


def prepare_inference(
    model: nn.Module, settings: TaskSettings, context: DeviceContext, classes: Sequence[str] = ()
) -> tuple[nn.Module, Task]:
    """Return the frozen `model` and its task. `classes` apply if `model` stores no labels."""
    info = resolve_model_info(model)
    is_classifier = settings.get_task_class().target == "label"
    class_count = getattr(model, "num_classes", 0) if is_classifier else 0
    labels = info.labels or list(classes) or [str(index) for index in range(class_count)]
    arguments = labels, info.preprocessing or {}, settings.value_range
    task = build_task(settings.task, *arguments)
    if inferred := _infer_input_options(model, task, settings.task):
        task = build_task(settings.task | inferred, *arguments)
    # Images are float32, and `hardware.precision` decides how the model computes.
    return freeze(to_channels_last(model.float().to(context.device)).eval()), task


def _infer_input_options(model: nn.Module, task: Task, section: dict[str, Any]) -> dict[str, int]:
    """Return the `channels` and `dims` that `section` omits, if the defaults do not fit `model`."""
    names = {"channels", "dims"} & task.Options.model_fields.keys() - section.keys()
    _, channels, *size = next(iterate_candidate_shapes(model))
    if len(size) == task.dims and (
        channels == task.channels
        or "channels" not in names
        or not find_input_error(model, (1, task.channels, *size))
    ):
        return {}
    with suppress(UnsupportedInputError):
        _, channels, *size = infer_input_shape(model)
        values = {"channels": channels, "dims": len(size)}
        return {name: values[name] for name in names if len(size) > 1}
    return {}
