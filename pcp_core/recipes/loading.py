"""Reads a recipe, applies overrides, and reports all errors without building the model."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pcp_core.data.cards import ROOT_REMEDY, describe_missing_sources
from pcp_core.errors import PcpError, format_suggestion
from pcp_core.models import code_models, names
from pcp_core.plugins.registry import PluginRegistry, get_plugin_manager
from pcp_core.plugins.strategy_parser import get_strategy
from pcp_core.recipes.code import BUILT_IN_LOGGERS
from pcp_core.recipes.schema import Recipe, expand_bare_name, get_task_registry
from pcp_core.utils.serialization import parse_yaml, read_yaml
from pcp_core.utils.yaml_types import get_child_hint, is_nullable, is_string_hint

# In these sections a bare string is shorthand for `name`; in all others, for `path`.
_NAMED_SECTIONS = ("task", "model", "padding", "loss", "transform")
_ALTERNATIVE_KEYS = {"schedule.steps": "epochs", "schedule.epochs": "steps"}
_YEARS = range(1900, 2100)
_QUOTED_OR_MAPPING = r"""'.*'|".*"|\{.*:.*\}"""


def get_recipe_registry() -> PluginRegistry[Path]:
    return get_plugin_manager().get_registry("pcp_recipes", lambda p: (Path(p).stem, Path(p)))


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Load a file, or a built-in recipe with paths relative to the working directory."""
    path = Path(name).expanduser()
    if path.is_file():
        return resolve_recipe(read_yaml(path, Recipe), str(path), path.parent, overrides)
    if path.suffix or len(path.parts) > 1:
        raise PcpError(f"The recipe {path} does not exist.")
    content = read_yaml(get_recipe_registry().get_item(name), Recipe)
    return resolve_recipe(content, name, Path.cwd(), overrides)


def resolve_recipe(content: Any, origin: str, base: Path, overrides: Sequence[str]) -> Recipe:
    """Return the validated recipe, with all defaults applied and all paths absolute."""
    if not isinstance(content, dict):
        raise PcpError(f"{origin} must hold keys such as task, model and data.")
    content = copy.deepcopy(content)
    _make_paths_absolute(content, base)
    for override in overrides:
        apply_override(content, override, Recipe)
    _make_paths_absolute(content, Path.cwd())
    errors = list(_resolve_numeric_splits(content))
    try:
        recipe = Recipe.model_validate(content)
    except ValidationError as error:
        errors += Recipe.format_errors(error)
    errors += _iterate_semantic_errors(content)
    if errors:
        raise PcpError("\n".join(f"{origin}: {message}" for message in errors))
    task = get_task_registry().get_item(recipe.task.name)
    options = task.Options.model_validate(recipe.task.model_extra).model_dump(mode="json")
    recipe.task = type(recipe.task)(name=task.name, **options)
    recipe.metrics = recipe.metrics or list(task.metrics)
    return recipe


def list_changed_sections(previous: Recipe, current: Recipe) -> list[str]:
    """Return the sections that differ, ignoring the keys that do not define the experiment."""
    keys: Any = dict.fromkeys(["hardware", "compile", "loggers"], True)
    keys |= {"data": {"root", "cache_mb"}, "schedule": {"checkpoint_seconds"}}
    old, new = previous.model_dump(exclude=keys), current.model_dump(exclude=keys)
    # The default is all of a task's metrics, to which a later release may append.
    if new["metrics"] == list(get_task_registry().get_item(current.task.name).metrics):
        new["metrics"] = new["metrics"][: len(old["metrics"])]
    return [key for key in new if new[key] != old[key]]


def apply_override(content: dict[str, Any], override: str, hint: Any) -> None:
    """Set one `key=value` in `content`, with the value typed as the schema `hint` expects."""
    key, separator, text = override.partition("=")
    if not separator or not key:
        raise PcpError(f"Invalid override '{override}'; expected key=value, such as seed=1.")
    # Layer patterns contain dots.
    prefix = re.match(r"(optimizer\.)?layers\.", key)
    *parents, last = key.split(".", prefix[0].count(".") if prefix else -1)
    for part in parents:
        hint = get_child_hint(hint, part, content)
        if isinstance(value := content.get(part), str):
            content[part] = {"name" if part in _NAMED_SECTIONS else "path": value}
        elif not isinstance(value, dict):
            content[part] = {}
        content = content[part]
    hint = get_child_hint(hint, last, content)
    if text in ("", "null") and not is_nullable(hint):
        content.pop(last, None)
    elif (
        is_string_hint(hint)
        and text not in ("", "null")
        and not re.fullmatch(_QUOTED_OR_MAPPING, text)
    ):
        content[last] = text  # YAML would truncate `scans #2` and parse `[v2]` as a list
    else:
        content[last] = parse_yaml(text, f"The value of {key}", hint)
    if key in _ALTERNATIVE_KEYS and content[last] is not None:
        content.pop(_ALTERNATIVE_KEYS[key], None)


