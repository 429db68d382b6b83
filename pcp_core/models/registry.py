"""The user's model registry, which stores saved models by name and version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from pcp_core.errors import PcpError, format_suggestion
from pcp_core.models.entry import ENTRY_FILE as ENTRY_FILE
from pcp_core.models.entry import NAME_PATTERN, Entry, check_name, verify_entry
from pcp_core.models.entry import SPLITS_FILE as SPLITS_FILE
from pcp_core.models.entry import read_entry as read_entry
from pcp_core.models.manifest import read_manifest
from pcp_core.models.model_card import CARD_FILE, format_model_card
from pcp_core.models.versions import VersionIndex, sort_versions
from pcp_core.utils import files

_ALIAS_DIRECTORY, _RECIPE_DIRECTORY, _TOMBSTONE_PREFIX = ".aliases", ".recipes", ".removed-"


def get_home_directory() -> Path:
    return Path(os.environ.get("PCP_HOME") or user_data_path("pcp-padding")).expanduser()


def get_registry_root() -> Path:
    return get_home_directory() / "models"


class LocalModel(VersionIndex):
    """One name of the registry. Writers hold the lock of its directory; readers need none."""

    def __init__(self, name: str) -> None:
        check_name(name, "name")
        self.name, self.directory = name, get_registry_root() / name

    def __str__(self) -> str:
        return self.name

    def list_versions(self) -> list[str]:
        return sort_versions([p.parent.name for p in self.directory.glob(f"[!.]*/{ENTRY_FILE}")])

    def has_version(self, version: str) -> bool:
        return (self.directory / version / ENTRY_FILE).is_file()

    def read_entry(self, version: str) -> Entry:
        return read_entry(self.directory / version)

    def list_aliases(self) -> list[str]:
        return sorted(path.name for path in (self.directory / _ALIAS_DIRECTORY).glob("[!.]*"))

    def read_alias(self, alias: str) -> str | None:
        try:
            return (self.directory / _ALIAS_DIRECTORY / alias).read_text("utf-8").strip()
        except FileNotFoundError:
            return None

    def write_alias(self, alias: str, version: str | None) -> None:
        path = self.directory / _ALIAS_DIRECTORY / alias
        if version is None:
            path.unlink(missing_ok=True)
        else:
            files.write_text(path, f"{version}\n")

    def set_alias(self, alias: str, selector: str) -> tuple[str, str | None]:
        with files.lock_directory(self.directory):
            return super().set_alias(alias, selector)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        with files.create_temporary_directory(self.directory / "new") as temporary_directory:
            (staging := temporary_directory / "entry").mkdir()
            yield staging

    def add_version(
        self,
        staging: Path,
        entry: Entry,
        version: str | None,
        local_recipe: dict[str, Any] | None = None,
    ) -> Entry:
        """Rename the files in `staging` to `version`, by default the next number.

        `local_recipe` has this machine's paths, and is stored outside the entry.
        """
        with files.lock_directory(self.directory):
            version = self._find_next_version() if version is None else version
            self.check_new_version(version)
            if (target := self.directory / version).exists():
                raise PcpError(f"{self}@{version} exists. Choose another version.")
            entry = entry.model_copy(update={"name": self.name, "version": version})
            write_record(staging, entry)
            _get_recipe_path(target).unlink(missing_ok=True)  # left by a killed process
            if local_recipe not in (None, entry.recipe):
                files.write_json(_get_recipe_path(target), local_recipe)
            files.rename_atomically(staging, target)
        return entry

    def _find_next_version(self) -> str:
        versions = [path.name.removeprefix(_TOMBSTONE_PREFIX) for path in self.directory.iterdir()]
        return str(max((int(v) for v in versions if v.isdecimal()), default=0) + 1)

    def remove_version(self, selector: str) -> str:
        """Delete the version that `selector` names unambiguously, and return that version."""
        with files.lock_directory(self.directory):
            versions = self.list_versions()
            if not selector and len(versions) > 1:
                references = ", ".join(f"{self}@{version}" for version in versions)
                raise PcpError(f"'{self}' has several versions; expected one of: {references}.")
            version = self.resolve_version(selector or "".join(versions))
            if aliases := [alias for alias, v in self.read_aliases().items() if v == version]:
                raise PcpError(
                    f"{self}@{aliases[0]} refers to {self}@{version}. Move or remove that alias "
                    "first."
                )
            # The tombstone file prevents reuse of the version number.
            (self.directory / f"{_TOMBSTONE_PREFIX}{version}").touch()
            with files.create_temporary_directory(self.directory / version) as temporary_directory:
                (self.directory / version).replace(temporary_directory / "removed")
            _get_recipe_path(self.directory / version).unlink(missing_ok=True)
        return version


def write_record(directory: Path, entry: Entry) -> None:
    """Complete the entry in `directory` with its record and its model card."""
    card = format_model_card(entry, read_manifest(directory), entry.versioned_name)
    (directory / CARD_FILE).write_bytes(card)
    (directory / ENTRY_FILE).write_bytes(entry.serialize())


def _get_recipe_path(directory: Path) -> Path:
    return directory.parent / _RECIPE_DIRECTORY / f"{directory.name}.json"


def read_local_recipe(directory: Path) -> dict[str, Any] | None:
    """Return the recipe of the entry in `directory`, with its paths if it was added here."""
    path = _get_recipe_path(directory)
    return json.loads(path.read_bytes()) if path.is_file() else read_entry(directory).recipe


def list_versions(name: str) -> list[str]:
    """Return the versions of `name`, or `[]` if `name` is not registered."""
    return LocalModel(name).list_versions() if NAME_PATTERN.fullmatch(name) else []


def list_names() -> list[str]:
    return sorted(path.name for path in get_registry_root().glob("*") if list_versions(path.name))


def parse_reference(reference: str) -> tuple[LocalModel, str]:
    """Return the registered model of `name[@selector]`, and the selector."""
    name, _, selector = reference.partition("@")
    if not list_versions(name):
        raise PcpError(
            f"The registry has no model '{name}'.{format_suggestion(name, list_names())}"
        )
    return LocalModel(name), selector


def locate_entry(reference: str) -> Path:
    """Return the directory of `name@version` or `name@alias`, or of the latest for `name`."""
    model, selector = parse_reference(reference)
    return model.directory / model.resolve_version(selector)


def locate_verified_entry(reference: str) -> Path:
    verify_entry(directory := locate_entry(reference))
    return directory
