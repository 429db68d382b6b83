"""`drift`: the change in a trained model's outputs that a conversion causes."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcp_core.analysis.features import compute_outputs, create_eval_copy
from pcp_core.converter.conversion import freeze, restore
from pcp_core.converter.examples import get_min_batch_size, iterate_candidate_shapes
from pcp_core.converter.selection import unwrap_model
from pcp_core.data.image_sampler import Images, ImageSampler
from pcp_core.data.signals import create_signal_batch
from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.geometry import round_up
from pcp_core.models.info import is_trained_with_strategy
from pcp_core.models.input_shape import UnsupportedInputError, find_input_error
from pcp_core.utils.devices import disable_tf32

_CLASSIFIER_VIEW_COUNT, _DEFAULT_VIEW_COUNT = 72, 12
_TOP_CLASS_COUNT = 20
_LENGTH_MULTIPLE = 64
_CLASSIFIER_LIMIT, _DEFAULT_LIMIT, _MAX_CHANGED_FRACTION = 0.27, 0.15, 0.75


@dataclass(frozen=True)
class Drift:
    """The distance between a model's outputs and its original's. Print it for a summary.

    Attributes:
        value: 0 for equal outputs. For a classifier, 1 minus the correlation of the two models'
            logits over the original's top 20 classes. Otherwise, the root mean square of the
            difference divided by the outputs' standard deviation.
        limit: The threshold of `value` above which `ruined` is true.
        changed_answers: For a classifier, the fraction of views whose predicted class changed.
        views: The number of inputs that were compared.
    """

    value: float
    limit: float
    changed_answers: float | None
    views: int

    @property
    def ruined(self) -> bool:
        """Whether the model has probably lost much of its quality."""
        return self.value > self.limit or (self.changed_answers or 0) > _MAX_CHANGED_FRACTION

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "ruined": self.ruined}

    def __str__(self) -> str:
        fraction = self.changed_answers
        suffix = "" if fraction is None else f"; {fraction:.0%} get another class"
        if (fraction or 0) > _MAX_CHANGED_FRACTION:
            suffix += f" (the limit is {_MAX_CHANGED_FRACTION:.0%})"
        return f"drift {self.value:.3f} on {self.views} views (the limit is {self.limit}){suffix}"


@disable_tf32()
def drift(
    model: nn.Module,
    images: Images | None = None,
    *,
    original: nn.Module | None = None,
    size: int | tuple[int, ...] | None = None,
) -> Drift:
    """Measure how much a conversion changed the outputs of `model`, without modifying it.

    Args:
        model: A converted model with trained weights.
        images: Unlabelled images, as for `probe`, or the model's inputs as tensors with one to
            three spatial axes. By default, inputs are cropped from bundled photos.
        original: The reference model. By default, `model` with its original padding.
        size: The input size. By default the model's, or 128.

    Examples:
        >>> model = pcp.convert(torch.nn.Conv2d(3, 3, 3, padding=1), "zero")
        >>> print(pcp.drift(model, size=16))
        drift 0.000 on 12 views (the limit is 0.15)
    """
    converted = freeze(create_eval_copy(unwrap_model(model)))
    reference = copy_original_model(unwrap_model(model), original)
    create_views = _get_view_factory(reference, images, size)
    sample = create_views(get_min_batch_size(converted))
    if size is None and find_input_error(converted, sample.shape):
        # A strategy may need even sizes at every resolution, which 224 does not give.
        size = tuple(round_up(length, _LENGTH_MULTIPLE) for length in sample.shape[2:])
        create_views = _get_view_factory(reference, images, size)
    has_logits = is_classifier(reference, compute_outputs(reference, sample))
    views = create_views(_CLASSIFIER_VIEW_COUNT if has_logits else _DEFAULT_VIEW_COUNT)
    actual, expected = compute_outputs(converted, views), compute_outputs(reference, views)
    if has_logits:
        # The logits of the many unlikely classes can change a lot while no prediction does.
        top_classes = expected[0].topk(min(_TOP_CLASS_COUNT, expected[0].shape[1])).indices
        a, b = (outputs[0].gather(1, top_classes).cpu().double() for outputs in (actual, expected))
        a, b = (F.normalize(logits - logits.mean(1, keepdim=True)) for logits in (a, b))
        value, limit = (a - b).square().sum(1).mean() / 2, _CLASSIFIER_LIMIT
        changed_fraction = float((actual[0].argmax(1) != top_classes[:, 0]).float().mean())
    else:
        value = torch.stack(list(map(compute_relative_error, actual, expected))).max().sqrt()
        limit, changed_fraction = _DEFAULT_LIMIT, None
    return Drift(float(value.nan_to_num(math.inf, math.inf)), limit, changed_fraction, len(views))


def _get_view_factory(
    model: nn.Module, images: Images | None, size: int | tuple[int, ...] | None
) -> Callable[[int], Tensor]:
    is_2d = any(len(shape) == 4 for shape in iterate_candidate_shapes(model))
    if is_2d and (not isinstance(size, tuple) or len(size) == 2):
        with suppress(UnsupportedInputError):
            return ImageSampler(images, model, size).sample_fixed_views
    return lambda view_count: create_signal_batch(model, images, view_count, size)


def check_drift(
    model: nn.Module, original: nn.Module, images: Images | None, *, size: Any, remedy: str | None
) -> Drift | None:
    """Return the drift. Above its limit, raise an error that names `remedy`, or warn if `None`."""
    try:
        result = drift(model, images, original=original, size=size)
    except UnsupportedInputError:
        if images is not None:
            raise
        message = "The model accepts no inferred input shape, so drift is unmeasured. Evaluate it."
        warnings.warn(message, PaddingWarning, stacklevel=2)
        return None
    if result.ruined and remedy:
        raise PcpError(f"This padding ruins the trained weights: {result}. {remedy}.")
    if result.ruined:
        message = "This padding ruins the trained weights. Train the model before use."
        warnings.warn(message, PaddingWarning, stacklevel=2)
    return result


def copy_original_model(model: nn.Module, original: nn.Module | None) -> nn.Module:
    """Return an evaluation copy of `original`, or else of `model` with its padding restored."""
    if original is not None:
        return create_eval_copy(unwrap_model(original))
    if is_trained_with_strategy(model):
        raise PcpError(
            "The model was loaded or adapted with a strategy, so restoring its padding may not "
            "reproduce the original model. Pass that as original=."
        )
    return restore(create_eval_copy(model))


def is_classifier(model: nn.Module, outputs: list[Tensor]) -> bool:
    has_logits = len(outputs) == 1 and outputs[0].dim() == 2 and outputs[0].shape[1] > 1
    return has_logits and getattr(model, "num_classes", None) != 0


def compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the mean squared error divided by the variance of `expected`."""
    if actual.shape != expected.shape or not expected.numel():  # as with a detector's boxes
        return expected.new_tensor(0.0 if actual.shape == expected.shape else math.inf)
    return F.mse_loss(actual, expected) / expected.var(correction=0).clamp(min=1e-12)
