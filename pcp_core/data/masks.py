"""Decodes a mask file into one integer for each pixel. The task decides what the integers mean."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pcp_core.data.images import DecodedImage, EncodedImage
from pcp_core.errors import format_truncated_list
from pcp_core.formats.bitmaps import open_image
from pcp_core.formats.files import open_raster
from pcp_core.formats.raster import get_white_level

_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
# Gray levels below this are invisible on black, so they are class indices, not display colors.
_MIN_VISIBLE_LEVEL = 32
# In 8-bit levels: a pixel's maximum distance from a blend of foreground and background.
_LOSSLESS_TOLERANCE, _LOSSY_TOLERANCE = 8, 48


class DecodedMask(NamedTuple):
    values: np.ndarray
    has_white_background: bool = False
    is_all_white: bool = False
    """Either all foreground or all background, depending on the source's other masks."""


def decode_mask(encoded: EncodedImage, decoded: DecodedImage) -> DecodedMask:
    """Return gray levels or palette indices as stored, and one foreground color as 0 to 255.

    `decoded` is the image of `encoded`, or one of its stack.
    """
    mode = file_format = None
    # Pillow does not identify arrays and many TIFFs, none of which has a palette.
    if "array" not in encoded:
        with suppress(UnidentifiedImageError, IsADirectoryError), open_image(encoded) as file:
            mode, file_format = file.mode, file.format
            if mode == "P" and getattr(file, "is_animated", False):
                _check_single_page(encoded)
            if mode == "P":
                return _decode_palette(ImageOps.exif_transpose(file))
    if mode == "1":
        values = decoded.color[..., 0] // 255
        return DecodedMask(values.astype(np.int32), is_all_white=bool(values.all()))
    size = decoded.color.shape[:-1]
    mask = _decode_levels(decoded, is_lossy=file_format in _LOSSY_FORMATS)
    return mask._replace(values=mask.values.reshape(size))


def _check_single_page(encoded: EncodedImage) -> None:
    with open_raster(encoded) as raster:
        if len(raster.shape) > 3:
            raise ValueError("its mask is a stack with a palette; expected gray levels")


def _decode_levels(decoded: DecodedImage, *, is_lossy: bool) -> DecodedMask:
    # The slices of a volume are treated as one tall image.
    pixels = decoded.color.reshape(-1, *decoded.color.shape[-2:])
    alpha = None if decoded.alpha is None else decoded.alpha.reshape(pixels.shape[:2])
    if pixels.shape[2] not in (1, 3):
        raise ValueError(f"its mask has {pixels.shape[2]} bands; expected 1 or 3")
    if pixels.dtype.kind == "f" and (is_fraction := pixels != pixels.round()).any():
        fractions = format_truncated_list(np.unique(pixels[is_fraction]), 4)
        raise ValueError(f"its mask holds {fractions}; expected integers")
    pixels = pixels.astype(np.int32)
    white = get_white_level(decoded.color.dtype)
    tolerance = (_LOSSY_TOLERANCE if is_lossy else _LOSSLESS_TOLERANCE) * white / 255
    if alpha is not None and alpha.min() < alpha.max():
        return DecodedMask(_decode_alpha_layer(pixels, alpha, tolerance))
    if alpha is not None and not alpha.any():
        if np.ptp(pixels, axis=(0, 1)).any():
            raise ValueError(f"its mask is fully transparent, yet holds {_format_colors(pixels)}")
        return DecodedMask(np.zeros(alpha.shape, np.int32))
    if pixels.shape[2] > 1 and not _is_gray(pixels) and pixels.any((0, 1)).sum() > 1:
        return _decode_single_color(pixels * np.float32(255 / white), is_lossy)
    is_all_white = bool(pixels.min() >= max(white - tolerance, 255))
    return DecodedMask(pixels.max(2), is_all_white=is_all_white)


