"""Scales the full output, which compilers fuse and runtimes execute faster than strips."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.patterns import (
    MAX_SMALL_KERNEL,
    Patterns,
    build_distinct_patterns,
    get_symbolic_patterns,
)
from pcp_core.engine.primitives import Parameters, ZeroPaddedConv, is_channels_last, reshape_bias
from pcp_core.engine.ratio_maps import get_ratio_map
from pcp_core.engine.ratios import compute_ratio_table, get_table_dtype, sum_taps
from pcp_core.engine.rescale import scale_around_bias
from pcp_core.geometry import Axis, Geometry, ceil_div
from pcp_core.strategy import RatioStrategy
from pcp_core.utils.torch_internals import is_exporting, is_function_transform_active


def rescale_symbolic(
    strategy: RatioStrategy,
    geometry: Geometry,
    groups: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parameters: Parameters,
    sums: Tensor | None,
    frozen_table: Tensor | None,
) -> Tensor:
    if sums is None and strategy.reads_weights:
        sums = sum_taps(strategy, weight)
    if hasattr(x, "record_rescaling") and not hasattr(weight, "record_rescaling"):  # streaming
        rescale = _create_block_rescaler(strategy, weight, bias, parameters, sums)
        biased: Any = ZeroPaddedConv(geometry, groups)(x, weight, bias)
        return biased.record_rescaling(geometry=geometry, size=tuple(x.shape[2:]), rescale=rescale)
    y, is_compiled = ZeroPaddedConv(geometry, groups)(x, weight, None), _is_compiled()
    size, table_dtype = x.shape[2:], get_table_dtype(weight)
    if is_compiled and frozen_table is not None and _can_use_frozen_table(geometry, size):
        indices = _compute_frozen_table_indices(geometry, size, y)
        ratios = (1 + frozen_table[indices].to(table_dtype)).to(y.dtype).movedim(-1, 0)
    else:
        prototype = weight.new_empty((), dtype=table_dtype)
        patterns = get_symbolic_patterns(geometry, size, y.shape[2:], prototype)
        table = compute_ratio_table(strategy, patterns, weight.shape[1], parameters, sums)
        if is_compiled:
            ratios = _fix_strides(table.T.contiguous().to(y.dtype))[patterns.indices].movedim(-1, 0)
        else:
            ratios = table.to(y.dtype)[:, patterns.indices]
    y = y * ratios if bias is None else y * ratios + reshape_bias(bias, y)
    # Otherwise each layer of a dense block rescales all earlier outputs again. Fixed strides would
    # add a copy to a backward pass, and prevent Inductor from choosing channels-last itself.
    if is_compiled and is_channels_last(y) and not y.requires_grad:
        return _fix_strides(y).clone()
    return y


def _create_block_rescaler(
    strategy: RatioStrategy,
    weight: Tensor,
    bias: Tensor | None,
    parameters: Parameters,
    sums: Tensor | None,
) -> Callable[[Tensor, Geometry, tuple[int, ...]], Tensor]:
    """Return a function that scales in place the biased output of a block with its own padding."""
    cache: dict[Any, tuple[Any, list[Tensor]]] = {}

    def rescale_block(y: Tensor, geometry: Geometry, size: tuple[int, ...]) -> Tensor:
        if (key := (geometry, size, y.stride())) not in cache:
            ratio_map = get_ratio_map(strategy, geometry, size, weight, y, is_full_map=False)
            cache.clear()  # most blocks are like the one before
            cache[key] = ratio_map.regions, ratio_map.compute_ratios(parameters, sums)
        return scale_around_bias(y, bias, *cache[key])

    return rescale_block


def build_frozen_ratio_table(
    strategy: RatioStrategy, weight: Tensor, sums: Tensor | None
) -> Tensor | None:
    """Return `[patterns, out_channels]` for windows up to half padded, at one end of each axis.

    The table is independent of input size, stride and dilation. It stores `ratio - 1`, which
    preserves precision if the model is cast to half precision.
    """
    kernel = weight.shape[2:]
    if strategy.learnable or kernel.numel() > MAX_SMALL_KERNEL:
        return None
    frozen = _get_frozen_patterns(kernel).move_to_device(weight.device, get_table_dtype(weight))
    return (compute_ratio_table(strategy, frozen, weight.shape[1], {}, sums) - 1).T.contiguous()


@lru_cache(maxsize=64)
def _get_frozen_patterns(kernel: torch.Size) -> Patterns:
    geometry = tuple(Axis(taps, before=taps // 2, after=taps // 2) for taps in kernel)
    return build_distinct_patterns(geometry, kernel)


def _can_use_frozen_table(geometry: Geometry, size: Sequence[int]) -> bool:
    """Return False if the result depends on a dynamic `size`, to avoid specializing the graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    for axis, length in zip(geometry, size, strict=True):
        max_width = axis.kernel // 2 * axis.dilation
        for condition in (
            axis.before <= max_width,
            axis.after <= max_width,
            length >= axis.kernel_span,
        ):
            if not statically_known_true(condition):
                return False
    return True


def _compute_frozen_table_indices(geometry: Geometry, size: Sequence[int], y: Tensor) -> Tensor:
    """Return the frozen table's row index for each spatial position of the output `y`."""
    indices = torch.zeros((), dtype=torch.long, device=y.device)
    for axis, length, output_count in zip(geometry, size, y.shape[2:], strict=True):
        starts = torch.arange(output_count, device=y.device) * axis.stride - axis.before
        leading = ceil_div((-starts).clamp(min=0), axis.dilation)
        trailing = ceil_div((starts + axis.kernel_span + 1 - length).clamp(min=0), axis.dilation)
        radius = axis.kernel // 2
        indices = indices[..., None] * (2 * radius + 1) + (radius - leading + trailing)
    return indices


def _is_compiled() -> bool:
    """Return False for exports: they run at sizes the trace excluded, and ONNX has no strides."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    return is_compiling and not is_exporting() and not is_function_transform_active()


def _fix_strides(values: Tensor) -> Tensor:
    """Make Inductor store `values` instead of recomputing them at each use."""
    return values.as_strided(values.shape, values.stride())
