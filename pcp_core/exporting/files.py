"""Writes an exported program in each file format, and opens the file for its verification."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

FileRunner = Callable[..., Any]
"""Runs a file on an input tensor and the model's other keyword arguments."""


def write_program(program: ExportedProgram, path: Path) -> FileRunner:
    program.example_inputs = None
    _rewrite_ceil_divisions(program.graph_module)
    torch.export.save(program, path)
    return torch.export.load(path).module()


def _flatten_inputs(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for name, value in inputs.items():
        flat |= _flatten_inputs(value) if isinstance(value, Mapping) else {name: value}
    return flat


def write_onnx(
    program: ExportedProgram, path: Path, extra: Mapping[str, Any], metadata: Mapping[str, str]
) -> FileRunner:
    import onnxruntime

    names = ["input", *_flatten_inputs(extra)]
    exported = torch.onnx.export(program, input_names=names, dynamo=True, verbose=False)
    assert exported is not None
    _rename_axes(exported.model.graph)
    _rename_outputs(exported.model.graph)
    exported.model.metadata_props.update(metadata)
    exported.save(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run_session(x: Tensor, **arguments: Any) -> list[Tensor]:
        inputs = {k: v.cpu().numpy() for k, v in _flatten_inputs({"input": x, **arguments}).items()}
        return list(map(torch.from_numpy, session.run(None, inputs)))

    return run_session


def _rewrite_ceil_divisions(module: torch.fx.GraphModule) -> None:
    """Rewrite SAME padding's `math.ceil(a / b)`, which torch cannot serialize, as `-(-a // b)`."""
    for node in module.graph.find_nodes(op="call_function", target=math.ceil):
        quotient: Any = node.args[0]
        if quotient.target is operator.truediv:
            size, stride = quotient.args
            with module.graph.inserting_before(node):
                negated = module.graph.call_function(operator.neg, (size,))
                floor = module.graph.call_function(operator.floordiv, (negated, stride))
            negated.meta = {**node.meta, "val": -size.meta["val"]}
            floor.meta = {**node.meta, "val": -node.meta["val"]}
            node.target, node.args = operator.neg, (floor,)
    module.recompile()


def _rename_outputs(graph: Any) -> None:
    """Name the outputs `output`, `output_1` and so on, in place of their last operators."""
    names = [f"output_{index}" if index else "output" for index in range(len(graph.outputs))]
    values = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    used_names = {value.name for value in values}
    for value in values:
        if value.name in names:  # a parameter or a submodule may have such a name
            name = value.name
            while name in used_names or name in names:
                name += "_"
            value.name = name
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name


def _rename_axes(graph: Any) -> None:
    """Replace torch's numbered symbols with axis names, also in the outputs' size expressions."""
    shape = graph.inputs[0].shape
    axis_names = ["batch", "channels", *["depth", "height", "width"][5 - len(shape) :]]
    names = dict(zip(map(str, shape), axis_names, strict=False))
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = type(value.shape)(
                dim
                if isinstance(dim, int) or dim.value is None
                else re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), dim.value)
                for dim in value.shape
            )
