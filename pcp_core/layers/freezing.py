"""Freezes a layer's ratios at its current weights, and detects when those are replaced."""

from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.engine.ratios import sum_taps
from pcp_core.engine.traced_rescaling import build_frozen_ratio_table
from pcp_core.errors import PcpError
from pcp_core.layers.padding import FROZEN_SUMS, FROZEN_TABLE, get_padding_state
from pcp_core.strategy import LayerStrategy, RatioStrategy
from pcp_core.utils.torch_internals import get_buffer_dict, get_hook_dict, get_parameter_dict


def get_frozen_sums(module: nn.Module) -> Tensor | None:
    return get_buffer_dict(module).get(FROZEN_SUMS)


def has_local_values(tensor: Any) -> bool:
    """Return False for a sharded or offloaded `tensor`, which has values only during a call."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def compute_current_sums(module: nn.Module) -> Tensor | None:
    """Return the tap sums of the current weight, or None if `module` cannot be frozen."""
    padding = get_padding_state(module)
    # A weight that a hook computes, as in pruning, is only known during a call.
    if padding is None or not padding.is_freezable or "weight" in vars(module):
        return None
    assert isinstance(padding.strategy, RatioStrategy)
    with torch.inference_mode(False), torch.no_grad():
        weight: Any = module.weight
        return sum_taps(padding.strategy, weight) if has_local_values(weight) else None


def get_stale_sums(module: nn.Module) -> Tensor | None:
    """Return the frozen sums if the weight does not reproduce them, as after a folding."""
    if (frozen := get_frozen_sums(module)) is None:
        return None
    current = compute_current_sums(module)
    is_current = current is not None and torch.allclose(frozen.to(current), current, atol=1e-6)
    return None if is_current else frozen


def set_frozen_sums(module: nn.Module, sums: Tensor) -> None:
    if get_frozen_sums(module) is None:
        module.register_load_state_dict_pre_hook(_record_sums_before_loading)
        module.register_load_state_dict_post_hook(_refreeze_after_loading)
    module.register_buffer(FROZEN_SUMS, sums, persistent=False)
    _freeze_table(module)


@torch.inference_mode(False)
@torch.no_grad()
def _freeze_table(module: Any) -> None:
    """Register the buffer from which compiled graphs read the ratios of `module`."""
    padding, sums = get_padding_state(module), get_frozen_sums(module)
    if padding is None or padding.site.methods or not isinstance(padding.strategy, RatioStrategy):
        return
    has_constant_ratios = padding.can_cache and (
        sums is not None or not padding.strategy.reads_weights
    )
    if has_constant_ratios and has_local_values(module.weight):
        strategies: Any = padding.strategies_by_mode
        table, other = (build_frozen_ratio_table(s, module.weight, sums) for s in strategies)
        if table is not None and other is not None and not table.equal(other):
            table = None  # the ratios depend on the mode, which may change
        module.register_buffer(FROZEN_TABLE, table, persistent=False)


def freeze_layer(module: nn.Module) -> None:
    """Freeze `module`. Already frozen ratios are preserved: they may predate a folding."""
    if get_frozen_sums(module) is None and (sums := compute_current_sums(module)) is not None:
        set_frozen_sums(module, sums)
    else:
        _freeze_table(module)


def unfreeze_layer(module: nn.Module) -> None:
    for name in get_buffer_dict(module).keys() & {FROZEN_SUMS, FROZEN_TABLE}:
        delattr(module, name)
    for hook_kind in ("load_state_dict_pre", "load_state_dict_post"):
        hooks = get_hook_dict(module, hook_kind)
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (
                _record_sums_before_loading,
                _refreeze_after_loading,
            ):
                del hooks[key]


def _record_sums_before_loading(module: Any, *_: Any) -> None:
    module.pcp_padding.sums_before_loading = compute_current_sums(module)


def _refreeze_after_loading(module: Any, _: Any) -> None:
    """Refreeze `module` unless its sums are unchanged: the ratios may predate a folding."""
    previous_sums, sums = module.pcp_padding.sums_before_loading, compute_current_sums(module)
    module.pcp_padding.sums_before_loading = None
    if sums is None:
        for name in get_buffer_dict(module).keys() & {FROZEN_SUMS, FROZEN_TABLE}:
            get_buffer_dict(module)[name] = None
    elif previous_sums is None or not torch.equal(previous_sums.to(sums), sums):
        module.register_buffer(FROZEN_SUMS, sums, persistent=False)
        _freeze_table(module)


def detect_folding(module: nn.Module, name: str, value: Any) -> None:
    """Freeze the ratios if setting `name` completes the folding of a batch norm into `module`.

    Folding multiplies each output channel's filter by one factor, and assigns a new bias.
    """
    padding, old_value = get_padding_state(module), get_parameter_dict(module).get(name)
    if padding is None or not isinstance(padding.strategy, RatioStrategy | LayerStrategy):
        return
    is_affected = (
        getattr(padding.strategy, "reads_weights", True) and get_frozen_sums(module) is None
    )
    if not (is_affected and name in get_parameter_dict(module) and has_local_values(value)):
        return
    if old_value is not None and (old_value is value or not has_local_values(old_value)):
        return
    assigned = padding.folding_assignments
    if name == "weight":
        assigned.pop("weight", None)
        if old_value is not None and _is_rescaled(old_value, value):
            assigned["weight"] = compute_current_sums(module)
    elif old_value is None and "weight" not in assigned and not module.training:
        _check_foldable(module, padding.strategy)
        raise PcpError(
            f"This {type(module).__name__} gets a bias, as when a batch norm is folded into it in "
            f"place. That changes its '{padding.strategy}' ratios. Call pcp.freeze(model) before "
            "folding, or add the bias in training mode."
        )
    else:
        assigned["bias"] = None
    if len(assigned) == 2:
        sums = assigned["weight"]
        assigned.clear()
        _check_foldable(module, padding.strategy)
        if sums is None:
            raise PcpError(
                f"Folding a batch norm into this {type(module).__name__} would change its "
                f"'{padding.strategy}' ratios, and it recomputes its weight in each call, so "
                "they cannot be frozen. Keep its batch norm, or use `pcp export`."
            )
        if module.training:
            raise PcpError(
                f"This {type(module).__name__} gets a rescaled weight and a new bias in training "
                f"mode, so it is ambiguous whether to freeze its '{padding.strategy}' ratios. Call "
                "eval() before folding a batch norm, or convert after initializing the weights."
            )
        set_frozen_sums(module, sums)


def _check_foldable(module: nn.Module, strategy: RatioStrategy | LayerStrategy) -> None:
    if isinstance(strategy, LayerStrategy):
        raise PcpError(
            f"A batch norm cannot be folded into this {type(module).__name__}, because "
            f"'{strategy}' computes its output. Keep the batch norm, or use `pcp export`."
        )


@torch.no_grad()
def _is_rescaled(old_weight: Tensor, new_weight: Tensor) -> bool:
    """Return whether `new_weight` scales each filter of `old_weight`, and is not only a cast."""
    if old_weight.shape != new_weight.shape or old_weight.shape[1:].numel() == 1:
        return False
    tolerance = 4 * max(torch.finfo(w.dtype).eps for w in (old_weight, new_weight))
    old, new = (w.flatten(1).cpu().double() for w in (old_weight, new_weight))
    factors = ((old * new).sum(1) / old.square().sum(1)).nan_to_num(1)[:, None]
    is_multiple = ((new - factors * old).norm(dim=1) <= tolerance * new.norm(dim=1)).all()
    return bool(is_multiple and (factors - 1).abs().max() > tolerance)
