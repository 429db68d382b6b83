"""The conversions that the built-in data cards name."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image


def shrink_slice(source: Path, target: Path, side: int) -> None:
    """Average a square slice down to `side`. An 8-bit file is a mask, and stays binary."""
    pixels = tifffile.imread(source)
    factor = len(pixels) // side
    if pixels.shape != (factor * side,) * 2 or pixels.dtype not in (np.uint8, np.int16):
        raise ValueError(
            f"it is {list(pixels.shape)} {pixels.dtype}; expected a square of uint8 or int16 "
            f"whose side is a multiple of {side}"
        )
    means = pixels.reshape(side, factor, side, factor).mean((1, 3))
    values = 255 * (means >= 127.5) if pixels.dtype == np.uint8 else means.round()
    tifffile.imwrite(target, values.astype(pixels.dtype), compression="zlib")


def shrink_photo(source: Path, target: Path, short_side: int, quality: int) -> None:
    with Image.open(source) as photo:
        factor = min(short_side / min(photo.size), 1)
        size = round(photo.width * factor), round(photo.height * factor)
        photo.convert("RGB").resize(size, Image.Resampling.LANCZOS).save(target, quality=quality)
