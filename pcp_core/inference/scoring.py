"""Scores a model on a set of images, with the same result for any world size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.data.image_set import ImageSet
from pcp_core.errors import PcpError, format_error
from pcp_core.reporting.progress import Reporter
from pcp_core.runs.hardware import DeviceContext

# The feature maps of a larger batch exceed the CPU cache.
_MAX_CPU_PIXELS_PER_BATCH = 1 << 17


def predict_batch(
    context: DeviceContext, model: nn.Module, images: ImageSet, indices: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs, targets and outputs on the CPU. `model` must be in evaluation mode."""
    pairs = [images.task.evaluation_pair(images[index]) for index in indices]
    x, target = map(torch.stack, zip(*pairs, strict=True))
    cpu_batch_size = max(_MAX_CPU_PIXELS_PER_BATCH // x.shape[2:].numel(), 1)
    chunks = x.split(cpu_batch_size if context.device.type == "cpu" else len(x))
    with torch.no_grad(), context.use_precision():
        outputs = [images.task.predict(model, chunk.to(context.device)) for chunk in chunks]
    outputs = list(map(images.task.select_output, outputs, chunks))
    return x, target, torch.cat(outputs).float().cpu()


def check_finite(output: Tensor) -> Tensor:
    # The extremes propagate NaN, and need no temporary of the output's size.
    if not all(extreme.isfinite() for extreme in output.aminmax()):
        raise ValueError("the model's output is not finite")
    return output


def score_set(
    context: DeviceContext,
    model: nn.Module,
    images: ImageSet,
    metrics: Sequence[str],
    advance: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    # Shard batches by rank. Fabric's sampler pads with duplicate samples, which biases the metrics.
    batch_size, local_rows = images.task.evaluation_batch, []
    for start in range(0, len(images), batch_size)[context.rank :: context.world_size]:
        indices = range(start, min(start + batch_size, len(images)))
        _, targets, outputs = predict_batch(context, model, images, indices)
        for index, output, target in zip(indices, outputs, targets, strict=True):
            try:
                row = images.task.measure(check_finite(output), target, metrics)
            except (ValueError, RuntimeError) as error:
                name = images.names[index]
                raise PcpError(f"Could not score {name} ({format_error(error)}).") from error
            local_rows.append((index, row))
            advance()
    rows_by_index = dict(context.all_gather(local_rows))
    return images.task.summarize([rows_by_index[i] for i in sorted(rows_by_index)], metrics)


def score_sets(
    context: DeviceContext,
    model: nn.Module,
    image_sets: dict[str, ImageSet],
    metrics: Sequence[str],
    reporter: Reporter,
) -> dict[str, dict[str, Any]]:
    scores = {}
    for name, images in image_sets.items():
        with reporter.show_progress("Scoring", len(images) // context.world_size) as advance:
            scores[name] = score_set(context, model, images, metrics, advance)
    return scores
