"""File operations on a location, with the atomic writes that each kind of storage offers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import fsspec
from fsspec.callbacks import Callback

from pcp_core.errors import PcpError, format_error
from pcp_core.models.redaction import redact_urls
from pcp_core.utils import files

Advance = Callable[[int], None]
"""Reports a number of transferred bytes."""

_CHUNK_SIZE = 4 << 20


class StoreError(PcpError):
    """The storage or its client library failed."""


class _ProgressCallback(Callback):  # type: ignore[misc]
    def __init__(self, advance: Advance) -> None:
        super().__init__()
        self.advance = advance

    def relative_update(self, inc: int = 1) -> None:
        self.advance(inc or 0)


class Store:
    """Any fsspec file system. Writing needs an object store, where a file appears atomically."""

    def __init__(self, location: str) -> None:
        self.location = location
        with self.report_errors():
            self.filesystem, root = fsspec.url_to_fs(location, use_listings_cache=False)
            self.filesystem.invalidate_cache()
        self.root: str = root.rstrip("/")

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Raise `StoreError` for any error of the client, whose message may hold a signed URL."""
        try:
            yield
        except PcpError:
            raise
        except Exception as error:
            message = f"Could not access {self.location} ({redact_urls(format_error(error))})."
            raise StoreError(message) from (
                error if redact_urls(str(error)) == str(error) else None
            )

    def get_size(self, name: str) -> int | None:
        """Return the size of the regular file `name`, or `None` if there is none."""
        with self.report_errors():
            try:
                # `exists` would report a failed connection as a missing file.
                info = self.filesystem.info(f"{self.root}/{name}")
            except (FileNotFoundError, NotADirectoryError):
                return None
        return info["size"] if info["type"] == "file" else None

    def list_names(self, directory: str) -> list[str]:
        with self.report_errors():
            try:
                paths = self.filesystem.ls(f"{self.root}/{directory}", detail=False)
            except FileNotFoundError:
                return []
        return sorted({PurePosixPath(path).name for path in paths})

    def iterate_chunks(self, name: str, size: int) -> Iterator[bytes]:
        """Yield at most the first `size` bytes of the file `name`."""
        # Over HTTP, this makes one request instead of one for each range.
        options = {"block_size": 0} if self.location.startswith(("http", "hf:")) else {}
        with self.report_errors(), self.filesystem.open(f"{self.root}/{name}", **options) as stream:
            while size > 0 and (chunk := stream.read(min(size, _CHUNK_SIZE))):
                size -= len(chunk)
                yield chunk

    def read_bytes(self, name: str, max_size: int) -> bytes | None:
        """Return the content of the small file `name`, or `None` if there is none."""
        if (size := self.get_size(name)) is None:
            return None
        if size > max_size:
            raise PcpError(f"{self.location}/{name} has {size} bytes; the limit is {max_size}.")
        with self.report_errors():  # in one request, since the file may be replaced at any time
            return self.filesystem.cat_file(f"{self.root}/{name}", start=0, end=max_size)

    def prepare_writing(self, *, public: bool) -> None:
        """Raise if the location cannot be written atomically, and create it if necessary."""
        if not self.filesystem.async_impl or self.location.startswith("http"):
            raise PcpError(
                f"{self.location} has no atomic writes. Push to a directory, an object store such "
                "as s3://, or hf://."
            )

    def upload_files(self, paths: Mapping[str, Path], advance: Advance) -> None:
        # Unlike a file that is open for writing, `put_file` commits nothing after an error.
        with self.report_errors():
            for name, path in paths.items():
                callback = _ProgressCallback(advance)
                self.filesystem.put_file(str(path), f"{self.root}/{name}", callback=callback)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.report_errors():
            self.filesystem.pipe_file(f"{self.root}/{name}", content)

    def create_file(self, name: str, content: bytes) -> bool:
        """Write `name` atomically, or return False if it exists. One concurrent writer succeeds."""
        try:
            with self.report_errors():
                self.filesystem.pipe_file(f"{self.root}/{name}", content, mode="create")
        except StoreError:
            # Servers report a failed precondition with different error codes.
            if self.get_size(name) is None:
                raise
            return False
        return True

    def delete_file(self, name: str) -> None:
        with self.report_errors():
            self.filesystem.rm_file(f"{self.root}/{name}")


class DirectoryStore(Store):
    """A local or mounted directory, where a rename makes a file appear atomically."""

    def prepare_writing(self, *, public: bool) -> None:
        if Path(self.location).is_file():
            raise PcpError(f"{self.location} is a file; expected a directory.")

    def upload_files(self, paths: Mapping[str, Path], advance: Advance) -> None:
        for name, path in paths.items():
            with (
                files.write_atomically(Path(self.location, name)) as temporary_path,
                path.open("rb") as source,
                temporary_path.open("wb") as target,
            ):
                while chunk := source.read(_CHUNK_SIZE):
                    advance(target.write(chunk))

    def write_bytes(self, name: str, content: bytes) -> None:
        with files.write_atomically(Path(self.location, name)) as temporary_path:
            temporary_path.write_bytes(content)

    def create_file(self, name: str, content: bytes) -> bool:
        """Create `name` together with its directory, whose rename fails if it has content."""
        path = Path(self.location, name)
        with files.create_temporary_directory(path.parent) as temporary_directory:
            (staging := temporary_directory / "new").mkdir()
            (staging / path.name).write_bytes(content)
            return files.rename_if_absent(staging, path.parent)
