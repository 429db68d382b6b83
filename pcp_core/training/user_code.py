"""Applies the loss and the transform that a recipe names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.errors import PcpError, format_error
from pcp_core.recipes.code import build_object
from pcp_core.recipes.schema import Code
from pcp_core.runs.experiment import Experiment
from pcp_core.task import Task
from pcp_core.utils.seeding import seed_generators

Pair = tuple[Tensor, Tensor]


def build_loss(experiment: Experiment, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    if (code := experiment.recipe.loss) is None:
        return experiment.task.loss
    function = build_object("loss", code)
    if isinstance(function, nn.Module):  # a checkpoint does not hold its state
        function.to(device).eval().requires_grad_(False)

    def compute_loss(output: Tensor, target: Tensor) -> Tensor:
        try:
            loss = function(output, target)
        except Exception as error:
            raise PcpError(
                f"loss={code.name!r} fails for an output of {list(output.shape)} and a "
                f"{target.dtype} target of {list(target.shape)} ({format_error(error)})."
            ) from error
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            actual = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise PcpError(f"loss={code.name!r} returned {actual}; expected a scalar tensor.")
        return loss.reshape(())

    return compute_loss


class PairTransform:
    """Calls `augment.transform` on images in [0, 1], as a function of a seed."""

    def __init__(self, code: Code, task: Task) -> None:
        self.name, self.function = code.name, build_object("augment.transform", code)
        # A classifier's input is normalized here already, and color transforms would clip it.
        config = task.preprocessing if task.target == "label" else {}
        self.mean, self.std = (
            torch.tensor(config.get(key, default)).view(-1, *[1] * task.dims)
            for key, default in (("mean", 0.0), ("std", 1.0))
        )

    def transform_pair(self, x: Tensor, target: Tensor, seed: int) -> Pair:
        from torchvision import tv_tensors

        # torchvision transforms only the first of several plain tensors.
        wrapped: Any = target.clone()
        if target.dim() >= 2:
            wrapped = (tv_tensors.Image if target.is_floating_point() else tv_tensors.Mask)(wrapped)
        try:
            with seed_generators(seed):
                result = self.function(tv_tensors.Image(x * self.std + self.mean), wrapped)
            if not isinstance(result, tuple | list):
                raise TypeError(f"it returned one {type(result).__name__}")
            new_x, new_target = (torch.as_tensor(item).as_subclass(Tensor) for item in result)
        except Exception as error:
            raise PcpError(
                f"augment.transform={self.name!r} must take and return an input and its target, "
                f"here of {list(x.shape)} and {list(target.shape)} ({format_error(error)})."
            ) from error
        return (new_x.to(x.dtype) - self.mean) / self.std, new_target.to(target.dtype)
