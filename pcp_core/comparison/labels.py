"""States what each arm runs: the padding of its layers, and the settings that distinguish it."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pcp_core.comparison.result import ArmSummary
from pcp_core.comparison.sweep import Sweep
from pcp_core.errors import PcpError, format_truncated_list
from pcp_core.models.manifest import FILE_NAME, read_manifest
from pcp_core.plugins.strategy_parser import get_strategy

_MAX_LISTED_LAYERS = 3
_UNSET = "(default)"


def summarize_arms(sweep: Sweep) -> dict[str, ArmSummary]:
    excluded = {"padding", "layers"}  # the padding column states their effect
    recipes = [arm.recipe.model_dump(mode="json", exclude=excluded) for arm in sweep.arms.values()]
    differences, summaries = list(_iterate_differences(recipes, "")), {}
    for index, name in enumerate(sweep.arms):
        layers = _get_layer_paddings(sweep, name)
        settings = " ".join(f"{key}={_format_value(v[index])}" for key, v in differences)
        settings = settings.replace(f"={sweep.recipe.data.root}/", "=")
        summaries[name] = ArmSummary(_build_label(name, layers), _describe_layers(layers), settings)
    return summaries


def _get_layer_paddings(sweep: Sweep, name: str) -> dict[str, str]:
    if name in sweep.provenances:
        return sweep.provenances[name].layers
    # Format 1 has no provenance, but its strategies apply to all layers, so a model lists them.
    for path in sorted(sweep.get_arm_path(name).glob(f"*/*/{FILE_NAME}"))[:1]:
        records = read_manifest(path.parent).layers
        strategies = {layer: record.build_strategy() for layer, record in records.items()}
        return {layer: str(strategy) for layer, strategy in strategies.items() if strategy}
    return {}


def _build_label(name: str, layers: dict[str, str]) -> str:
    """Return `name`. If it is a strategy that some layers lack, append what those have."""
    try:
        strategy = str(get_strategy(name))
    except PcpError:
        return name
    counts = Counter(padding for padding in layers.values() if padding != strategy)
    parts = [f"{padding} in {count}" for padding, count in counts.most_common()]
    return f"{name} ({', '.join(parts)} of {len(layers)} layers)" if parts else name


def _describe_layers(layers: dict[str, str]) -> str:
    """Return the most common padding, and each other one with its layers."""
    paddings = [padding for padding, _ in Counter(layers.values()).most_common()]
    exceptions = [
        f"{padding} in {format_truncated_list(names, _MAX_LISTED_LAYERS)}"
        for padding in paddings[1:]
        if (names := [name for name in layers if layers[name] == padding])
    ]
    return "; ".join(paddings[:1] + exceptions)


def _iterate_differences(values: list[Any], key: str) -> Iterator[tuple[str, list[Any]]]:
    """Yield each dotted key at which `values` differ, with the value of each."""
    if all(isinstance(value, dict) for value in values):
        for name in dict.fromkeys(name for value in values for name in value):
            children = [value.get(name, _UNSET) for value in values]
            yield from _iterate_differences(children, f"{key}.{name}")
    elif any(value != values[0] for value in values):
        yield key.removeprefix("."), values


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
