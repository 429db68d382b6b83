"""`run_masked`."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.converter.selection import unwrap_model
from pcp_core.engine.primitives import is_traced
from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.layers.deferred_pad import DeferredPad
from pcp_core.layers.modes import LayerCall, LayerMode
from pcp_core.layers.padding import get_padding_state
from pcp_core.layers.recomputation import propagate_to_checkpoints
from pcp_core.masking import convolutions, movement, pads, reductions  # noqa: F401 (it registers rules)
from pcp_core.masking.boxes import align_boxes, is_full, list_boxes, map_boxes
from pcp_core.masking.filling import fill_holes
from pcp_core.masking.mask import RULES, Mask, MaskedCall, MaskedRun, Rule, compact_mask
from pcp_core.strategy import RatioStrategy, get_extension_strategies
from pcp_core.utils import torch_internals
from pcp_core.utils.torch_internals import list_leaves, map_leaves_of_type

# Their results hold nothing of their arguments' values.
_METADATA_NAMES = {
    *("shape", "size", "dim", "ndim", "numel", "len", "stride", "storage_offset", "dtype"),
    *("device", "layout", "grad", "grad_fn", "version", "untyped_storage", "data_ptr"),
    *("register_hook", "retain_grad", "hash", "repr", "format"),
}


def run_masked(
    model: nn.Module,
    image: Tensor,
    mask: Tensor,
    fill_holes: bool = False,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Return the output of `model` for an image with holes, which it treats like padding.

    What lies under the mask affects no output, gradient or statistic. Outputs are 0 in the holes.

    Args:
        model: Any model, in its current mode. Ratio strategies rescale the outputs next to a hole.
        image: `[batch, channels, *size]`.
        mask: True or 1 for a valid pixel, as `[batch, 1, *size]`, `[batch, *size]` or `size`, or
            with one entry for each channel.
        fill_holes: Make each output valid that has a valid tap, so that holes shrink layer by
            layer. By default they keep their shape.
        args: Further positional arguments for the model.
        kwargs: Keyword arguments for the model.

    Examples:
        >>> conv = pcp.convert(torch.nn.Conv1d(1, 1, 3, padding=1, bias=False), "pcp")
        >>> _ = torch.nn.init.ones_(conv.weight)
        >>> image = torch.tensor([[[1.0, 1, torch.nan, 1]]])
        >>> pcp.run_masked(conv, image, image.isfinite()).tolist()
        [[[3.0, 3.0, 0.0, 3.0]]]
        >>> pcp.run_masked(conv, image, image.isfinite(), fill_holes=True).tolist()
        [[[3.0, 3.0, 3.0, 3.0]]]
    """
    root = unwrap_model(model)
    # A wrapper of `torch.compile` would trace the masks, while that of DDP must run.
    module = model if isinstance(model, nn.parallel.DistributedDataParallel) else root
    # Poles and cube edges belong to the whole grid.
    is_global = any(
        strategy.seamless and not strategy.periodic
        for padding in filter(None, _list_strategies(root))
        for strategy in get_extension_strategies(padding, 2)
    )
    uses_boxes = not (fill_holes or is_global or is_traced(image))
    run = MaskedRun(fill_holes, find_ratio_strategy(root), uses_boxes=uses_boxes)
    return call_masked(run, module, image, _parse_mask(mask, image), args, kwargs or {})


def _list_strategies(model: nn.Module) -> list[Any]:
    return [state.strategy for state in map(get_padding_state, model.modules()) if state]


def find_ratio_strategy(model: nn.Module) -> RatioStrategy | None:
    """Return the first ratio strategy in `model` that needs no parameters of a layer."""
    strategies = _list_strategies(model)
    return next((s for s in strategies if isinstance(s, RatioStrategy) and not s.learnable), None)


def _parse_mask(mask: Any, image: Tensor) -> Tensor:
    if not (isinstance(image, Tensor) and image.is_floating_point() and 3 <= image.dim() <= 5):
        actual = (
            f"{image.dtype} of {list(image.shape)}"
            if isinstance(image, Tensor)
            else type(image).__name__
        )
        raise PcpError(f"image is {actual}; expected floats of [batch, channels, *size].")
    valid, size = torch.as_tensor(mask, device=image.device), list(image.shape[2:])
    shape = list(valid.shape)
    valid = valid[:, None] if valid.dim() == image.dim() - 1 else valid
    valid = valid[None, None] if shape == size else valid
    is_aligned = valid.dim() == image.dim() and list(valid.shape[2:]) == size
    if not (is_aligned and all(valid.shape[dim] in (1, image.shape[dim]) for dim in (0, 1))):
        raise PcpError(
            f"mask has the shape {shape}; expected {[len(image), 1, *size]} for an image of "
            f"{list(image.shape)}."
        )
    if (
        valid.dtype is not torch.bool
        and not is_traced(valid)
        and ((valid != 0) & (valid != 1)).any()
    ):
        raise PcpError("mask has values other than 0 and 1. Pass booleans, true for valid pixels.")
    return valid.detach().to(torch.bool, copy=True)  # a backward pass may read it later


