"""Denoising, deblurring and the like, from pairs of images or from synthetic noise."""

import functools
import zlib
from collections.abc import Sequence
from random import Random
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

import pcp_core as pcp
from pcp_plugins.tasks import image_quality
from pcp_plugins.tasks.image_to_image import ImageToImageOptions, ImageToImageTask
from pcp_plugins.tasks.transforms import pad_symmetric, select_preview, to_float

_Level = Annotated[float, Field(ge=0)]


class RestorationOptions(ImageToImageOptions):
    patch: int = Field(default=32, ge=4)
    """The side of a training patch."""
    noise: _Level | Annotated[list[_Level], Field(min_length=2, max_length=2)] | None = None
    """The standard deviation of Gaussian noise where the value range is 255, or [low, high] to
    draw it from. It degrades the images that have no target. By default, all need one."""
    border: int = Field(default=2, ge=1)
    """The width of the edge that `mse_border` scores."""

    @model_validator(mode="after")
    def _validate_noise(self) -> Self:
        levels = np.ravel(1 if self.noise is None else self.noise)
        if levels[-1] == 0 or levels[0] > levels[-1]:
            raise ValueError(f"noise is {self.noise}; expected a positive number or [low, high]")
        return self


class Restoration(ImageToImageTask):
    name = "restoration"
    Options = RestorationOptions
    options: RestorationOptions
    metrics: ClassVar = {
        "psnr": "higher",
        **dict.fromkeys(["mse", *image_quality.REGION_METRICS], "lower"),
        "ssim": "higher",
    }

    @classmethod
    def needs_pairs(cls, options: Any) -> bool:
        return options.noise is None

    def model_arguments(self) -> dict[str, Any]:
        return {"in_chans": self.channels}

    def prepare(self, sample: pcp.Sample) -> tuple[Tensor, ...]:
        """Return the input and the target, or the clean image twice and its noise seed."""
        clean = self.get_ground_truth(sample, image_quality.WINDOW_SIZE)
        if sample.target is not None:
            return sample.image, clean
        # From the pixels, so that neither a file's name nor its split changes the noise.
        return clean, clean, torch.tensor(zlib.crc32(to_float(clean).contiguous().numpy().data))

    def training_pair(
        self, prepared: tuple[Tensor, ...], augment: pcp.Augmentation, random: Random
    ) -> tuple[Tensor, Tensor]:
        # An image that is smaller than a patch is mirrored up to it.
        widths = [(0, max(self.options.patch - length, 0)) for length in prepared[0].shape[1:]]
        pair = tuple(pad_symmetric(image, widths) for image in prepared[:2])
        x, target = super().training_pair(pair, augment, random)
        return self._add_noise(x, random.getrandbits(32)) if prepared[2:] else x, target

    def evaluation_pair(self, prepared: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        x, target = super().evaluation_pair(prepared)
        return self._add_noise(x, int(prepared[2])) if prepared[2:] else x, target

    def _add_noise(self, image: Tensor, seed: int) -> Tensor:
        # `RandomState` is the one generator whose sequence NumPy keeps stable.
        generator, levels = np.random.RandomState(seed), np.ravel(self.options.noise or 0)
        deviation = generator.uniform(levels[0], levels[-1]) / 255
        return image + torch.from_numpy(generator.normal(0, deviation, image.shape)).float()

    def measure(self, output: Tensor, target: Tensor, metrics: Sequence[str]) -> dict[str, Any]:
        self.check_shape(output, target)
        is_edge = [self._find_edge(length) for length in target.shape[1:]]
        border = functools.reduce(torch.logical_or, torch.meshgrid(*is_edge, indexing="ij"))
        a, b = image_quality.compute_level_pair(output, target)
        scores = image_quality.compute_scores(a, b, border, [m for m in metrics if m != "ssim"])
        if "ssim" in metrics:
            scores["ssim"] = float(np.mean(list(map(image_quality.compute_ssim, a, b))))
        return scores

    def _find_edge(self, length: int) -> Tensor:
        """Return which positions of an axis are at the edge of the image, or of a tile."""
        positions, width = torch.arange(length), self.options.border
        period = length if self.options.tiling == "whole" else self.options.patch
        return ((positions + width) % period < 2 * width) | (positions >= length - width)

    def error_map(self, output: Tensor, target: Tensor) -> Tensor:
        errors = torch.sub(*image_quality.compute_level_pair(output, target)).abs()
        return select_preview(errors.mean(0, keepdim=True))[0]

    def variants(self) -> list[pcp.Variant]:
        # The tiling stays, so that the regions are those of the trained models.
        return [pcp.Variant("input", {}, model="identity"), *self.list_tiling_variants()]

    def pictures(self, x: Tensor, target: Tensor, output: Tensor | None) -> dict[str, Tensor]:
        if output is None:
            images = {"input": select_preview(x), "target": select_preview(target)}
        else:
            images = self.draw_comparison({"input": x, "model": output}, target)
        return {title: image.clamp(0, 1) for title, image in images.items()}
