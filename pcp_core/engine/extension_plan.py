"""The eager plan of extension strategies: a padded copy, or a correction of the border."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from pcp_core.engine.extend import Step, extend_input, list_padding_steps, split_zero_axes
from pcp_core.engine.positions import AddBlocks, Positions, ReadBlocks
from pcp_core.engine.primitives import (
    Parameters,
    Plan,
    ZeroPaddedConv,
    check_batch_size,
    is_channels_last,
    is_small,
)
from pcp_core.geometry import Axis, Geometry, flatten_widths
from pcp_core.strategy import Strategies, list_sides

# A correction takes as long as this many calls, and pays only for thin slabs.
_CORRECTION_CALL_COUNT, _MAX_SLAB_FRACTION = 8, 0.1


def plan_extension(strategies: Strategies, geometry: Geometry, groups: int, x: Tensor) -> Plan:
    """Return the convolution for inputs like `x`, in the current gradient mode."""
    (explicit, implicit), size = split_zero_axes(strategies, geometry), x.shape[2:]
    active = [s for s, axis in zip(strategies, explicit, strict=True) if axis.is_padded]
    for strategy in active:
        check_batch_size(strategy, x.shape[0])
    sides = [side for strategy in active for side in list_sides(strategy)]
    is_copied = all((s.copies or s.pads_zeros) and not s.learnable for s in sides)
    is_large = active and not is_small(x.numel() // _CORRECTION_CALL_COUNT, x.device)
    if is_large and (gaps := _plan_gaps(strategies, geometry, size)):
        reaches = _list_reaches(strategies, explicit, gaps, size)
        if reaches or is_copied:
            return BorderCorrection(strategies, geometry, groups, x, gaps, reaches, is_copied)
    modes = {strategy.torch_mode for strategy in active}
    is_in_range = all(max(a.max_widths) < n for a, n in zip(explicit, size, strict=True))
    mode = modes.pop() if len(modes) == 1 and is_in_range else None
    # torch's circular pad has no kernel: its backward pass is slow, and it drops channels-last.
    if mode == "circular" and (torch.is_grad_enabled() or is_channels_last(x) or not x.is_cpu):
        mode = None
    if mode:
        widths = flatten_widths([axis.max_widths for axis in explicit])
        steps: list[Step] = [lambda x, _: F.pad(x, widths, mode)]
    elif active and is_copied and is_small(size.numel(), x.device):
        numbers = _number_positions(size, _get_group_size(strategies))
        positions = Positions([extend_input(numbers, strategies, explicit, {})], x.device)
        steps = [lambda x, _: positions.read_blocks(x)[0]]
    else:
        steps = list_padding_steps(x, strategies, explicit)
    return partial(_pad_and_convolve, steps, ZeroPaddedConv(implicit, groups).__call__)


def _pad_and_convolve(
    steps: list[Step],
    conv: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parameters: Parameters,
    _sums: object,
) -> Tensor:
    for step in steps:
        x = step(x, parameters)
    return conv(x, weight, bias)


class BorderCorrection:
    """Extends a large input without copying it.

    Convolution is linear, so the result is the zero-padded convolution plus the pads' contribution
    to the border. For each axis, that is the convolution of a thin slab: the two pads with a gap
    of zeros between. A slab contains the pads of the earlier axes too, and so the corners.
    """

    def __init__(
        self,
        strategies: Strategies,
        geometry: Geometry,
        groups: int,
        x: Tensor,
        gaps: dict[int, int],
        reaches: dict[int, int],
        is_copied: bool,
    ) -> None:
        (explicit, implicit), size = split_zero_axes(strategies, geometry), x.shape[2:]
        output_size = [*map(Axis.count_outputs, geometry, size)]
        self.conv = ZeroPaddedConv(geometry, groups)
        self.slabs, sources, targets = [], [], []
        for index, gap in gaps.items():
            ends = {index: (reaches[index],) * 2} if reaches else {}
            numbers = _number_positions(size, _get_group_size(strategies), ends)
            build_slab = partial(_build_slab, strategies, explicit, index, gap)
            # Where pads are copies, the slab of the positions' numbers says what to read.
            sources.append(build_slab(numbers, {}) if is_copied else numbers)
            conv = ZeroPaddedConv(implicit[: index + 1] + geometry[index + 1 :], groups)
            self.slabs.append((None if is_copied else build_slab, conv))
            ends = {index: geometry[index].count_border_outputs(size[index])}
            targets.append(_number_positions(output_size, 1, ends))
        self.sources, self.targets = Positions(sources, x.device), Positions(targets, x.device)

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, parameters: Parameters, _sums: object
    ) -> Tensor:
        x, *blocks = ReadBlocks.apply(x, self.sources)
        corrections = [
            conv(build_slab(block, parameters) if build_slab else block, weight, None)
            for block, (build_slab, conv) in zip(blocks, self.slabs, strict=True)
        ]
        return AddBlocks.apply(self.conv(x, weight, bias), self.targets, *corrections)


def _build_slab(
    strategies: Strategies, geometry: Geometry, index: int, gap: int, x: Tensor, params: Parameters
) -> Tensor:
    padded, axis, dim = extend_input(x, strategies, geometry, params), geometry[index], 2 + index
    for later in range(index + 1, len(geometry)):
        padded = padded.narrow(2 + later, geometry[later].before, x.shape[2 + later])
    first, _, last = padded.split([axis.before, x.shape[dim], axis.after], dim)
    zeros = padded.new_zeros(*padded.shape[:dim], gap, *padded.shape[dim + 1 :])
    return torch.cat([first, zeros, last], dim)


def _plan_gaps(strategies: Strategies, geometry: Geometry, size: Sequence[int]) -> dict[int, int]:
    """Return the gap of each axis's slab, or nothing if a correction is invalid or no faster."""
    gaps, slab_fraction = {}, 0.0
    for index, (strategy, axis, length) in enumerate(zip(strategies, geometry, size, strict=True)):
        if axis.before != axis.after:
            return {}  # asymmetric zero padding needs a copy too
        if axis.is_padded and not strategy.pads_zeros:
            interior_count = axis.count_outputs(length) - sum(axis.count_border_outputs(length))
            gaps[index] = length - axis.stride * interior_count
            slab_fraction += (axis.before + gaps[index] + axis.after) / length
    is_valid = all(gap >= 0 for gap in gaps.values())
    return gaps if is_valid and slab_fraction <= _MAX_SLAB_FRACTION else {}


def _list_reaches(
    strategies: Strategies, geometry: Geometry, gaps: dict[int, int], size: Sequence[int]
) -> dict[int, int]:
    """Return how many lines at each end determine each slab, or nothing if one needs all."""
    reaches = {}
    for index in gaps:
        reach = strategies[index].reach(geometry[index].before)
        if reach is None or 2 * reach >= size[index]:
            return {}
        reaches[index] = max(reach, 1)  # a constant pad still takes its shape from a line
    return reaches


def _get_group_size(strategies: Strategies) -> int:
    return math.lcm(*(strategy.batch_multiple for strategy in strategies))


def _number_positions(
    size: Sequence[int], group_size: int, ends: dict[int, tuple[int, int]] | None = None
) -> Tensor:
    """Number a group's positions from 1. The axes in `ends` keep only so many lines at each end."""
    numbers = torch.arange(group_size, device="cpu")[:, None]
    for index, length in enumerate(size):
        first, last = (ends or {}).get(index, (length, 0))
        lines = torch.arange(length, device="cpu")
        numbers = numbers[..., None] * length + torch.cat([lines[:first], lines[length - last :]])
    return numbers + 1
