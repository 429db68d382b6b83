"""Reads the images and masks of one source, for all the splits that are taken from it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pcp_core.data.images import DecodedImage, EncodedImage, ImageStack, open_sample
from pcp_core.data.masks import DecodedMask, decode_mask
from pcp_core.formats.raster import Raster
from pcp_core.models.seen_images import HASH_SIZE

Item = TypeVar("Item")


class _OpenFile:
    """Keeps the last file open, since the slices of a compressed volume are read in turn."""

    def __init__(self) -> None:
        self.key: tuple[int, int] | None = None
        self.stack = ExitStack()

    def get_raster(self, row: int, encoded: EncodedImage) -> Raster:
        if self.key != (key := (os.getpid(), row)):  # forked workers would share a file offset
            self.stack.close()
            self.key = None
            self.raster, self.key = self.stack.enter_context(open_sample(encoded)), key
        return self.raster

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __del__(self) -> None:
        self.stack.close()


class SourceReader:
    """`rows` are the indices into `dataset` that the source uses."""

    def __init__(self, dataset: Sequence[dict[str, EncodedImage]], rows: list[int]) -> None:
        self.dataset, self.rows = dataset, rows
        self._hashes: dict[int, bytes | None] = {}
        self._files = {role: _OpenFile() for role in ("image", "mask", "target")}

    def open_stack(self, row: int, role: str, channels: int | None, dims: int) -> ImageStack:
        """Return the `image`, `mask` or `target` of `row`, valid until another row is opened."""
        return ImageStack(
            self._files[role].get_raster(row, self.dataset[row][role]), channels, dims
        )

    def read_mask(self, row: int, index: int, dims: int) -> Tensor:
        image = self.open_stack(row, "mask", None, dims).decode_image(index)
        return self._convert_mask(decode_mask(self.dataset[row]["mask"], image))

    def _convert_mask(self, mask: DecodedMask) -> Tensor:
        is_empty = mask.is_all_white and self._has_white_background
        return torch.from_numpy(np.zeros_like(mask.values) if is_empty else mask.values)

    @cached_property
    def _has_white_background(self) -> bool:
        return any(mask.has_white_background for mask in self._map_rows(self._decode_masks))

    def _decode_masks(self, row: int) -> Iterator[DecodedMask]:
        encoded = self.dataset[row]["mask"]
        return (decode_mask(encoded, image) for image in _iterate_images(encoded))

    def iterate_masks(self) -> Iterator[Tensor]:
        return map(self._convert_mask, self._map_rows(self._decode_masks))

    def iterate_images(self) -> Iterator[Tensor]:
        def read_images(row: int) -> Iterator[Tensor]:
            for image in _iterate_images(self._get_ground_truth(row)):
                band_count = image.color.shape[-1]
                yield image.to_tensor(3 if band_count == 1 else band_count, None)

        return self._map_rows(read_images)

    def _get_ground_truth(self, row: int) -> EncodedImage:
        """Return what identifies `row`. Several degraded images may share one target."""
        item = self.dataset[row]
        return item.get("target") or item["image"]

    def _map_rows(self, read_row: Callable[[int], Iterable[Item]]) -> Iterator[Item]:
        for row in self.rows:
            with suppress(Exception):  # `ImageSet` reports the error when it loads this row
                yield from read_row(row)

    def hash_images(self, rows: Sequence[int]) -> dict[int, bytes]:
        """Return a hash of the pixels of each row that can be decoded; of a pair, the target's."""
        pending = [row for row in rows if row not in self._hashes]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self._hashes.update(zip(pending, pool.map(self._hash_image, pending), strict=True))
        return {row: digest for row in rows if (digest := self._hashes[row]) is not None}

    def is_uniform(self, row: int) -> bool:
        images = _iterate_images(self._get_ground_truth(row))
        return not any(np.ptp(image.color, axis=(0, 1)).any() for image in images)

    def _hash_image(self, row: int) -> bytes | None:
        try:
            return hash_pixels(self._get_ground_truth(row))
        except Exception:
            return None  # `ImageSet` reports the error when it loads this row


def hash_pixels(encoded: EncodedImage) -> bytes:
    """Models store this hash, so its definition must not change."""
    digest = hashlib.sha256()
    for image in _iterate_images(encoded):
        pixels = image.color[..., :3] if image.is_rgb else image.color
        if "array" in encoded and pixels.dtype.kind == "f":
            # An image gets the hash of its file also after torchvision's `ToTensor`.
            levels = np.nan_to_num(pixels * 255).round().clip(0, 255)
            is_8_bit = np.abs(pixels * 255 - levels).max() < 1e-3
            pixels = levels.astype(np.uint8) if is_8_bit else pixels
        bands = range(1, pixels.shape[2])
        if all(np.array_equal(pixels[..., 0], pixels[..., band]) for band in bands):
            pixels = pixels[..., :1]
        digest.update(f"{pixels.dtype.name} {pixels.shape}".encode())
        digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()[:HASH_SIZE]


def _iterate_images(encoded: EncodedImage) -> Iterator[DecodedImage]:
    with open_sample(encoded) as raster:
        stack = ImageStack(raster)
        yield from map(stack.decode_image, range(len(stack)))
