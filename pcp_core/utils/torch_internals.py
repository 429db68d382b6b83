"""Every private name of torch and spandrel that pcp uses, and its access to the call stack.

Each has a test that fails if the library changes it.
"""

import inspect
import operator
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, _utils, nn
from torch._C import _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack, has_torch_function_unary
from torch.utils import _python_dispatch, _pytree, checkpoint

ConvolutionBase = nn.modules.conv._ConvNd
CONV_FORWARD = "_conv_forward"
"""The method of `nn.Conv1d` to `nn.Conv3d` that receives the weight and bias."""
SAVE_STATE, LOAD_STATE = "_save_to_state_dict", "_load_from_state_dict"
"""The methods of `nn.Module` that write and read its own entries of a `state_dict`."""
COMPILED_MODULE = "_orig_mod"
"""The attribute in which `torch.compile` keeps the module that it wraps."""
MODULE_CALL_FILE = nn.Module._call_impl.__code__.co_filename
COMPILED_PAD = torch._C._nn.pad
"""Dynamo inlines `F.pad`, and shows a function mode only this inner call."""

TENSOR_BUILDERS: dict[str, Any] = {
    f"torch._utils.{builder.__name__}": builder
    for builder in (_utils._rebuild_tensor, _utils._rebuild_tensor_v2, _utils._rebuild_parameter)
}
"""The functions that a pickled dense tensor or parameter calls, by their names in the pickle."""

TorchDispatchMode = _python_dispatch.TorchDispatchMode
disable_torch_function = torch._C.DisableTorchFunction
disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
disable_dispatch_modes = _python_dispatch._disable_current_modes
list_function_modes = _get_current_function_mode_stack
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_function_transform_active = torch._C._are_functorch_transforms_active
create_wrapper_tensor = Tensor._make_wrapper_subclass
clone_lazily = torch._lazy_clone
list_leaves, map_leaves_of_type = _pytree.tree_leaves, _pytree.tree_map_only
is_mutating_operator = operator.attrgetter("_schema.is_mutable")
get_view_base = operator.attrgetter("_base")
get_backward_hooks = operator.attrgetter("_backward_hooks")
get_spandrel_call = operator.attrgetter("_call_fn")
"""Return the function of a model and an image that a spandrel descriptor calls."""
get_symbol = operator.attrgetter("node._expr")
"""Return a `SymInt`'s own symbol, also where a guard has equated it with another."""


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def bind_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call of an ATen overload by name, with their defaults."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(operator._schema.arguments)
    }


def get_parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def get_state_metadata(state: Any) -> dict[str, Any]:
    """Return the dictionary that a `state_dict` holds for each module, by the module's name."""
    return getattr(state, "_metadata", {})


def get_hook_dict(module: nn.Module, kind: str) -> dict[int, Any]:
    """`kind` is `forward`, `forward_pre`, `load_state_dict_pre` or `load_state_dict_post`."""
    return getattr(module, f"_{kind}_hooks")


def discard_compiled_call(module: nn.Module) -> None:
    module._compiled_call_impl = None


def get_version(x: Tensor) -> int | None:
    """Return the counter of in-place writes, which compiled code and inference mode lack."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def is_exporting() -> bool:
    # In torch 2.11, `torch.compiler.is_exporting()` is true in every compiled function.
    return torch.compiler._is_exporting_flag


def is_recording_operators() -> bool:
    """Return whether a tracer, function transform, forward AD or selective checkpoint is active."""
    if _is_tracing() or is_function_transform_active() or forward_ad._current_level >= 0:
        return True
    modes = _python_dispatch._get_current_dispatch_mode_stack() if count_dispatch_modes() else ()
    return bool(modes) and any(type(mode).__module__ == checkpoint.__name__ for mode in modes)


def is_plain_call(x: Tensor) -> bool:
    """Return whether nothing traces, transforms or overrides the calls on `x`."""
    # This repeats part of `is_recording_operators`, because each call costs every layer 1 µs.
    return not (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or has_torch_function_unary(x)
        or count_dispatch_modes()
        or _is_tracing()
        or is_function_transform_active()
        or forward_ad._current_level >= 0
    )


def allow_unit_sizes() -> Any:
    """Return a context in which `torch.export` does not assume that every size exceeds 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def expose_pad_to_modes() -> bool:
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().add(COMPILED_PAD)
    return True


# It runs while tracing. `torch.compiler.assume_constant_result` would import Dynamo.
expose_pad_to_modes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def iterate_caller_frames() -> Iterator[FrameType]:
    """Yield the frames above the function that iterates, innermost first."""
    frame = (frame := inspect.currentframe()) and frame.f_back
    while frame := frame and frame.f_back:
        yield frame


def find_checkpoint_function(frame: FrameType) -> tuple[Any, str] | None:
    """Return the object and attribute that hold the function which `frame` checkpoints."""
    code = frame.f_code
    if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
        # torch's reentrant checkpoint, and its copies in other libraries.
        return frame.f_locals["ctx"], "run_function"
    if code.co_filename == checkpoint.__file__ and "gen" in frame.f_locals:
        return inspect.getgeneratorlocals(frame.f_locals["gen"])["new_frame"], "recompute_fn"
    return None
