"""Hides parts of an image, to train and score a model on missing data."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

import pcp_core as pcp
from pcp_plugins.tasks.transforms import resize_image

_BLOB_PIXELS = 8


def draw_holes(image: Tensor, fraction: float, seed: int | None) -> Tensor:
    """Return a mask that is true on `fraction` of `image`. By default its pixels are the seed."""
    seed = zlib.crc32(image.numpy().tobytes()) if seed is None else seed
    size = image.shape[1:]
    coarse_size = [math.ceil(length / _BLOB_PIXELS) + 2 for length in size]
    noise = torch.rand(1, *coarse_size, generator=torch.Generator().manual_seed(seed))
    # The outermost cells of an interpolation are flat, so they are cropped.
    smooth = resize_image(noise, [length * _BLOB_PIXELS for length in coarse_size])[0]
    smooth = smooth[tuple(slice(_BLOB_PIXELS, _BLOB_PIXELS + length) for length in size)]
    return smooth < smooth.flatten().kthvalue(int(fraction * smooth.numel()) + 1).values


def run_with_holes(model: Any, x: Tensor, *, masked: bool) -> Any:
    """Run `model` on the batch `x`, whose holes are NaN."""
    return pcp.run_masked(model, x, ~x[:, :1].isnan()) if masked else model(x.nan_to_num(0.0))
