"""The rules for one model's versions and aliases, in the registry and at a URL."""

from abc import ABC, abstractmethod

from pcp_core.errors import PcpError, format_truncated_list
from pcp_core.models.entry import NAME_PATTERN, Entry, check_name

LATEST = "latest"


class VersionIndex(ABC):
    """The versions and aliases of one model. `str` gives its name or URL."""

    @abstractmethod
    def list_versions(self) -> list[str]: ...

    @abstractmethod
    def has_version(self, version: str) -> bool: ...

    @abstractmethod
    def read_entry(self, version: str) -> Entry: ...

    @abstractmethod
    def list_aliases(self) -> list[str]: ...

    @abstractmethod
    def read_alias(self, alias: str) -> str | None:
        """Return the stored text of `alias`, or `None` if it does not exist."""

    @abstractmethod
    def write_alias(self, alias: str, version: str | None) -> None:
        """Replace `alias` atomically, or delete it if `version` is `None`."""

    def read_aliases(self) -> dict[str, str]:
        return {alias: v for alias in self.list_aliases() if (v := self.read_alias(alias))}

    def is_alias(self, selector: str) -> bool:
        """Return whether `selector` is a movable name. A version of that name takes precedence."""
        is_candidate = NAME_PATTERN.fullmatch(selector) and not self.has_version(selector)
        return bool(is_candidate) and self.read_alias(selector) is not None

    def resolve_version(self, selector: str) -> str:
        """Return the version that a version, an alias, `latest` or an empty `selector` names."""
        if NAME_PATTERN.fullmatch(selector):
            if self.has_version(selector):
                return selector
            if (version := self.read_alias(selector)) is not None:
                if not (NAME_PATTERN.fullmatch(version) and self.has_version(version)):
                    raise PcpError(f"{self}@{selector} refers to the missing version {version!r}.")
                return version
        if not (versions := self.list_versions()):
            raise PcpError(f"'{self}' has no versions.")
        if selector in ("", LATEST):
            return max(versions, key=lambda version: self.read_entry(version).added)
        selectors = format_truncated_list([*self.list_aliases(), *versions], 30)
        raise PcpError(f"'{self}' has no version '{selector}', only {selectors}.")

    def check_new_version(self, version: str) -> None:
        check_name(version, "version")
        if version == LATEST or self.is_alias(version):
            raise PcpError(f"version='{version}' is an alias of '{self}'. Choose another version.")

    def check_alias(self, alias: str) -> None:
        check_name(alias, "alias")
        if alias == LATEST:
            raise PcpError(f"alias='{LATEST}' is reserved for the version that was added last.")
        if alias.isdecimal() or self.has_version(alias):
            raise PcpError(f"alias='{alias}' is a number or a version of '{self}'. Choose another.")

    def set_alias(self, alias: str, selector: str) -> tuple[str, str | None]:
        """Point `alias` to the version of `selector`. Return that version and the previous one."""
        self.check_alias(alias)
        version, previous = self.resolve_version(selector), self.read_alias(alias)
        self.write_alias(alias, version)
        return version, previous


def sort_versions(versions: list[str]) -> list[str]:
    """Return the numbers in numeric order, followed by the other versions."""
    return sorted(versions, key=lambda v: (not v.isdecimal(), int(v) if v.isdecimal() else 0, v))
