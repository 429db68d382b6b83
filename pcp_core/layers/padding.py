"""The state of a converted module, and the dispatch of its calls to the engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import has_torch_function_unary

from pcp_core.engine.extend import extend_symbolic
from pcp_core.engine.primitives import is_static, is_traced
from pcp_core.engine.traced_rescaling import rescale_symbolic
from pcp_core.errors import PcpError
from pcp_core.geometry import (
    Geometry,
    Widths,
    add_widths,
    flatten_widths,
    is_within_kernel_span,
)
from pcp_core.layers.calls import CONV, Operation, format_signature
from pcp_core.layers.deferred_pad import DeferredPad, materialize_pad, remove_padding
from pcp_core.layers.learned import get_learned_parameters
from pcp_core.layers.modes import LayerCall, LayerMode, SuspendableMode, find_layer_mode
from pcp_core.layers.pad_marks import PadMark, get_mark
from pcp_core.layers.plans import PlanCache, Settings, build_conv_geometry, get_plan_key
from pcp_core.layers.site import Site
from pcp_core.layers.strategy_calls import compute_auxiliary_loss, run_layer_strategy
from pcp_core.strategy import (
    ORIGINAL_PADDING,
    ExtensionStrategy,
    LayerStrategy,
    Padding,
    RatioStrategy,
    copy_for_training,
    get_extension_strategies,
    is_zero_padding,
    list_components,
)
from pcp_core.utils.torch_internals import (
    disable_torch_function,
    get_buffer_dict,
    is_plain_call,
    list_function_modes,
)

STATE_ATTRIBUTE = "pcp_padding"
FROZEN_SUMS = "pcp_frozen_sums"
FROZEN_TABLE = "pcp_frozen_table"


def get_padding_state(module: nn.Module) -> "LayerPadding | None":
    return vars(module).get(STATE_ATTRIBUTE)


def list_converted_layers(model: nn.Module) -> list[str]:
    """Return the names of the modules of `model` that pad with a strategy."""
    return [name for name, m in model.named_modules() if (p := get_padding_state(m)) and p.strategy]


class LayerPadding:
    """Holds no reference to its module, so copies and replicas of a model stay independent.

    With `strategy=None`, it prevents a converted ancestor from changing the module's padding.
    """

    is_from_constructor = False
    """Whether a module's constructor converted the layer, and so does it again on loading."""

    def __init__(
        self,
        strategy: Padding | None,
        site: Site,
        pad_widths: Callable[[Any, Sequence[int]], Widths] | None,
        parameter_names: tuple[str, ...],
        original_mode: str,
    ) -> None:
        self.strategy, self.site, self.pad_widths = strategy, site, pad_widths
        self.parameter_names, self.original_mode = parameter_names, original_mode
        self.is_zero = strategy is not None and is_zero_padding(strategy)
        reads_weights = isinstance(strategy, RatioStrategy) and strategy.reads_weights
        self.is_freezable = reads_weights and not site.methods
        self._derive_from_strategy()
        self.folding_assignments: dict[str, Tensor | None] = {}
        self.sums_before_loading: Tensor | None = None

    def _derive_from_strategy(self) -> None:
        self.strategies_by_mode = (self.strategy, copy_for_training(self.strategy))
        """Indexed by a module's `training`."""
        self.plans = PlanCache(self.strategies_by_mode, self.site)
        components = list_components(self.strategies_by_mode[True])
        self.loss_strategies = [s for s in components if s.has_auxiliary_loss]
        self.can_cache = not any(s.stochastic or isinstance(s, LayerStrategy) for s in components)
        self.losses: list[Tensor] | None = None
        """The list of the active `collect_losses`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plans": None, "losses": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._derive_from_strategy()

    def get_axis_strategies(
        self, dims: int, training: bool = False
    ) -> tuple[ExtensionStrategy, ...]:
        """Return the extension strategy of each of `dims` axes, or `()` for another family."""
        strategy = self.strategies_by_mode[training]
        assert strategy is not None
        return get_extension_strategies(strategy, dims, self.site.kept_axes)

    def match_mark(self, x: Tensor, operation: Operation, geometry: Geometry) -> PadMark | None:
        """Return the mark of `x` on the axes of `geometry`, if that pad is this call's padding."""
        if (mark := get_mark(x)) is None:
            return None
        mark = PadMark(mark.widths[-len(geometry) :], mark.is_zero, None)
        if format_signature(operation, geometry) in self.site.padded_calls:
            return mark
        # In an untraced branch, a pad that exceeds the kernel span is part of the data.
        is_unpadded = not any(axis.is_padded for axis in geometry)
        return mark if is_unpadded and is_within_kernel_span(geometry, mark.widths) else None

    def convolve_marked(
        self, module: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        """Convolve `x`, replacing its explicit pad if it has one."""
        if is_plain_call(x):
            key, plan = self.plans.last_entry
            if (
                key == get_plan_key(x, weight, settings, module.training)
                and not self.loss_strategies
            ):
                parameters = get_learned_parameters(module) if self.parameter_names else {}
                sums = get_buffer_dict(module).get(FROZEN_SUMS) if self.is_freezable else None
                return plan(x, weight, bias, parameters, sums)
        elif _has_only_pcp_overrides(x, weight):
            with disable_torch_function():
                return self.convolve_marked(module, x, weight, bias, settings)
        if self.original_mode == "zeros" and get_mark(x) is None:
            return self.convolve_unpadded(module, x, weight, bias, settings)
        geometry = build_conv_geometry(weight, settings)
        is_original = [s is ORIGINAL_PADDING for s in self.get_axis_strategies(len(geometry))]
        is_original = is_original or [False] * len(geometry)
        mark, widths = self.match_mark(x, Operation(CONV, len(geometry)), geometry), None
        if mark is not None and not (self.is_zero and mark.is_zero):
            is_removed = [mark.is_zero or not original for original in is_original]
            x, widths = remove_padding(x, mark.widths, is_removed)
        x = materialize_pad(x)
        if self.original_mode != "zeros" and any(is_original):
            pairs = [(axis.before, axis.after) for axis in geometry]
            original_widths = [pair if is_original[i] else (0, 0) for i, pair in enumerate(pairs)]
            other_widths = tuple([(0, 0) if is_original[i] else p for i, p in enumerate(pairs)])
            x = materialize_pad(F.pad(x, flatten_widths(original_widths), self.original_mode))
            settings = (settings[0], 0, *settings[2:])
            widths = add_widths(other_widths, widths or ())
        is_dynamic = not all(is_static(width) for pair in widths or () for width in pair)
        return self.convolve_unpadded(module, x, weight, bias, settings, widths, is_dynamic)

    def convolve_unpadded(
        self,
        module: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        widths: Widths | None = None,
        is_dynamic: bool = False,
    ) -> Tensor:
        """Convolve the unpadded `x`, with `widths` added to the padding in `settings`."""
        if self.loss_strategies or torch.compiler.is_compiling() or has_torch_function_unary(x):
            return self._convolve_in_modes(module, x, (weight, bias, settings, widths, is_dynamic))
        return self._convolve(module, x, weight, bias, settings, widths, is_dynamic)

    def _convolve_in_modes(self, module: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        """Record the auxiliary losses and convolve, under the function modes that are active."""
        weight, bias, settings, widths, _ = arguments
        if x.dim() + 1 == weight.dim():
            return self._convolve_in_modes(module, x[None], arguments)[0]
        modes = list_function_modes()
        suspended = [m for m in modes if isinstance(m, SuspendableMode) and not m.is_suspended]
        layer_mode = find_layer_mode(x)
        try:
            for mode in suspended:
                mode.is_suspended = True
            if self.loss_strategies and module.training:
                self._record_losses(module, x, layer_mode)
            if layer_mode is None or x.dim() != weight.dim():
                return self._convolve(module, x, *arguments)
            strategy = self.strategies_by_mode[module.training]
            geometry = build_conv_geometry(weight, settings, widths)
            state = get_learned_parameters(module), get_buffer_dict(module).get(FROZEN_SUMS)
            call = LayerCall(strategy, x, weight, bias, geometry, settings[3], *state)
            return layer_mode.run_layer(call, lambda x: self._convolve(module, x, *arguments))
        finally:
            for mode in suspended:
                mode.is_suspended = False

    def _record_losses(self, module: Any, x: Tensor, mode: LayerMode | None) -> None:
        if mode is not None:
            with disable_torch_function():
                return self._record_losses(module, mode.get_loss_input(x), None)
        for strategy in self.loss_strategies:
            # Also without a list: a checkpoint's recomputation must repeat the same operations.
            loss = compute_auxiliary_loss(strategy, x, get_learned_parameters(module))
            if self.losses is not None:
                self.losses.append(loss)
        return None

    def _convolve(
        self,
        module: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        widths: Widths | None,
        is_dynamic: bool,
    ) -> Tensor:
        parameters = get_learned_parameters(module) if self.parameter_names else {}
        frozen_sums, is_eager = get_buffer_dict(module).get(FROZEN_SUMS), not is_traced(x)
        if is_eager and (x.is_quantized or x.is_mkldnn):
            raise PcpError(
                f"A layer that pads with '{self.strategy}' got a quantized or MKL-DNN tensor; "
                "expected a dense floating-point one. Exclude the layer, or quantize the "
                "graph that `torch.export` returns."
            )
        if x.dim() + 1 == weight.dim():
            return self._convolve(module, x[None], weight, bias, settings, widths, is_dynamic)[0]
        if is_eager and self.can_cache:
            plan = self.plans.get_plan(x, weight, settings, widths, module.training)
            return plan(x, weight, bias, parameters, frozen_sums)
        geometry = build_conv_geometry(weight, settings, widths, is_dynamic and not is_eager)
        arguments = (geometry, settings[3], x, weight, bias, parameters)
        strategy = self.strategies_by_mode[module.training]
        if isinstance(strategy, RatioStrategy):
            frozen_table = get_buffer_dict(module).get(FROZEN_TABLE)
            return rescale_symbolic(strategy, *arguments, frozen_sums, frozen_table)
        if isinstance(strategy, LayerStrategy):
            return run_layer_strategy(strategy, *arguments)
        return extend_symbolic(self.get_axis_strategies(len(geometry), module.training), *arguments)


def _has_only_pcp_overrides(x: Tensor, weight: Tensor) -> bool:
    """Return whether the only `__torch_function__` overrides for `x` are pcp's.

    The engine can then disable them, which saves microseconds for each attribute access on `x`.
    """
    if torch.compiler.is_compiling() or not has_torch_function_unary(x):
        return False
    has_known_types = type(x) in (Tensor, DeferredPad) and type(weight) in (Tensor, nn.Parameter)
    return has_known_types and all(isinstance(m, SuspendableMode) for m in list_function_modes())
