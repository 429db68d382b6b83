"""The eager plans that a converted layer has made for its recent inputs."""

from typing import Any

import torch
from torch import Tensor

from pcp_core.engine.extension_plan import plan_extension
from pcp_core.engine.primitives import Plan
from pcp_core.engine.rescale import RescaledConv
from pcp_core.geometry import Geometry, Widths, add_padding, build_geometry
from pcp_core.layers.site import Site
from pcp_core.strategy import RatioStrategy, get_extension_strategies

_MAX_CACHED_PLANS = 8

Settings = tuple[Any, Any, Any, int]  # a convolution's stride, padding, dilation and groups


def get_plan_key(x: Tensor, weight: Tensor, settings: Settings, training: bool) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.device, weight.shape, settings, training, torch.is_grad_enabled()


class PlanCache:
    def __init__(self, strategies_by_mode: tuple[Any, Any], site: Site) -> None:
        self.strategies_by_mode, self.site = strategies_by_mode, site
        self.entries: dict[Any, tuple[Any, Plan]] = {}
        self.last_entry: tuple[Any, Any] = (None, None)
        """The last call's key and plan. The key is None if the input may carry an explicit pad."""

    def get_plan(
        self, x: Tensor, weight: Tensor, settings: Any, widths: Widths | None, training: bool
    ) -> Plan:
        # torch accepts lists as settings, but they are unhashable.
        settings = tuple([tuple(s) if isinstance(s, list) else s for s in settings])
        key = get_plan_key(x, weight, settings, training)
        if (entry := self.entries.get((key, widths))) is None:
            if x.dim() != weight.dim():
                raise RuntimeError(
                    f"A {weight.dim() - 2}-D convolution takes an input of {weight.dim() - 1} or "
                    f"{weight.dim()} dimensions, but got one of shape {list(x.shape)}."
                )
            geometry = build_conv_geometry(weight, settings, widths)
            if isinstance(strategy := self.strategies_by_mode[training], RatioStrategy):
                plan: Plan = RescaledConv(strategy, geometry, settings[3], x, weight).compute_output
            else:
                strategies = get_extension_strategies(strategy, len(geometry), self.site.kept_axes)
                plan = plan_extension(strategies, geometry, settings[3], x)
            pads_itself = widths is None and any(axis.is_padded for axis in geometry)
            entry = (key if pads_itself and not self.site.padded_calls else None, plan)
            # Rebinding the dictionary instead of mutating it is safe while other threads read it.
            recent = list(self.entries.items())[1 - _MAX_CACHED_PLANS :]
            self.entries = dict([*recent, ((key, widths), entry)])
        self.last_entry = entry
        return entry[1]

    def count_cached_bytes(self) -> int:
        """Return the size of the ratios that are cached between calls."""
        convs = [getattr(plan, "__self__", None) for _, plan in self.entries.values()]
        return sum(conv.count_cached_bytes() for conv in convs if isinstance(conv, RescaledConv))


def build_conv_geometry(
    weight: Tensor, settings: Settings, widths: Widths | None = None, is_dynamic: bool = False
) -> Geometry:
    kernel = weight.shape[2:]
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        kernel = torch.Size(map(int, kernel))  # the JIT tracer returns sizes as tensors
    geometry = build_geometry(kernel, *settings[:3])
    return geometry if widths is None else add_padding(geometry, widths, is_dynamic)
