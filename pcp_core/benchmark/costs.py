"""`bench`: the time, memory and FLOPs of a model with each strategy."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pcp_core.benchmark.timing import measure_time_ratios
from pcp_core.converter.conversion import convert, freeze, restore
from pcp_core.converter.examples import build_extra_arguments, create_zero_input, run_model
from pcp_core.converter.selection import unwrap_model
from pcp_core.errors import PcpError
from pcp_core.layers.layout import to_channels_last
from pcp_core.layers.padding import get_padding_state
from pcp_core.models.input_shape import find_input_error, get_declared_shape, infer_input_shape
from pcp_core.plugins.strategy_parser import get_strategy, normalize_strategy_names
from pcp_core.reporting.tables import Table
from pcp_core.strategy import get_batch_multiple
from pcp_core.utils.torch_internals import TorchDispatchMode

DEFAULT_SECONDS = 5.0
DEFAULT_STRATEGIES = ("zero", "pcp", "spcp", "apcp")
_DEFAULT_SIDES = (16, 192)  # the paper's input sizes
_REDUCTIONS = ("sum", "mean", "linalg_vector_norm", "var", "var_mean", "amax")


@dataclass(frozen=True)
class Cost:
    """The cost of one strategy in one model, for one input shape.

    Attributes:
        padding: The strategy.
        shape: The input shape.
        parameters: The parameter count, including the strategy's.
        ratio_bytes: The memory of the frozen model's cached ratios.
        flops: Convolutions and matrix products, plus one for each element of an elementwise
            operation or a sum. Ratios that depend on the weights are computed in the call.
        live_seconds: The duration of such a call.
        frozen_seconds: The duration of a call after `freeze`.
    """

    padding: str
    shape: list[int]
    parameters: int
    ratio_bytes: int
    flops: int
    live_seconds: float
    frozen_seconds: float


def bench(
    model: nn.Module,
    paddings: str | Sequence[str] = DEFAULT_STRATEGIES,
    shapes: Sequence[Sequence[int]] | None = None,
    *,
    seconds: float = DEFAULT_SECONDS,
) -> list[Cost]:
    """Measure inference with each strategy, on the device of `model` and without modifying it.

    Args:
        model: Any model that `convert` accepts.
        paddings: The strategies.
        shapes: The input shapes. By default the model's declared shape; if it has none, those of
            16×16 and 192×192 that it accepts. The batch size is the smallest for all strategies.
        seconds: How long to time each shape, in interleaved rounds.

    Examples:
        >>> model = torch.nn.Conv2d(1, 1, 3, padding=1, bias=False)
        >>> [cost.flops for cost in pcp.bench(model, "zero,pcp", [(1, 1, 10, 10)], seconds=0)]
        [1800, 1900]
    """
    if not (names := normalize_strategy_names(paddings)):
        raise PcpError(f"paddings={paddings!r} is empty; expected at least one strategy.")
    unconverted = restore(copy.deepcopy(unwrap_model(model)))
    batch_size = math.lcm(*(get_batch_multiple(get_strategy(name)) for name in names))
    shapes = shapes or [(batch_size, *shape[1:]) for shape in _list_default_shapes(unconverted)]
    models = {name: convert(copy.deepcopy(unconverted), name, example=shapes[0]) for name in names}
    return measure_costs(models, shapes, seconds)


def _list_default_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    shape = infer_input_shape(model)
    if get_declared_shape(model) or len(shape) != 4:
        return [shape]
    squares = [(*shape[:2], side, side) for side in _DEFAULT_SIDES]
    return [square for square in squares if not find_input_error(model, square)] or [shape]


def measure_costs(
    models: Mapping[str, nn.Module], shapes: Sequence[Sequence[int]], seconds: float | None = None
) -> list[Cost]:
    costs, seconds = [], DEFAULT_SECONDS if seconds is None else seconds
    for shape in shapes:
        live = {name: to_channels_last(copy.deepcopy(m).eval()) for name, m in models.items()}
        frozen = {name: freeze(copy.deepcopy(model)) for name, model in live.items()}
        x = create_zero_input(next(iter(live.values())), shape)
        x.copy_(torch.rand(x.shape, generator=torch.Generator().manual_seed(0)))
        extra = build_extra_arguments(next(iter(live.values())), x)
        jobs = {(name, "frozen"): partial(model, x, **extra) for name, model in frozen.items()}
        jobs |= {(name, "live"): partial(model, x, **extra) for name, model in live.items()}
        with torch.no_grad():
            baseline_seconds, ratios = measure_time_ratios(jobs, seconds)
        for name, model in live.items():
            states = filter(None, map(get_padding_state, frozen[name].modules()))
            ratio_bytes = sum(state.plans.count_cached_bytes() for state in states)
            parameter_count = sum(map(Tensor.numel, model.parameters()))
            flops = _count_flops(model, x)
            durations = [baseline_seconds * ratios[name, mode] for mode in ("live", "frozen")]
            costs.append(Cost(name, list(shape), parameter_count, ratio_bytes, flops, *durations))
    return costs


@torch.no_grad()
def _count_flops(model: nn.Module, x: Tensor) -> int:
    with FlopCounterMode(display=False) as products, _ElementwiseFlopCounter() as elementwise:
        run_model(model.requires_grad_(False), x)
    return products.get_total_flops() + elementwise.flops


class _ElementwiseFlopCounter(TorchDispatchMode):
    """torch's counter omits pointwise operations and reductions, which are a ratio's only cost."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _REDUCTIONS:
            self.flops += args[0].numel()
        elif torch.Tag.pointwise in func.tags and name != "clone" and isinstance(result, Tensor):
            self.flops += result.numel() * result.is_floating_point()
        return result


def build_cost_tables(costs: Sequence[Cost]) -> list[Table]:
    """Return one table per input shape, with ratios relative to its first strategy."""
    header = ["strategy", "parameters", "ratio memory (KiB)", "MFLOPs", "× first"]
    header += ["live (ms)", "× first", "frozen (ms)", "× first"]
    tables = []
    for shape in dict.fromkeys(tuple(cost.shape) for cost in costs):
        group = [cost for cost in costs if tuple(cost.shape) == shape]
        rows = [_format_cost_row(cost, group[0]) for cost in group]
        tables.append(Table(f"Cost on {'×'.join(map(str, shape))}", header, rows))
    return tables


def _format_cost_row(cost: Cost, baseline: Cost) -> list[str]:
    row = [cost.padding, f"{cost.parameters:,}", f"{cost.ratio_bytes / 1024:,.1f}"]
    row += [f"{cost.flops / 1e6:,.2f}", f"{cost.flops / max(baseline.flops, 1):.3f}"]
    for field in ("live_seconds", "frozen_seconds"):
        seconds = getattr(cost, field)
        row += [f"{seconds * 1e3:,.3f}", f"{seconds / getattr(baseline, field):.2f}"]
    return row