def _resolve_numeric_splits(content: dict[str, Any]) -> Iterator[str]:
    """Parse `2024` as a count and `"2024"` as a directory if it exists. Yield the conflicts."""
    data = content.get("data")
    if not isinstance(data, dict) or not isinstance(data.get("root"), str):
        return
    for key in ("validation", "test"):
        value = data.get(key)
        is_directory = isinstance(value, str | int) and Path(data["root"], str(value)).is_dir()
        if isinstance(value, str) and not is_directory and re.fullmatch(r"\d*\.?\d+", value):
            data[key] = int(value) if value.isdecimal() else float(value)
        # Small numbers name class directories too. A stored recipe, which has `format`, writes
        # every source as a mapping.
        elif is_directory and type(value) is int and value in _YEARS and "format" not in content:
            yield (
                f"data.{key}: {value} is both an image count and a directory. Write "
                f"{{path: {value}}} for the directory, or a fraction such as 0.1."
            )


def _expand_code_sections(content: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the key and mapping of the loss, the transform and each logger, expanded in place."""
    slots: list[tuple[str, Any, Any]] = [("loss", content, "loss")]
    if isinstance(augment := content.get("augment"), dict):
        slots.append(("augment.transform", augment, "transform"))
    if isinstance(loggers := content.get("loggers"), list):
        slots += [("loggers", loggers, index) for index in range(len(loggers))]
    for key, parent, index in slots:
        section = expand_bare_name(parent[index] if key == "loggers" else parent.get(index))
        if isinstance(section, dict) and isinstance(section.get("name"), str):
            parent[index] = section
            yield key, section


def _make_paths_absolute(content: dict[str, Any], base: Path) -> None:
    def resolve_path(path: str | Path) -> str:
        return str((base / Path(path).expanduser()).resolve())

    data = content.get("data")
    if isinstance(data, dict) and isinstance(data.setdefault("root", "."), str):
        data["root"] = resolve_path(data["root"])
    for _, section in _expand_code_sections(content):
        if code_models.is_code_name(section["name"]):
            section["name"] = names.make_name_absolute(section["name"], base)
    model = expand_bare_name(content.get("model"))
    if not (isinstance(model, dict) and isinstance(model.get("name"), str)):
        return
    content["model"] = model
    model["name"] = names.make_name_absolute(model["name"], base)
    if isinstance(model.get("weights"), str):
        model["weights"] = resolve_path(model["weights"])


def _iterate_semantic_errors(content: dict[str, Any]) -> Iterator[str]:
    """Yield the errors that the schema cannot detect, such as names that no plugin defines."""
    checks: list[tuple[str, Callable[[Any], object], Any]] = []
    model, layers, data = content.get("model"), content.get("layers"), content.get("data")
    task = expand_bare_name(content.get("task"))
    if isinstance(model, dict) and isinstance(model.get("name"), str):
        resolve_kind = partial(names.resolve_model_kind, allow_bare_directory=False)
        checks.append(("model.name", resolve_kind, model["name"]))
    if content.get("padding") is not None:
        checks.append(("padding", get_strategy, content["padding"]))
    if isinstance(layers, dict):
        checks += [(f"layers.{pattern}", get_strategy, spec) for pattern, spec in layers.items()]
    if isinstance(task, dict) and isinstance(task.get("name"), str):
        checks.append(("task.name", get_task_registry().get_item, task["name"]))
        if len(get_task_registry().registrations.get(task["name"], ())) == 1:
            yield from iterate_task_errors(task, content.get("metrics"), selects_checkpoint=True)
    for key, check, value in checks:
        try:
            check(value)
        except PcpError as error:
            yield f"{key}: {error}"
    for key, section in _expand_code_sections(content):
        choices = BUILT_IN_LOGGERS if key == "loggers" else ()
        if (name := section["name"]) not in choices and not code_models.is_code_name(name):
            expected = ", ".join([*choices, "module:callable or file.py:callable"])
            hint = " Choose a built-in loss with task.loss." if key == "loss" else ""
            yield f"{key}: expected {expected}, got {name!r}.{hint}"
    schedule = content.get("schedule")
    if isinstance(schedule, dict) and [*map(schedule.get, ("steps", "epochs"))].count(None) != 1:
        yield "schedule: expected either steps or epochs."
    if isinstance(data, dict):
        if data.get("validation") == 0:
            yield "data.validation: expected at least 1 image to select the best checkpoint, got 0."
        if isinstance(data.get("test"), dict) and {"train", "validation"} & set(data["test"]):
            yield "data.test: the names 'train' and 'validation' are reserved."


def iterate_task_errors(
    section: dict[str, Any], metrics: Any, selects_checkpoint: bool
) -> Iterable[str]:
    task = get_task_registry().get_item(section["name"])
    try:
        task.Options.model_validate({k: v for k, v in section.items() if k != "name"})
    except ValidationError as error:
        yield from task.Options.format_errors(error, ["task"])
    for index, name in enumerate(map(str, metrics) if isinstance(metrics, list) else ()):
        if name not in task.metrics:
            hint = f"{format_suggestion(name, task.metrics)} Available: {', '.join(task.metrics)}."
            yield f"metrics: unknown metric '{name}'.{hint}"
        elif selects_checkpoint and index == 0 and task.metrics[name] is None:
            yield f"metrics: '{name}' cannot be first, since it cannot select the best checkpoint."


def list_missing_paths(recipe: Recipe) -> list[str]:
    sources = {f"data.{key}": source for key, source in recipe.data.get_sources().items()}
    return describe_missing_sources(sources, Path(recipe.data.root), ROOT_REMEDY)
