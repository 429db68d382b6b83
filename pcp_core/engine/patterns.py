"""The distinct patterns in which a filter's taps overlap padding: 9 for a 3×3 filter."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcp_core.geometry import Axis, Geometry, ceil_div

# Up to this tap count, a table of all patterns or a matrix for all positions is small.
MAX_SMALL_KERNEL = 128


class Patterns(NamedTuple):
    """The patterns of a convolution at one input size.

    A window with no real tap counts as one with no padding, as both have the ratio 1.
    """

    indices: Tensor  # [*output_size], the pattern index of each output position
    real_counts: Tensor  # [patterns], the number of taps over real input
    padded_counts: Tensor  # [patterns], the number of taps over padding
    is_unscaled: Tensor  # [patterns], true where no tap is padded
    axis_masks: list[Tensor]  # [taps, patterns] for each axis, 1 for a tap over real input

    def sum_padded_taps(self, tap_sums: Tensor) -> Tensor:
        """Reduce `tap_sums` from `[channels, taps]` to `[channels, patterns]`, axis by axis."""
        real_sums = tap_sums.unflatten(1, [mask.shape[0] for mask in self.axis_masks])
        for mask in self.axis_masks:
            real_sums = real_sums.movedim(1, -1)
            if torch.compiler.is_dynamo_compiling():  # a matrix product would not be fused
                real_sums = (real_sums[..., None] * mask).sum(-2)
            else:
                real_sums = real_sums @ mask
        return tap_sums.sum(1, keepdim=True) - real_sums.flatten(1)

    def move_to_device(self, device: torch.device, dtype: torch.dtype) -> "Patterns":
        """Return a copy on `device`, without `indices`, which is as large as a feature map."""
        tensors = (self.real_counts, self.padded_counts, *self.axis_masks)
        real, padded, *masks = (tensor.to(dtype).to(device) for tensor in tensors)
        return Patterns(torch.empty(0), real, padded, self.is_unscaled.to(device), masks)


def build_distinct_patterns(geometry: Geometry, size: Sequence[int]) -> Patterns:
    """Return each pattern once, on the CPU, where deduplication needs no synchronization."""
    masks, indices = [], []
    for axis, length in zip(geometry, size, strict=True):
        mask = _mask_real_taps(axis, length, torch.arange(axis.count_outputs(length), device="cpu"))
        distinct_mask, index = torch.unique_consecutive(mask, dim=0, return_inverse=True)
        masks.append(distinct_mask)
        indices.append(index)
    return _combine_axes(masks, indices, torch.float64)


_trace_cache: ContextVar[dict[Any, Patterns] | None] = ContextVar("pattern cache", default=None)


@contextmanager
def cache_patterns() -> Iterator[None]:
    """Reuse pattern nodes across the layers of one trace that have equal geometry and size."""
    token = _trace_cache.set({})
    try:
        yield
    finally:
        _trace_cache.reset(token)


def get_symbolic_patterns(
    geometry: Geometry, size: Sequence[int], output_size: Sequence[int], prototype: Tensor
) -> Patterns:
    """Return the patterns of the border and of one interior position, valid at any `size`."""
    cache = None if torch.compiler.is_dynamo_compiling() else _trace_cache.get()
    if cache is None:
        return _build_symbolic_patterns(geometry, size, output_size, prototype)
    # Strings, because comparing symbolic sizes would specialize the graph to the example's size.
    key = (repr(geometry), repr(list(size)), prototype.dtype, prototype.device)
    if key not in cache:
        cache[key] = _build_symbolic_patterns(geometry, size, output_size, prototype)
    return cache[key]


def _build_symbolic_patterns(
    geometry: Geometry, size: Sequence[int], output_size: Sequence[int], prototype: Tensor
) -> Patterns:
    masks, indices = [], []
    for axis, length, output_count in zip(geometry, size, output_size, strict=True):
        leading, trailing = [ceil_div(width, axis.stride) for width in axis.max_widths]
        rows = torch.arange(leading + 1 + trailing, device=prototype.device)
        skipped_count = output_count - (leading + 1 + trailing)
        sample_positions = torch.where(rows > leading, rows + skipped_count, rows)
        masks.append(_mask_real_taps(axis, length, sample_positions))
        positions = torch.arange(output_count, device=prototype.device)
        trailing_indices = (positions - skipped_count).clamp(min=leading)
        indices.append(torch.where(positions < leading, positions, trailing_indices))
    return _combine_axes(masks, indices, prototype.dtype)


def _mask_real_taps(axis: Axis, size: int, positions: Tensor) -> Tensor:
    """Return a `[positions, taps]` mask that is true where the tap is over real input."""
    offsets = torch.arange(0, axis.kernel_span + 1, axis.dilation, device=positions.device)
    input_indices = torch.add(offsets - axis.before, positions[:, None], alpha=axis.stride)
    return (input_indices >= 0) & (input_indices < size)


def _combine_axes(masks: list[Tensor], indices: list[Tensor], dtype: torch.dtype) -> Patterns:
    masks = [mask.to(dtype).T for mask in masks]
    tap_count = math.prod([mask.shape[0] for mask in masks])
    index, counts = indices[0], masks[0].sum(0)
    for mask, axis_index in zip(masks[1:], indices[1:], strict=True):
        index = index[..., None] * mask.shape[1] + axis_index
        counts = (counts[:, None] * mask.sum(0)).flatten()
    counts = torch.where(counts == 0, tap_count, counts)
    return Patterns(index, counts, tap_count - counts, counts == tap_count, masks)
