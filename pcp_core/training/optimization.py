"""The optimizer of a recipe, its frozen layers, and the average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pcp_core.converter.selection import match_names
from pcp_core.errors import PcpError
from pcp_core.recipes.schema import FROZEN, Optimizer

Weights = dict[str, Tensor]


class LayerRates:
    """Resolves `optimizer.layers` for a model, and freezes the parameters that it names."""

    def __init__(self, model: nn.Module, settings: Optimizer) -> None:
        self.model, self.settings = model, settings
        tensors = dict(model.named_buffers(remove_duplicate=False))
        tensors |= model.named_parameters(remove_duplicate=False)
        # By name for buffers, which a move to another device replaces.
        self.rates_by_name: dict[str, Any] = {}
        rates: dict[Tensor, Any] = {}
        for pattern, rate in settings.layers.items():
            for name in match_names(pattern, tensors, "optimizer.layers", "layer or parameter"):
                rates[tensors[name]] = self.rates_by_name[name] = rate
        self.parameters_by_rate: dict[float, list[nn.Parameter]] = {settings.lr: []}
        for parameter in model.parameters():
            if (rate := rates.get(parameter, settings.lr)) == FROZEN:
                parameter.requires_grad_(False)
            elif parameter.requires_grad:
                self.parameters_by_rate.setdefault(rate, []).append(parameter)
        if not any(self.parameters_by_rate.values()):
            remedy = "Check optimizer.layers" if rates else "Score it with `pcp eval`"
            raise PcpError(f"The model has no parameters to train. {remedy}.")

    def set_training_mode(self) -> None:
        """Leave the modules with frozen buffers in evaluation mode, so their statistics stay."""
        self.model.train()
        for name, _ in self.model.named_buffers():
            if self.rates_by_name.get(name) == FROZEN:
                self.model.get_submodule(name.rpartition(".")[0]).training = False

    @property
    def peak_rates(self) -> list[float]:
        """The peak learning rate of each group of `build_optimizer`."""
        return [rate for rate in self.parameters_by_rate for _ in range(2)]

    def build_optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        groups = [
            {"params": [p for p in parameters if (p.dim() > 1) == decays], "weight_decay": decay}
            for parameters in self.parameters_by_rate.values()
            for decays, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        if settings.name == "sgd":
            return torch.optim.SGD(groups, settings.lr, settings.momentum, foreach=True)
        cls = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
        # Fused optimizers unscale float16 gradients themselves, which rules out clipping.
        betas = (settings.momentum, settings.beta2)
        return cls(groups, settings.lr, betas, fused=not settings.clip_norm)


def copy_weights(weights: Weights, device: str | torch.device | None = None) -> Weights:
    return {key: value.to(device or value.device, copy=True) for key, value in weights.items()}


def update_average(average: Weights, model: nn.Module, decay: float, step_count: int) -> None:
    """Make `average` the mean of the states after all steps, weighted by `decay` per step of age.

    The weights are normalized as in Adam, so that the initial state does not dominate a short run.
    """
    state = model.state_dict()
    if not average:
        average.update(copy_weights(state))
    keys = [key for key, value in state.items() if value.is_floating_point()]
    weight = 1 / step_count if decay == 1 else (1 - decay) / (1 - decay**step_count)
    update = get_ema_multi_avg_fn(1 - weight)
    update([average[key] for key in keys], [state[key] for key in keys], None)
    average.update((key, state[key].clone()) for key in state.keys() - keys)  # such as counters
