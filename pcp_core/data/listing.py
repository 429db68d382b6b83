"""Finds the image files in a directory, and warns about those that are skipped."""

import mimetypes
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pcp_core.errors import PaddingWarning, PcpError, format_truncated_list
from pcp_core.formats.bitmaps import open_image
from pcp_core.formats.files import has_image_suffix
from pcp_core.formats.zarr_arrays import is_zarr

# Image formats that are not read, and that `mimetypes` may not know.
_UNSUPPORTED_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".eps", ".exr", ".hdr", ".heic", ".heif", ".jxl"),
    *(".mha", ".nef", ".nrrd", ".svs"),
)
HIDDEN_PREFIXES = (".", "__MACOSX")
_SIDECAR_SUFFIXES = (".ovr", ".msk")  # GDAL's overviews and masks
_SPLIT_ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def list_images(
    directory: Path, *, include_unsupported: bool = False, allow_empty: bool = False
) -> dict[str, str]:
    """Return each image's path by its name within `directory`. Hidden files are ignored.

    Warns about images with an unsupported or missing extension, unless `include_unsupported`.
    """
    if not directory.is_dir():
        raise PcpError(f"The directory {directory} does not exist.")
    paths: dict[str, str] = {}
    skipped_names = []
    for path in walk_files(directory):
        is_supported = has_image_suffix(path.name)
        if not (is_supported or _is_unsupported_image(path)):
            continue
        name = normalize_name(path.relative_to(directory).as_posix())
        if not (is_supported or include_unsupported):
            skipped_names.append(name)
        elif paths.setdefault(name, str(path)) != str(path):
            raise PcpError(
                f"{directory} has two files named '{name}', in different Unicode forms. Rename one."
            )
    if not paths and not allow_empty:
        detail = f" in a supported format: {format_truncated_list(skipped_names)}"
        raise PcpError(f"The directory {directory} holds no images{detail * bool(skipped_names)}.")
    warn_skipped(directory, skipped_names, "their extension is not that of a supported format")
    return dict(sorted(paths.items()))


def warn_skipped(origin: object, names: Collection[str], reason: str) -> None:
    if names:
        listed = format_truncated_list(sorted(names))
        message = f"Skipped {len(names)} in {origin}, because {reason}: {listed}."
        warnings.warn(message, PaddingWarning, stacklevel=2)


def normalize_name(name: str) -> str:
    """Return `name` in NFC form, because macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", name)


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Unlike `os.walk`, raise for an unreadable directory, and stop at a cycle of symlinks."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in list(os.scandir(directory)):
        if entry.name.startswith(HIDDEN_PREFIXES):
            continue
        if entry.is_dir() and not (entry.name.lower().endswith(".zarr") and is_zarr(Path(entry))):
            yield from walk_files(Path(entry.path), (*ancestors, resolved))
        else:
            yield Path(entry.path)


def _is_unsupported_image(path: Path) -> bool:
    media_type = mimetypes.types_map.get(path.suffix.lower(), "")
    if path.name.lower().endswith(_UNSUPPORTED_SUFFIXES) or media_type.startswith("image/"):
        return True
    if not media_type and path.suffix.lower() not in _SIDECAR_SUFFIXES and path.is_file():
        with suppress(Exception), open_image({"path": path}):
            return True
    return False


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the split in `name` and the remainder: `val2017` is ("validation", "2017")."""
    tokens = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)
    for index, token in enumerate(map(str.lower, tokens)):
        if token in _SPLIT_ROLES:
            return _SPLIT_ROLES[token], " ".join(tokens[:index] + tokens[index + 1 :]).lower()
    return None, name


def check_single_split(origin: object, names: Iterable[str]) -> None:
    """Reject sibling directories such as `train` and `test`, at any depth of the file `names`."""
    siblings: dict[tuple[Path, str], dict[str, str]] = defaultdict(dict)
    directories = {Path(directory) for directory in {name.rpartition("/")[0] for name in names}}
    for directory in sorted({part for path in directories for part in (path, *path.parents)}):
        role, remainder = parse_split_name(directory.name)
        if role is not None:
            siblings[directory.parent, remainder][role] = directory.as_posix()
    for by_role in siblings.values():
        if len(by_role) > 1:
            raise PcpError(
                f"{origin} holds splits ({format_truncated_list(by_role.values())}), which must "
                "not be merged or used as classes. Pass each directory as a separate source: "
                "data.train, data.validation and data.test in a recipe."
            )
