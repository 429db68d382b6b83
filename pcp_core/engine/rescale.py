"""The eager plan of ratio strategies: scales the output of a zero-padded convolution in place."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.primitives import (
    Parameters,
    ZeroPaddedConv,
    is_channels_last,
    is_small,
    reshape_bias,
)
from pcp_core.engine.ratio_maps import get_ratio_map
from pcp_core.engine.ratios import sum_channels, sum_taps
from pcp_core.geometry import Axis, Geometry, Regions
from pcp_core.strategy import RatioStrategy
from pcp_core.utils.torch_internals import count_dispatch_modes

# From this batch size, a map adds little to the memory that a backward pass retains.
_MIN_SAMPLES_PER_MAP = 8
# Up to this length, streaming a contiguous row is faster than accessing its ends.
_MAX_SHORT_ROW_LENGTH = 100


class RescaledConv:
    """The convolution for inputs like `x`, in the current gradient mode."""

    def __init__(
        self, strategy: RatioStrategy, geometry: Geometry, groups: int, x: Tensor, weight: Tensor
    ) -> None:
        self.strategy, self.geometry, self.size = strategy, geometry, tuple(x.shape[2:])
        self.conv = ZeroPaddedConv(geometry, groups).__call__
        self.has_border = any(map(any, map(Axis.count_border_outputs, geometry, self.size)))
        self.reads_weights, self.has_grad = strategy.reads_weights, torch.is_grad_enabled()
        # Comparing tap sums is cheaper than recomputing their ratios, but on a GPU it synchronizes.
        self.compares_sums = x.is_cpu and not self.has_grad
        self.is_full_map = _prefers_full_map(strategy, geometry, x, weight)
        is_learned = strategy.learnable or strategy.tracks_weight_gradient()
        self.adds_bias = self.is_full_map or (self.has_grad and is_learned)
        self.cache: tuple[Any, Any, Any, Sequence[Tensor]] = (None, None, None, ())
        """The output's dtype, its `RatioMap`, and the last tap sums and ratios."""

    def compute_output(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, parameters: Parameters, sums: Any
    ) -> Tensor:
        if not self.has_border:
            return self.conv(x, weight, bias)
        is_live, is_cacheable = sums is None and self.reads_weights, not parameters
        # A dispatch mode may be recording a graph, which must read the weights.
        if is_live and self.compares_sums and not count_dispatch_modes():
            sums = sum_channels(self.strategy, weight)
        elif is_live:
            sums, is_cacheable = sum_taps(self.strategy, weight), False
        if self.adds_bias or bias is None:
            y = self.conv(x, weight, None)
        else:
            y = self.conv(x, weight, bias.detach() if self.has_grad else bias)
        dtype, ratio_map, cached_sums, ratios = self.cache
        if dtype is not y.dtype:  # the first call, or a change of autocast
            dtype, ratios = y.dtype, ()
            arguments = (self.geometry, self.size, weight, y, self.is_full_map)
            self.cache = (dtype, ratio_map := get_ratio_map(self.strategy, *arguments), None, ())
        if not is_cacheable:
            ratios = ratio_map.compute_ratios(parameters, sums)
        elif not (ratios and (sums.equal(cached_sums) if is_live else sums is cached_sums)):
            with torch.inference_mode(False), torch.no_grad():  # a backward pass may save them
                ratios = ratio_map.compute_ratios(parameters, sums)
            if is_small(sum(map(Tensor.numel, ratios)), y.device):
                self.cache = (dtype, ratio_map, sums, ratios)
        if not self.adds_bias:
            scale = _ScaleByConstants.apply if self.has_grad else scale_around_bias
            return scale(y, bias, ratio_map.regions, ratios)
        if not self.is_full_map:
            y = scale_around_bias(y, None, ratio_map.regions, ratios)
        elif bias is None or self.has_grad:
            y = y.mul_(ratios[0])
        else:
            return torch.addcmul(reshape_bias(bias, y), y, ratios[0], out=y)
        return y if bias is None else y.add_(reshape_bias(bias, y))

    def count_cached_bytes(self) -> int:
        return sum(ratio.nbytes for ratio in self.cache[-1])


def _prefers_full_map(
    strategy: RatioStrategy, geometry: Geometry, x: Tensor, weight: Tensor
) -> bool:
    """Return whether one pass over the output is faster than one call for each strip."""
    output_size = [*map(Axis.count_outputs, geometry, x.shape[2:])]
    position_count = math.prod(output_size)
    is_per_channel = strategy.reads_weights or strategy.learnable
    has_grad, has_short_rows = torch.is_grad_enabled(), output_size[-1] <= _MAX_SHORT_ROW_LENGTH
    if has_grad and not x.is_cpu and len(x) >= _MIN_SAMPLES_PER_MAP:
        # Fewer launches win, so only the cached matrix must be small.
        return is_small(position_count * weight.shape[2:].numel(), x.device)
    if has_short_rows and not (is_channels_last(x) or is_channels_last(weight)):
        # Strips would touch most cache lines too, so the map only has to be cacheable.
        return is_small(position_count * (len(weight) if is_per_channel else 1), x.device)
    # A map for each channel misses the cache, and so costs as much as two more samples.
    element_count = position_count * len(weight) * (len(x) + 2 * is_per_channel)
    # In a backward pass, strips need more calls and still a copy of the gradient.
    return is_small(element_count // 8 if has_grad else element_count, x.device)


def scale_around_bias(
    y: Tensor, bias: Tensor | None, regions: Regions, ratios: Sequence[Tensor]
) -> Tensor:
    """Scale each region of a `y` that includes `bias`, in place."""
    offset = None if bias is None else reshape_bias(bias, y)
    for region, ratio in zip(regions, ratios, strict=True):
        view = y[region]
        if offset is None:
            view.mul_(ratio)
        else:
            # `lerp` needs only one pass, but turns an infinite output into NaN.
            torch.addcmul(offset, view.sub_(offset), ratio, out=view)
    return y


class _ScaleByConstants(torch.autograd.Function):
    """Copies the gradient once instead of once per region, and supplies the gradient of `bias`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor | None, regions: Regions, ratios: Any) -> Tensor:
        ctx.regions, ctx.ratios = regions, ratios
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.mark_dirty(y)
        return scale_around_bias(y, bias, regions, ratios)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_bias = gradient.sum([0, *range(2, gradient.dim())]).to(ctx.bias_dtype)
        # A hook or another node may alias `gradient`.
        grad_y = scale_around_bias(gradient.clone(), None, ctx.regions, ctx.ratios)
        return grad_y, grad_bias, None, None
