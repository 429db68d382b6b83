"""Linear prediction padding (Niemitalo et al. 2025, arXiv 2502.12300, its simplest variant)."""

from typing import Any

import torch
from torch import Tensor

import pcp_core as pcp


class Linear(pcp.ExtensionStrategy):
    """Lets the edge decay towards the channel's mean, at the rate seen inside the map."""

    name = "linear"

    def extend(self, x: Tensor, dim: int, before: int, after: int) -> tuple[Tensor, Tensor]:
        x, is_traced = x.to(torch.promote_types(x.dtype, torch.float32)), pcp.is_traced(x)
        needs_eager_grad = x.requires_grad and torch.is_grad_enabled() and not is_traced
        compute_moments = _Moments.apply if needs_eager_grad else _compute_moments
        mean, edges, energy, covariance = compute_moments(x, dim, is_traced)
        other_dims, squares = [axis for axis in range(2, x.dim()) if axis != dim], edges * edges
        edge_energy = squares.sum(other_dims, keepdim=True) if other_dims else squares
        rates = _compute_decay_rate(covariance, energy - edge_energy)
        rows = [torch.addcmul(mean, edges, rates).chunk(2, dim)]
        if before == after == 1:
            return rows[0][0], rows[0][1]
        for _ in range(1, max(before, after)):
            rows.append(torch.addcmul(mean, edges := edges * rates, rates).chunk(2, dim))
        first = torch.cat([row[0] for row in rows[::-1]], dim)
        last = torch.cat([row[1] for row in rows], dim)
        return first.narrow(dim, len(rows) - before, before), last.narrow(dim, 0, after)


def _subtract_mean(x: Tensor, mean: Tensor) -> Tensor:
    """Return `x - mean` with infinities zeroed, as one would make the channel's border NaN."""
    return (x - mean).nan_to_num_(torch.nan, 0, 0)


def _compute_moments(x: Tensor, dim: int, is_traced: bool) -> tuple[Tensor, ...]:
    """Return the mean of `x`, and its centered edges, energy and lag-1 covariance along `dim`."""
    spatial_dims, size = list(range(2, x.dim())), x.shape[dim]
    mean = x.mean(spatial_dims, keepdim=True).nan_to_num(0, 0, 0)
    z = _subtract_mean(x, mean)
    # Both edges form one tensor, because call overhead dominates for such small ones.
    if is_traced or size == 1:  # slices with `size - 1` are invalid for a single row
        edges = torch.cat([z.narrow(dim, 0, 1), z.narrow(dim, size - 1, 1)], dim)
        padded = torch.cat([z, torch.zeros_like(z.narrow(dim, 0, 1))], dim)
        products = z * padded.narrow(dim, 1, size)
    else:
        edges = z[(slice(None),) * dim + (slice(0, size, size - 1),)]
        products = z.narrow(dim, 0, size - 1) * z.narrow(dim, 1, size - 1)
    return mean, edges, (z * z).sum(spatial_dims, True), products.sum(spatial_dims, True)


class _Moments(torch.autograd.Function):
    """Avoids the full-size gradient that autograd would allocate for each slice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, is_traced: bool) -> tuple[Tensor, ...]:
        (mean, edges, *sums), ctx.dim = _compute_moments(x, dim, is_traced), dim
        ctx.save_for_backward(x, mean)
        return mean, edges.clone(), *sums  # a view would keep the centered map alive

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (x, mean), dim = ctx.saved_tensors, ctx.dim
        grad_mean, grad_edges, grad_energy, grad_covariance = gradients
        z, last = _subtract_mean(x, mean), x.shape[dim] - 1
        grad_z = z * (2 * grad_energy)
        for end in (0, 1):
            grad_z.narrow(dim, end, last).addcmul_(z.narrow(dim, 1 - end, last), grad_covariance)
            grad_z.narrow(dim, end * last, 1).add_(grad_edges.narrow(dim, end, 1))
        spatial_dims = list(range(2, x.dim()))
        grad_offset = (grad_mean - grad_z.sum(spatial_dims, keepdim=True)) / x.shape[2:].numel()
        return grad_z.add_(grad_offset), None, None


def _compute_decay_rate(covariance: Tensor, variance: Tensor) -> Tensor:
    """Return `covariance / variance`, inverted if its magnitude exceeds 1, or 0 if both are 0."""
    scale = covariance.abs().maximum(variance).clamp(min=torch.finfo(variance.dtype).tiny)
    return (covariance / scale) * (variance / scale)


@pcp.hookimpl
def pcp_strategies() -> list[type[pcp.PaddingStrategy]]:
    return [Linear]
