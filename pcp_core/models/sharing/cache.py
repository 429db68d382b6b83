"""Loads a model by its URL, through a cache of entries that is keyed by their content."""

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.models import registry
from pcp_core.models.entry import Entry, read_entry, verify_entry
from pcp_core.models.sharing.urls import ModelUrl, has_marker, has_scheme, parse_url
from pcp_core.utils import files

if TYPE_CHECKING:
    from pcp_core.models.sharing.remote import RemoteModel


def _get_cache_path(kind: str, key: bytes) -> Path:
    return registry.get_home_directory() / "cache" / kind / hashlib.sha256(key).hexdigest()[:32]


def _get_pointer_path(url: ModelUrl) -> Path:
    """Return the file that names the entry to which `url` last resolved."""
    return _get_cache_path("urls", str(url).encode(errors="surrogateescape"))


def is_model_url(name: str, base: Path = Path()) -> bool:
    """Return whether `name` is a URL, or the path of a directory that a model was pushed to."""
    if has_scheme(name):
        return True
    with suppress(PcpError, OSError):
        if "/" in name or "\\" in name:
            url = parse_url(name, base)
            is_unmounted = not Path(url.location).exists() and _get_pointer_path(url).is_file()
            return has_marker(url.location) or is_unmounted
    return False


def resolve_url(url: ModelUrl) -> "tuple[Entry, RemoteModel | Path]":
    """Return the entry at `url` with its location, or with its cached copy if that is offline.

    The record is read at each use, since an alias may move and a location may be created anew.
    """
    # Only a URL needs fsspec, and every model name passes through this module.
    from pcp_core.models.sharing.remote import RemoteModel
    from pcp_core.models.sharing.stores import StoreError

    try:
        remote = RemoteModel(url.location)
        remote.read_name()
        return remote.read_entry(remote.resolve_version(url.selector)), remote
    except StoreError as error:
        pointer = _get_pointer_path(url)
        if not (pointer.is_file() and (directory := pointer.parent / pointer.read_text()).is_dir()):
            raise
        if (entry := read_entry(directory)).version != url.selector:
            message = f"{error} Using the cached version {entry.version}, which may be outdated."
            warnings.warn(message, PaddingWarning, stacklevel=2)
        return entry, directory.resolve()


def fetch_entry(name: str) -> Path:
    """Return the directory of the cached entry for the URL `name`, and download it if needed."""
    entry, source = resolve_url(url := parse_url(name))
    if isinstance(source, Path):
        verify_entry(source)
        return source
    directory = _get_cache_path("entries", entry.serialize())
    if not _is_intact(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        # The processes of a distributed job download once.
        with FileLock(directory.with_suffix(".lock")):
            if not _is_intact(directory):
                _download_entry(source, entry, directory)
    target = f"../{directory.parent.name}/{directory.name}"
    for pointer in map(_get_pointer_path, {url, url._replace(selector=entry.version)}):
        if not (pointer.is_file() and pointer.read_text() == target):
            files.write_text(pointer, target)
    return directory


def _is_intact(directory: Path) -> bool:
    with suppress(PcpError, FileNotFoundError):
        return verify_entry(directory, include_weights=True) is not None
    return False


def _download_entry(remote: "RemoteModel", entry: Entry, directory: Path) -> None:
    with files.write_atomically(directory) as staging:
        staging.mkdir()
        remote.download_files(entry, staging)
        registry.write_record(staging, entry)
