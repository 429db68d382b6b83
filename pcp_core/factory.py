"""The conversion pipeline: loads a model, converts it, adapts it and checks its drift."""

import copy
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from pcp_core.converter.conversion import Conversion
from pcp_core.converter.examples import Example
from pcp_core.converter.plan import Plan
from pcp_core.converter.report import Coverage
from pcp_core.converter.selection import Filter
from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.layers.padding import get_padding_state
from pcp_core.models.names import resolve_model_kind
from pcp_core.models.spec import ModelSpec
from pcp_core.plugins.strategy_parser import PaddingSpec, get_strategy
from pcp_core.utils.devices import resolve_device

if TYPE_CHECKING:
    from pcp_core.analysis.drift import Drift

DriftPolicy = Literal["raise", "warn", "skip"]


def create_model(
    name: str | os.PathLike[str],
    padding: PaddingSpec | None = None,
    *,
    pretrained: bool = False,
    weights: str | os.PathLike[str] | None = None,
    include: Filter | None = None,
    exclude: Filter | None = None,
    example: Example | None = None,
    trust_code: bool = False,
    force: bool = False,
    **arguments: Any,
) -> nn.Module:
    """Build a model and convert it.

    Args:
        name: A name that `pcp models` lists; a pushed model's URL; the directory of a saved model,
            a run or another library's model; a Hub id; an up-scaling or restoration checkpoint;
            `library:architecture`, `module:callable` or `file.py:callable`.
        padding: A strategy, as for `convert`. `None` leaves the padding as it is.
        pretrained: Use the architecture's default weights. A failed download is an error.
        weights: A safetensors file or `torch.save` checkpoint to load, with the padding that it
            records. Append `#name` to choose among several models in it.
        include: As for `convert`.
        exclude: As for `convert`.
        example: As for `convert`.
        trust_code: As for `load`.
        force: Skip the `drift` check, which rejects a padding that degrades trained weights.
        **arguments: Passed to the library or to the callable, such as `num_classes`.

    Examples:
        >>> model = pcp.create_model("unet", "apcp", in_chans=3, num_classes=2)
        >>> model(torch.rand(1, 3, 16, 16)).shape
        torch.Size([1, 2, 16, 16])
    """
    strategy = None if padding is None else get_strategy(padding)
    if pretrained and resolve_model_kind(os.fspath(name)) == "code":
        raise PcpError(f"pretrained=True is unsupported for the callable '{name}'. Pass weights=.")
    spec = ModelSpec(
        name=os.fspath(name),
        arguments=arguments,
        pretrained=pretrained,
        weights=None if weights is None else Path(weights),
        trust_code=trust_code,
    )
    filters: dict[str, Any] = {"include": include, "exclude": exclude}
    plan = None if strategy is None else Plan.model_construct(padding=strategy, **filters)
    on_drift: DriftPolicy = "skip" if force else "raise"
    pipeline = ConversionPipeline(plan=plan, example=example, strict=False, on_drift=on_drift)
    return pipeline.convert_model(spec)[0]


@dataclass(frozen=True, kw_only=True)
class ConversionPipeline:
    """The options of a conversion. Without a `plan`, the model is only loaded."""

    plan: Plan | None
    example: Example | None = None
    device: str | None = None
    """Where the model is moved after loading."""
    strict: bool = True
    """Reject an incomplete trace or an empty conversion, and measure an unchanged model's drift."""
    test_roll: bool = False
    fit_images: Path | None = None
    adapt_images: Path | None = None
    steps: int = 0
    """The training steps on `fit_images` and `adapt_images`. 0 if the caller cannot train."""
    drift_images: Path | None = None
    on_drift: DriftPolicy = "raise"
    remedy: str = "Pass force=True if you will train the model, or repair it with pcp.adapt"

    def convert_model(self, spec: ModelSpec) -> tuple[nn.Module, Coverage | None, "Drift | None"]:
        if self.plan is None:
            return self._load_model(spec), None, None
        # Modules that import the image libraries load only when they are needed.
        for images in filter(None, [self.adapt_images, self.fit_images, self.drift_images]):
            from pcp_core.data.image_sampler import list_image_sources

            list_image_sources(images)  # an invalid path fails before the training
        model, drift = self._load_model(spec), None
        is_checked = self.on_drift != "skip" and spec.has_trained_weights
        original = copy.deepcopy(model) if is_checked or self.adapt_images else model
        coverage = self._apply_plan(self.plan, model)
        shape = self.example.shape if isinstance(self.example, Tensor) else self.example
        is_shape = isinstance(shape, tuple | list) and all(isinstance(n, int) for n in shape)
        size: Any = tuple(shape)[2:] if shape and is_shape else None
        if self.fit_images:
            from pcp_core.adaptation.fitting import fit_padding

            fit_padding(model, self.fit_images, steps=self.steps)
        elif self.steps and any(strategy.learnable for strategy in self.plan.list_strategies()):
            message = "The padding's parameters are untrained. Train them with --fit IMAGES."
            warnings.warn(message, PaddingWarning, stacklevel=2)
        if self.adapt_images:
            from pcp_core.adaptation.adapt import adapt

            image_size = size if size and len(size) == 2 else None
            adapt(model, self.adapt_images, original=original, steps=self.steps, size=image_size)
        if is_checked and (self.strict or _list_strategies(model) != _list_strategies(original)):
            from pcp_core.analysis.drift import check_drift

            remedy = self.remedy if self.on_drift == "raise" else None
            drift = check_drift(model, original, self.drift_images, size=size, remedy=remedy)
        return model, coverage, drift

    def _load_model(self, spec: ModelSpec) -> nn.Module:
        device = self.device and resolve_device(self.device)  # fails before a download
        return spec.load_model().to(device) if device else spec.load_model()

    def _apply_plan(self, plan: Plan, model: nn.Module) -> Coverage:
        conversion = Conversion(model, self.example)
        warning_messages = plan.apply_to(conversion)
        coverage = conversion.build_coverage(test_roll=self.test_roll)
        if self.strict and coverage.blind_spot:
            raise PcpError(f"{coverage.blind_spot} Use --input-shape N,C,H,W.")
        if self.strict and not coverage.converted:
            reasons = {f" Left: {place.operation}, as {place.reason}." for place in coverage.left}
            suffix = "".join(sorted(reasons))
            raise PcpError(f"Nothing to convert: the model has no padded convolution.{suffix}")
        for message in warning_messages:
            warnings.warn(message, PaddingWarning, stacklevel=4)
        return coverage


def _list_strategies(model: nn.Module) -> list[Any]:
    return [state and state.strategy for state in map(get_padding_state, model.modules())]