def _decode_palette(image: Image.Image) -> DecodedMask:
    indices = np.array(image).astype(np.int32)
    index_strip = image.crop((0, 0, 256, 1))
    index_strip.frombytes(bytes(range(256)))
    palette = np.array(index_strip.convert("RGBA"))[0].astype(np.int32)
    colors = palette[np.unique(indices), :3]
    # An optimizer that stores a gray mask with a palette renumbers its levels.
    if not np.ptp(colors, axis=1).any() and ((colors > 0) & (colors < _MIN_VISIBLE_LEVEL)).any():
        return DecodedMask(palette[indices, 0])
    if indices.max() > 1 or palette[2:, :3].any():
        return DecodedMask(indices)
    # Editors order a two-color palette either way.
    ranks = [(a == 0, max(rgb) == 0, min(rgb) == 255) for *rgb, a in palette[:2].tolist()]
    background = int(ranks[1] > ranks[0])
    return DecodedMask(
        (indices != background).astype(np.int32),
        has_white_background=ranks[background] == (False, False, True),
        is_all_white=bool((colors == 255).all()),
    )


def _decode_alpha_layer(pixels: np.ndarray, alpha: np.ndarray, tolerance: float) -> np.ndarray:
    """Decode transparent pixels as background, regardless of their color."""
    is_opaque = alpha > alpha.max() / 2
    foreground = pixels[is_opaque]
    is_uniform = np.ptp(foreground, axis=0).max() <= tolerance
    is_dark = foreground.max() < _MIN_VISIBLE_LEVEL
    if _is_gray(foreground) and foreground.max(1).all() and (is_dark or not is_uniform):
        return pixels.max(2) * is_opaque
    if not is_uniform or (is_dark and foreground.any()):
        colors = _format_colors(foreground)
        raise ValueError(f"its mask has {colors} on a transparent layer; expected one colour")
    return (alpha * (255 / alpha.max())).round().astype(np.int32)


def _decode_single_color(pixels: np.ndarray, is_lossy: bool) -> DecodedMask:
    """Return each pixel's coverage by one foreground color on a black or white background."""
    tolerance = _LOSSY_TOLERANCE if is_lossy else _LOSSLESS_TOLERANCE
    is_on_white = (pixels.min(2) >= 255 - tolerance).sum() > (pixels.max(2) <= tolerance).sum()
    offsets = pixels - (255 if is_on_white else 0)
    distances = np.linalg.norm(offsets, axis=2)
    # Lossy compression overshoots at edges, so its most distant pixel is not the foreground color.
    foreground = np.median(offsets[distances >= distances.max() * (0.5 if is_lossy else 1)], axis=0)
    coverage = (offsets @ foreground / (foreground @ foreground)).clip(0, 1)
    is_other_color = np.abs(offsets - coverage[..., None] * foreground).max(2) > tolerance
    if is_lossy:
        from scipy import ndimage

        is_other_color = ndimage.binary_erosion(is_other_color, np.ones((3, 3)))
    if is_other_color.any() or distances.max() < _MIN_VISIBLE_LEVEL:
        raise ValueError(
            f"its mask has {_format_colors(pixels)}; expected one colour on black or white. "
            "Store several classes as grey levels or palette indices"
        )
    return DecodedMask((coverage * 255).round().astype(np.int32), bool(is_on_white))


def _is_gray(pixels: np.ndarray) -> bool:
    """Tolerate the tint of lossy compression, but only if `pixels` has visible levels."""
    tolerance = _LOSSLESS_TOLERANCE if pixels.max() >= _MIN_VISIBLE_LEVEL else 0
    return bool(np.abs(pixels - pixels[..., :1]).max() <= tolerance)


def _format_colors(pixels: np.ndarray) -> str:
    flat = pixels.reshape(-1, pixels.shape[-1]).round().astype(int)
    colors, counts = np.unique(flat, axis=0, return_counts=True)
    most_common = (tuple(color) for color in colors[np.argsort(-counts, kind="stable")].tolist())
    return f"the colours {format_truncated_list(most_common, 6)}"
