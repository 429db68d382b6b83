"""Identifies the code that an arm runs: its strategies, task, model and other callables."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pcp_core.comparison.source_hashes import hash_class, hash_reference, hash_text
from pcp_core.comparison.sweep import Fingerprints
from pcp_core.data.code_datasets import get_generator_registry
from pcp_core.data.settings import GENERATED_PREFIX
from pcp_core.errors import PcpError
from pcp_core.models.cards import get_card_registry
from pcp_core.models.code_models import is_code_name
from pcp_core.models.requirements import OWN_PACKAGE, find_version
from pcp_core.plugins.registry import PluginRegistry, get_strategy_registry
from pcp_core.recipes.schema import Recipe, get_task_registry

_VERSION_KEY = "version"


def compute_fingerprints(
    recipe: Recipe, strategies: Sequence[str], architecture: Sequence[str]
) -> Fingerprints:
    """Return the fingerprints of all code but pcp's own. The arguments are a `Provenance`'s."""
    plugins: list[tuple[PluginRegistry[Any], str]] = [(get_task_registry(), recipe.task.name)]
    plugins += [(get_strategy_registry(), name) for name in strategies]
    for source in recipe.data.get_sources().values():
        if source.is_generated:
            plugins.append((get_generator_registry(), source.path.removeprefix(GENERATED_PREFIX)))
    if architecture and architecture[0] == "card":
        plugins.append((get_card_registry(), architecture[1]))
    fingerprints = hash_named_code(recipe, architecture)
    for registry, name in plugins:
        item, package = registry.get_item(name), registry.registrations[name][0][1]
        if package == OWN_PACKAGE:
            continue
        if isinstance(item, type):
            hashes = hash_class(item)
        else:
            hashes = hash_reference(item.builder, [])
            hashes["its card"] = hash_text(json.dumps([item.builder, item.arguments], default=str))
        if version := find_version(package):  # `register_plugin` needs no distribution
            hashes[_VERSION_KEY] = f"{package} {version}"
        fingerprints[f"{registry.noun} '{name}'"] = hashes
    return fingerprints


def hash_named_code(recipe: Recipe, architecture: Sequence[str]) -> Fingerprints:
    """Return the fingerprint of each `module:callable` and `file.py:callable`, by recipe key."""
    content = recipe.model_dump(exclude={"description", "padding", "layers", "loggers"})
    # A library's model, such as `smp:Unet`, looks like a callable, and a saved model may name one.
    content["model"]["name"] = architecture[1] if architecture[:1] == ["code"] else None
    directories = [Path.cwd(), Path(recipe.data.root)]
    return {
        key.removesuffix(".name"): hash_reference(text, directories)
        for key, text in _iterate_strings(content, "")
        if is_code_name(text)
    }


def _iterate_strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key.removeprefix("."), value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_strings(item, f"{key}.{name}")


def list_changed_code(expected: Fingerprints, actual: Fingerprints) -> list[str]:
    """Describe each difference. A later release may fingerprint more, so new keys are ignored."""
    descriptions = []
    for key in filter(actual.__contains__, expected):
        old, new = expected[key], actual[key]
        names = [
            f"{old.get(name, 'no package')} is now {new.get(name, 'no package')}"
            if name == _VERSION_KEY
            else f"{name} {'differs' if name in new else 'is missing or unused'}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        descriptions += [f"{key} ({', '.join(names)})"] * bool(names)
    return descriptions


def create_code_error(arm: str, changes: list[str]) -> PcpError:
    return PcpError(
        f"The code of the arm '{arm}' has changed since it was started: {'; '.join(changes)}. "
        "Restore the code, or choose another directory with --out."
    )
