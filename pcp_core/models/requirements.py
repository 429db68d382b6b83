"""The plugins and libraries that an entry needs, and their versions."""

import warnings
from collections.abc import Iterable
from importlib import metadata

from pcp_core.errors import PaddingWarning
from pcp_core.models.cards import get_card_registry
from pcp_core.models.entry import Entry
from pcp_core.models.info import LIBRARY_NAMES
from pcp_core.models.manifest import Manifest, SidesRecord

OWN_PACKAGE = "pcp-padding"
_DISTRIBUTIONS_BY_KIND = {kind: kind for kind in ("timm", *LIBRARY_NAMES)} | {
    "smp": "segmentation-models-pytorch"
}


def find_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except (metadata.PackageNotFoundError, ValueError):
        return None


def find_plugin_versions(manifest: Manifest, task_packages: Iterable[str]) -> dict[str, str | None]:
    """Return the version of each package that provides a strategy, the card or the task."""
    packages: set[str | None] = {OWN_PACKAGE, *task_packages}
    for record in (record for layer in manifest.layers.values() for record in layer.list_records()):
        sides = (record.before, record.after) if isinstance(record, SidesRecord) else (record,)
        packages |= {side.package for side in sides}
    if manifest.model and manifest.model.kind == "card":
        registrations = get_card_registry().registrations.get(manifest.model.name, ())
        packages |= {package for _, package in registrations}
    return {package: find_version(package) for package in sorted(filter(None, packages))}


def find_library_versions(manifest: Manifest, imported: Iterable[str]) -> dict[str, str]:
    """Return the versions of torch, of the architecture's library and of those in `imported`."""
    library = _DISTRIBUTIONS_BY_KIND.get(manifest.model.kind) if manifest.model else None
    packages = sorted({"torch", library or "torch", *imported} - {OWN_PACKAGE})
    return {package: version for package in packages if (version := find_version(package))}


def warn_plugin_changes(entry: Entry) -> None:
    """Warn about other plugin versions. pcp itself keeps the outputs of stored models."""
    for package, expected in entry.plugins.items():
        actual = find_version(package)
        if package != OWN_PACKAGE and expected and actual and actual != expected:
            message = (
                f"{entry.versioned_name} was added with version {expected!r} of the plugin "
                f"{package!r}, and {actual!r} is installed. Its outputs may differ."
            )
            warnings.warn(message, PaddingWarning, stacklevel=2)


def list_missing_packages(entry: Entry) -> list[str]:
    """Return each package of `entry` that is not installed, with its recorded version."""
    versions = {**entry.plugins, **entry.libraries}
    return [
        f"{name} {version}"
        for name, version in versions.items()
        if version and not find_version(name)
    ]
