"""The versions of one model at a location.

Files are stored under their checksums, so writers never conflict on them. A version exists once
its record does, which is created last, atomically and only if it is absent.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from pydantic import Field
from rich import filesize

from pcp_core.errors import PcpError
from pcp_core.models import entry as entry_format
from pcp_core.models.entry import ENTRY_FILE, NAME_PATTERN, Entry, FileRecord, check_self_contained
from pcp_core.models.model_card import CARD_FILE, is_unedited_card
from pcp_core.models.sharing.hub_store import HubStore
from pcp_core.models.sharing.stores import Advance, DirectoryStore, Store, StoreError
from pcp_core.models.sharing.urls import MARKER_FILE, has_scheme
from pcp_core.models.versions import VersionIndex, sort_versions
from pcp_core.reporting.progress import Reporter
from pcp_core.utils.extras import import_extra
from pcp_core.utils.schema import Schema
from pcp_core.utils.serialization import parse_versioned_json

FORMAT = 1
_MAX_RECORD_SIZE, _MAX_POINTER_SIZE = 32 << 20, 4096


class _ChecksumError(PcpError):
    """A stored file differs from its record."""


class _Marker(Schema):
    format: int
    name: str = Field(pattern=f"^{NAME_PATTERN.pattern}$")


def _open_store(location: str) -> Store:
    if location.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "An s3:// URL")
    if not has_scheme(location):
        return DirectoryStore(location)
    return HubStore(location) if location.startswith("hf://") else Store(location)


def _get_blob_name(path: str, record: FileRecord) -> str:
    # The Hub selects its storage for large files by this suffix.
    return f"files/{record.sha256}{'.safetensors' * (PurePosixPath(path).suffix == '.safetensors')}"


class RemoteModel(VersionIndex):
    def __init__(self, location: str, reporter: Reporter | None = None) -> None:
        self.store, self.reporter = _open_store(location), reporter or Reporter(enabled=True)

    def __str__(self) -> str:
        return self.store.location

    def read_name(self) -> str:
        """Return the model's name, or raise `StoreError` if the location has no model."""
        if (data := self.store.read_bytes(MARKER_FILE, _MAX_POINTER_SIZE)) is None:
            raise StoreError(
                f"No model was pushed to {self}, or it is not accessible with your credentials."
            )
        origin = f"{self}/{MARKER_FILE}"
        return _Marker.validate_content(parse_versioned_json(data, origin, FORMAT), origin).name

    def initialize_location(self, name: str, *, public: bool) -> str:
        """Prepare the location for a push. Return its model's name, which is `name` if new."""
        self.store.prepare_writing(public=public)
        if self.store.get_size(MARKER_FILE) is None:
            self.store.create_file(MARKER_FILE, _serialize_marker(name))
        name = self.read_name()
        # Some servers ignore the precondition. Rewriting the marker detects that and loses nothing.
        if self.store.create_file(MARKER_FILE, _serialize_marker(name)):
            raise PcpError(
                f"The server of {self} ignores conditional writes (If-None-Match), so a push could "
                "replace a version. Upgrade the server, or push to a directory."
            )
        return name

    def list_versions(self) -> list[str]:
        names = filter(NAME_PATTERN.fullmatch, self.store.list_names("versions"))
        return sort_versions(list(filter(self.has_version, names)))

    def has_version(self, version: str) -> bool:
        return self.store.get_size(f"versions/{version}/{ENTRY_FILE}") is not None

    def read_entry(self, version: str) -> Entry:
        name = f"versions/{version}/{ENTRY_FILE}"
        data, origin = self.store.read_bytes(name, _MAX_RECORD_SIZE) or b"", f"{self}/{name}"
        content = parse_versioned_json(data, origin, entry_format.FORMAT)
        entry = Entry.validate_content(content, origin)
        if entry.version != version or not entry.files:
            raise PcpError(f"{origin} is not the record of a pushed version '{version}'.")
        return entry

    def list_aliases(self) -> list[str]:
        return list(filter(NAME_PATTERN.fullmatch, self.store.list_names("aliases")))

    def read_alias(self, alias: str) -> str | None:
        data = self.store.read_bytes(f"aliases/{alias}", _MAX_POINTER_SIZE)
        return None if data is None else data.decode(errors="replace").strip()

    def write_alias(self, alias: str, version: str | None) -> None:
        if version is None:
            self.store.delete_file(f"aliases/{alias}")
        else:
            self.store.write_bytes(f"aliases/{alias}", f"{version}\n".encode())

    @contextmanager
    def _show_progress(self, title: str, size: int) -> Iterator[Advance]:
        """Yield a function that counts bytes, for a progress bar that counts mebibytes."""
        byte_count = 0
        self.reporter.log_message(f"{title} {filesize.decimal(size)} ({self})")
        with self.reporter.show_progress(f"{title} MiB", max(size >> 20, 1), log=True) as advance:

            def advance_bytes(count: int) -> None:
                nonlocal byte_count
                for _ in range(byte_count >> 20, (byte_count + count) >> 20):
                    advance()
                byte_count += count

            yield advance_bytes

    def _iterate_verified_chunks(self, path: str, record: FileRecord) -> Iterator[bytes]:
        """Yield the content of the entry's file `path`, and raise if it is not that of `record`."""
        name, digest = _get_blob_name(path, record), hashlib.sha256()
        if (size := self.store.get_size(name)) == record.size:
            for chunk in self.store.iterate_chunks(name, record.size):
                digest.update(chunk)
                yield chunk
        if size != record.size or digest.hexdigest() != record.sha256:
            state = "missing" if size is None else "truncated or altered"
            raise _ChecksumError(
                f"{self}/{name}, the entry's {path}, is {state}. Push it again to repair it."
            )

    def _find_file_errors(self, records: dict[str, FileRecord]) -> dict[str, _ChecksumError]:
        errors = {}
        with self._show_progress("Verifying", sum(r.size for r in records.values())) as advance:
            for path, record in records.items():
                try:
                    for chunk in self._iterate_verified_chunks(path, record):
                        advance(len(chunk))
                except _ChecksumError as error:
                    errors[path] = error
        return errors

    def upload_files(self, entry: Entry, directory: Path) -> None:
        """Upload the files that are missing or damaged, and verify them by reading them back."""
        records = entry.files
        sizes = {p: self.store.get_size(_get_blob_name(p, r)) for p, r in records.items()}
        stored = {path: record for path, record in records.items() if sizes[path] == record.size}
        valid_paths = stored.keys() - self._find_file_errors(stored).keys() if stored else set()
        if not (pending := {p: r for p, r in records.items() if p not in valid_paths}):
            return
        paths = {_get_blob_name(path, record): directory / path for path, record in pending.items()}
        with self._show_progress("Uploading", sum(r.size for r in pending.values())) as advance:
            self.store.upload_files(paths, advance)
        for error in self._find_file_errors(pending).values():
            raise error

    def create_version(self, entry: Entry) -> bool:
        """Make `entry`, whose files are uploaded, visible. Return False if its version exists."""
        return self.store.create_file(f"versions/{entry.version}/{ENTRY_FILE}", entry.serialize())

    def update_card(self, card: bytes) -> None:
        """Write the location's model card, unless someone wrote or edited the present one."""
        content = self.store.read_bytes(CARD_FILE, _MAX_RECORD_SIZE)
        if content is None or (content != card and is_unedited_card(content)):
            self.store.write_bytes(CARD_FILE, card)

    def download_files(self, entry: Entry, staging: Path) -> None:
        """Write the files of the untrusted `entry` into the empty directory `staging`."""
        size, free_size = sum(r.size for r in entry.files.values()), shutil.disk_usage(staging).free
        if size > free_size:
            raise PcpError(
                f"{self}@{entry.version} has {size >> 20} MiB, and {free_size >> 20} MiB of disk "
                "space is free."
            )
        with self._show_progress("Downloading", size) as advance:
            for path, record in entry.files.items():
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                with (staging / path).open("xb") as stream:
                    for chunk in self._iterate_verified_chunks(path, record):
                        advance(stream.write(chunk))
        check_self_contained(entry, staging, f"{self}@{entry.version}")


def _serialize_marker(name: str) -> bytes:
    return json.dumps({"format": FORMAT, "name": name}).encode() + b"\n"
