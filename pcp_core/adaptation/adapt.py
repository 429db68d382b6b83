"""`adapt`: distills the original model into the converted one, without labels."""

import copy
import math
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcp_core.adaptation import optimization
from pcp_core.adaptation.optimization import BATCH_SIZE, DEFAULT_STEPS, Model
from pcp_core.analysis import features
from pcp_core.analysis.drift import compute_relative_error, copy_original_model, is_classifier
from pcp_core.converter.examples import run_model
from pcp_core.converter.selection import unwrap_model
from pcp_core.data.image_sampler import Images, ImageSampler
from pcp_core.errors import PcpError
from pcp_core.layers.padding import list_converted_layers
from pcp_core.models.info import mark_trained_with_strategy
from pcp_core.utils.tensor_trees import iterate_tensors

# Relative to a parameter's RMS. Parameters with few values per channel tolerate a higher rate.
_LEARNING_RATE, _CHANNELWISE_LEARNING_RATE = 0.003, 0.015
# Below this feature loss, the learning rates scale with its square root.
_FULL_RATE_LOSS = 0.1
_MOMENT_VIEW_COUNT = 16


def adapt(
    model: Model,
    images: Images,
    *,
    original: nn.Module | None = None,
    steps: int = DEFAULT_STEPS,
    size: int | tuple[int, int] | None = None,
    progress: bool = True,
) -> Model:
    """Train a converted model in place to reproduce the original's outputs, and return it.

    A fifth of `images` is held out for validation. The model is updated only if its outputs on
    those get closer to the original's.

    Args:
        model: A converted model.
        images: Unlabelled images, as for `probe`. A hundred are enough.
        original: The teacher model. By default, `model` with its original padding.
        steps: The number of training steps, each with a batch of four images.
        size: The input size. By default the model's, or 128.
        progress: Show progress on standard error.

    Examples:
        >>> model = pcp.convert(torch.nn.Conv2d(3, 3, 3, padding=1), "pcp")
        >>> pcp.adapt(model, torch.rand(10, 3, 8, 8), steps=5, progress=False) is model
        True
    """
    unwrapped = unwrap_model(model)
    if not (converted_layers := list_converted_layers(unwrapped)):
        raise PcpError("model is not converted; expected a model that `convert` has modified.")
    student = features.create_eval_copy(unwrapped).requires_grad_()
    teacher = copy_original_model(unwrapped, original)
    sampler, validation = ImageSampler(images, student, size).split_validation()
    views = validation.sample_fixed_views(max(len(validation), optimization.VALIDATION_VIEW_COUNT))
    expected = features.compute_outputs(teacher, views)
    layers = [n for n in features.list_parent_blocks(converted_layers) if n != features.OUTPUT]

    def compute_validation_loss(candidate: nn.Module = student) -> float:
        actual = features.compute_outputs(candidate, views)
        if is_classifier(teacher, expected):
            a, b = (outputs[0].cpu().double().log_softmax(1) for outputs in (actual, expected))
            loss = F.kl_div(a, b, reduction="batchmean", log_target=True)
        else:
            loss = torch.stack(list(map(compute_relative_error, actual, expected))).mean()
        return float(loss.nan_to_num(math.inf, math.inf))

    def compute_loss(random: Random) -> Tensor:
        # Features train far better than class probabilities, whose gradient is mostly noise.
        x = sampler.sample_random_views(BATCH_SIZE, random)
        with torch.no_grad():
            target_maps, target = features.capture_features(teacher, x, layers)
        maps, output = features.capture_features(student, x, layers)
        errors = [compute_relative_error(maps[name], target_maps[name]) for name in target_maps]
        errors += map(compute_relative_error, iterate_tensors(output), iterate_tensors(target))
        return torch.stack(errors).mean()

    if (initial_loss := compute_validation_loss()) == 0:
        return model
    initial_state = copy.deepcopy(student.state_dict())
    _match_moments(student, teacher, sampler.sample_fixed_views(_MOMENT_VIEW_COUNT))
    if compute_validation_loss() > initial_loss:
        student.load_state_dict(initial_state)
    with torch.no_grad():
        scale = math.sqrt(min(float(compute_loss(Random(0)).nan_to_num(1)) / _FULL_RATE_LOSS, 1))
    parameters: list[Tensor] = [p for p in student.parameters() if p.is_floating_point()]
    rates = {parameter: scale * _compute_learning_rate(parameter) for parameter in parameters}
    optimization.optimize_parameters(rates, compute_loss, compute_validation_loss, steps, progress)
    # Validate again in the model's dtype, which may be half precision.
    rounded_model = copy.deepcopy(unwrapped)
    rounded_model.load_state_dict(student.state_dict())
    if compute_validation_loss(features.create_eval_copy(rounded_model)) < initial_loss:
        unwrapped.load_state_dict(student.state_dict())
        mark_trained_with_strategy(unwrapped)
    return model


def _compute_learning_rate(parameter: Tensor) -> float:
    is_channelwise = parameter.dim() < 2 or parameter.shape[1] == 1
    rms = max(float(parameter.detach().square().mean().sqrt()), 1e-3)
    return rms * (_CHANNELWISE_LEARNING_RATE if is_channelwise else _LEARNING_RATE)


def _match_moments(student: nn.Module, teacher: nn.Module, x: Tensor) -> None:
    """Adjust each batch norm of `student` so that its output has `teacher`'s mean and variance."""
    moments: dict[str, tuple[Tensor, Tensor]] = {}

    def record_moments(name: str, norm: Any, args: tuple[Tensor]) -> None:
        moments.setdefault(name, torch.var_mean(args[0], (0, 2, 3)))

    def update_statistics(name: str, norm: Any, args: tuple[Tensor]) -> None:
        if name in moments:
            target_variance, target_mean = moments.pop(name)
            variance, mean = torch.var_mean(args[0], (0, 2, 3))
            gain = (variance + norm.eps) / (target_variance + norm.eps)
            norm.running_mean.sub_(target_mean).mul_(gain.sqrt()).add_(mean)
            norm.running_var.add_(norm.eps).mul_(gain).sub_(norm.eps).clamp_(min=0)

    for model, hook in ((teacher, record_moments), (student, update_statistics)):
        with ExitStack() as stack, torch.no_grad():
            for name, module in model.named_modules():
                if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
                    stack.enter_context(module.register_forward_pre_hook(partial(hook, name)))
            run_model(model, x.clone())
