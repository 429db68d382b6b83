"""Reads and adds to a fixed list of a tensor's positions, with one operator for all of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.primitives import is_channels_last


class Positions:
    """Blocks of `[batch, channels, *size]`, each of whose positions refers to one of a tensor."""

    @torch.inference_mode(False)  # a backward pass may save the indices
    def __init__(self, blocks: Sequence[Tensor], device: torch.device) -> None:
        """Each of `blocks` is `[group_size, 1, *size]`, and holds positions or 0 for a zero.

        Positions are numbered from 1 through a group of consecutive samples.
        """
        self.group_size, self.sizes = len(blocks[0]), [block.shape[2:] for block in blocks]
        self.counts = [block.numel() for block in blocks]
        numbers = torch.cat([block.flatten() for block in blocks])
        self.indices = (numbers - 1).clamp(min=0).to(device)
        self.zeros = None if numbers.all() else (numbers == 0).nonzero()[:, 0].to(device)

    def read_blocks(self, x: Tensor) -> list[Tensor]:
        dim = 1 if is_channels_last(x) else 2
        flat = self._flatten(x, dim)
        if dim == 1:
            values = flat.index_select(1, self.indices)
        else:
            values = flat.gather(2, self.indices.expand(*flat.shape[:2], -1))
        values = values if self.zeros is None else values.index_fill_(dim, self.zeros, 0)
        parts = values.split(self.counts, dim) if len(self.counts) > 1 else [values]
        return [self._unflatten(part, self.sizes[i], dim) for i, part in enumerate(parts)]

    def add_blocks(self, x: Tensor, blocks: Sequence[Tensor]) -> Tensor:
        """The adjoint of `read_blocks`. It writes to `x` if that is dense and has no groups."""
        dim = 1 if is_channels_last(x) else 2
        flat = self._flatten(x, dim)
        values = torch.cat([self._flatten(block, dim) for block in blocks], dim)
        values = values if self.zeros is None else values.index_fill_(dim, self.zeros, 0)
        if dim == 1:
            flat.index_add_(1, self.indices, values)
        else:
            flat.scatter_add_(2, self.indices.expand(*flat.shape[:2], -1), values)
        return self._unflatten(flat, x.shape[2:], dim)

    def _flatten(self, x: Tensor, dim: int) -> Tensor:
        """Return `x` in three dimensions, with the positions of each group along `dim`."""
        batch_size, channels, *size = x.shape
        group_count, length = batch_size // self.group_size, self.group_size * x.shape[2:].numel()
        if dim == 1:
            return x.movedim(1, -1).reshape(group_count, length, channels)
        if self.group_size > 1:
            x = x.reshape(group_count, self.group_size, channels, *size).transpose(1, 2)
        return x.reshape(group_count, channels, length)

    def _unflatten(self, flat: Tensor, size: Sequence[int], dim: int) -> Tensor:
        batch_size, channels = flat.shape[0] * self.group_size, flat.shape[3 - dim]
        if dim == 1:
            return flat.reshape(batch_size, *size, channels).movedim(-1, 1)
        if self.group_size > 1:
            flat = flat.reshape(*flat.shape[:2], self.group_size, *size).transpose(1, 2)
        return flat.reshape(batch_size, channels, *size)


# Autograd alone would allocate a full-size gradient for each of these two.


class ReadBlocks(torch.autograd.Function):
    """Returns `x` and its blocks. Only one convolution may consume the returned `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Positions) -> Any:
        ctx.positions = positions
        # Autograd would return a view of `x` itself, which loses channels-last in a batch of 1.
        return x.detach(), *positions.read_blocks(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *blocks: Tensor) -> Any:
        # The convolution has allocated `gradient`, so only a second derivative can alias it.
        gradient = gradient.clone() if torch.is_grad_enabled() else gradient
        return ctx.positions.add_blocks(gradient, blocks), None


class AddBlocks(torch.autograd.Function):
    """Adds blocks to the output `y` of a convolution, in place."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, positions: Positions, *blocks: Tensor) -> Tensor:
        ctx.positions = positions
        ctx.mark_dirty(y)
        positions.add_blocks(y, blocks)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None, *ctx.positions.read_blocks(gradient)
