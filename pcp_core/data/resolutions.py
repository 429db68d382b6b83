"""Finds the degraded copies that benchmarks package beside their ground truth.

Names give the candidates. Unless a name marks its file as degraded, the pixels must confirm it.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pcp_core.data.images import EncodedImage, ImageStack, decode_image
from pcp_core.formats.bitmaps import open_image
from pcp_core.formats.files import is_bitmap, open_raster

_DEGRADED, _UNMARKED, _GROUND_TRUTH = range(3)
_ROLE_MARKER = re.compile(
    r"(?<![a-z])(?:"
    r"(?P<truth>hr|hq|gt(?:mod\d+)?|ground.?truth|clean|high.?res(?:olution)?|(?<![^/])high(?=/))"
    r"|lr(?:bic)?|lq|bicubic|noisy|low.?res(?:olution)?|(?<![^/])low(?=/)"
    r")(?![a-wyz]|x(?!\d))"
)
# `x2_y0` is the position of a tile.
_SCALE_MARKER = re.compile(r"(?:x|srf.?|mod)(\d\d?)(?!\d|.?y\d)|(?<![a-z\d])(\d)x(?![a-z\d])")
_MAX_CROPPED_FRACTION = 0.1  # packages crop the ground truth to a multiple of each scale
_MIN_CORRELATION = 0.9


class _Version(NamedTuple):
    row: int
    scene: str
    role: int
    scale: int | None
    has_role_directory: bool


def _parse_name(row: int, name: str) -> _Version:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    roles, scales = (list(marker.finditer(text)) for marker in (_ROLE_MARKER, _SCALE_MARKER))
    role = (_GROUND_TRUTH if roles[-1]["truth"] else _DEGRADED) if roles else _UNMARKED
    scale = int(scales[-1][1] or scales[-1][2]) if scales else None
    # What follows a marker describes the version, as in `img_001_SRF_2_SRCNN`.
    parts = _SCALE_MARKER.sub("/", _ROLE_MARKER.sub("/", PurePosixPath(text).stem)).split("/")
    scene = next(filter(None, (re.sub(r"[\W_]+", " ", part).strip() for part in parts)), "")
    return _Version(row, scene, role, scale, bool(roles) and "/" in text[roles[-1].end() :])


def find_degraded_copies(
    dataset: Sequence[dict[str, EncodedImage]], names: dict[int, str], scale: int | None
) -> set[int]:
    """Return the rows of `names` that are not the ground truth of their scene for `scale`."""
    versions = [_parse_name(row, name) for row, name in names.items()]
    scenes, by_scene = {version.scene for version in versions}, defaultdict(list)
    for version in versions:
        base, _, suffix = version.scene.rpartition(" ")  # as in `baby_small`
        by_scene[base if suffix.isalpha() and base in scenes else version.scene].append(version)
    degraded = {version.row for version in versions if version.role == _DEGRADED}
    groups = [[v for v in group if v.role != _DEGRADED] for group in by_scene.values()]
    pairs = zip(by_scene.values(), groups, strict=True)
    copies = {v.row for group, others in pairs if others for v in group if v.row in degraded}
    directory_roles = {version.role for version in versions if version.has_role_directory}
    if 2 * len(copies) > len(degraded) or len(directory_roles) == 2:
        copies = degraded
    for group in groups:
        if len(group) > 1:
            copies |= _find_copies_by_pixels(dataset, group, scale)
    return copies


def _find_copies_by_pixels(
    dataset: Sequence[dict[str, EncodedImage]], versions: list[_Version], scale: int | None
) -> set[int]:
    @cache
    def get_thumbnail(row: int, size: tuple[int, ...]) -> Tensor:
        return _compute_thumbnail(dataset[row]["image"], size)

    # Files of equal rank and size are never copies of each other, as the frames of several videos.
    rows_by_rank = defaultdict(list)
    for version in versions:
        if size := _read_size(dataset[version.row]["image"]):
            crop_scale = version.scale or 0 if version.role == _GROUND_TRUTH else 0
            rows_by_rank[version.role, crop_scale == scale, size, -crop_scale].append(version.row)
    ranks, copies = sorted(rows_by_rank, reverse=True), set[int]()
    for index, rank in enumerate(ranks):
        for better_rank in ranks[:index]:
            large, small = better_rank[2], rank[2]
            factor = round(large[0] / small[0])
            pairs = list(zip(large, small, strict=True))
            is_multiple = all(abs(a - factor * b) <= _MAX_CROPPED_FRACTION * a for a, b in pairs)
            is_marked = (better_rank[0], better_rank[3]) != (rank[0], rank[3])
            if not (is_multiple and (factor > 1 or is_marked)):
                continue
            size = tuple(min(a // factor, b) for a, b in pairs)
            large_size = tuple(length * factor for length in size)
            originals = torch.stack(
                [get_thumbnail(r, large_size) for r in rows_by_rank[better_rank]]
            )
            for row in set(rows_by_rank[rank]) - copies:
                if (originals @ get_thumbnail(row, size)).max() >= _MIN_CORRELATION:
                    copies.add(row)
    return copies


def _read_size(encoded: EncodedImage) -> tuple[int, ...] | None:
    with suppress(Exception):  # `ImageSet` reports the error when it loads this row
        if is_bitmap(encoded):
            with open_image(encoded) as file:
                return file.height, file.width
        with open_raster(encoded) as raster:
            return ImageStack(raster).size
    return None


def _compute_thumbnail(encoded: EncodedImage, size: Sequence[int], side: int = 12) -> Tensor:
    """Return the top left `size` pixels as a vector whose dot products are correlations."""
    with suppress(Exception):
        image = decode_image(encoded).normalize_values(None)[:, : size[0], : size[1]]
        values = F.adaptive_avg_pool2d(image, side).mean(0).flatten()
        return F.normalize(values - values.mean(), dim=0, eps=1e-4)
    return torch.zeros(side * side)


def remove_scale_marker(name: str) -> str:
    return _SCALE_MARKER.sub("", name)
