"""Turns the samples of a file into the images that a model takes."""

import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.formats.axes import resolve_layout
from pcp_core.formats.files import DEFAULT_MAX_PIXELS, open_raster
from pcp_core.formats.raster import EncodedImage as EncodedImage
from pcp_core.formats.raster import (
    Raster,
    Window,
    check_pixel_count,
    get_full_window,
    get_white_level,
)

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class DecodedImage:
    """An image or a volume with its EXIF orientation applied, at the bit depth of its file."""

    color: np.ndarray
    """`[*size, bands]`."""
    alpha: np.ndarray | None = None
    nodata: float | None = None
    is_rgb: bool = False

    def find_missing(self) -> np.ndarray | None:
        """Return where the samples hold no data, with one band or all, if they can hold none."""
        if self.nodata is None:
            return None
        is_missing = np.isnan(self.color) if math.isnan(self.nodata) else self.color == self.nodata
        # With a no-data value of 0, pure blue is still a color.
        is_level = 0 <= self.nodata <= get_white_level(self.color.dtype)
        return is_missing.all(-1, keepdims=True) if is_level else is_missing

    def normalize_values(self, value_range: list[float] | None) -> Tensor:
        """Return `[bands, *size]` in `float32`, with `value_range` at [0, 1] and no data at 0."""
        low, high = get_value_range(self.color.dtype, value_range)
        values = torch.from_numpy(self.color.astype(np.float32)).sub_(low).div_(high - low)
        if (is_missing := self.find_missing()) is not None:
            values.masked_fill_(torch.from_numpy(is_missing), 0)
        if self.color.dtype.kind == "f" and not all(x.isfinite() for x in values.aminmax()):
            raise ValueError("it holds values that are not finite")
        return values.movedim(-1, 0)

    def to_tensor(self, channels: int, value_range: list[float] | None) -> Tensor:
        """Return `[channels, *size]` as `uint8`, or else as `normalize_values` does."""
        band_count = self.color.shape[-1]
        # Scenes with a near-infrared band often do not declare their colors.
        if (self.is_rgb and band_count > 3 and channels in (1, 3)) or (band_count, channels) == (
            4,
            3,
        ):
            warnings.warn(
                f"The model gets the first 3 of {band_count} bands as RGB, since task.channels is "
                f"{channels}. `pcp predict` can select others with --bands.",
                PaddingWarning,
                stacklevel=1,
            )
            band_count = 3
        if band_count != channels and {band_count, channels} != {1, 3}:
            raise ValueError(
                f"it has {band_count} bands, but task.channels is {channels}. "
                "`pcp predict` can select some with --bands"
            )
        pixels = self.color[..., :band_count]
        if pixels.dtype == np.uint8 and channels < band_count:
            gray = Image.fromarray(pixels.reshape(-1, *pixels.shape[-2:])).convert("L")
            pixels = np.array(gray).reshape(*pixels.shape[:-1], 1)
        if pixels.dtype == np.uint8 and value_range is None and not self.nodata:
            image = torch.from_numpy(pixels).movedim(-1, 0)
        else:
            image = DecodedImage(pixels, nodata=self.nodata).normalize_values(value_range)
        image = compute_luma(image) if channels < len(image) else image
        return image.expand(channels, *image.shape[1:])


def get_value_range(dtype: np.dtype, value_range: list[float] | None) -> tuple[float, float]:
    """Return the stored values that map to 0 and 1."""
    low, high = value_range or (0, get_white_level(dtype))
    return low, high


def compute_luma(image: Tensor) -> Tensor:
    weights = torch.tensor(LUMA_WEIGHTS, device=image.device).view(3, *[1] * (image.dim() - 1))
    return (image * weights).sum(0, keepdim=True)


def to_float(image: Tensor) -> Tensor:
    return image / 255 if image.dtype == torch.uint8 else image


class ImageStack:
    """A raster as the one or more images of a model with `channels` and `dims` spatial axes."""

    def __init__(
        self,
        raster: Raster,
        channels: int | None = None,
        dims: int = 2,
        *,
        axes: str | None = None,
        bands: Sequence[int] | None = None,
    ) -> None:
        """`axes` overrides the raster's, and `bands` selects some, counting from 1."""
        self.raster, shape = raster, raster.shape
        self.layout = layout = resolve_layout(axes or raster.axes, shape, channels, dims)
        self.size = tuple(shape[dim] for dim in layout.spatial_dims)
        self.stack_shape = tuple(shape[dim] for dim in layout.stack_dims)
        self.band_count = 1 if layout.band_dim is None else shape[layout.band_dim]
        indices = range(self.band_count)
        if bands and not set(bands) <= {index + 1 for index in indices}:
            raise PcpError(f"It has the bands 1 to {self.band_count}, but bands={list(bands)}.")
        self.color_bands = [band - 1 for band in bands] if bands else list(indices)
        # GDAL declares the last of four 8-bit bands to be alpha, also if it is near infrared.
        if not bands and (self.band_count != channels or raster.has_mask):
            self.color_bands = [index for index in indices if index != raster.alpha_band]
        self.alpha_band = None if raster.alpha_band in self.color_bands else raster.alpha_band
        self.has_all_bands, self.is_rgb = not bands, raster.is_rgb and not bands

    def __len__(self) -> int:
        return math.prod(self.stack_shape)

    def read_samples(self, index: int, window: Window) -> np.ndarray:
        """Return `[*size, bands]` for the `window` of image `index`."""
        stack_dims, spatial_dims, band_dim = self.layout[1:]
        positions = np.unravel_index(index, self.stack_shape) if stack_dims else ()
        parts = [*(slice(int(i), int(i) + 1) for i in positions), *window]
        dims = [*stack_dims, *spatial_dims]
        if band_dim is not None:
            parts.append(slice(0, self.band_count))
            dims.append(band_dim)
        values = self.raster.read(tuple(parts[dims.index(dim)] for dim in sorted(dims)))
        values = values.transpose(dims)[(0,) * len(stack_dims)]
        return values[..., None] if band_dim is None else values

    def split_bands(self, samples: np.ndarray) -> DecodedImage:
        is_prefix = self.color_bands == list(range(len(self.color_bands)))
        color = samples[..., slice(len(self.color_bands)) if is_prefix else self.color_bands]
        alpha = None if self.alpha_band is None else samples[..., self.alpha_band]
        return DecodedImage(color, alpha, self.raster.nodata, self.is_rgb)

    def decode_image(self, index: int = 0, max_pixels: float = DEFAULT_MAX_PIXELS) -> DecodedImage:
        check_pixel_count(math.prod(self.size), max_pixels)
        return self.split_bands(self.read_samples(index, get_full_window(self.size)))


def open_sample(encoded: EncodedImage) -> AbstractContextManager[Raster]:
    """Open a file, or the `array` with `axes` that a data set holds in memory."""
    if (array := encoded.get("array")) is None:
        return open_raster(encoded)
    axes, read = encoded["axes"], array.__getitem__
    return nullcontext(Raster(shape=array.shape, dtype=array.dtype, axes=axes, read=read))


def decode_image(encoded: EncodedImage, channels: int | None = None) -> DecodedImage:
    """Return the image in a file, or the middle one of a stack."""
    with open_raster(encoded) as raster:
        stack = ImageStack(raster, channels)
        return stack.decode_image(len(stack) // 2)
