"""Downloads the files of a data card, and converts them into the directory that recipes read."""

import shutil
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from urllib.parse import urlsplit

from pcp_core.data.archives import Member, UnreadableFileError, list_members, report_unreadable
from pcp_core.data.cards import DataCard, is_vacant
from pcp_core.data.images import decode_image
from pcp_core.data.listing import list_images
from pcp_core.errors import PcpError, format_error
from pcp_core.formats.files import has_image_suffix
from pcp_core.reporting.progress import Reporter
from pcp_core.utils import files

_RETRY_COUNT = 2
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class PreparedData:
    name: str
    directory: str
    image_count: int
    is_new: bool


@dataclass(frozen=True, kw_only=True)
class DataPreparer:
    """Prepares data sets. It never changes `source` or a directory that holds files."""

    reporter: Reporter
    source: Path | None = None
    """A directory or an archive with the publisher's files, in place of a download."""
    mirror: str | None = None
    """A URL that replaces the scheme and the host of each download."""
    allow_incomplete: bool = False

    def __post_init__(self) -> None:
        if self.source is not None and self.mirror is not None:
            raise PcpError("Pass either --source or --mirror.")
        if self.source is not None and not self.source.exists():
            raise PcpError(f"--source {self.source} does not exist.")
        if self.mirror is not None and urlsplit(self.mirror).scheme not in ("http", "https"):
            raise PcpError(f"--mirror {self.mirror} is invalid; expected an http or https URL.")

    def prepare_directory(self, card: DataCard, directory: Path) -> PreparedData:
        directory = directory.resolve()
        if self.source is None and not is_vacant(directory):
            return self._check_existing(card, directory)
        if self.source is None and card.url is None:
            raise PcpError(
                f"'{card.name}' requires a login. Download it from {card.homepage}, and pass the "
                "archive or its extracted directory with --source."
            )
        # The name is fixed, so that a repeated command reuses the finished downloads.
        workspace = directory.with_name(f"{files.TEMPORARY_PREFIX}{directory.name}")
        directory.parent.mkdir(parents=True, exist_ok=True)
        with files.lock_directory(directory.parent):
            if self.source is None and not is_vacant(directory):  # prepared by another process
                return self._check_existing(card, directory)
            downloads, output = workspace / "downloads", workspace / "output"
            shutil.rmtree(output, ignore_errors=True)
            try:
                source = self.source or self._download_files(card, downloads / card.name)
                count = self._convert_files(card, source, output / "data")
                is_new = _commit_directory(output / "data", directory)
                shutil.rmtree(workspace)
            except UnreadableFileError as error:
                if self.source is None:
                    error.file.unlink()  # the next attempt downloads it again
                raise
            finally:
                shutil.rmtree(output, ignore_errors=True)
                if not files.list_files(workspace):
                    shutil.rmtree(workspace, ignore_errors=True)
        return PreparedData(card.name, str(directory), count, is_new)

    def _check_existing(self, card: DataCard, directory: Path) -> PreparedData:
        count = len(list_images(directory, allow_empty=True)) if directory.is_dir() else 0
        if not self._accepts_count(card, count):
            raise PcpError(
                f"{directory} exists with {count} images, but '{card.name}' has "
                f"{card.image_count}. Move it, or choose another --root."
            )
        return PreparedData(card.name, str(directory), count, is_new=False)

    def _accepts_count(self, card: DataCard, count: int) -> bool:
        return count == card.image_count or (self.allow_incomplete and 0 < count < card.image_count)

    def _download_files(self, card: DataCard, directory: Path) -> Path:
        import pooch

        urls = card.list_downloads()
        if self.mirror is not None:
            parts = {
                name: urlsplit(url)._replace(scheme="", netloc="") for name, url in urls.items()
            }
            urls = {name: self.mirror.rstrip("/") + part.geturl() for name, part in parts.items()}
        checksums = dict.fromkeys(urls, card.sha256)
        cache = pooch.Pooch(directory, "", checksums, urls, retry_if_failed=_RETRY_COUNT)
        pooch.get_logger().setLevel("WARNING")
        self.reporter.log_message(f"{card.name}: downloading. Licence: {card.licence}")
        with ExitStack() as stack:
            advance, shows_bytes = lambda: None, self.reporter.console.is_terminal
            if len(urls) > 1:
                progress = self.reporter.show_progress("Downloading", len(urls), log=True)
                advance, shows_bytes = stack.enter_context(progress), False
            downloader = pooch.HTTPDownloader(progressbar=shows_bytes, chunk_size=_CHUNK_BYTES)
            for name, url in urls.items():
                try:
                    cache.fetch(name, downloader=downloader)
                except (OSError, ValueError) as error:
                    raise PcpError(
                        f"Could not download {url} ({format_error(error)}). Repeat the command to "
                        f"continue, or get the data from {card.homepage} and pass it with --source."
                    ) from error
                advance()
        return directory

    def _convert_files(self, card: DataCard, source: Path, directory: Path) -> int:
        """Write the prepared files of `card` to the new `directory`, and return the image count."""
        with ExitStack() as stack:
            archive_names = {*card.archives, *card.list_downloads()}
            members = _select_members(card, list_members(source.resolve(), archive_names, stack))
            count = sum(map(has_image_suffix, members))
            if not self._accepts_count(card, count):
                is_subset = 0 < count < card.image_count
                raise PcpError(
                    f"{source} holds {count} images of '{card.name}'; expected {card.image_count}. "
                    + ("Pass --allow-incomplete to use them. " if is_subset else "")
                    + f"`pcp data show {card.name}` describes the files."
                )
            directory.mkdir(parents=True)
            advance = stack.enter_context(
                self.reporter.show_progress("Preparing", len(members), log=True)
            )
            for name, copies in members.items():
                _write_file(card, copies, directory / name, directory.with_name("input"))
                advance()
        return count


