"""Lists image directories. The loader of `datasets` infers splits from names and drops files."""

import re
from collections import Counter, defaultdict
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

from pcp_core.data.listing import list_images, parse_split_name, warn_skipped
from pcp_core.data.metadata import METADATA_FILE
from pcp_core.data.resolutions import remove_scale_marker
from pcp_core.errors import PcpError, format_truncated_list

_SAMPLE_PHOTOS = (
    "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png gravel.png "
    "ihc.png motorcycle_left.png rocket.jpg"
)

Columns = dict[str, list[str]]


def list_sample_photos() -> Columns:
    """Return the names and paths of the photos that scikit-image installs."""
    names = _SAMPLE_PHOTOS.split()
    return {"name": names, "image": [str(files("skimage") / "data" / name) for name in names]}


def parse_class_directories(directory: Path, names: list[str]) -> list[str]:
    """Return the label of each image, which is its top directory."""
    if unlabeled := [name for name in names if "/" not in name]:
        raise PcpError(
            f"In {directory}, no class directory holds {format_truncated_list(unlabeled)}. "
            f"Use one directory per class, or list the labels in {METADATA_FILE}."
        )
    labels = [name.partition("/")[0] for name in names]
    if len(set(labels)) == 1 and parse_split_name(labels[0])[0] and names[0].count("/") > 1:
        raise PcpError(f"{directory} holds splits ({labels[0]}), not classes. Pass that directory.")
    return labels


def pair_images(directory: Path, other_directory: Path, role: str) -> Columns:
    """Pair each image in `directory` with its `mask` or `target` in `other_directory`."""
    images, others = list_images(directory), list_images(other_directory)
    if directory.resolve() == other_directory.resolve():
        raise PcpError(f"Images and {role}s need separate directories, but both are {directory}.")
    if other_directory.is_relative_to(directory):
        images = {n: p for n, p in images.items() if not Path(p).is_relative_to(other_directory)}
    if directory.is_relative_to(other_directory):
        others = {n: p for n, p in others.items() if not Path(p).is_relative_to(directory)}
    keys, other_keys = ({name: _normalize_stem(name) for name in d} for d in (images, others))
    if role == "target" and set(keys.values()).isdisjoint(other_keys.values()):
        keys, other_keys = _remove_shared_tokens(keys), _remove_shared_tokens(other_keys)
    paths_by_key = defaultdict(list)
    for name, path in others.items():
        paths_by_key[other_keys[name]].append(path)
    matches = {name: paths_by_key.get(keys[name], []) for name in images}
    if missing := [name for name, paths in matches.items() if not paths]:
        raise PcpError(f"{other_directory} has no {role} for {format_truncated_list(missing)}.")
    if repeats := [name for name, paths in matches.items() if len(paths) > 1]:
        listed = format_truncated_list(repeats)
        raise PcpError(f"{other_directory} has several {role}s for {listed}.")
    paired = [paths[0] for paths in matches.values()]
    unused_names = [Path(path).name for path in set(others.values()).difference(paired)]
    warn_skipped(other_directory, unused_names, f"{directory} has no image for them")
    return {"name": list(images), "image": list(images.values()), role: paired}


def _normalize_stem(name: str) -> str:
    return re.sub(r"([_-]mask)?(\.nii|\.ome)?\.\w+$", "", name.lower())


def _remove_shared_tokens(stems: dict[str, str]) -> dict[str, str]:
    """Remove what marks all of `stems` as inputs or targets, such as `rain-` or `_sigma25`."""
    tokens = {n: re.findall(r"[^\W\d_]+|\d+", remove_scale_marker(s)) for n, s in stems.items()}
    columns = zip(*map(reversed, tokens.values()), strict=False)
    suffix_length = len(list(takewhile(lambda c: len(set(c)) == 1 < len(c), columns)))
    counts = Counter(token for parts in tokens.values() for token in set(parts))
    shared = {token for token, count in counts.items() if count == len(tokens) and token.isalpha()}
    return {
        name: " ".join(t for t in parts[: len(parts) - suffix_length] if t not in shared)
        for name, parts in tokens.items()
    }
