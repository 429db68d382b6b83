"""Super-resolution from bicubically downsampled images."""

from collections.abc import Sequence
from random import Random
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

import pcp_core as pcp
from pcp_plugins.tasks import image_quality, transforms
from pcp_plugins.tasks.image_to_image import ImageToImageOptions, ImageToImageTask, crop_preview
from pcp_plugins.tasks.transforms import resize_image, select_preview

_PAPER_IMAGE_SIDE = 192


class SuperResolutionOptions(ImageToImageOptions):
    scale: int = Field(default=2, ge=1, le=16)
    flat_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of training patches that are replaced with one random color."""


def downsample_image(image: Tensor, scale: int) -> Tensor:
    """Downsample with mirrored edges, like MATLAB's `imresize` for the standard test sets."""
    margin, (height, width) = 2 * scale, image.shape[1:]
    padded = transforms.pad_symmetric(image, [(margin, margin)] * 2).float()
    padded_size = [height // scale + 4, width // scale + 4]
    low_res = resize_image(padded, padded_size, "bicubic")[:, 2:-2, 2:-2]
    return low_res.round().clamp(0, 255).byte() if image.dtype == torch.uint8 else low_res


class SuperResolution(ImageToImageTask):
    name = "super_resolution"
    Options = SuperResolutionOptions
    options: SuperResolutionOptions
    metrics: ClassVar = {
        "psnr": "higher",
        **dict.fromkeys(["mse", *image_quality.REGION_METRICS], "lower"),
        **dict.fromkeys(["ssim", "fsim", "uiq", "issm"], "higher"),
    }
    unjudged = ("issm",)

    @property
    def scale(self) -> int:
        return self.options.scale

    def model_arguments(self) -> dict[str, Any]:
        return {"scale": self.options.scale}

    def prepare(self, sample: pcp.Sample) -> tuple[Tensor, ...]:
        if self.dims != 2 or self.scale == 1:
            raise ValueError(
                "task.dims=3 and task.scale=1 are only for `pcp predict`. To train or score a "
                "model that keeps the size, use task=restoration"
            )
        scale = self.scale
        min_side = max(self.options.patch * scale, image_quality.WINDOW_SIZE + 3 * scale)
        high_res = self.get_ground_truth(sample, min_side)
        height, width = high_res.shape[1:]
        high_res = high_res[:, : height - height % scale, : width - width % scale]
        low_res = downsample_image(high_res, scale) if sample.target is None else sample.image
        return low_res, high_res

    def training_pair(
        self, prepared: tuple[Tensor, ...], augment: pcp.Augmentation, random: Random
    ) -> tuple[Tensor, Tensor]:
        x, target = super().training_pair(prepared, augment, random)
        if self.options.flat_fraction and random.random() < self.options.flat_fraction:
            # Clipping makes saturated colors common, which photos lack and graphics are full of.
            color = torch.tensor([random.uniform(-0.25, 1.25) for _ in x]).clamp(0, 1)
            return color.view(-1, 1, 1).expand(x.shape), color.view(-1, 1, 1).expand(target.shape)
        return x, target

    def measure(self, output: Tensor, target: Tensor, metrics: Sequence[str]) -> dict[str, Any]:
        self.check_shape(output, target)
        if len(target) not in (1, 3):  # each band is scored as a gray image
            bands = zip(output.split(1), target.split(1), strict=True)
            return self.summarize([self.measure(*pair, metrics) for pair in bands], metrics)
        scale, side = self.options.scale, self.options.patch * self.options.scale
        interior = (slice(scale, -scale),) * 2
        a, b = (y[interior] for y in image_quality.compute_luma_pair(output, target))
        # A patch's border is what its outermost input pixels become.
        rows, columns = ((torch.arange(n) + scale) % side < 2 * scale for n in target.shape[1:])
        return image_quality.compute_scores(a, b, (rows[:, None] | columns)[interior], metrics)

    def error_map(self, output: Tensor, target: Tensor) -> Tensor:
        pair = image_quality.compute_luma_pair(select_preview(output), select_preview(target))
        return torch.sub(*pair).abs()

    def variants(self) -> list[pcp.Variant]:
        bicubic = pcp.Variant("bicubic", {"tiling": "whole"}, model="bicubic")
        return [bicubic, *self.list_tiling_variants()]

    def timed_shapes(self) -> list[list[int]]:
        return [[1, self.channels, side, side] for side in (self.options.patch, _PAPER_IMAGE_SIDE)]

    def pictures(self, x: Tensor, target: Tensor, output: Tensor | None) -> dict[str, Tensor]:
        if output is None:
            return {"input": select_preview(x), "target": select_preview(target)}
        size = target.shape[1:]
        images = {"bicubic": resize_image(x, size, "bicubic"), "model": output}
        enlarged = crop_preview(resize_image(x, size, "nearest-exact"))
        return {"input": enlarged, **self.draw_comparison(images, target)}