def _suspend_compilation() -> AbstractContextManager[Any]:
    """Run compiled submodules eagerly, since dynamo would compile each mask's operations anew."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes seconds
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def call_masked(
    run: MaskedRun, model: nn.Module, image: Tensor, valid: Tensor, args: Any, kwargs: Any
) -> Any:
    mask = Mask(compact_mask(valid, compare=valid.shape[1] > 1))
    x = run.set_mask(fill_holes(image, mask), mask)
    with _suspend_compilation(), _MaskingMode(run):
        result = model(x, *args, **kwargs)
    return map_leaves_of_type(Tensor, lambda y: fill_holes(y, run.get_mask(y)), result)


@cache
def _find_rule(function: Any) -> tuple[str, Rule | None]:
    """Return the name of `function` without underscores or overload, and its rule if it has one."""
    name = getattr(function, "__name__", "")
    name = (
        getattr(getattr(function, "__self__", None), "__name__", "") if name == "__get__" else name
    )
    name = name.partition(".")[0].strip("_")
    packet = getattr(torch.ops.aten, name, None) if name else None
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    is_pointwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return name, RULES.get(name, movement.apply_pointwise if is_pointwise else None)


class _MaskingMode(LayerMode):
    def __init__(self, run: MaskedRun) -> None:
        super().__init__()
        self.run = run

    def _wrap_checkpoints(self) -> None:
        if self.run.has_gradients:
            create_mode = partial(_MaskingMode, self.run)
            propagate_to_checkpoints(create_mode, self.run, call_masked.__code__)

    def run_layer(self, layer: LayerCall, convolve: Callable[[Tensor], Tensor]) -> Tensor:
        self._wrap_checkpoints()
        with torch_internals.disable_torch_function():
            if (mask := self.run.get_mask(layer.input)) is None:
                return convolve(layer.input)
            return convolutions.convolve_masked(self.run, mask, layer, convolve)

    def run_extended(
        self,
        x: Tensor,
        extended: Callable[[Tensor, list[int]], Tensor],
        original: Callable[[Tensor], Tensor],
        strides: Sequence[int],
    ) -> Tensor:
        """Take the output's mask from the original call, and the values from the extended one."""
        y = original(x)
        size, mask, output_mask = list(y.shape[2:]), self.run.get_mask(x), self.run.get_mask(y)
        if mask is None or output_mask is None or x.dim() != len(strides) + 2:
            return extended(x, list(y.shape[-len(strides) :]))
        if not self.run.uses_boxes or is_full(
            sources := list_boxes(mask, len(x), x.shape[2:]), x.shape[2:]
        ):
            y = extended(x, size)
        else:
            targets = list_boxes(output_mask, len(x), size)
            y = map_boxes(
                extended, x, list(map(partial(align_boxes, strides), sources, targets)), size
            )
        with torch_internals.disable_torch_function():
            return self.run.set_mask(fill_holes(y, self.run.get_mask(y)), output_mask)

    def get_loss_input(self, x: Tensor) -> Tensor:
        return fill_holes(x, self.run.get_mask(x))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, rule) = kwargs or {}, _find_rule(func)
        if name in _METADATA_NAMES or name.endswith("_like") or name.startswith(("new_", "is_")):
            return func(*args, **kwargs)
        call = MaskedCall(self.run, func, name, args, kwargs)
        if DeferredPad in map(type, call.list_tensors()):
            run_pad = partial(pads.run_deferred_pad, self.run)
            call.args, call.kwargs = map_leaves_of_type(DeferredPad, run_pad, (args, kwargs))
        if not (masks := call.list_masks()):
            return call.call_function()
        self._wrap_checkpoints()
        result = NotImplemented if rule is None else rule(call)
        return _run_without_rule(call, masks) if result is NotImplemented else result


def _run_without_rule(call: MaskedCall, masks: list[Mask]) -> Any:
    """Read the holes as zeros. A result of the input's size keeps its mask."""
    args, kwargs = movement.fill_arguments(call)
    x = next(filter(call.run.get_mask, call.list_tensors()))
    is_in_place = call.function.__name__.endswith("_") and not call.function.__name__.endswith("__")
    result = call.function(*(call.args[:1] if is_in_place else args[:1]), *args[1:], **kwargs)
    outputs = [y for y in list_leaves(result) if isinstance(y, Tensor)]
    varying_dims = [dim for dim in range(x.dim()) if masks[0].varies_along([dim])]
    for y in outputs:
        if y.dim() == x.dim() and all(y.shape[dim] == x.shape[dim] for dim in varying_dims):
            call.run.set_mask(y, masks[0])
    if outputs and call.name not in call.run.warned_names:
        call.run.warned_names.add(call.name)
        warnings.warn(
            f"run_masked has no rule for this call of '{call.name}', which reads holes as zeros.",
            PaddingWarning,
            stacklevel=3,
        )
    return result
