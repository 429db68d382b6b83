"""The hooks that a plugin can implement."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy
from torch import Tensor, nn

from pcp_core.geometry import Widths
from pcp_core.strategy import PaddingStrategy

if TYPE_CHECKING:
    from pcp_core.task import Task

hookspec = pluggy.HookspecMarker("pcp")
hookimpl = pluggy.HookimplMarker("pcp")


@dataclass(frozen=True, kw_only=True)
class LayerNotes:
    """What a plugin knows about a module that running it would not show.

    Attributes:
        leave: Why the module and everything in it must keep its padding.
        pad_widths: For a convolution whose `forward` does nothing but pad with zeros and
            convolve with its `weight` and `bias`: a module-level function from the layer and the
            input's spatial size to `(before, after)` for each axis, neither beyond the kernel's
            extent. The layer then runs on the direct path and can be frozen.
        rewrites: Methods that replace the module's convolutions with new ones. They raise an
            error while those convolutions are converted.
        extra_arguments: For a model that needs more than one input: a function from the model and
            its first input to the other keyword arguments, with which it can be traced.
    """

    leave: str | None = None
    pad_widths: Callable[[Any, Sequence[int]], Widths] | None = None
    rewrites: tuple[str, ...] = ()
    extra_arguments: Callable[[Any, Tensor], dict[str, Any]] | None = None


@hookspec
def pcp_strategies() -> Iterable[type[PaddingStrategy]]:  # type: ignore[empty-body]
    """Return the strategy classes that this plugin adds."""


@hookspec(firstresult=True)
def pcp_layer_notes(module: nn.Module) -> LayerNotes | None:
    """Return notes on a module that needs special knowledge, or `None` for any other."""


@hookspec
def pcp_models() -> Iterable[Path]:  # type: ignore[empty-body]
    """Return the YAML cards of the models that this plugin adds."""


@hookspec
def pcp_tasks() -> Iterable[type["Task"]]:  # type: ignore[empty-body]
    """Return the task classes that this plugin adds. Import them inside the hook."""


@hookspec
def pcp_data() -> Iterable[Path]:  # type: ignore[empty-body]
    """Return the YAML cards of the data sets that this plugin adds."""


@hookspec
def pcp_generators() -> Iterable[type]:  # type: ignore[empty-body]
    """Return classes of map-style data sets. Each has a `name`, for the source `generated:NAME`."""


@hookspec
def pcp_recipes() -> Iterable[Path]:  # type: ignore[empty-body]
    """Return the YAML recipes that this plugin adds. Each is known by its file's stem."""
