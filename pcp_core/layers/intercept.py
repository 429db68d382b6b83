"""Applies a strategy to the functional calls in a module's methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from pcp_core.engine.primitives import is_static, is_traced
from pcp_core.engine.resampling import Resize, resize_seamless
from pcp_core.engine.windows import extend_for_pool, extend_for_transposed, has_zero_side
from pcp_core.errors import PcpError
from pcp_core.geometry import add_padding
from pcp_core.layers import calls, pad_marks
from pcp_core.layers.calls import CONV, FUNCTIONS, RESIZE, TRANSPOSED, Call
from pcp_core.layers.deferred_pad import SOURCE_ATTRIBUTE, DeferredPad, defer_pad, remove_padding
from pcp_core.layers.modes import SuspendableMode, find_layer_mode
from pcp_core.layers.pad_marks import IN_PLACE_CALLS, MARK_PROPAGATING_CALLS, PadCall, get_mark
from pcp_core.layers.padding import LayerPadding
from pcp_core.layers.recomputation import propagate_to_checkpoints
from pcp_core.strategy import ORIGINAL_PADDING
from pcp_core.utils.torch_internals import COMPILED_PAD, expose_pad_to_modes


def run_intercepted(
    module: nn.Module, padding: LayerPadding, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    with InterceptMode(module, padding):
        if padding.site.pad_handling and torch.compiler.is_dynamo_compiling():
            _check_compiler_exposes_pads()
        return method(module, *args, **kwargs)


def _check_compiler_exposes_pads() -> None:
    expose_pad_to_modes()
    if get_mark(F.pad(torch.empty(1), (1, 0))) is None:
        raise PcpError(
            "This version of torch.compile hides `F.pad` from pcp, so a model with explicit pads "
            "cannot be compiled. Run it eagerly, or use `pcp.export`."
        )


def pad_and_mark(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call `F.pad` and mark the result. Graphs from `torch.fx.symbolic_trace` call this."""
    call = PadCall.parse_arguments(input, *args, **kwargs)
    padded = F.pad(input, *args, **kwargs)
    return padded if call.has_negative_width else pad_marks.mark_padded(padded, input, call)


class InterceptMode(SuspendableMode):
    """The function mode that is active during one method call of `module`."""

    def __init__(self, module: nn.Module, padding: LayerPadding) -> None:
        super().__init__()
        self.module, self.padding = module, padding
        self.may_recompute = not torch.compiler.is_compiling() and torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_suspended:
            return func(*args, **kwargs)
        if func in FUNCTIONS:
            self._wrap_checkpoints()
            return self._run_window(func, args, kwargs)
        if func is F.interpolate:
            self._wrap_checkpoints()
            return self._run_resize(args, kwargs)
        if self.padding.site.pad_handling:
            if func is F.pad or (func is COMPILED_PAD and torch.compiler.is_dynamo_compiling()):
                self._wrap_checkpoints()
                return self._run_pad(args, kwargs)
            if func in MARK_PROPAGATING_CALLS:
                return pad_marks.propagate_mark(func, args, func(*args, **kwargs))
            if func in IN_PLACE_CALLS:
                pad_marks.clear_mark(args[0])
        return func(*args, **kwargs)

    def _wrap_checkpoints(self) -> None:
        if self.may_recompute:
            create_context = partial(InterceptMode, self.module, self.padding)
            propagate_to_checkpoints(create_context, self.module, run_intercepted.__code__)

    def _run_pad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, call = args[0], PadCall.parse_arguments(*args, **kwargs)
        if isinstance(x, fx.Proxy):
            return x.tracer.create_proxy("call_function", pad_and_mark, args, kwargs)
        is_deferred = self.padding.site.pad_handling == "defer"
        if (
            is_deferred
            and (type(x) is DeferredPad or not is_traced(x))
            and not call.has_negative_width
        ):
            widths = tuple([(int(before), int(after)) for before, after in call.widths])
            return defer_pad(x, call._replace(widths=widths))
        padded = pad_and_mark(*args, **kwargs)
        if is_deferred and not call.has_negative_width and get_mark(x) is None:
            setattr(padded, SOURCE_ATTRIBUTE, x)
        return padded

    def _run_resize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        call = Resize(*args, **kwargs)
        if isinstance(call.input, fx.Proxy) or not call.is_supported or call.align_corners:
            return F.interpolate(*args, **kwargs)
        if f"{RESIZE}{call.spatial_dims}d" not in self.padding.site.operations:
            return call.resize_tensor(call.input, call.get_output_size(), call.get_scales())
        strategies = self.padding.get_axis_strategies(call.spatial_dims, self.module.training)
        if (mode := find_layer_mode(call.input)) is None:
            return resize_seamless(call, strategies)
        return mode.run_extended(
            call.input,
            lambda x, size: resize_seamless(
                call._replace(input=x, size=call.size and size), strategies
            ),
            lambda x: F.interpolate(x, *call[1:]),
            [1] * call.spatial_dims,
        )

    def _run_window(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        operation, padding = FUNCTIONS[func], self.padding
        is_converted = operation.function_name in padding.site.operations
        if is_converted and calls.is_positional_padded_convolution(operation, args):
            return padding.convolve_marked(self.module, args[0], args[1], args[2], args[3:])
        call = calls.parse_call(operation, args, kwargs)
        if not is_converted or not (call.has_padding or get_mark(call.input)):
            return call.run_operator(call.input)
        if operation.kind == CONV:
            weight, bias, *settings = call.arguments.values()  # in positional order
            return padding.convolve_marked(self.module, call.input, weight, bias, tuple(settings))
        if (mode := find_layer_mode(call.input)) is None or get_mark(call.input):
            return self._run_extended(call)
        strides = [1 if operation.kind == TRANSPOSED else axis.stride for axis in call.geometry]
        return mode.run_extended(
            call.input,
            lambda x, _: self._run_extended(call._replace(input=x)),
            call.run_operator,
            strides,
        )

    def _run_extended(self, call: Call) -> Tensor:
        x, geometry, is_pool = call.input, call.geometry, call.operation.kind != TRANSPOSED
        strategies = self.padding.get_axis_strategies(len(geometry), self.module.training)
        is_native, retained = [has_zero_side(s) for s in strategies], ((0, 0),) * len(geometry)
        if is_pool and (mark := self.padding.match_mark(x, call.operation, geometry)):
            retained = mark.widths
            x, widths = remove_padding(x, retained, [not native for native in is_native])
            is_dynamic = not all(is_static(width) for pair in widths for width in pair)
            geometry = add_padding(geometry, widths, is_dynamic)
        is_unbatched = x.dim() == len(geometry) + 1
        x = x[None] if is_unbatched else x
        if is_pool:
            padding = [axis.before if is_native[i] else 0 for i, axis in enumerate(call.geometry)]
            ceil_mode = call.arguments["ceil_mode"]
            x, crops = extend_for_pool(x, strategies, geometry, ceil_mode, retained)
        else:
            strategies = tuple([s if s.is_seamless else ORIGINAL_PADDING for s in strategies])
            output_padding, crops = call.arguments["output_padding"], []
            x, padding = extend_for_transposed(x, strategies, geometry, output_padding)
        y = call.run_operator(x, padding=padding)
        for crop in crops:
            y = y.narrow(*crop).clone()  # dense, because callers may call `view` on it
        return y[0] if is_unbatched else y
