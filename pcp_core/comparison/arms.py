"""An arm of a comparison: a name, and the values in which its recipe differs from the base."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from pcp_core.errors import PcpError
from pcp_core.recipes.loading import list_changed_sections, resolve_recipe
from pcp_core.recipes.schema import Recipe

ArmOverrides = Mapping[str, str | Sequence[str]]
Changes = dict[str, Any]
"""Resolved values by dotted key. Unlike overrides, they do not depend on the working directory."""

_MAX_DIRECTORY_NAME_LENGTH = 200
_REASONS_BY_SHARED_KEY = {
    "seed": "runs are paired by seed",
    "metrics": "all arms are scored, and their checkpoints selected, by the same metrics",
    "task.name": "each task has its own metrics",
    "data.value_range": "it sets the scale of the scores",
    "hardware": "all arms run in the same workers",
}


@dataclass(frozen=True)
class Arm:
    name: str
    changes: Changes
    """Always includes `padding`, so that the base recipe's padding affects no stored arm."""
    base: Recipe

    @cached_property
    def recipe(self) -> Recipe:
        """Resolved on first use, since a stored arm that is dropped may lack its plugin."""
        content = self.base.model_dump(mode="json")
        for key, value in copy.deepcopy(self.changes).items():
            *parents, last = key.split(".")
            section = content
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = value
        return resolve_recipe(content, f"Arm '{self.name}'", Path.cwd(), ())

    @classmethod
    def from_overrides(cls, name: str, base: Recipe, overrides: str | Sequence[str]) -> Self:
        _check_name(name)
        content = base.model_dump(mode="json")
        overrides = _split_overrides(overrides) if isinstance(overrides, str) else overrides
        recipe = resolve_recipe(content, f"Arm '{name}'", Path.cwd(), overrides)
        resolved = recipe.model_dump(mode="json")
        changes = {"padding": resolved["padding"]}
        changes |= dict(_iterate_changes(content | changes, resolved))
        for key, reason in _REASONS_BY_SHARED_KEY.items():
            changed_keys = [k for k in changes if f"{k}.".startswith(f"{key}.")]
            changed_keys += [key] * (key == "task.name" and recipe.task.name != base.task.name)
            if changed_key := next((k for k in changed_keys if k != "hardware.precision"), None):
                raise PcpError(
                    f"Arm '{name}' cannot change {changed_key}, because {reason}. "
                    "Set it for all arms, outside --arm."
                )
        return cls(name, changes, base)


def parse_arms(texts: Sequence[str]) -> dict[str, list[str]]:
    """Parse each `NAME key=value key=value` of `--arm`."""
    arms = {}
    for text in texts:
        name, *overrides = _split_overrides(text) or [""]
        # A strategy with options, such as `apcp:channels=sum`, is a valid name.
        if not re.fullmatch(r"[^\s=:]+(:\S+)?", name):
            raise PcpError(f"--arm={text!r} is invalid; expected 'NAME key=value key=value ...'.")
        if name in arms:
            raise PcpError(f"The arm '{name}' is named twice in --arm.")
        arms[name] = overrides
    return arms


def _split_overrides(text: str) -> list[str]:
    """Split before each `key=`, so that a value can contain spaces and YAML's quotes."""
    return list(filter(None, re.split(r"\s+(?=[A-Za-z_][^\s=]*=)", text.strip())))


def _check_name(name: str) -> None:
    is_valid = isinstance(name, str) and name[:1].isalnum() and name.isprintable()
    # `runs/` also holds JSON files.
    if not is_valid or name.lower().endswith(".json"):
        raise PcpError(
            f"The arm name {name!r} is invalid; expected one line that starts with a letter or "
            "digit and does not end in .json."
        )
    if len(encode_directory_name(name)) > _MAX_DIRECTORY_NAME_LENGTH:
        raise PcpError(f"The arm name {name!r} is too long for a directory name.")


def _iterate_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the differing values. A mapping whose keys or key order differ is one value."""
    for key, value in new.items():
        previous = old[key]
        is_mapping = isinstance(value, dict) and isinstance(previous, dict)
        if is_mapping and list(value) == list(previous) and not any("." in k for k in value):
            yield from ((f"{key}.{k}", v) for k, v in _iterate_changes(previous, value))
        elif value != previous or (is_mapping and list(value) != list(previous)):
            yield key, value


def list_differing_sections(first: Recipe, second: Recipe) -> list[str]:
    """Return the sections in which the recipes of two arms differ in a way that affects scores."""
    sections = [key for key in list_changed_sections(first, second) if key != "description"]
    sections += ["layers"] * (list(first.layers) != list(second.layers))  # later entries win
    sections += ["data"] * (first.data.root != second.data.root)
    sections += ["hardware"] * (first.hardware.precision != second.hardware.precision)
    return list(dict.fromkeys(sections))


def select_data_changes(changes: Changes) -> Changes:
    """Return the changes that can affect the splits or their checksums."""
    return {k: v for k, v in changes.items() if k.partition(".")[0] in ("task", "model", "data")}


def encode_directory_name(name: str) -> str:
    # `a+b` must differ from `a/b`. The sign of an exponent keeps its earlier encoding.
    parts = re.split(r"\+(?!\d)", name)
    return "%2B".join(quote(p.replace(":", ",").replace("/", "+"), safe=",=+") for p in parts)
