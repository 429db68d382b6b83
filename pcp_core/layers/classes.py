"""The subclasses that converted modules are switched to.

A subclass keeps the module's identity, hooks and `state_dict`. Unlike a method stored on the
instance, it also stays correctly bound in copies and replicas.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pcp_core.errors import PcpError
from pcp_core.geometry import flatten_widths
from pcp_core.layers.freezing import detect_folding
from pcp_core.layers.intercept import run_intercepted
from pcp_core.layers.padding import STATE_ATTRIBUTE
from pcp_core.layers.records import RECORD_KEY, record_layer
from pcp_core.layers.site import Site
from pcp_core.strategy import Padding
from pcp_core.utils import torch_internals
from pcp_core.utils.torch_internals import (
    CONV_FORWARD,
    LOAD_STATE,
    SAVE_STATE,
    ConvolutionBase,
    get_parameter_dict,
)

WIDTHS_ATTRIBUTE = "pcp_widths"
_ORIGINAL_CLASS = "_pcp_original_class"
# These packages build a new zero-padded layer from a convolution's attributes.
_REBUILDING_PACKAGES = ("torch.utils.mkldnn", "torch.ao.", "optimum.quanto")


def get_original_class(module: nn.Module) -> Any:
    """Return the class that `module` had before the conversion."""
    original_class = getattr(type(module), _ORIGINAL_CLASS, None)
    return original_class or parametrize.type_before_parametrizations(module)


def switch_class(module: nn.Module, converted: type | None) -> None:
    """Insert `converted` into the MRO of `module`, or remove the converted class if it is None."""
    old_class, original_class = type(module), get_original_class(module)
    if converted is None:
        converted = next(cls for cls in old_class.__mro__ if _ORIGINAL_CLASS in vars(cls))
        module.__class__ = _replace_base(old_class, converted, original_class)
    else:
        module.__class__ = _replace_base(old_class, original_class, converted)
    # Tools such as accelerate store the method that they wrap on the instance.
    for attribute, value in list(vars(module).items()):
        if name := get_bound_method_name(module, value, old_class):
            vars(module)[attribute] = MethodType(getattr(type(module), name), module)


def get_bound_method_name(module: nn.Module, value: Any, cls: type) -> str | None:
    """Return the name of the method of `cls` that `value` is, bound to `module`."""
    if not (isinstance(value, MethodType) and value.__self__ is module):
        return None
    names = ("forward", CONV_FORWARD, getattr(value, "__name__", ""))
    return next((name for name in names if getattr(cls, name, None) is value.__func__), None)


def _replace_base(cls: Any, old: type, new: type) -> type:
    """Return `cls` with `new` for `old`. Parametrization and FSDP subclasses stay outermost."""
    if cls is old or not issubclass(cls, old):
        return new if cls is old else cls
    bases = tuple(_replace_base(base, old, new) for base in cls.__bases__)
    return type(cls)(cls.__name__, bases, dict(vars(cls)))


def build_members(base: Any, strategy: Padding | None, site: Site, adapted: bool) -> dict[str, Any]:
    """Return overrides that intercept `site.methods`, or call the engine if there are none."""

    def extra_repr(self: Any) -> str:
        fields = [base.extra_repr(self), f"pcp={strategy}" if strategy else None]
        return ", ".join(filter(None, fields))

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            detect_folding(self, name, value)
        base.__setattr__(self, name, value)

    def save_state(self: nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
        getattr(base, SAVE_STATE)(self, destination, prefix, keep_vars)
        record_layer(self, destination, prefix)

    def load_state(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        getattr(base, LOAD_STATE)(self, *args, **kwargs)
        # The list is shared with the root module, which has already reported the key.
        unexpected_keys = args[5] if len(args) > 5 else kwargs["unexpected_keys"]
        if RECORD_KEY in unexpected_keys:
            unexpected_keys.remove(RECORD_KEY)

    members: dict[str, Any] = {_ORIGINAL_CLASS: base, "extra_repr": extra_repr}
    members |= {SAVE_STATE: save_state, LOAD_STATE: load_state}
    # torch.fx then treats the layer as a leaf exactly if it did before.
    members["__module__"] = base.__module__
    if strategy is not None and issubclass(base, ConvolutionBase):
        members |= {"__setattr__": set_attribute, "padding": _guard_attribute("padding", "")}
        members["qconfig"] = _guard_attribute("qconfig", "swap_module")
    if site.methods:
        members |= {name: _intercept_method(getattr(base, name)) for name in site.methods}
    elif adapted:
        members["forward"] = _run_adapted_forward
    else:
        members |= {"forward": _run_direct_forward, CONV_FORWARD: _conv_forward}
    return members


def _guard_attribute(name: str, reader_prefix: str) -> property:
    """Return a property that raises in the `_REBUILDING_PACKAGES` functions with `reader_prefix`.

    A layer's attributes describe only part of its padding, so a copy built from them is wrong.
    """

    def get_value(self: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.pcp_widths if name == "padding" else None
        if name not in vars(self):
            raise AttributeError(name)
        caller = next(torch_internals.iterate_caller_frames())
        package = caller.f_globals.get("__name__", "")
        if (
            package.startswith(_REBUILDING_PACKAGES)
            and caller.f_code.co_name.startswith(reader_prefix)
            and caller.f_locals.get("self") is not self
            and vars(self)[name] is not None
        ):
            raise PcpError(
                f"{package} would replace a converted {type(self).__name__} with a zero-padded "
                "one. Exclude the layer, or quantize the graph that `torch.export` returns."
            )
        return vars(self)[name]

    def set_value(self: Any, value: Any) -> None:
        vars(self)[name] = value
        # Dynamo 2.11 reads even `__dict__["padding"]` through the property, hence a second name.
        vars(self)[WIDTHS_ATTRIBUTE] = vars(self)["padding"]

    return property(get_value, set_value, lambda self: vars(self).pop(name))


# A wrapper may still reference these methods after `restore`. They then call the original methods.


def _run_direct_forward(self: Any, input: Tensor) -> Tensor:
    # `self.weight` goes through Module.__getattr__, which costs as much as our dispatch.
    parameters = get_parameter_dict(self)
    if "weight" in parameters and "bias" in parameters:
        return self._conv_forward(input, parameters["weight"], parameters["bias"])
    return self._conv_forward(input, self.weight, self.bias)


def _conv_forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if STATE_ATTRIBUTE not in self.__dict__:
        return type(self)._conv_forward(self, x, weight, bias)
    settings = (self.stride, self.pcp_widths, self.dilation, self.groups)
    return self.pcp_padding.convolve_marked(self, x, weight, bias, settings)


def _run_adapted_forward(self: Any, x: Tensor) -> Tensor:
    if STATE_ATTRIBUTE not in self.__dict__:
        return type(self).forward(self, x)
    padding, weight = self.pcp_padding, self.weight
    widths = padding.pad_widths(self, x.shape[2 - weight.dim() :])
    settings = (self.stride, 0, self.dilation, self.groups)
    if padding.is_zero:  # the same calls as the original layer, for bitwise equal output
        x = torch.constant_pad_nd(x, flatten_widths(widths))
        return padding.convolve_unpadded(self, x, weight, self.bias, settings)
    return padding.convolve_unpadded(self, x, weight, self.bias, settings, widths, is_dynamic=True)


def _intercept_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if STATE_ATTRIBUTE not in self.__dict__:
            return method(self, *args, **kwargs)
        return run_intercepted(self, self.pcp_padding, method, args, kwargs)

    call_method.__wrapped__ = _create_signature_stub(method)
    return call_method


def _create_signature_stub(method: Callable[..., Any]) -> FunctionType:
    """Return a `__wrapped__` target that has the parameters of `method`, but not its code.

    `torch.fx` needs the parameters. `torch.jit.script` would compile the code without its padding.
    """
    code = inspect.unwrap(method).__code__
    variadic_flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    argument_count = code.co_argcount + code.co_kwonlyargcount + variadic_flags.bit_count()
    stub_code = _reject_call.__code__.replace(
        co_argcount=code.co_argcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_flags=_reject_call.__code__.co_flags | variadic_flags,
        co_varnames=code.co_varnames[:argument_count],
        co_nlocals=argument_count,
    )
    stub = FunctionType(stub_code, globals(), method.__name__)
    stub.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return stub


def _reject_call() -> None:
    raise PcpError("A converted method cannot be unwrapped, as it would lose its padding.")
