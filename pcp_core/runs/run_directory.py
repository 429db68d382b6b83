"""The files of a run."""

import csv
import json
import platform
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from pcp_core.errors import PcpError, format_error
from pcp_core.models.names import RUN_MODEL_DIRECTORY
from pcp_core.reporting.tables import write_csv
from pcp_core.utils import files
from pcp_core.utils.serialization import format_yaml, read_versioned_json, read_yaml

FORMAT = 1
_RECORD_FILE = "run.json"
_PACKAGES = "pcp-padding torch timm datasets torchmetrics lightning-fabric pillow"


class RunLockedError(PcpError):
    pass


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.model_path = path, path / RUN_MODEL_DIRECTORY
        self.recipe_path, self.checkpoint_path = path / "recipe.yaml", path / "checkpoint.pt"

    @property
    def has_record(self) -> bool:
        return (self.path / _RECORD_FILE).is_file()

    @classmethod
    def from_model_path(cls, directory: Path) -> "RunDirectory | None":
        """Return the run whose saved model is `directory`, if there is one."""
        run = cls(directory.parent)
        return run if run.has_record and directory == run.model_path else None

    @classmethod
    def create_new(
        cls,
        out: Path | None,
        name: str,
        recipe: dict[str, Any],
        splits: dict[str, list[str]],
        checksums: dict[str, dict[str, str]],
    ) -> "RunDirectory":
        """Create the directory atomically, without replacing an existing one."""
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        target = (out or Path("runs", stem)).resolve()
        versions = {"python": platform.python_version()}
        versions |= {package: version(package) for package in _PACKAGES.split()}
        sibling_path = target / _RECORD_FILE if out and target.is_dir() else target
        with files.create_temporary_directory(sibling_path) as temporary_directory:
            staged = cls(temporary_directory / "run")
            record = {"format": FORMAT, "versions": versions, **checksums}
            files.write_json(staged.path / _RECORD_FILE, record)
            files.write_json(staged.path / "splits.json", splits)
            staged.recipe_path.write_text(format_yaml(recipe), encoding="utf-8")
            if out is not None:
                if not files.rename_if_absent(staged.path, target):
                    _move_run_files(staged.path, out)
                return cls(out)
            attempt, target = 1, Path("runs", stem)
            while not files.rename_if_absent(staged.path, target):
                attempt += 1
                target = target.with_name(f"{stem}-{attempt}")
        return cls(target)

    def read_record(self) -> dict[str, Any]:
        return read_versioned_json(self.path / _RECORD_FILE, FORMAT)

    def read_recipe(self) -> dict[str, Any]:
        self.read_record()  # rejects a newer format
        return read_yaml(self.recipe_path)

    def read_splits(self) -> dict[str, list[str]]:
        return json.loads((self.path / "splits.json").read_bytes())

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise RunLockedError(f"Another process is training in {self.path}.") from error
        with lock:
            for stale_directory in self.path.rglob(f"{files.TEMPORARY_PREFIX}*"):
                shutil.rmtree(stale_directory, ignore_errors=True)
            yield

    def write_history(self, rows: list[dict[str, float]]) -> None:
        write_csv(self.path / "history.csv", list(rows[0]), [list(row.values()) for row in rows])

    def read_history(self) -> list[dict[str, float]]:
        with (self.path / "history.csv").open(newline="", encoding="utf-8") as stream:
            return [{k: float(v) for k, v in row.items()} for row in csv.DictReader(stream)]

    def read_results(self) -> dict[str, Any] | None:
        """Return the results, or `None` if the run has not finished."""
        path = self.path / "results.json"
        return json.loads(path.read_bytes()) if path.is_file() else None

    def write_results(self, results: dict[str, Any]) -> None:
        files.write_json(self.path / "results.json", results)


def _move_run_files(source: Path, target: Path) -> None:
    """Move a new run into the existing directory `target`. The record marks a run, so is last."""
    with files.lock_directory(target):
        check_unused(target)
        for path in sorted(source.iterdir(), key=lambda path: path.name == _RECORD_FILE):
            files.rename_atomically(path, target / path.name)


def list_comparable_checksums(records: Sequence[dict[str, Any]], target: str | None) -> list[str]:
    """Return the keys under which all `records` have checksums from the same algorithm."""
    has_pixels = {"pixels" in record for record in records}
    if False not in has_pixels:
        return ["data", "pixels"]
    # Runs without `pixels` resized a classifier's images to sizes that may differ by a pixel.
    return [] if True in has_pixels and target == "label" else ["data"]


def write_state(path: Path, state: dict[str, Any]) -> None:
    with files.write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        torch.save(state, stream)


def read_state(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
            if corrupt_member := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum of {corrupt_member}")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise PcpError(
            f"{path} is damaged ({format_error(error)[:100]}). Restore it, or remove it to "
            "recompute it."
        ) from error


def check_unused(path: Path) -> None:
    if RunDirectory(path).has_record:
        raise PcpError(f"out={path} holds a run. Pass --resume, or choose another directory.")
    names = {entry.name for entry in path.glob("[!.]*")} - {"lost+found"}
    # Ignore files that a killed `create_new` moved here before it could move the record.
    for record in path.glob(f"{files.TEMPORARY_PREFIX}*/run/{_RECORD_FILE}"):
        names -= {n for n in ("recipe.yaml", "splits.json") if not record.with_name(n).exists()}
    if path.is_file() or names:
        raise PcpError(f"out={path} is not empty; expected a new or empty directory.")
