from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated

from typer import Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command


@define_command
@options.add_model_options(pretrained=False, weights=None)
def benchmark_model(
    spec: options.ModelSpec,
    padding: Annotated[str, Option(help="Comma-separated strategies.")] = "zero,pcp,spcp,apcp",
    input_shape: Annotated[
        list[str] | None,
        Option(metavar="N,C,H,W", help="By default, the model's, or 16×16 and 192×192."),
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each shape.")] = 5,
    device: options.Device = None,
    precision: options.Precision = None,
) -> CommandResult:
    """Measure each strategy's parameters, ratio memory, FLOPs and latency in a model."""
    from pcp_core.benchmark.costs import bench, build_cost_tables
    from pcp_core.utils.devices import resolve_device, use_precision

    shapes = list(filter(None, map(options.parse_shape, input_shape or [])))
    target = resolve_device(device or "auto")
    model = spec.load_model().to(target)
    with use_precision(target, precision) if precision else nullcontext():
        costs = bench(model, padding, shapes, seconds=seconds)
    blocks = [block for table in build_cost_tables(costs) for block in (table, "")]
    return CommandResult({"model": spec.name, "costs": list(map(asdict, costs))}, blocks)
