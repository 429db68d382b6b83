"""Writes a model as ONNX or as a `torch.export` program, and verifies the file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pcp_core.converter.conversion import freeze
from pcp_core.converter.examples import (
    build_extra_arguments,
    create_zero_input,
    get_min_batch_size,
    run_model,
)
from pcp_core.converter.selection import unwrap_model
from pcp_core.engine.onnx_pads import use_onnx_pads
from pcp_core.engine.patterns import cache_patterns
from pcp_core.errors import PcpError, format_error
from pcp_core.exporting.files import write_onnx, write_program
from pcp_core.exporting.guards import Shape, iterate_violations
from pcp_core.exporting.metadata import build_metadata
from pcp_core.models.input_shape import infer_input_shape
from pcp_core.streaming.tiler import Tiler
from pcp_core.utils.devices import disable_tf32
from pcp_core.utils.extras import import_extra
from pcp_core.utils.files import check_writable, create_temporary_directory, rename_atomically
from pcp_core.utils.module_state import preserve_state
from pcp_core.utils.torch_internals import allow_unit_sizes, list_leaves

Runner = Callable[[Tensor], Any]
Writer = Callable[[Path, Tensor], tuple[Runner, ExportedProgram]]
TestCase = tuple[Tensor, list[Tensor]]  # an input and the eager model's outputs

_SMALL_SIZES = (1, 2, 3, 4, 5, 8, 16, 17, 32, 33, 64, 75, 96, 128)
# The maximum error, relative to the largest output magnitude.
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}


class _VerificationError(PcpError):
    """The exported file does not match the eager model."""


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes:
        path: The output file.
        dynamic_size: Whether it accepts other sizes than the example's. It does if the model does.
        errors: For each verified input shape, the maximum difference from the eager model,
            relative to the largest output magnitude.
        tiling: For an image-to-image model that can be tiled exactly, the result of `Tiler.needs`.
    """

    path: Path
    dynamic_size: bool
    errors: dict[Shape, float]
    tiling: list[dict[str, int]] | None = None


@disable_tf32()
def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: Tensor | Sequence[int] | None = None,
    *,
    overwrite: bool = False,
) -> ExportResult:
    """Write a file that runs without pcp, with dynamic batch and spatial size.

    The file is first verified at an even, an odd and a very small size, where the model accepts
    them. If it differs from the eager model, nothing is written. The model is not modified.
    An ONNX file's metadata has the labels, preprocessing, task, padding and tile overlap.

    Args:
        model: A model that takes one tensor, or a diffusers U-Net.
        path: Ends in `.onnx`, or in `.pt2` for a `torch.export` program.
        example: An input or its shape. By default the shape is inferred.
        overwrite: Replace an existing file.

    Examples:
        >>> model = pcp.convert(torch.nn.Conv2d(3, 3, 3, padding=1), "replicate")
        >>> pcp.export(model, "model.pt2", (1, 3, 8, 8)).tiling
        [{'overlap': 1, 'alignment': 1}, {'overlap': 1, 'alignment': 1}]
    """
    output_path, model = Path(path).expanduser(), unwrap_model(model)
    check_destination(output_path, overwrite)
    with preserve_state(model):
        freeze(model.eval())
        model.register_forward_hook(lambda _, __, output: _to_builtin_containers(output))
        shape = _resolve_example_shape(model, example)
        test_cases = _create_test_cases(model, shape)
        is_dynamic = any(x.shape[2:] != shape[2:] for x, _ in test_cases)
        traced_input, tiling = test_cases[0][0], None
        # Tiling fails for a classifier, and for a model with a global receptive field.
        with suppress(Exception):
            tiling = Tiler(model).needs(traced_input) if is_dynamic else None
        dynamic_dims = [0, *range(2, len(shape))] if is_dynamic else [0]
        write_file = partial(_write_file, model, dynamic_dims, build_metadata(model, tiling))
        write = partial(_write_verified_file, model, output_path, test_cases, write_file)
        try:
            errors = write(traced_input)
        except _VerificationError:
            # A U-Net may resize its skips only for odd sizes, and that branch suits every size.
            odd_inputs = [x for x, _ in test_cases[1:2] if x.shape[-1] % 2]
            if example is not None or not odd_inputs:
                raise
            errors = write(odd_inputs[0])
    return ExportResult(output_path, is_dynamic, errors, tiling)


def _write_verified_file(
    model: nn.Module, path: Path, test_cases: list[TestCase], write_file: Writer, x: Tensor
) -> dict[Shape, float]:
    """Export `model` as traced on `x`, and return the error at each verified shape."""
    with create_temporary_directory(path) as directory:
        temporary_path = directory / path.name
        runner, program = write_file(temporary_path, x)
        errors = {tuple(case[0].shape): _verify_outputs(runner, *case) for case in test_cases}
        if path.suffix == ".onnx":
            _verify_branches(model, runner, iterate_violations(program, tuple(x.shape)), errors)
        # A very large ONNX model stores its weights in a second file, which is renamed first.
        for file in sorted(directory.iterdir(), key=lambda file: file == temporary_path):
            rename_atomically(file, path.with_name(file.name))
    return errors


