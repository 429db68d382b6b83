"""Copies the code that builds a model into a registry entry."""

import os
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pcp_core.errors import PaddingWarning, PcpError, format_truncated_list
from pcp_core.models.bundled_code import (
    BUNDLE_PREFIX,
    compute_bundle_name,
    find_bundle_root,
    list_bundle_files,
    verify_bundle,
)
from pcp_core.models.code_models import split_file_reference
from pcp_core.models.entry import check_file_list
from pcp_core.models.info import Source
from pcp_core.models.manifest import FILE_NAME
from pcp_core.models.redaction import map_strings
from pcp_core.models.source_files import SourceCollector
from pcp_core.utils.files import list_files


def copy_code(
    source: Source, saved_directory: Path, staging: Path, includes: Sequence[Path]
) -> tuple[Source, set[str]]:
    """Copy the code of `source` and the files in `includes` into `staging`.

    Returns the source that refers to the copy, and the distributions that the code imports.
    """
    file, attribute = split_file_reference(source.name)
    if file is None:
        collector = SourceCollector(Path.cwd())
        file = collector.add_module(module := source.name.partition(":")[0])
        if file is None and (includes or collector.files):
            raise PcpError(f"The module {module} is not in {Path.cwd()}, so cannot be copied.")
    else:
        collector = _start_collector(file := (saved_directory / file).resolve(), saved_directory)
    included_paths = dict(_add_include(collector, path) for path in includes)
    collector.follow_imports()
    _warn_incomplete(collector, saved_directory, has_includes=bool(includes))
    arguments = map_strings(source.arguments, lambda text: _relocate_argument(text, included_paths))
    source = replace(source, arguments=arguments)
    root = staging / f"{BUNDLE_PREFIX}-{0:016}"
    check_file_list(
        {f"{root.name}/{n}": path.stat().st_size for n, path in collector.files.items()}
    )
    for name, path in collector.files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, root / name)
    if file is not None:
        root = root.rename(staging / compute_bundle_name(root))
        name = next(name for name, path in collector.files.items() if path == file)
        source = replace(source, name=f"{root.name}/{name}:{attribute}")
    return source, collector.distributions


def _start_collector(file: Path, saved_directory: Path) -> SourceCollector:
    if not file.is_file():
        raise PcpError(f"The model in {saved_directory} is built by {file}, which does not exist.")
    if (root := find_bundle_root(file)) is None:
        collector = SourceCollector(file.parent)
        collector.add_file(file, file.parent)
        return collector
    # The model derives from an entry, whose included files no import names.
    verify_bundle(root)
    collector = SourceCollector(root)
    for name in list_bundle_files(root):
        collector.add_file(root / name, root)
    return collector


def _add_include(collector: SourceCollector, path: Path) -> tuple[Path, str]:
    """Add a file or directory. Return its resolved path, and its path in the entry."""
    if not (path := Path(os.path.abspath(path.expanduser()))).exists():  # noqa: PTH100
        raise PcpError(f"include={path} does not exist.")
    path = path.parent.resolve() / path.name  # a symbolic link keeps the name that the code uses
    base = collector.root if path.is_relative_to(collector.root) else path.parent
    for file in list_files(path):
        if not any(p.startswith((".", "__pycache__")) for p in file.relative_to(path).parts):
            collector.add_file(file, base)
    return path.resolve(), str(PurePosixPath(BUNDLE_PREFIX, *path.relative_to(base).parts))


def _relocate_argument(text: str, included_paths: dict[Path, str]) -> str:
    """Return the path in the entry if the model's argument `text` names an included file."""
    # Only a path on this machine exists, and `os.path` accepts any text.
    if not (text.strip("./") and os.path.exists(expanded := os.path.expanduser(text))):  # noqa: PTH110, PTH111
        return text
    path = Path(expanded).resolve()
    for included_path, name in included_paths.items():
        if path.is_relative_to(included_path) and (path.is_file() or "/" in text):
            return str(PurePosixPath(name, *path.relative_to(included_path).parts))
    if Path(expanded).is_absolute() or path.is_file():
        raise PcpError(
            f"The model's argument '{text}' is a local path, which an entry cannot hold. Copy it "
            "into the entry with --include."
        )
    return text


def _warn_incomplete(collector: SourceCollector, directory: Path, *, has_includes: bool) -> None:
    saved_time, messages = (directory / FILE_NAME).stat().st_mtime, []
    user_files = {n: path for n, path in collector.files.items() if not find_bundle_root(path)}
    if names := [name for name, path in user_files.items() if path.stat().st_mtime > saved_time]:
        messages.append(
            f"{format_truncated_list(names)} changed after the model was saved. The entry holds "
            "the current code."
        )
    if names := sorted(collector.missing_modules):
        messages.append(f"The code imports {format_truncated_list(names)}, which was not found.")
    if user_files and not has_includes and (names := sorted(collector.dynamic_files)):
        messages.append(
            f"{format_truncated_list(names)} may read files that no import statement names. Copy "
            "those into the entry with --include."
        )
    for message in messages:
        warnings.warn(message, PaddingWarning, stacklevel=2)
