"""Lists the files of a directory or an archive. No archive is extracted to the paths it names."""

import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pcp_core.data.listing import HIDDEN_PREFIXES, walk_files
from pcp_core.errors import PcpError, format_error

_ZIP_SUFFIX = ".zip"
_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


class Member(NamedTuple):
    name: str
    """The path, starting with the source's name. An archive is a directory without its suffix."""
    open: Callable[[], Any]
    file: Path
    """The file on disk that holds it."""


class UnreadableFileError(PcpError):
    file: Path


@contextmanager
def report_unreadable(member: Member) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A decoder's OSError has no errno. One that has it, such as a full disk, is not the file's.
        if isinstance(error, UnreadableFileError) or getattr(error, "errno", None):
            raise
        wrapped = UnreadableFileError(f"{member.name} cannot be used ({format_error(error)}).")
        wrapped.file = member.file
        raise wrapped from error


def list_members(source: Path, archive_names: Collection[str], stack: ExitStack) -> list[Member]:
    """Return the regular files in `source`, and in the archives within it in `archive_names`."""
    files = walk_files(source) if source.is_dir() else [source]
    members: list[Member] = []
    for file in filter(Path.is_file, files):
        member = Member(file.relative_to(source.parent).as_posix(), partial(file.open, "rb"), file)
        is_archive = file == source or file.name in archive_names
        members += _expand_archive(member, archive_names, stack) if is_archive else [member]
    return members


def _expand_archive(archive: Member, names: Collection[str], stack: ExitStack) -> Iterator[Member]:
    suffixes = [s for s in (_ZIP_SUFFIX, *_TAR_SUFFIXES) if archive.name.lower().endswith(s)]
    if not suffixes:
        yield archive
        return
    openers: dict[str, Callable[[], Any]]
    with report_unreadable(archive):
        stream = stack.enter_context(archive.open())
        if suffixes == [_ZIP_SUFFIX]:
            zip_file = stack.enter_context(zipfile.ZipFile(stream))
            entries = [entry for entry in zip_file.infolist() if not entry.is_dir()]
            openers = {entry.filename: partial(zip_file.open, entry) for entry in entries}
        else:
            tar_file = stack.enter_context(tarfile.open(fileobj=stream))  # noqa: SIM115
            openers = {e.name: partial(tar_file.extractfile, e) for e in tar_file if e.isfile()}
    for name, open_member in openers.items():
        path = PurePosixPath(name.replace("\\", "/").lstrip("/"))
        if not path.parts or any(part.startswith(HIDDEN_PREFIXES) for part in path.parts):
            continue  # this includes `..`
        member = Member(f"{archive.name[: -len(suffixes[0])]}/{path}", open_member, archive.file)
        if path.name in names:
            # Each name is opened once on a path, so an archive that contains itself ends.
            yield from _expand_archive(member, set(names) - {path.name}, stack)
        else:
            yield member
