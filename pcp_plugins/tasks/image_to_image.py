"""What the tasks that map a degraded image to a clean one share."""

from collections.abc import Sequence
from random import Random
from typing import Any, Literal

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import pcp_core as pcp
from pcp_plugins.tasks import image_quality, transforms
from pcp_plugins.tasks.alignment import Model, bind_selection
from pcp_plugins.tasks.dense import DenseOptions, DenseTask
from pcp_plugins.tasks.transforms import select_preview, to_float

_BAND_HEIGHT = 128
_PREVIEW_SIDE = 96
# Without `value_range`, the peak of PSNR is that of the file type. These bound what fits it.
_MAX_OVERSHOOT = 0.25
_MIN_PEAK = 0.2501  # just above 14 bits in 16


class ImageToImageOptions(DenseOptions):
    patch: int = Field(default=16, ge=4)
    """The side of an input patch."""
    tiling: Literal["whole", "patches", "overlap"] = "whole"
    """Evaluate on full images, on patches as the paper does, or streamed without seams."""
    loss: Literal["l1", "mse"] = "l1"


class ImageToImageTask(DenseTask):
    options: ImageToImageOptions

    def __init__(self, options: Any, classes: list[str], preprocessing: dict[str, Any]) -> None:
        super().__init__(options, classes, preprocessing)
        self._reaches_peak_by_source: dict[object, bool] = {}

    @property
    def scale(self) -> int:
        """The number of output pixels for each input pixel, along an axis."""
        return 1

    @property
    def resizes_input(self) -> bool:
        return False

    def get_ground_truth(self, sample: pcp.Sample, min_side: int) -> Tensor:
        """Return the clean image of `sample`, if it can be cropped and scored."""
        image = sample.image if sample.target is None else sample.target
        if min(image.shape[1:]) < min_side:
            size = _format_size(image)
            raise ValueError(f"it is {size}, and the task needs {min_side} pixels a side")
        if image.is_floating_point() and "value_range" not in self.preprocessing:
            self._check_value_range(image, sample)
        input_size = [length // self.scale for length in image.shape[1:]]
        if sample.target is not None and list(sample.image.shape[1:]) != input_size:
            sizes = f"it is {_format_size(sample.image)}, but its target {_format_size(image)}"
            raise ValueError(f"{sizes}; expected a scale of {self.scale}")
        return image

    def _check_value_range(self, image: Tensor, sample: pcp.Sample) -> None:
        low, high = map(float, image.aminmax())
        fits_range = low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT
        if fits_range and high < _MIN_PEAK and (source := sample.source) is not None:
            if source not in self._reaches_peak_by_source:  # one dark image is inconclusive
                peaks = (to_float(other).max() for other in source.iterate_images())
                self._reaches_peak_by_source[source] = any(peak >= _MIN_PEAK for peak in peaks)
            fits_range = self._reaches_peak_by_source[source]
        if not fits_range:
            raise ValueError(
                f"its values span {low:.4g} to {high:.4g} where its file type spans 0 to 1, so the "
                "peak of PSNR is unknown. Set data.value_range, as [0, 4095] for 12 bits"
            )

    def training_pair(
        self, prepared: tuple[Tensor, ...], augment: pcp.Augmentation, random: Random
    ) -> tuple[Tensor, Tensor]:
        x, target = prepared[:2]
        box = transforms.sample_crop_box(x.shape[1:], [self.options.patch] * self.dims, random)
        target_box = [slice(span.start * self.scale, span.stop * self.scale) for span in box]
        x, target = transforms.flip_and_rotate(
            [x[:, *box], target[:, *target_box]], augment, random
        )
        return to_float(x), to_float(target)

    def evaluation_pair(self, prepared: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return to_float(prepared[0]), to_float(prepared[1])

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        self.check_shape(output, target)
        return (F.l1_loss if self.options.loss == "l1" else F.mse_loss)(output, target)

    def check_shape(self, output: Tensor, target: Tensor) -> None:
        if output.shape != target.shape:
            shapes = f"the output is {list(output.shape)}, not {list(target.shape)}"
            question = f": is task.scale {self.scale} the model's?"
            raise ValueError(shapes + question * hasattr(self.options, "scale"))

    def run_model(self, model: Model, x: Tensor) -> Tensor:
        output = self.aligner.run_model(bind_selection(self, model), self.normalize_batch(x))
        return self.normalize_batch(output, invert=True)

    def predict(self, model: Model, x: Tensor) -> Tensor:
        if self.options.tiling == "whole":
            return self.run_model(model, x)
        select_output = bind_selection(self, model)
        if self.options.tiling == "patches":
            run_tiled = pcp.Tiler(select_output, self.options.patch, overlap=0)
        else:
            run_tiled = pcp.Tiler(select_output, _BAND_HEIGHT, approximate=True, progress=False)
        return self.normalize_batch(run_tiled(self.normalize_batch(x)), invert=True)

    def infer(self, model: Model, image: Tensor) -> Tensor:
        return self.run_model(model, to_float(image)[None])[0]

    def summarize(self, rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
        # A small image may have no pixel in a region.
        scores = {name: [row[name] for row in rows if row[name] is not None] for name in metrics}
        return {k: sum(values) / len(values) if values else None for k, values in scores.items()}

    def list_tiling_variants(self) -> list[pcp.Variant]:
        pixel_metrics = ("psnr", "mse", *image_quality.REGION_METRICS)
        overlapping = pcp.Variant("overlapping tiles", {"tiling": "overlap"}, pixel_metrics)
        return [overlapping] if self.options.tiling == "patches" else []

    def draw_comparison(self, images: dict[str, Tensor], target: Tensor) -> dict[str, Tensor]:
        """Return the center of each of `images` with its PSNR in the title, and of `target`."""
        titled = {
            f"{name}, {self.measure(image, target, ['psnr'])['psnr']:.2f} dB": image
            for name, image in images.items()
        }
        return {
            title: crop_preview(image) for title, image in (titled | {"target": target}).items()
        }


def crop_preview(image: Tensor) -> Tensor:
    image = select_preview(image)
    top, left = (max((length - _PREVIEW_SIDE) // 2, 0) for length in image.shape[1:])
    return image[:, top : top + _PREVIEW_SIDE, left : left + _PREVIEW_SIDE]


def _format_size(image: Tensor) -> str:
    return "×".join(map(str, reversed(image.shape[1:])))
