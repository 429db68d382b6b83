"""The ratio table: one ratio for each output channel and pattern."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.patterns import Patterns
from pcp_core.engine.primitives import Parameters
from pcp_core.strategy import RatioStrategy, Taps


def get_table_dtype(weight: Tensor) -> torch.dtype:
    """Return at least float32: half precision cannot represent sums of thousands of weights."""
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def sum_channels(strategy: RatioStrategy, weight: Tensor) -> Tensor:
    """Return the `[out_channels, *kernel]` sums of `weight`, which determine the ratios."""
    return strategy.tap_values(weight).sum(1, dtype=get_table_dtype(weight))


def sum_taps(strategy: RatioStrategy, weight: Tensor) -> Tensor:
    """Return those sums as `[out_channels, taps]`, with a gradient only if `strategy` tracks it."""
    weight = weight if strategy.tracks_weight_gradient() else weight.detach()
    return sum_channels(strategy, weight).flatten(1)


def disable_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which operators on the device of `x` retain their precision."""
    if x.is_meta or not torch.is_autocast_enabled(device_type := x.device.type):
        return nullcontext()
    return torch.autocast(device_type, enabled=False)


def compute_ratio_table(
    strategy: RatioStrategy,
    patterns: Patterns,
    channels: int,
    parameters: Parameters,
    sums: Tensor | None,
) -> Tensor:
    """Return `[out_channels, patterns]` ratios, or `[1, patterns]` if equal for all channels.

    `channels` is the input channel count of a group, and `sums` the strategy's tap sums, if any.
    """
    counts = patterns.real_counts
    with disable_autocast(counts):
        if sums is None:
            sums = padded_sum = counts.new_zeros(1, 1)
        else:
            padded_sum = patterns.sum_padded_taps(sums := sums.to(counts.dtype))
        taps = Taps(counts, patterns.padded_counts, channels, padded_sum, sums)
        table = torch.where(patterns.is_unscaled, 1.0, strategy.ratio(taps, **parameters))
    return table[None] if table.dim() == 1 else table