def _select_members(card: DataCard, members: list[Member]) -> dict[str, list[Member]]:
    """Return by prepared path the files of `card`, in the order of their archives."""
    pattern = card.compile_pattern()
    matches = [(member, match) for member in members if (match := pattern.search(member.name))]
    # A source may hold several data sets with equal file names, each in its own directory.
    matches = [m for m in matches if card.name in m[0].name.split("/")] or matches
    selected = defaultdict(list)
    for member, match in matches:
        path = PurePosixPath(match.expand(card.rename))
        if path.is_absolute() or ".." in path.parts or ":" in path.parts[0]:
            raise PcpError(f"{member.name} would be written to {path}, outside of the data set.")
        if str(path) not in card.exclude:
            selected[str(path)].append(member)
    return selected


def _write_file(card: DataCard, copies: list[Member], target: Path, temporary_stem: Path) -> None:
    path = temporary_stem.with_suffix("".join(PurePosixPath(copies[0].name).suffixes[-2:]))
    checksums = set()
    for member in copies:
        with report_unreadable(member), member.open() as reader, path.open("wb") as writer:
            shutil.copyfileobj(reader, writer)
        checksums.add(files.compute_sha256(path))
        if len(checksums) > 1:
            raise PcpError(
                f"{copies[0].name} and {member.name} differ, but both would be {target.name} of "
                f"'{card.name}'. Pass a --source with only one of them."
            )
    target.parent.mkdir(parents=True, exist_ok=True)
    is_image = has_image_suffix(target.name)
    convert = resolve_name(card.converter) if card.converter and is_image else None
    with report_unreadable(copies[0]):
        convert(path, target, **card.arguments) if convert else path.replace(target)
        if is_image:
            decode_image({"path": target})


def _commit_directory(prepared: Path, directory: Path) -> bool:
    """Move `prepared` to `directory`, or return False if that already holds its files."""
    if is_vacant(directory):
        if directory.exists():
            directory.rmdir()
        files.rename_atomically(prepared, directory)
        return True
    expected, actual = (
        {
            name: files.compute_sha256(Path(path))
            for name, path in list_images(d, allow_empty=True).items()
        }
        if d.is_dir()
        else {}
        for d in (prepared, directory)
    )
    if expected != actual:
        raise PcpError(
            f"{directory} exists, and its images differ from the prepared ones. Move it, or "
            "choose another --root."
        )
    return False
