"""Rules for convolutions and pools, which treat holes as they treat padding."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.primitives import Parameters, ZeroPaddedConv, reshape_bias
from pcp_core.geometry import Axis
from pcp_core.layers import calls
from pcp_core.layers.modes import LayerCall
from pcp_core.masking import edges, ratios, windows
from pcp_core.masking.boxes import slide_over_boxes
from pcp_core.masking.filling import can_modify, fill_holes, fill_in_place
from pcp_core.masking.mask import (
    JoinedMask,
    Mask,
    MaskedCall,
    MaskedRun,
    infer_output_size,
    register_rule,
)
from pcp_core.masking.resizing import get_position_mask, get_resized_mask
from pcp_core.masking.windows import Window
from pcp_core.strategy import RatioStrategy, is_zero_padding


def convolve_masked(
    run: MaskedRun, mask: Mask, layer: LayerCall, convolve: Callable[..., Tensor]
) -> Tensor:
    """Return the output of `layer`, for which `convolve` gives the output without a mask."""
    x, strategy, weight, bias = layer.input, layer.strategy, layer.weight, layer.bias
    window = Window.from_input(layer.geometry, x)
    is_ratio = isinstance(strategy, RatioStrategy)
    if not is_ratio and strategy is not None and not is_zero_padding(strategy):
        x = fill_holes(x, mask)
        y = slide_over_boxes(convolve, x, mask, window) if run.uses_boxes else convolve(x)
        return run.set_mask(y, windows.get_output_mask(run, mask, window))
    is_in_place = can_modify(run, x)
    if isinstance(mask, JoinedMask) and is_in_place and layer.groups == 1:
        for part, channels in zip(mask.parts, x.split(mask.widths, 1), strict=True):
            fill_in_place(channels, part)
        parts = torch.broadcast_tensors(*(part.valid for part in mask.parts))
        widths, mask = mask.widths, Mask(torch.cat(parts, 1))
        output_mask = windows.get_output_mask(run, mask, window)
    else:
        widths, output_mask = [1] * mask.valid.shape[1], windows.get_output_mask(run, mask, window)
        x = edges.fill_taps(x, mask, output_mask, window, 0) if is_in_place else fill_holes(x, mask)
    convolve = ZeroPaddedConv(layer.geometry, layer.groups)
    if not is_ratio:
        y = convolve(x, weight, bias)
    elif is_in_place and len(widths) == 1 and window.tap_count <= edges.MAX_TAPS:
        y = edges.convolve_in_place(partial(convolve, x, weight), mask, output_mask, window, layer)
    else:
        y = convolve(x, weight, None)
        with torch.autocast(x.device.type, enabled=False):
            ratio_map = ratios.compute_ratio_map(mask, widths, window, layer).to(y.dtype)
        bias = None if bias is None else reshape_bias(bias, y)
        y = ratios.scale_output(y, ratio_map, bias, y if is_in_place else None)
    return run.set_mask(y, output_mask)


def _parse_window(call: MaskedCall) -> tuple[calls.Call, Mask] | None:
    parsed = calls.parse_call(
        calls.OPERATIONS[call.name.removesuffix("_with_indices")], call.args, call.kwargs
    )
    mask = call.run.get_mask(parsed.input)
    is_batched = parsed.input.dim() == len(parsed.geometry) + 2
    return (parsed, mask) if mask and is_batched else None


@register_rule("conv1d conv2d conv3d")
def convolve_unconverted(call: MaskedCall) -> Any:
    if not (parsed := _parse_window(call)):
        return NotImplemented
    (_, x, arguments, geometry), mask = parsed
    run, weight = call.run, arguments["weight"]
    is_pointwise = all(axis == Axis(1) for axis in geometry)
    if is_pointwise and mask.valid.shape[1] == 1:
        return run.set_mask(call.apply_to(x), mask)
    has_ratio = not any(axis.is_padded for axis in geometry) and (weight.shape[2:].numel() > 1)
    parameters: Parameters = {}
    strategy, settings = run.strategy if has_ratio else None, (geometry, arguments["groups"])
    layer = LayerCall(strategy, x, weight, arguments["bias"], *settings, parameters, None)
    return convolve_masked(run, mask, layer, call.apply_to)


@register_rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def convolve_transposed(call: MaskedCall) -> Any:
    if not (parsed := _parse_window(call)):
        return NotImplemented
    x, mask = parsed[0].input, parsed[1]
    y = call.apply_to(fill_holes(x, mask))
    positions = get_position_mask(mask, x)
    return call.run.set_mask(y, get_resized_mask(positions, x, y.shape[2:]))


@register_rule(" ".join(f"avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices" for n in "123"))
def pool_valid_values(call: MaskedCall) -> Any:
    if not (parsed := _parse_window(call)):
        return NotImplemented
    (operation, x, arguments, geometry), mask = parsed
    window, run = Window(geometry, tuple(x.shape[2:]), infer_output_size(call)), call.run
    output_mask = windows.get_output_mask(run, mask, window, arguments["ceil_mode"])
    if operation.kind == calls.AVG_POOL:
        y = call.apply_to(fill_holes(x, mask))
        counts_padding = arguments["count_include_pad"] and any(a.is_padded for a in geometry)
        if not (counts_padding or arguments.get("divisor_override")):
            weights = call.apply_to(mask.valid.expand(-1, -1, *x.shape[2:]).to(y.dtype))
            y = y / weights.where(weights > 0, 1)
        return run.set_mask(y, output_mask)
    if is_in_place := can_modify(run, x):
        x = edges.fill_taps(x, mask, output_mask, window, -math.inf)
    y = call.apply_to(x if is_in_place else fill_holes(x, mask, -math.inf))
    y, *indices = y if isinstance(y, tuple) else [y]
    # In such a window, a valid output has a valid tap.
    is_dense = all(a.dilation == 1 and a.stride + a.before <= a.kernel for a in geometry)
    if not (is_in_place and is_dense):
        y = fill_holes(y, Mask(windows.count_real_taps(mask, window) > 0))
    outputs = [run.set_mask(output, output_mask) for output in (y, *indices)]
    return tuple(outputs) if indices else y
