"""`probe`: each strategy's error at the border of a crop, against the full image."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pcp_core.analysis.features import OUTPUT, CropFrame, capture_features, create_eval_copy
from pcp_core.analysis.probe_result import BASELINE, CURRENT_PADDING, Probe
from pcp_core.analysis.uneven_padding import find_uneven_layers
from pcp_core.converter.conversion import Conversion, freeze, restore
from pcp_core.converter.examples import create_zero_input
from pcp_core.converter.selection import unwrap_model
from pcp_core.data.image_sampler import Images, ImageSampler
from pcp_core.errors import PcpError, format_error
from pcp_core.geometry import ceil_div
from pcp_core.layers.padding import list_converted_layers
from pcp_core.plugins.registry import get_strategy_registry
from pcp_core.plugins.strategy_parser import PaddingSpec, get_strategy
from pcp_core.reporting.progress import Reporter
from pcp_core.utils.devices import disable_tf32

_IMAGES_PER_BATCH = 12


@disable_tf32()
def probe(
    model: nn.Module,
    images: Images | None = None,
    *,
    paddings: Sequence[PaddingSpec] | None = None,
    layers: Sequence[str] | None = None,
    crop: int = 128,
    count: int = 12,
    size: int | tuple[int, int] | None = None,
    progress: bool = True,
) -> Probe:
    """Measure the border error of each strategy, without training or modifying `model`.

    Args:
        model: A model that accepts images of any size.
        images: Files and directories, which get the model's preprocessing; or tensors, which are
            passed unchanged. By default, photos that scikit-image installs.
        paddings: The strategies to compare with `zero`. By default, all that are installed,
            except those for spheres.
        layers: The modules whose outputs are compared. By default, all that pad, and the
            model's direct children.
        crop: The side length of a crop. Images are scaled to leave 3/4 of it on every side.
        count: The number of images. If there are fewer, random crops of them are added.
        size: The input size at which to detect uneven padding. By default the model's, or 128.
        progress: Show progress on standard error.

    Examples:
        >>> model, images = torch.nn.Conv2d(3, 3, 3, padding=1), torch.ones(2, 3, 80, 80)
        >>> pcp.probe(model, images, paddings=["replicate"], crop=16, count=2).ranking
        ['replicate', 'zero']
    """
    if crop < 1 or count < 1:
        raise PcpError(f"crop and count must be positive, got {crop=} and {count=}.")
    selected = _list_default_names() if paddings is None else map(get_strategy, paddings)
    specs = {str(spec): spec for spec in (BASELINE, *selected)}
    reference = freeze(create_eval_copy(unwrap_model(model)))
    candidate = restore(create_eval_copy(reference))
    sampler = ImageSampler(images, candidate, size)
    example = create_zero_input(candidate, (1, sampler.channels, *sampler.size))
    conversion = Conversion(candidate, example)
    padded_names = [site.layer for site in conversion.build_coverage().places]
    if not padded_names:
        raise PcpError("The model pads nowhere; expected at least one padded layer to probe.")
    names = list(layers or [*filter(None, padded_names), *dict(candidate.named_children()), OUTPUT])
    if unknown := set(names) - {OUTPUT, *dict(candidate.named_modules(remove_duplicate=False))}:
        raise PcpError(f"layers: the model has no layer '{min(unknown)}'; expected a module name.")
    frame = CropFrame.from_model(reference, list(dict.fromkeys(names)), sampler.channels, crop)
    uneven_layers, even_size = find_uneven_layers(candidate, sampler.channels, sampler.size)
    has_modes = any(getattr(m, "padding_mode", "zeros") != "zeros" for m in reference.modules())
    errors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    variances: dict[str, Tensor] = {}
    failures: dict[str, str] = {}
    step_count = ceil_div(count, _IMAGES_PER_BATCH) * len(specs)
    with torch.no_grad(), Reporter(progress).show_progress("Probing", step_count) as advance:
        for full_images in sampler.iterate_view_batches(count, _IMAGES_PER_BATCH, frame.full_size):
            x = frame.extract_crop(full_images, None)
            expected = _compute_reference_features(reference, full_images, frame)
            for layer, features in expected.items():
                variances[layer] = variances.get(layer, 0) + features.var(correction=0) * len(x)
            if list_converted_layers(reference) or has_modes:
                _accumulate_errors(errors[CURRENT_PADDING], reference, x, expected)
            for name, spec in specs.items():
                try:
                    restore(candidate)
                    strategy = get_strategy(spec)
                    conversion.apply_strategy(strategy, None, None)
                    name += " (untrained)" * strategy.learnable
                    _accumulate_errors(errors[name], freeze(candidate), x, expected)
                except Exception as error:
                    if name == BASELINE:
                        raise
                    is_pcp_error = isinstance(error, PcpError)
                    failures[name] = str(error) if is_pcp_error else format_error(error)
                advance()
    maps = {
        name: {layer: (sums[layer] / variances[layer].clamp(min=1e-20)).cpu() for layer in sums}
        for name, sums in errors.items()
        if name not in failures
    }
    full_side = frame.full_size[0]
    return Probe(maps, failures, crop, full_side, count, sampler.size, uneven_layers, even_size)


def _list_default_names() -> list[str]:
    """Omit the strategies for which a crop of a photo is not a valid input."""
    return [
        name
        for name, ((cls, _), *_) in get_strategy_registry().registrations.items()
        if not getattr(cls, "seamless", False) and getattr(cls, "batch_multiple", 1) == 1
    ]


def _compute_reference_features(model: nn.Module, x: Tensor, frame: CropFrame) -> dict[str, Tensor]:
    crops = defaultdict(list)
    for full_image in x.split(1):
        for name, features in capture_features(model, full_image, frame.layer_margins)[0].items():
            crops[name].append(frame.extract_crop(features, name).clone())
    return {name: torch.cat(tensors) for name, tensors in crops.items()}


def _accumulate_errors(
    sums: dict[str, Tensor], model: nn.Module, x: Tensor, expected: dict[str, Tensor]
) -> None:
    """Add each position's squared error to `sums`: the mean over channels, summed over `x`."""
    actual, _ = capture_features(model, x, expected)
    for name, target in expected.items():
        sums[name] = sums.get(name, 0) + actual[name].sub_(target).square_().mean(1).sum(0)
