"""The low-level torch calls of the engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import has_torch_function_unary

from pcp_core.errors import PcpError
from pcp_core.geometry import Geometry, Widths, flatten_widths
from pcp_core.strategy import ExtensionStrategy
from pcp_core.utils.torch_internals import is_recording_operators

Parameters = dict[str, Tensor]  # a strategy's learned parameters
Plan = Callable[[Tensor, Tensor, Tensor | None, Parameters, Tensor | None], Tensor]
"""A convolution of an input with a weight and bias, given `Parameters` and frozen tap sums."""

# By whether the device is a CPU. The accelerators' value is an estimate.
MAX_SMALL_SIZES = {True: 1 << 18, False: 1 << 22}
_BIAS_SHAPE = (-1, 1, 1, 1)
_FUNCTIONAL_CONVS: tuple[Callable[..., Tensor], ...] = (F.conv1d, F.conv2d, F.conv3d)
_ATEN_CONVS = tuple(getattr(torch.ops.aten, f"conv{dims}d").default for dims in (1, 2, 3))


def is_traced(x: Tensor) -> bool:
    """Return whether a compiler, an exporter or a function transform is tracing `x`.

    A strategy must then use only standard tensor operations, with no cache or custom gradient.

    Examples:
        >>> x = torch.ones(2, 3)
        >>> pcp.is_traced(x)
        False
        >>> torch.vmap(lambda row: torch.tensor(pcp.is_traced(row)))(x)
        tensor([True, True])
    """
    return torch.compiler.is_compiling() or type(x) is not Tensor or is_recording_operators()


def is_static(value: Any) -> bool:
    """Return whether the integer `value` is the same at every input size of the traced graph."""
    if not torch.compiler.is_dynamo_compiling():
        return isinstance(value, int)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(value)


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1


def get_memory_format(x: Tensor) -> torch.memory_format:
    if x.dim() in (4, 5) and is_channels_last(x):
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def is_small(element_count: int, device: torch.device) -> bool:
    """Return whether a pass over so many elements costs no more than a few calls."""
    return element_count <= MAX_SMALL_SIZES[device.type == "cpu"]


def reshape_bias(bias: Tensor, y: Tensor) -> Tensor:
    """Return `bias` in the dtype of `y`, shaped to broadcast over its spatial axes."""
    bias = bias if bias.dtype is y.dtype else bias.to(y.dtype)
    return bias.view(*_BIAS_SHAPE[: y.dim() - 1])


def compute_blocks(
    strategy: ExtensionStrategy, x: Tensor, dim: int, before: int, after: int, params: Parameters
) -> tuple[Tensor, Tensor]:
    """Return the two blocks of `strategy`. A wrong width would silently shift the output."""
    first, last = strategy.extend(x, dim, before, after, **params)
    if isinstance(first.shape[dim], Tensor):  # under torch.jit.trace
        return first, last
    if first.shape[dim] != before or last.shape[dim] != after:
        raise PcpError(
            f"'{strategy}' returned blocks of widths {first.shape[dim]} and {last.shape[dim]} "
            f"along dim {dim}; expected before={before} and after={after}."
        )
    return first, last


def compute_padded(
    strategy: ExtensionStrategy, widths: Widths, x: Tensor, parameters: Parameters
) -> Tensor:
    """Return the result of `strategy.pad`. A wrong size would silently shift the output."""
    padded = strategy.pad(x, widths, **parameters)
    if not is_traced(x):
        expected = [*x.shape[:2], *(n + sum(w) for n, w in zip(x.shape[2:], widths, strict=True))]
        if list(padded.shape) != expected:
            raise PcpError(
                f"'{strategy}' padded shape {list(x.shape)} by widths={widths} to "
                f"{list(padded.shape)}; expected {expected}."
            )
    return padded.to(x.dtype)


def check_batch_size(strategy: ExtensionStrategy, batch_size: int) -> None:
    if strategy.batch_multiple > 1 and batch_size % strategy.batch_multiple != 0:
        raise PcpError(
            f"'{strategy}' pads groups of {strategy.batch_multiple} consecutive samples, but got "
            f"batch size {batch_size}; expected a multiple of {strategy.batch_multiple}."
        )


class ZeroPaddedConv:
    """A convolution with symmetric or asymmetric zero padding."""

    def __init__(self, geometry: Geometry, groups: int) -> None:
        self.is_compiling = torch.compiler.is_compiling()
        padding = tuple([0 if a.is_dynamic else min(a.before, a.after) for a in geometry])
        is_asymmetric = any(axis.is_dynamic or axis.before != axis.after for axis in geometry)
        remainder = [(a.before - n, a.after - n) for a, n in zip(geometry, padding, strict=True)]
        self.explicit_widths = flatten_widths(remainder) if is_asymmetric else None
        self.conv_index = len(geometry) - 1
        strides = tuple([axis.stride for axis in geometry])
        self.arguments = (strides, padding, tuple([axis.dilation for axis in geometry]), groups)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.explicit_widths is not None:
            x = torch.constant_pad_nd(x, self.explicit_widths)
        # An enclosing converted module intercepts the functional call and would pad again.
        # The ATen operator bypasses it, but costs 4 µs more.
        if self.is_compiling or has_torch_function_unary(x):
            return _ATEN_CONVS[self.conv_index](x, weight, bias, *self.arguments)
        return _FUNCTIONAL_CONVS[self.conv_index](x, weight, bias, *self.arguments)
