"""Data sets that plugins describe in YAML cards, and the command that prepares a missing one."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from pcp_core.data.settings import Source
from pcp_core.plugins.registry import PluginRegistry, get_plugin_manager
from pcp_core.utils.schema import Settings
from pcp_core.utils.serialization import read_yaml

ROOT_REMEDY = "Set data.root to the directory of the data."


class DataCard(Settings):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")
    """Also the name of the prepared directory."""
    summary: str
    origin: str
    homepage: str
    licence: str
    layout: str
    preparation: str
    image_count: int = Field(ge=1)
    """The number of prepared image files, masks included."""
    url: str | None = Field(default=None, pattern=r"^https?://")
    """An archive, or a template with `{number}` for each file. `None` if a login is required."""
    numbers: list[int] | None = None
    """The values of `{number}`. By default, 1 to `image_count`."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    """The checksum of the archive at `url`."""
    archives: list[str] = Field(default_factory=list)
    """The names of archives inside the source that are read as directories."""
    include: str | None = None
    """A regular expression for the end of each file's path. By default, the names in `url`."""
    rename: str = r"\g<0>"
    """The prepared path, with the groups of `include`."""
    exclude: list[str] = Field(default_factory=list)
    """Prepared paths to omit."""
    converter: str | None = None
    """`module:callable`, called with each image's source path, target path and `arguments`."""
    arguments: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self.url is None and self.include is None:
            raise ValueError("expected url or include")
        if self.sha256 and len(self.list_downloads()) != 1:
            raise ValueError("sha256 requires a url of one file")
        return self

    def list_downloads(self) -> dict[str, str]:
        """Return the URL of each file by its name."""
        numbers = self.numbers or range(1, self.image_count + 1)
        urls = {self.url.format(number=number): None for number in numbers} if self.url else {}
        return {PurePosixPath(urlsplit(url).path).name: url for url in urls}

    def compile_pattern(self) -> re.Pattern[str]:
        pattern = self.include or "|".join(map(re.escape, self.list_downloads()))
        return re.compile(rf"(?<![^/])(?:{pattern})\Z")


def _read_card(path: Path) -> tuple[str, DataCard]:
    card = DataCard.validate_content(read_yaml(path, DataCard), path)
    return card.name, card


def get_data_registry() -> PluginRegistry[DataCard]:
    return get_plugin_manager().get_registry("pcp_data", _read_card)


def find_card_directory(path: Path, root: Path) -> Path | None:
    """Return the directory that has a card's name and contains `path`, but not `root`."""
    names = get_data_registry().registrations
    directories = (p for p in (path, *path.parents) if not root.is_relative_to(p))
    return next((directory for directory in directories if directory.name in names), None)


def is_vacant(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def format_prepare_command(names: Iterable[str], root: Path) -> str:
    arguments = list(dict.fromkeys(names))
    if any(get_data_registry().get_item(name).url is None for name in arguments):
        arguments += ["--source", "PATH"]
    if root.resolve() != Path.cwd().resolve():
        arguments += ["--root", str(root)]
    return shlex.join(["pcp", "data", "prepare", *arguments])


def describe_missing_sources(sources: Mapping[str, Source], root: Path, remedy: str) -> list[str]:
    """Return a message for each missing path of `sources`, which starts with the source's key.

    It ends with the command that prepares the path if it has a card, and then with `remedy`.
    """
    missing: dict[tuple[str, Path], Path | None] = {}
    names_by_root = defaultdict(list)
    for key, source in sources.items():
        for path in source.list_local_paths():
            directory = find_card_directory(path, root)
            if directory is not None and is_vacant(directory):
                missing[key, directory] = directory
                names_by_root[directory.parent].append(directory.name)
            elif not path.exists():
                missing[key, path] = None
    messages = []
    for (key, path), directory in missing.items():
        state, advice = "is empty" if path.exists() else "does not exist", remedy
        if directory is not None:
            # One command prepares all data that is missing from a directory.
            command = format_prepare_command(names_by_root[directory.parent], directory.parent)
            advice = f"Get it with `{command}`." + (
                f" Or {remedy[0].lower()}{remedy[1:]}" if remedy else ""
            )
        messages.append(f"{key}: {path} {state}. {advice}".rstrip())
    return messages
