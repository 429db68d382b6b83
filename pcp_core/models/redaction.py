"""Removes local paths and credentials from content that is shared or printed."""

import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import Any

# The prefix is that of a name such as `smp:/models/unet`.
_LOCAL_PATH = re.compile(
    r"(?:file://|(?P<prefix>[\w-]{2,}:(?!//)))?"
    r"(?P<path>(?:/|\\\\|~[\w.-]*[/\\]|[A-Za-z]:[/\\]).+)",
    re.DOTALL,
)
_USER_INFORMATION = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/:@]*:(?!\d+/)[^\s@]*)@")
_QUERY = re.compile(r"""(://[^\s?]*)\?[^\s'"]*""")


def redact_urls(text: str) -> str:
    """Return `text` without the user information and the query of each URL in it."""
    return _QUERY.sub(r"\1", _USER_INFORMATION.sub("", text))


def map_strings(content: Any, function: Callable[[str], str]) -> Any:
    """Return a copy of the JSON value `content` with `function` applied to each string value."""
    if isinstance(content, dict):
        return {key: map_strings(value, function) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [map_strings(value, function) for value in content]
    return function(content) if isinstance(content, str) else content


def _parse_local_path(text: str) -> tuple[str, PurePosixPath] | None:
    match = _LOCAL_PATH.fullmatch(text)
    return match and (match["prefix"] or "", PurePosixPath(match["path"].replace("\\", "/")))


def strip_local_paths(content: Any, root: str | None = None, labels: Collection[str] = ()) -> Any:
    """Return `content` with every absolute path made relative, and URLs without credentials.

    A path under `root` becomes relative to it. Any other keeps the fewest trailing components that
    distinguish it. The class names in `labels`, such as `/m/01g317`, are not paths.
    """
    paths: set[PurePosixPath] = set()

    def collect_path(text: str) -> str:
        if text not in labels and (parsed := _parse_local_path(text)):
            paths.add(parsed[1])
        return text

    def strip_text(text: str) -> str:
        if text in labels or not (parsed := _parse_local_path(text)):
            return text if text in labels else redact_urls(text)
        return parsed[0] + _shorten_path(parsed[1], base, paths)

    base = (_parse_local_path(root or "") or (None, None))[1]
    map_strings(content, collect_path)
    return map_strings(content, strip_text)


def _shorten_path(
    path: PurePosixPath, base: PurePosixPath | None, all_paths: set[PurePosixPath]
) -> str:
    # Relative to the file system's root, a path would keep all its components.
    if base and path.is_relative_to(base) and (path == base or len(base.parts) > 1):
        return str(path.relative_to(base))
    parts = path.parts[1:]
    for count in range(1, len(parts)):
        if all(other.parts[-count:] != parts[-count:] for other in all_paths - {path}):
            return str(PurePosixPath(*parts[-count:]))
    return str(PurePosixPath(*parts))
