"""Checks that a model with periodic padding commutes with a roll of its input.

Outputs are compared by a permutation-invariant fingerprint. The test is therefore independent of
a module's layout, and holds for token sequences and pooled features too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.converter.events import Trace, WindowEvent
from pcp_core.converter.examples import trace_guessed_input
from pcp_core.converter.padding_analysis import use_original_padding
from pcp_core.converter.trace import isolate_run, trace_model
from pcp_core.errors import PcpError, format_error
from pcp_core.geometry import round_up
from pcp_core.layers.calls import TRANSPOSED
from pcp_core.layers.pad_marks import get_mark
from pcp_core.utils.devices import disable_tf32
from pcp_core.utils.module_state import is_sharded
from pcp_core.utils.tensor_trees import copy_tensors, iterate_tensors
from pcp_core.utils.torch_internals import map_leaves_of_type

_FREQUENCIES = (1.0, 2.3, 3.7)
# The root mean square change, relative to the output's, that counts as float32 rounding error.
_TOLERANCE = 2e-4
_LENGTH_MULTIPLE = 128


@dataclass(frozen=True)
class RollTest:
    """Whether rolling the input along the periodic axes only rolls the output.

    Attributes:
        passed: `None` if the test could not be run.
        layer: The first module that breaks it; empty for the root module.
        message: The result as a sentence.
    """

    passed: bool | None
    layer: str | None
    message: str


@dataclass
class _CallRecord:
    module: nn.Module
    input_fingerprints: list[Tensor]
    output_fingerprints: list[Tensor] = field(default_factory=list)
    children: list["_CallRecord"] = field(default_factory=list)


@disable_tf32()
def run_roll_test(model: nn.Module, trace: Trace, axes: list[int]) -> RollTest:
    """Roll the arguments in `trace` along `axes` (-1 is the last) and compare the outputs."""
    if any(p.is_meta or is_sharded(p) for p in model.parameters()):
        return _report_skip("the weights are sharded, offloaded or on the meta device")
    with use_original_padding(model):
        trace = trace if trace.args or trace.kwargs else trace_guessed_input(model)
        if trace.error or (image := _find_image((trace.args, trace.kwargs))) is None:
            return _report_skip("it needs an example input")
        axes = [axis for axis in axes if -axis <= image.dim() - 2] or [-1]
        plan = _plan_roll(model, trace, axes)
    if plan is None:
        # An unpadded window shrinks its input, so the output is not a roll at any size.
        event = next((e for e in trace.windows if _is_cropping_window(e, axes)), None)
        if event is None:
            return _report_skip("it needs an example whose sizes are multiples of twice the stride")
        return _report_failure(model, event.caller.module)
    trace, shifts = plan
    try:
        try:
            original, rolled = _record_roll(model, trace, axes, shifts, repeats=1)
        except PcpError:  # a strategy may need even sizes at every resolution
            original, rolled = _record_roll(model, trace, axes, shifts, repeats=2)
    except Exception as error:
        return _report_skip(f"the model failed ({format_error(error)})")
    if not _has_mismatch(original.output_fingerprints, rolled.output_fingerprints):
        return RollTest(True, None, "Roll test: passed.")
    return _report_failure(model, _find_first_mismatch(original, rolled))


def _record_roll(
    model: nn.Module, trace: Trace, axes: list[int], shifts: list[int], repeats: int
) -> tuple[_CallRecord, _CallRecord]:
    """Run `model` on the traced arguments, stretched by `repeats`, and on their roll."""
    arguments, scales = (trace.args, trace.kwargs), list[Tensor]()
    for axis in axes:
        arguments = _map_images(
            arguments, partial(Tensor.repeat_interleave, repeats=repeats, dim=axis)
        )
    original = _record_calls(model, arguments, scales, trace.disable_hooks)
    arguments = _map_images(arguments, lambda x: x.roll(shifts, axes))
    return original, _record_calls(model, arguments, scales, trace.disable_hooks)


def _report_failure(model: nn.Module, module: nn.Module) -> RollTest:
    layer = next(name for name, other in model.named_modules() if other is module)
    label = f"'{layer or '(model)'}' ({type(module).__name__})"
    return RollTest(False, layer, f"Roll test: {label} is the first to break it.")


def _report_skip(reason: str) -> RollTest:
    return RollTest(None, None, f"Roll test: not run, as {reason}.")


def _find_image(arguments: Any) -> Tensor | None:
    """Return the first argument with spatial axes. A waveform may have no channel axis."""
    tensors = list(iterate_tensors(arguments))
    return next((x for dims in (2, 1) for x in tensors if x.dim() > dims), None)


def _map_images(arguments: Any, function: Any) -> Any:
    """Apply `function` to the first argument with spatial axes, and to all of the same size."""
    image: Any = _find_image(arguments)

    def apply_to_image(x: Tensor) -> Tensor:
        return function(x) if (x.dim(), x.shape[2:]) == (image.dim(), image.shape[2:]) else x

    return map_leaves_of_type(Tensor, apply_to_image, arguments)


def _iterate_inputs(trace: Trace, axes: Sequence[int]) -> Iterator[Any]:
    """Yield random arguments of the example's size, and then of sizes that strides divide."""
    arguments, generator = (trace.args, trace.kwargs), torch.Generator().manual_seed(0)
    image: Any = _find_image(arguments)
    lengths = [image.shape[axis] for axis in axes]
    rounded = [round_up(n, _LENGTH_MULTIPLE) for n in lengths]

    def randomize_image(new_lengths: Sequence[int], x: Tensor) -> Tensor:
        shape = list(x.shape)
        for axis, length in zip(axes, new_lengths, strict=True):
            shape[axis] = length
        return torch.randn(shape, generator=generator).to(x) if x.is_floating_point() else x

    for candidate in dict.fromkeys(map(tuple, (lengths, [2 * n for n in lengths], rounded))):
        yield _map_images(arguments, partial(randomize_image, candidate))


