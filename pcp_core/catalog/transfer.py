"""Pushes registry entries to a URL, and pulls them from one."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from pcp_core.catalog.registration import stage_entry
from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.models import names, registry, requirements
from pcp_core.models.entry import Entry, verify_entry
from pcp_core.models.manifest import read_manifest
from pcp_core.models.model_card import format_model_card
from pcp_core.models.redaction import redact_urls
from pcp_core.models.sharing.remote import RemoteModel
from pcp_core.models.sharing.urls import has_scheme, parse_url
from pcp_core.models.versions import VersionIndex


@dataclass(frozen=True)
class Transfer:
    name: str
    """The entry's `NAME@VERSION` in the registry."""
    url: str
    is_new: bool
    """False if the destination already had the version with the same content."""
    alias: str | None
    """The alias that named the version at the source, and now does at the destination."""


def push_entry(reference: str, destination: str, *, public: bool = False) -> Transfer:
    """Copy the entry `reference` to `destination`, which may end in `@VERSION`."""
    url = parse_url(destination)
    if has_scheme(reference):
        raise PcpError("The first argument is a URL; expected NAME@VERSION, followed by the URL.")
    if public and not url.location.startswith("hf://"):
        raise PcpError(f"--public is for hf:// URLs, and {url.location} is not one.")
    model, selector = registry.parse_reference(reference)
    version, alias = model.resolve_version(selector), _get_alias(model, selector)
    with _open_current_format(model, version) as (entry, directory):
        remote = RemoteModel(url.location)
        name = remote.initialize_location(model.name, public=public)
        if name != model.name and not url.selector:
            raise PcpError(
                f"{remote} holds the model '{name}'. Give '{model}' its own URL, such as "
                f"{remote}/{model}, or append @VERSION to push it as a version of '{name}'."
            )
        entry = _rename_entry(entry, name, url.selector or version, version)
        remote.check_new_version(entry.version)
        if alias:
            remote.check_alias(alias)
        remedy = f"Push it as another version, with {remote}@VERSION"
        is_new = not _has_equal_version(remote, entry, remedy)
        remote.upload_files(entry, directory)
        if is_new and not remote.create_version(entry):
            is_new = not _has_equal_version(remote, entry, remedy)  # a simultaneous push won
            if is_new:
                raise PcpError(f"{remote}/versions/{entry.version} is in use. {remedy}.")
        if alias:
            remote.set_alias(alias, entry.version)
        pushed_name = f"{remote}@{entry.version}"
        if remote.resolve_version("") == entry.version:
            card_name = pushed_name if has_scheme(pushed_name) else entry.versioned_name
            remote.update_card(format_model_card(entry, read_manifest(directory), card_name))
    return Transfer(f"{model}@{version}", pushed_name, is_new, alias)


def pull_entry(source: str, reference: str | None = None) -> Transfer:
    """Copy the entry at the URL `source` into the registry, optionally as `NAME[@VERSION]`."""
    url, (name, _, version) = parse_url(source), redact_urls(reference or "").partition("@")
    remote = RemoteModel(url.location)
    remote_name = remote.read_name()
    model = registry.LocalModel(name or remote_name)
    entry = remote.read_entry(remote_version := remote.resolve_version(url.selector))
    if not name and not _is_same_model(model, remote):
        raise PcpError(
            f"{remote} holds a model named '{model}', which shares no version with yours. Pass a "
            "NAME: another one, or that one to add the version to your model."
        )
    if not model.list_versions():
        names.check_name_available(model.name)
    entry = _rename_entry(entry, model.name, version or remote_version, remote_version)
    model.check_new_version(entry.version)
    if alias := _get_alias(remote, url.selector):
        model.check_alias(alias)
    remedy = f"Pull it under another NAME, or as {model}@VERSION"
    if is_new := not _has_equal_version(model, entry, remedy):
        with model.create_staging_directory() as staging:
            remote.download_files(entry, staging)
            try:
                model.add_version(staging, entry, entry.version)
            except PcpError:
                if not _has_equal_version(model, entry, remedy):  # else a simultaneous pull won
                    raise
    else:
        verify_entry(model.directory / entry.version, include_weights=True)
    if alias:
        model.set_alias(alias, entry.version)
    if missing := requirements.list_missing_packages(entry):
        message = (
            f"{entry.versioned_name} was added with packages that are not installed: {missing}."
        )
        warnings.warn(message, PaddingWarning, stacklevel=2)
    return Transfer(entry.versioned_name, f"{remote}@{remote_version}", is_new, alias)


@contextmanager
def _open_current_format(model: registry.LocalModel, version: str) -> Iterator[tuple[Entry, Path]]:
    """Yield a verified entry and its directory, which for format 1 is a converted copy."""
    entry = verify_entry(directory := model.directory / version, include_weights=True)
    if entry.files:
        yield entry, directory
        return
    with TemporaryDirectory() as staging:
        yield stage_entry(directory, Path(staging))[0], Path(staging)


def _get_alias(model: VersionIndex, selector: str) -> str | None:
    return selector if model.is_alias(selector) else None


def _rename_entry(entry: Entry, name: str, version: str, source_version: str) -> Entry:
    """Return `entry` under another name. A copy keeps its time, and so the order of versions."""
    now = datetime.now(UTC)
    added = min(entry.added, now) if version == source_version else now
    return entry.model_copy(update={"name": name, "version": version, "added": added})


def _has_equal_version(model: VersionIndex, entry: Entry, remedy: str) -> bool:
    """Return whether `model` has `entry`, or raise if its version holds other content."""
    if not model.has_version(entry.version):
        return False
    if model.read_entry(entry.version).compute_digest() != entry.compute_digest():
        raise PcpError(f"{model}@{entry.version} exists with another entry. {remedy}.")
    return True


def _is_same_model(model: registry.LocalModel, remote: RemoteModel) -> bool:
    """Return whether a pull may add to `model`, whose name the location chose."""
    if not (versions := model.list_versions()) or re.split(r"[/\\]", str(remote))[-1] == model.name:
        return True
    return any(
        remote.read_entry(version).compute_digest() == model.read_entry(version).compute_digest()
        for version in filter(remote.has_version, versions)
    )
