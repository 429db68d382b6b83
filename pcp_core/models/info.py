"""The metadata that is attached to a model and saved with it."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from torch import nn

from pcp_core.converter.examples import set_input_hint
from pcp_core.converter.selection import unwrap_model
from pcp_core.geometry import round_up
from pcp_core.layers.padding import get_padding_state

_MIN_SIDE = 64
LibraryName = Literal["transformers", "diffusers", "smp", "torchvision", "spandrel"]
LIBRARY_NAMES = get_args(LibraryName)


@dataclass(frozen=True)
class Source:
    """How to build a model's architecture."""

    kind: Literal["timm", "card", "code"] | LibraryName
    name: str
    """timm's `architecture.tag`, a card's name, a callable, or another library's architecture."""
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelInfo:
    """The metadata of a model.

    Attributes:
        source: How to build its architecture, if that is known.
        preprocessing: How its inputs are prepared, with timm's keys (`input_size`, `mean`, …).
        labels: The name of each class.
        task: What it was trained for: a recipe's `task` section.
    """

    source: Source | None = None
    preprocessing: dict[str, Any] | None = None
    labels: list[str] | None = None
    task: dict[str, Any] | None = None


def model_info(model: nn.Module) -> ModelInfo:
    """Return the source, preprocessing and labels of a `model` from `create_model` or `load`.

    Examples:
        >>> pcp.model_info(pcp.create_model("srresnet")).task
        {'name': 'super_resolution'}
    """
    return vars(unwrap_model(model)).get("pcp_info", ModelInfo())


def set_model_info(model: nn.Module, info: ModelInfo) -> None:
    vars(model)["pcp_info"] = info
    if info.source and info.source.kind in LIBRARY_NAMES:
        set_input_hint(model, _derive_input_size(info))


def _derive_input_size(info: ModelInfo) -> list[int] | None:
    """Return the declared `[channels, height, width]`, or else one within the size limits."""
    preprocessing, channels = info.preprocessing or {}, (info.task or {}).get("channels")
    if "input_size" in preprocessing or channels is None:
        return preprocessing.get("input_size")
    limits = preprocessing.get("size_limits", {})
    side = round_up(max(limits.get("minimum", 0), _MIN_SIDE), limits.get("multiple_of", 1))
    return [channels, side, side]


def list_strategy_names(model: nn.Module) -> list[str]:
    """Return the distinct strategies of the layers of `model`, as `convert` accepts them."""
    states = filter(None, map(get_padding_state, model.modules()))
    return list(dict.fromkeys(str(state.strategy) for state in states if state.strategy))


def mark_trained_with_strategy(model: nn.Module) -> None:
    """Record that the weights of `model` may have been trained after its conversion."""
    vars(model)["pcp_own_weights"] = True


def is_trained_with_strategy(model: nn.Module) -> bool:
    return "pcp_own_weights" in vars(model)
