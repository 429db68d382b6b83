"""Pads an input with extension strategies, in operations that any tracer can record."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pcp_core.engine import primitives
from pcp_core.engine.onnx_pads import can_pad_as_onnx, pad_as_onnx
from pcp_core.engine.primitives import Parameters, ZeroPaddedConv, get_memory_format, is_traced
from pcp_core.geometry import Axis, Geometry
from pcp_core.strategy import ExtensionStrategy, Strategies

Step = Callable[[Tensor, Parameters], Tensor]


def extend_input(
    x: Tensor, strategies: Strategies, geometry: Geometry, parameters: Parameters
) -> Tensor:
    """Return a copy of `x` that `strategies` have padded by the widths of `geometry`."""
    for step in list_padding_steps(x, strategies, geometry):
        x = step(x, parameters)
    return x


def list_padding_steps(x: Tensor, strategies: Strategies, geometry: Geometry) -> list[Step]:
    """Return the calls that in turn pad an input of the shape of `x`."""
    indices, steps = [index for index, axis in enumerate(geometry) if axis.is_padded], []
    for index in indices:
        primitives.check_batch_size(strategies[index], x.shape[0])
    is_joint = len(indices) > 0 and all(strategies[i] is strategies[indices[0]] for i in indices)
    if is_joint and not (strategy := strategies[indices[0]]).defines_pad:
        is_joint = can_pad_as_onnx(x, strategy.torch_mode, tuple([a.max_widths for a in geometry]))
    for group in [indices] if is_joint else [[index] for index in indices]:
        strategy = strategies[group[0]]
        # Strategies receive Python integers even if the widths are symbolic.
        widths = tuple([a.max_widths if i in group else (0, 0) for i, a in enumerate(geometry)])
        if can_pad_as_onnx(x, strategy.torch_mode, widths):
            step: Step = partial(pad_as_onnx, strategy.torch_mode, widths)
        elif is_joint:
            step = partial(primitives.compute_padded, strategy, widths)
        else:
            step = partial(_extend_axis, strategy, 2 + group[0], widths[group[0]], is_traced(x))
        steps.append(step)
        for index in group:
            if geometry[index].is_dynamic:
                steps.append(partial(_crop_axis, 2 + index, geometry[index], x.shape[2 + index]))
    return steps


def _extend_axis(
    strategy: ExtensionStrategy,
    dim: int,
    widths: tuple[int, int],
    is_symbolic: bool,
    x: Tensor,
    parameters: Parameters,
) -> Tensor:
    first, last = primitives.compute_blocks(strategy, x, dim, *widths, parameters)
    # `cat` returns channels-last only if all its inputs have that format.
    layout = torch.preserve_format if is_symbolic else get_memory_format(x)
    first, last = first.to(x.dtype, memory_format=layout), last.to(x.dtype, memory_format=layout)
    return torch.cat([first, x, last], dim)


def _crop_axis(dim: int, axis: Axis, size: int, x: Tensor, _: Parameters) -> Tensor:
    """Crop `x`, which was padded from `size` by `axis.max_widths`, to the widths of `axis`."""
    return x.narrow(dim, axis.max_widths[0] - axis.before, axis.before + size + axis.after)


def split_zero_axes(strategies: Strategies, geometry: Geometry) -> tuple[Geometry, Geometry]:
    """Split `geometry` into explicit padding and the zeros that the convolution adds itself."""
    explicit, implicit = [], []
    for index, axis in enumerate(geometry):
        is_read_later = not all(later.preserves_zeros for later in strategies[index + 1 :])
        is_implicit = strategies[index].pads_zeros and not is_read_later
        explicit.append(axis.replace_widths(0, 0) if is_implicit else axis)
        implicit.append(axis if is_implicit else axis.replace_widths(0, 0))
    return tuple(explicit), tuple(implicit)


def extend_symbolic(
    strategies: Strategies,
    geometry: Geometry,
    groups: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    parameters: Parameters,
) -> Tensor:
    explicit, implicit = split_zero_axes(strategies, geometry)
    extended = extend_input(x, strategies, explicit, parameters)
    return ZeroPaddedConv(implicit, groups)(extended, weight, bias)
