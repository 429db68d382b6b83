"""Selects the regions of an output to scale, and computes the ratio at each of their positions."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.patterns import MAX_SMALL_KERNEL, build_distinct_patterns
from pcp_core.engine.primitives import Parameters, is_channels_last
from pcp_core.engine.ratios import compute_ratio_table, disable_autocast, get_table_dtype
from pcp_core.geometry import FULL_SLICE, Geometry, Region, get_edge_slices
from pcp_core.strategy import RatioStrategy


def get_ratio_map(
    strategy: RatioStrategy,
    geometry: Geometry,
    size: tuple[int, ...],
    weight: Tensor,
    y: Tensor,
    is_full_map: bool,
) -> "RatioMap":
    """Return the map for the output `y` of an input of `size`. Equal layers share it."""
    layout = (is_full_map, is_channels_last(y), y.dtype, y.device)
    filters = (weight.shape[1], get_table_dtype(weight))
    return _create_ratio_map(strategy.training, strategy, geometry, size, *filters, *layout)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # a later training step may use the map
def _create_ratio_map(_training: bool, *arguments: Any) -> "RatioMap":
    """`_training` is part of the key, because strategies compare equal in both modes."""
    return RatioMap(*arguments)


class RatioMap:
    """The regions of an output that are scaled: all of it, or disjoint strips at its edges."""

    def __init__(
        self,
        strategy: RatioStrategy,
        geometry: Geometry,
        size: tuple[int, ...],
        channels: int,
        table_dtype: torch.dtype,
        is_full_map: bool,
        channels_last: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.strategy, self.channels, self.dtype = strategy, channels, dtype
        patterns, self.channels_last = build_distinct_patterns(geometry, size), channels_last
        full_map: list[Region] = [()]
        self.regions, samples = (
            (full_map, full_map) if is_full_map else _list_strips(geometry, size)
        )
        blocks = [patterns.indices[sample] for sample in samples]
        self.sizes, self.counts = [b.shape for b in blocks], [b.numel() for b in blocks]
        self.indices = torch.cat([block.flatten() for block in blocks]).to(device)
        self.patterns, self.affine = patterns.move_to_device(device, table_dtype), None
        is_affine = strategy.affine_in_sums and strategy.reads_weights and not strategy.learnable
        if is_affine and (tap_count := math.prod(a.kernel for a in geometry)) <= MAX_SMALL_KERNEL:
            # The table of unit sums and of zero sums, in float64 so that the difference is exact.
            basis = torch.eye(tap_count + 1, tap_count, dtype=torch.float64, device="cpu")
            table = compute_ratio_table(strategy, patterns, channels, {}, basis)
            table[:-1] -= table[-1]
            self.affine = table.to(table_dtype).to(device)[:, self.indices].split(tap_count)

    def compute_ratios(self, parameters: Parameters, sums: Tensor | None) -> list[Tensor]:
        """Return the ratios of each region, in the output's memory format."""
        sums = None if sums is None else sums.flatten(1)
        if self.affine is None or sums is None:
            table = compute_ratio_table(
                self.strategy, self.patterns, self.channels, parameters, sums
            )
            if self.channels_last:
                ratios = table.T.contiguous().index_select(0, self.indices).T
            else:
                ratios = table.gather(1, self.indices.expand(len(table), -1))
        else:
            matrix, offset = self.affine
            sums = sums.to(matrix.dtype)
            with disable_autocast(sums):
                if self.channels_last:
                    ratios = torch.addmm(offset.T, matrix.T, sums.T).T
                else:
                    ratios = torch.addmm(offset, sums, matrix)
        ratios = ratios.to(self.dtype)
        parts = ratios.split(self.counts, 1) if len(self.counts) > 1 else [ratios]
        return [part.view(-1, *size) for part, size in zip(parts, self.sizes, strict=True)]


def _list_strips(geometry: Geometry, size: tuple[int, ...]) -> tuple[list[Region], list[Region]]:
    """Return the strips, and for each the spatial positions whose ratios broadcast over it."""
    strips: list[Region] = []
    samples: list[Region] = []
    interior: Region = (FULL_SLICE, FULL_SLICE)
    interior_sample: Region = ()
    for axis, length in zip(geometry, size, strict=True):
        count, (leading, trailing) = axis.count_outputs(length), axis.count_border_outputs(length)
        for edge in get_edge_slices(count, leading, trailing):
            strips.append((*interior, edge))
            samples.append((*interior_sample, edge))
        if leading + trailing == count:
            break
        interior += (slice(leading, count - trailing),)
        interior_sample += (slice(leading, leading + 1),)
    return strips, samples
