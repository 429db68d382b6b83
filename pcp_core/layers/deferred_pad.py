"""A pad that never runs if a strategy replaces it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.primitives import get_memory_format
from pcp_core.errors import PcpError
from pcp_core.geometry import Widths, add_widths
from pcp_core.layers import pad_marks
from pcp_core.layers.pad_marks import COPYING_CALLS, MARK_PROPAGATING_CALLS, PadCall, propagate_mark
from pcp_core.utils import torch_internals
from pcp_core.utils.torch_internals import create_wrapper_tensor, get_backward_hooks, get_version

# These read a tensor's memory without going through the dispatcher.
_MEMORY_READERS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__repr__"}
_MEMORY_READERS |= {"__reduce_ex__", "__deepcopy__", "__dlpack__", "__format__"}
# In a traced graph the pad does run, but it is dead code once its consumers read this attribute.
SOURCE_ATTRIBUTE = "_pcp_pad_source"


def remove_padding(x: Tensor, widths: Widths, is_removed: Sequence[bool]) -> tuple[Tensor, Widths]:
    """Return `x` without `widths` on the last axes where `is_removed`, and the removed widths."""
    removed_widths = tuple([pair if is_removed[i] else (0, 0) for i, pair in enumerate(widths)])
    if type(x) is DeferredPad and x.can_bypass_pad:
        source, flags = x.get_source(), [False] * x.dim() + list(is_removed)
        if mark := pad_marks.get_mark(source):
            source, _ = remove_padding(source, mark.widths[-len(is_removed) :], is_removed)
        pairs = zip(x.call.widths, flags[-len(x.call.widths) :], strict=True)
        call = x.call._replace(widths=tuple([(0, 0) if flag else pair for pair, flag in pairs]))
        return call.pad_tensor(source) if any(map(any, call.widths)) else source, removed_widths
    remains_padded = [pair != (0, 0) for i, pair in enumerate(widths) if not is_removed[i]]
    if hasattr(x, SOURCE_ATTRIBUTE) and not any(remains_padded):
        source = getattr(x, SOURCE_ATTRIBUTE)
        if source.shape[: -len(widths)] == x.shape[: -len(widths)]:
            return source, removed_widths
    for index, (before, after) in enumerate(widths):
        if is_removed[index]:
            dim = x.dim() - len(widths) + index
            x = x.narrow(dim, before, x.shape[dim] - before - after)
    return x, removed_widths


def materialize_pad(x: Tensor) -> Tensor:
    """Return `x` as a `Tensor`, running its pad if that was deferred."""
    return torch.ops.aten.alias(x) if type(x) is DeferredPad else x


def defer_pad(source: Tensor, call: PadCall) -> Tensor:
    needs_grad = source.requires_grad and torch.is_grad_enabled()
    with torch_internals.disable_torch_function():
        padded = _DeferPad.apply(source, call) if needs_grad else DeferredPad(source, call)
        return pad_marks.mark_padded(padded, source, call)


@lru_cache(maxsize=256)
def _compute_layout(
    shape: torch.Size, last_widths: Widths, memory_format: torch.memory_format
) -> tuple[torch.Size, tuple[int, ...]]:
    widths = add_widths(((0, 0),) * len(shape), last_widths)
    size = [length + sum(pair) for length, pair in zip(shape, widths, strict=True)]
    padded = torch.empty(size, device="meta", memory_format=memory_format)
    return padded.shape, padded.stride()


class DeferredPad(Tensor):
    """The result of a pad that runs only when something other than a converted layer reads it."""

    source: Tensor
    call: PadCall
    source_version: int | None
    cached_values: Tensor | None
    memory_format: torch.memory_format

    @staticmethod
    def __new__(cls, source: Tensor, call: PadCall) -> "DeferredPad":
        memory_format = get_memory_format(source)
        shape, strides = _compute_layout(source.shape, call.widths, memory_format)
        self = create_wrapper_tensor(cls, shape, strides, dtype=source.dtype, device=source.device)
        self.source, self.call, self.source_version = source, call, get_version(source)
        self.cached_values, self.memory_format = None, memory_format
        return self

    @property
    def can_bypass_pad(self) -> bool:
        """Whether a consumer can read `source` without skipping a hook or an in-place write."""
        return self.cached_values is None and not (get_backward_hooks(self) or self.retains_grad)

    def get_source(self) -> Tensor:
        if get_version(self.source) not in (None, self.source_version):
            raise PcpError(
                "A tensor was changed in place between `F.pad` and the use of its result, which "
                "the traced run did not do. Convert again with an `example` that takes this branch."
            )
        return self.source

    def compute_values(self) -> Tensor:
        if self.cached_values is None:
            with torch.no_grad(), torch.inference_mode(self.is_inference()):
                padded = self.call.pad_tensor(self.get_source().detach())
                self.cached_values = padded.contiguous(memory_format=self.memory_format)
        return self.cached_values

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, x = kwargs or {}, args[0] if args else None
        with torch_internals.disable_subclass_torch_function():
            if type(x) is not cls:
                return func(*args, **kwargs)
            if getattr(func, "__name__", "") in _MEMORY_READERS:
                return func(x.compute_values(), *args[1:], **kwargs)
            if func in COPYING_CALLS and x.can_bypass_pad:
                source = func(x.get_source(), *args[1:], **kwargs)
                if not isinstance(source, Tensor):
                    return source
                propagate_mark(func, [x.source], source)
                return x if source is x.source else defer_pad(source, x.call)
            if func is Tensor.__getitem__ and _is_identity_index(args[1], x.shape):
                return x
            result = func(*args, **kwargs)
            return propagate_mark(func, args, result) if func in MARK_PROPAGATING_CALLS else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        dense = torch_internals.map_leaves_of_type(cls, cls.compute_values, (args, kwargs or {}))
        dense_args, dense_kwargs = dense
        result = func(*dense_args, **dense_kwargs)
        is_in_place = torch_internals.is_mutating_operator(func) and result is dense_args[0]
        return args[0] if is_in_place else result


def _is_identity_index(index: Any, shape: Sequence[int]) -> bool:
    slices = pad_marks.expand_index(index, len(shape))
    return slices is not None and all(len(range(n)[slices[i]]) == n for i, n in enumerate(shape))


class _DeferPad(torch.autograd.Function):
    """Backpropagates through the pad, for the consumers that read the deferred result's values."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, call: PadCall) -> Tensor:
        ctx.call, ctx.shape = call, source.shape
        return DeferredPad(source, call)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            options: Any = {"dtype": gradient.dtype, "device": gradient.device}
            source = torch.zeros(ctx.shape, requires_grad=True, **options)
            padded = ctx.call.pad_tensor(source)
        return torch.autograd.grad(padded, source, gradient, create_graph=creates_graph)[0], None
