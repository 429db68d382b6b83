"""The record of a registry entry, `entry.json`, and the verification of the files that it lists."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Self

from pydantic import AwareDatetime, Field, model_validator

from pcp_core.errors import PcpError
from pcp_core.models.bundled_code import BUNDLE_PATTERN
from pcp_core.models.drift_record import DriftValues
from pcp_core.models.manifest import FILE_NAME, read_manifest
from pcp_core.models.redaction import redact_urls
from pcp_core.models.source_files import MAX_FILE_COUNT
from pcp_core.utils.files import compute_sha256
from pcp_core.utils.schema import Schema
from pcp_core.utils.serialization import read_versioned_json

FORMAT = 2
ENTRY_FILE, SPLITS_FILE = "entry.json", "splits.json"
# Lower case, so that two names never collide on a case-insensitive file system.
NAME_PATTERN = re.compile(r"[a-z0-9]([a-z0-9._-]{0,98}[a-z0-9])?")
_MAX_AUXILIARY_MEBIBYTES = 512
_WEIGHTS_PATTERN = re.compile(r"[\w-]+\.safetensors")
_PATH_COMPONENT = re.compile(r'[^\\:*?"<>|\x00-\x1f\x7f]*[^\\:*?"<>|\x00-\x1f\x7f. ]')
_NAME_FIELD: Any = Field(pattern=f"^{NAME_PATTERN.pattern}$")


class FileRecord(Schema):
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0)

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(sha256=compute_sha256(path), size=path.stat().st_size)


class Entry(Schema):
    format: int
    name: str = _NAME_FIELD
    version: str = _NAME_FIELD
    added: AwareDatetime
    description: str = ""
    manifest_sha256: str
    """Covers the weights too, since the manifest contains their checksum."""
    task: str | None = None
    padding: list[str]
    recipe: dict[str, Any] | None
    scores: dict[str, dict[str, Any]] | None
    drift: DriftValues | None = None
    plugins: dict[str, str | None] = Field(default_factory=dict)
    """Versions by package; `None` for a plugin that was registered at run time."""
    libraries: dict[str, str] = Field(default_factory=dict)
    files: dict[str, FileRecord] = Field(default_factory=dict)
    """By relative POSIX path. Empty in format 1."""
    test_images: list[str] | None = None
    """For an entry without a splits file."""

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        if self.format > 1 and FILE_NAME not in self.files:
            raise ValueError(f"files lacks {FILE_NAME}")
        check_file_list({path: record.size for path, record in self.files.items()})
        return self

    @property
    def versioned_name(self) -> str:
        return f"{self.name}@{self.version}"

    def compute_digest(self) -> str:
        """Return a checksum that is equal for all copies of the entry, under any name."""
        excluded = {"name", "version", "added", "plugins", "libraries"}
        content = json.loads(self.model_dump_json(exclude=excluded))
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def serialize(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"


def check_name(text: str, role: str) -> None:
    if not NAME_PATTERN.fullmatch(text):
        raise PcpError(
            f"Invalid {role} {redact_urls(text)!r}; expected lower-case letters and digits, with "
            "'.', '-' or '_' between them."
        )


def check_file_list(sizes: dict[str, int]) -> None:
    """Raise unless each path stays inside the entry on every platform, within the limits."""
    if len(sizes) > MAX_FILE_COUNT:
        raise PcpError(f"The entry has {len(sizes)} files; the limit is {MAX_FILE_COUNT}.")
    weights_paths = [path for path in sizes if _WEIGHTS_PATTERN.fullmatch(path)][:1]
    for path in sorted(sizes.keys() - {FILE_NAME, SPLITS_FILE, *weights_paths}):
        directory, *parts = path.split("/")
        if not (BUNDLE_PATTERN.fullmatch(directory) and parts and all(map(_is_portable, parts))):
            raise PcpError(
                f"The entry may not hold the file {path!r}; expected {FILE_NAME}, {SPLITS_FILE}, "
                "one weights file, or code with a name that every platform accepts."
            )
    if len({path.casefold() for path in sizes}) < len(sizes):
        raise PcpError("The entry has file names that differ only in case.")
    auxiliary_size = sum(size for path, size in sizes.items() if path not in weights_paths)
    if auxiliary_size > _MAX_AUXILIARY_MEBIBYTES << 20:
        raise PcpError(
            f"The entry's files other than the weights have {auxiliary_size >> 20} MiB; the limit "
            f"is {_MAX_AUXILIARY_MEBIBYTES} MiB."
        )


def _is_portable(component: str) -> bool:
    stem = component.partition(".")[0]
    is_device = re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", stem, re.IGNORECASE)
    # `aux.py` is a plausible module, so device names are refused only where they are devices.
    return bool(_PATH_COMPONENT.fullmatch(component)) and not (is_device and os.name == "nt")


def read_entry(directory: Path) -> Entry:
    path = directory / ENTRY_FILE
    return Entry.validate_content(read_versioned_json(path, FORMAT), path)


def verify_entry(directory: Path, *, include_weights: bool = False) -> Entry:
    """Return the entry in `directory`, or raise if a file differs from its checksum.

    The weights are skipped by default, since loading verifies them against the manifest.
    """
    entry = read_entry(directory)
    checksums = [(name, record.sha256) for name, record in entry.files.items()]
    for name, sha256 in [(FILE_NAME, entry.manifest_sha256), *checksums]:
        if include_weights or not _WEIGHTS_PATTERN.fullmatch(name):
            path = directory / name
            if not path.is_file() or compute_sha256(path) != sha256:
                raise PcpError(
                    f"{path} has been removed, truncated or altered since "
                    f"'{entry.versioned_name}' was added."
                )
    return entry


def check_self_contained(entry: Entry, directory: Path, origin: str) -> None:
    """Raise unless the manifest in `directory` agrees with `entry` and names only its files."""
    manifest = read_manifest(directory)
    checksums = {FILE_NAME: entry.manifest_sha256, manifest.weights.file: manifest.weights.sha256}
    for name, sha256 in checksums.items():
        if name not in entry.files or entry.files[name].sha256 != sha256:
            raise PcpError(f"{origin} is inconsistent: its records of {name} differ.")
    if manifest.model and manifest.model.kind == "code":
        location = manifest.model.name.rpartition(":")[0]
        is_module = re.fullmatch(r"[\w.]+", location) and not location.lower().endswith(".py")
        if not is_module and location not in entry.files:
            raise PcpError(f"{origin} is built by {location!r}, which is not one of its files.")
