"""Builds a self-contained registry entry from a saved model, a run or another entry."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pcp_core.errors import PcpError
from pcp_core.models import names, registry, requirements
from pcp_core.models.code_copy import copy_code
from pcp_core.models.drift_record import DriftValues, read_drift
from pcp_core.models.entry import (
    ENTRY_FILE,
    FORMAT,
    SPLITS_FILE,
    Entry,
    FileRecord,
    check_self_contained,
    verify_entry,
)
from pcp_core.models.manifest import FILE_NAME, Manifest, read_manifest
from pcp_core.models.redaction import strip_local_paths
from pcp_core.models.sharing.cache import is_model_url
from pcp_core.models.spec import open_as_saved_model
from pcp_core.models.weights_file import verify_weights_file
from pcp_core.recipes.schema import get_task_registry
from pcp_core.runs.run_directory import RunDirectory
from pcp_core.utils import files


@dataclass(frozen=True)
class _Provenance:
    recipe: dict[str, Any] | None = None
    scores: dict[str, Any] | None = None
    splits: dict[str, list[str]] | None = None
    drift: DriftValues | None = None
    test_images: list[str] | None = None


def register_model(
    source: str,
    name: str,
    version: str | None = None,
    *,
    description: str | None = None,
    includes: Sequence[Path] = (),
) -> Entry:
    """Copy the directory, checkpoint, entry or URL `source` into the registry as `name`."""
    model = registry.LocalModel(name)
    if not model.list_versions():
        names.check_name_available(name)
    if version is not None:
        model.check_new_version(version)
    with open_as_saved_model(_locate_source(source)) as path:
        read_manifest(directory := names.resolve_saved_directory(str(path)).resolve())
        with model.create_staging_directory() as staging:
            entry, local_recipe = stage_entry(directory, staging, includes)
            entry.added = datetime.now(UTC)
            entry.description = entry.description if description is None else description
            return model.add_version(staging, entry, version, local_recipe)


def _locate_source(source: str) -> Path:
    is_entry = bool(registry.list_versions(source.partition("@")[0])) and not Path(source).exists()
    if is_entry or is_model_url(source):
        return names.locate_saved_model(source, "user" if is_entry else "url")
    return Path(source)


def stage_entry(
    directory: Path, staging: Path, includes: Sequence[Path] = ()
) -> tuple[Entry, dict[str, Any] | None]:
    """Write the files of an entry for the saved model in `directory` into `staging`.

    Returns the entry, whose name and version the caller sets, and its recipe with local paths.
    """
    previous = verify_entry(directory) if (directory / ENTRY_FILE).is_file() else None
    manifest = read_manifest(directory)
    if includes and not (manifest.model and manifest.model.kind == "code"):
        raise PcpError(f"--include is for a model that your code builds, which {directory} is not.")
    shutil.copyfile(directory / manifest.weights.file, staging / manifest.weights.file)
    verify_weights_file(staging, manifest.weights, reported_directory=directory)
    if previous and previous.files:
        check_self_contained(previous, directory, str(directory))
    if previous and previous.files and not includes:
        for name in previous.files.keys() - {manifest.weights.file}:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(directory / name, staging / name)
        return previous, registry.read_local_recipe(directory)
    provenance = _read_provenance(directory, previous)
    imported = _stage_manifest(manifest, directory, staging, includes)
    if provenance.splits:
        files.write_json(staging / SPLITS_FILE, provenance.splits)
    paths = {path.relative_to(staging).as_posix(): path for path in files.list_files(staging)}
    records = {name: FileRecord.from_path(path) for name, path in paths.items()}
    recipe, task = provenance.recipe or {}, (manifest.task or {}).get("name")
    task_packages = [package for _, package in get_task_registry().registrations.get(str(task), ())]
    root = (recipe.get("data") or {}).get("root")
    content = {
        "format": FORMAT,
        "name": previous.name if previous else "new",
        "version": previous.version if previous else "1",
        "added": previous.added if previous else datetime.now(UTC),
        "description": (previous and previous.description) or recipe.get("description") or "",
        "manifest_sha256": records[FILE_NAME].sha256,
        "task": task,
        "padding": manifest.list_strategies(),
        "recipe": strip_local_paths(provenance.recipe, root, manifest.labels or ()),
        "scores": provenance.scores,
        "drift": provenance.drift,
        "plugins": requirements.find_plugin_versions(manifest, task_packages),
        "libraries": requirements.find_library_versions(manifest, imported),
        "files": records,
        "test_images": None if provenance.splits else provenance.test_images,
    }
    return Entry.validate_content(content, directory), provenance.recipe


def _read_provenance(directory: Path, entry: Entry | None) -> _Provenance:
    if entry is not None:
        path = directory / SPLITS_FILE
        splits = json.loads(path.read_bytes()) if path.is_file() else None
        recipe = registry.read_local_recipe(directory)
        return _Provenance(recipe, entry.scores, splits, entry.drift, entry.test_images)
    if run := RunDirectory.from_model_path(directory):
        scores = (run.read_results() or {}).get("scores")
        return _Provenance(run.read_recipe(), scores, run.read_splits())
    return _Provenance(drift=read_drift(directory))


def _stage_manifest(
    manifest: Manifest, directory: Path, staging: Path, includes: Sequence[Path]
) -> set[str]:
    """Write the manifest without local paths, and its code. Return the imported distributions."""
    source, imported = manifest.model, set[str]()
    if source and source.kind == "code":
        source, imported = copy_code(source, directory, staging, includes)
    if source:
        arguments = strip_local_paths(source.arguments, labels=manifest.labels or ())
        source = replace(source, arguments=arguments)
    # The manifest is not migrated, since that requires the architecture.
    content = json.loads((directory / FILE_NAME).read_bytes())
    content |= {"model": source and asdict(source), "task": strip_local_paths(manifest.task)}
    files.write_json(staging / FILE_NAME, content)
    return imported
