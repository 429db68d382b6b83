"""The overlap of a sliding window with padding, in integer arithmetic."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Integers = TypeVar("Integers", int, "Tensor")

Widths = tuple[tuple[int, int], ...]
"""Padding before and after the input, for each spatial axis."""

Region = tuple[slice, ...]
"""An index into a `[batch, channel, *spatial]` tensor."""

Regions = Sequence[Region]
FULL_SLICE = slice(None)


class Axis(NamedTuple):
    """A sliding window along one spatial axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    is_dynamic: bool = False  # the widths depend on the input size, so they may be symbolic

    @property
    def kernel_span(self) -> int:
        """The distance from the first tap to the last."""
        return self.dilation * (self.kernel - 1)

    @property
    def is_padded(self) -> bool:
        return self.is_dynamic or self.before > 0 or self.after > 0

    @property
    def max_widths(self) -> tuple[int, int]:
        """Upper bounds on `before` and `after` that are valid at every input size."""
        return (
            (self.kernel_span, self.kernel_span) if self.is_dynamic else (self.before, self.after)
        )

    def replace_widths(self, before: int, after: int, is_dynamic: bool = False) -> "Axis":
        return Axis(self.kernel, self.stride, self.dilation, before, after, is_dynamic)

    def count_outputs(self, size: int) -> int:
        return (size + self.before + self.after - self.kernel_span - 1) // self.stride + 1

    def count_border_outputs(self, size: int) -> tuple[int, int]:
        """Return the numbers of leading and trailing outputs that read padding, without overlap."""
        output_count = self.count_outputs(size)
        leading = min(ceil_div(self.before, self.stride), output_count)
        interior_end = (size + self.before - self.kernel_span - 1) // self.stride + 1
        return leading, output_count - max(min(interior_end, output_count), leading)


Geometry = tuple[Axis, ...]


def ceil_div(dividend: Integers, divisor: int) -> Integers:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def expand_per_axis(value: int | Sequence[int], dims: int) -> tuple[int, ...]:
    """Return `value` as a tuple, repeating a single value `dims` times as torch does."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * dims if len(values) == 1 else values


def build_geometry(
    kernel: Sequence[int],
    stride: int | Sequence[int],
    padding: str | int | Sequence[int],
    dilation: int | Sequence[int],
) -> Geometry:
    """Return the geometry for the arguments of a torch convolution or pool."""
    dims = len(kernel)
    strides, dilations = expand_per_axis(stride, dims), expand_per_axis(dilation, dims)
    axes = [Axis(kernel[i], strides[i], dilations[i]) for i in range(dims)]
    if not isinstance(padding, str):
        widths = expand_per_axis(padding, dims)
        return tuple([axes[i].replace_widths(widths[i], widths[i]) for i in range(dims)])
    if padding == "same":
        return tuple(
            [a.replace_widths(a.kernel_span // 2, a.kernel_span - a.kernel_span // 2) for a in axes]
        )
    return tuple(axes)


def add_padding(geometry: Geometry, widths: Widths, is_dynamic: bool) -> Geometry:
    """Return `geometry` with `widths` added to its padding."""
    pairs = zip(geometry, widths, strict=True)
    return tuple([a.replace_widths(a.before + w[0], a.after + w[1], is_dynamic) for a, w in pairs])


def add_widths(widths: Widths, last_widths: Widths) -> Widths:
    """Return `widths` with `last_widths` added to its last axes."""
    extra = (((0, 0),) * len(widths) + last_widths)[-len(widths) :]
    return tuple([(a[0] + b[0], a[1] + b[1]) for a, b in zip(widths, extra, strict=True)])


def is_within_kernel_span(geometry: Geometry, widths: Widths) -> bool:
    """Return whether every window still overlaps real input with `widths` of extra padding."""
    return all(
        before + axis.before <= axis.kernel_span and after + axis.after <= axis.kernel_span
        for axis, (before, after) in zip(geometry, widths, strict=True)
    )


def flatten_widths(widths: Sequence[tuple[int, int]]) -> list[int]:
    """Return `widths` in the order of `torch.nn.functional.pad`: last axis first."""
    return [width for pair in reversed(widths) for width in pair]


def get_edge_slices(size: int, leading: int, trailing: int) -> list[slice]:
    """Return the fewest slices that cover the first `leading` and last `trailing` of `size`."""
    if leading + trailing >= size:
        return [FULL_SLICE]
    if leading == trailing == 1:
        return [slice(0, size, size - 1)]
    edges = [slice(0, leading), slice(size - trailing, size)]
    return [edge for edge in edges if edge.stop > edge.start]