def check_destination(path: Path, overwrite: bool) -> None:
    if path.suffix not in (".onnx", ".pt2"):
        raise PcpError(f"{path} must end in .onnx, or in .pt2 for a torch.export program.")
    check_writable(path, overwrite)
    for package in ("onnx", "onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        import_extra(package, "ONNX export")


def _to_builtin_containers(output: Any) -> Any:
    """Replace classes such as `ModelOutput`, without whose library the file would not load."""
    if isinstance(output, Mapping):
        return {key: _to_builtin_containers(value) for key, value in output.items()}
    if isinstance(output, tuple | list):
        items = list(map(_to_builtin_containers, output))
        return items if isinstance(output, list) else tuple(items)
    if is_dataclass(output):
        return _to_builtin_containers({k: v for k, v in vars(output).items() if v is not None})
    return output


@torch.no_grad()
def _list_outputs(runner: Runner, x: Tensor) -> list[Tensor]:
    return [y for y in list_leaves(runner(x.clone())) if isinstance(y, Tensor)]


def _create_test_case(model: nn.Module, shape: Shape) -> TestCase | Exception:
    """Return a random input with the outputs of `model`, or its error if it rejects `shape`."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x = create_zero_input(model, shape).copy_(values)
    try:
        with preserve_state(model):  # some layers cache the first input size
            return x, _list_outputs(partial(run_model, model), x)
    except Exception as error:
        return error


def _resolve_example_shape(model: nn.Module, example: Tensor | Sequence[int] | None) -> Shape:
    example_shape = example.shape if isinstance(example, Tensor) else example
    shape = infer_input_shape(model) if example_shape is None else tuple(example_shape)
    if isinstance(error := _create_test_case(model, shape), Exception):
        details = f"{list(shape)} ({format_error(error)})"
        raise PcpError(f"The model does not run on an input of shape {details}. Give its shape.")
    return shape


def _create_test_cases(model: nn.Module, shape: Shape) -> list[TestCase]:
    """Return cases for `shape`'s size and the first odd, even and small size that `model` takes."""
    channel_count, size, group_size = shape[1], shape[2:], get_min_batch_size(model)

    def build_shape(group_count: int, lengths: Sequence[int], step: int) -> Shape:
        lengths = [n + step * (i + 1) for i, n in enumerate(lengths)]
        return (group_count * group_size, channel_count, *lengths)

    odd, even = [n | 1 for n in size], [n + n % 2 for n in size]
    groups = [
        [build_shape(2, size, 0), shape],
        [build_shape(3, odd, 2), build_shape(3, odd, 0)],
        [build_shape(1, even, step) for step in (2, 4, 8, 16, 32, 64)] + [build_shape(1, size, 0)],
        [build_shape(1, [n] * len(size), 0) for n in _SMALL_SIZES if n < min(size, default=0)],
    ]
    results = ((_create_test_case(model, candidate) for candidate in group) for group in groups)
    cases = (next((r for r in group if not isinstance(r, Exception)), None) for group in results)
    return list(filter(None, cases))


def _write_file(
    model: nn.Module, dynamic_dims: list[int], metadata: dict[str, str], path: Path, x: Tensor
) -> tuple[Runner, ExportedProgram]:
    """Export `model` to `path`, and return a function that runs the file, and the program."""
    extra, shapes = build_extra_arguments(model, x), torch.export.ShapesCollection()
    shapes[x] = dict.fromkeys(dynamic_dims, torch.export.Dim.AUTO)
    for tensor in list_leaves(extra):
        if isinstance(tensor, Tensor):
            shapes[tensor] = dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO)
    is_onnx = path.suffix == ".onnx"
    try:
        with allow_unit_sizes(), cache_patterns(), use_onnx_pads(is_onnx):
            program = torch.export.export(model, (x,), extra, dynamic_shapes=shapes, strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it would leak the user's paths and code
        run_file = (
            write_onnx(program, path, extra, metadata) if is_onnx else write_program(program, path)
        )
        return lambda x: run_file(x, **build_extra_arguments(model, x)), program
    except OSError:
        raise
    except Exception as error:
        raise PcpError(f"torch could not export the model ({format_error(error)}).") from error


def _verify_branches(
    model: nn.Module, runner: Runner, violations: Iterable[list[Shape]], errors: dict[Shape, float]
) -> None:
    """Verify one shape from each group of `violations`, and add the results to `errors`."""
    rejected: set[Shape] = set()
    for shapes in violations:
        for shape in () if errors.keys() & shapes else shapes:
            if shape in rejected or isinstance(case := _create_test_case(model, shape), Exception):
                rejected.add(shape)
                continue
            try:
                errors[shape] = _verify_outputs(runner, *case)
            except PcpError as error:
                raise PcpError(
                    f"{error} The model branches on its input's shape, and ONNX keeps only the "
                    "example's branch. Use torch.cond for it, or export to .pt2."
                ) from error
            break


def _verify_outputs(runner: Runner, x: Tensor, expected: list[Tensor]) -> float:
    """Return the maximum relative error of `runner(x)`, or raise if it exceeds the tolerance."""
    prefix = f"Nothing was written: at input shape {list(x.shape)} the exported model"
    try:
        actual = _list_outputs(runner, x)
    except Exception as error:
        raise _VerificationError(f"{prefix} fails ({format_error(error)}).") from error
    actual_shapes, expected_shapes = ([list(y.shape) for y in ys] for ys in (actual, expected))
    if actual_shapes != expected_shapes:
        raise _VerificationError(
            f"{prefix} returns shapes {actual_shapes}; expected {expected_shapes}."
        )
    max_error = 0.0
    for output, target in zip(actual, expected, strict=True):
        output, target = output.cpu().double(), target.cpu().double()
        difference = float((output - target).abs().max() / target.abs().max().clamp(min=1e-30))
        if not difference <= _TOLERANCE[x.dtype]:
            raise _VerificationError(
                f"{prefix} differs from the eager one by {difference:.2g} (relative)."
            )
        max_error = max(max_error, difference)
    return max_error