def _plan_roll(model: nn.Module, trace: Trace, axes: list[int]) -> tuple[Trace, list[int]] | None:
    """Return a trace whose sizes are multiples of the strides, and a shift for each axis."""
    plan = None
    for arguments in _iterate_inputs(trace, axes):
        candidate, image = trace_model(model, *arguments), _find_image(arguments)
        if candidate.error or image is None:
            continue
        strides = [_measure_stride(candidate, image, axis) for axis in axes]
        lengths = [image.shape[a] // s if s else 0 for a, s in zip(axes, strides, strict=True)]
        if min(lengths) > 1:
            plan = (candidate, [s * max(n // 3, 1) for s, n in zip(strides, lengths, strict=True)])
        if min(lengths) > 2:  # at length 2 a roll equals a flip, which masks some failures
            break
    return plan


def _measure_stride(trace: Trace, image: Tensor, axis: int) -> int:
    """Return the stride of the coarsest feature map, or 0 if it does not divide the input."""
    length, stride = image.shape[axis], 1
    for event in trace.windows:
        if not _has_window_axis(event, axis) or event.operation.dims < min(image.dim() - 2, 2):
            continue
        output_length = event.output_size[axis]
        is_pooled = output_length == 1 and event.size[axis] <= event.geometry[axis].kernel_span + 1
        if output_length >= length or (is_pooled and not _is_padded(event, axis)):
            continue
        if length % output_length == 0:
            stride = math.lcm(stride, length // output_length)
        elif event.geometry[axis].stride > 1:
            return 0
    return stride


def _has_window_axis(event: WindowEvent, axis: int) -> bool:
    return event.operation.kind != TRANSPOSED and event.operation.dims >= -axis


def _is_padded(event: WindowEvent, axis: int) -> bool:
    return event.geometry[axis].is_padded or any(event.explicit_widths[axis])


def _is_cropping_window(event: WindowEvent, axes: Sequence[int]) -> bool:
    return any(
        event.geometry[axis].kernel_span >= event.geometry[axis].stride
        and not _is_padded(event, axis)
        for axis in axes
        if _has_window_axis(event, axis)
    )


def _record_calls(
    model: nn.Module, arguments: Any, scales: list[Tensor], disable_hooks: bool
) -> _CallRecord:
    """Run `model`. The first run appends each tensor's scale to `scales`; the second reads it."""
    stack, recorded_scales = [_CallRecord(model, [])], iter(list(scales))

    def compute_fingerprints(value: Any) -> list[Tensor]:
        fingerprints = []
        # A padded tensor repeats some values, which depend on the roll.
        for x in (x for x in iterate_tensors(value) if x.numel() and not get_mark(x)):
            values = x.float().nan_to_num(0, 0, 0).flatten()
            scales.append(next(recorded_scales, None) or _measure_scale(values))
            sums = [(values * (f / scales[-1])).sin_().sum() for f in _FREQUENCIES]
            tolerance = max(_TOLERANCE, 4 * torch.finfo(x.dtype).eps)
            bound = tolerance * (math.sqrt(x.numel()) + x.numel() / 100)
            fingerprints.append(torch.stack(sums).cpu() / bound)
        return fingerprints

    def push_call(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        stack.append(_CallRecord(module, compute_fingerprints((args, kwargs))))

    def pop_call(module: nn.Module, args: Any, output: Any) -> None:
        call = stack.pop()
        call.output_fingerprints = compute_fingerprints(output)
        stack[-1].children.append(call)

    with isolate_run(model, disable_hooks) as modules:
        for module in modules:
            module.register_forward_pre_hook(push_call, with_kwargs=True)
            module.register_forward_hook(pop_call)
        args, kwargs = copy_tensors(arguments)
        model(*args, **kwargs)
    return stack[0].children[0]


def _measure_scale(values: Tensor) -> Tensor:
    """Return the standard deviation, but not so small that rounding error exceeds the tolerance."""
    deviation, mean = torch.std_mean(values, correction=0)
    return deviation + mean.abs() / 100 + 1e-30


def _has_mismatch(expected: list[Tensor], actual: list[Tensor]) -> bool:
    pairs = zip(expected, actual, strict=False)
    return len(expected) != len(actual) or any((a - b).abs().max() > 1 for a, b in pairs)


def _find_first_mismatch(original: _CallRecord, rolled: _CallRecord) -> nn.Module:
    """Descend into the first child whose outputs differ, unless its inputs already differ."""
    for child, rolled_child in zip(original.children, rolled.children, strict=False):
        if _has_mismatch(child.input_fingerprints, rolled_child.input_fingerprints):
            break
        if _has_mismatch(child.output_fingerprints, rolled_child.output_fingerprints):
            return _find_first_mismatch(child, rolled_child)
    return original.module
