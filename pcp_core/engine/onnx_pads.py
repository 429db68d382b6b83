"""Writes a strategy that has a `torch_mode` as one ONNX `Pad`.

`F.pad` would do that too, but it restricts the graph to inputs that are larger than the widths.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from pcp_core.geometry import Widths

_ONNX_MODES = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}
_MIN_OPSET = 19  # the first with "wrap"
_is_enabled = ContextVar("is_enabled", default=False)


@contextmanager
def use_onnx_pads(is_enabled: bool) -> Iterator[None]:
    """Trace pads as ONNX nodes. The resulting program has no meaning in torch."""
    token = _is_enabled.set(is_enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def can_pad_as_onnx(x: Tensor, torch_mode: str | None, widths: Widths) -> bool:
    """Return whether this trace is for ONNX, and a `Pad` is correct at every size of `x`."""
    if torch.compiler.is_dynamo_compiling() or not _is_enabled.get():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if torch_mode not in _ONNX_MODES or not all(type(n) is int for pair in widths for n in pair):
        return False
    # ONNX Runtime reflects only once, and up to version 1.30 it is silently wrong if it must wrap
    # more than once.
    min_sizes = [max(pair) + (torch_mode == "reflect" and any(pair)) for pair in widths]
    return torch_mode == "replicate" or all(
        min_size <= 1 or statically_known_true(size >= min_size)
        for size, min_size in zip(x.shape[2:], min_sizes, strict=True)
    )


def pad_as_onnx(torch_mode: str | None, widths: Widths, x: Tensor, _parameters: object) -> Tensor:
    starts, ends = zip((0, 0), (0, 0), *widths, strict=True)
    return torch.onnx.ops.symbolic(
        "Pad",
        (x, torch.tensor([*starts, *ends])),
        {"mode": _ONNX_MODES[torch_mode or ""]},
        dtype=x.dtype,
        shape=[n + start + end for n, start, end in zip(x.shape, starts, ends, strict=True)],
        version=_MIN_OPSET,
    )
