"""Imports the copy of a model's code that an entry holds, isolated from all other modules.

The name of the copy's directory ends in its checksum, so the manifest that names it covers it.

Two versions of a model usually have sibling modules of the same name. Each load therefore gets its
own top-level package, and its modules get an `__import__` that resolves siblings in that package.
"""

import builtins
import hashlib
import importlib
import importlib.util
import itertools
import json
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pcp_core.errors import PcpError
from pcp_core.models.redaction import map_strings
from pcp_core.models.source_files import find_module_file
from pcp_core.utils.files import compute_sha256, list_files

BUNDLE_PREFIX = "pcp_code"
"""Also stands for the bundle's directory in a model's arguments."""
BUNDLE_PATTERN = re.compile(BUNDLE_PREFIX + r"-[0-9a-f]{16}")
_package_numbers = itertools.count()


def find_bundle_root(file: Path | None) -> Path | None:
    """Return the directory of the bundle that includes `file`, if there is one."""
    parents = file.parents if file else ()
    return next((path for path in parents if BUNDLE_PATTERN.fullmatch(path.name)), None)


def list_bundle_files(root: Path) -> list[str]:
    paths = (path.relative_to(root) for path in list_files(root))
    return sorted(path.as_posix() for path in paths if "__pycache__" not in path.parts)


def compute_bundle_name(root: Path) -> str:
    # File managers add hidden files.
    names = [name for name in list_bundle_files(root) if "/." not in f"/{name}"]
    checksums = json.dumps([(name, compute_sha256(root / name)) for name in names])
    return f"{BUNDLE_PREFIX}-{hashlib.sha256(checksums.encode()).hexdigest()[:16]}"


def verify_bundle(root: Path) -> None:
    if compute_bundle_name(root) != root.name:
        raise PcpError(f"The model's code in {root} has been removed or altered.")


def resolve_arguments(arguments: dict[str, Any], file: Path | None) -> dict[str, Any]:
    """Return `arguments` with each path inside the bundle of `file` made absolute."""
    if (root := find_bundle_root(file)) is None:
        return arguments

    def resolve_path(text: str) -> str:
        prefix, _, path = text.partition("/")
        return str(root / path) if prefix == BUNDLE_PREFIX else text

    return map_strings(arguments, resolve_path)


class BundleImporter:
    """The import finder of one load of the bundle in `root`."""

    def __init__(self, root: Path, main_file: Path) -> None:
        verify_bundle(root)
        self.root, self.package = root, f"pcp_bundle_{next(_package_numbers)}"
        modules = (name for name in list_bundle_files(root) if name.endswith(".py"))
        self.top_names = {name.partition("/")[0].removesuffix(".py") for name in modules}
        parts = main_file.relative_to(self.root).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts
        # The file need not have an importable name, as in `net.v2.py`.
        self.main_file, self.main_name = main_file, ".".join(p.replace(".", "_") for p in parts)

    def import_main_file(self) -> ModuleType:
        sys.meta_path.insert(0, self)
        return importlib.import_module(f"{self.package}.{self.main_name}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != self.package:
            return None
        location = self.root.joinpath(*module.split("."))
        file = self.main_file if module == self.main_name else find_module_file(location)
        if module and file:
            loader = _BundleLoader(name, str(file), self)
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        return ModuleSpec(name, None, is_package=True) if location.is_dir() else None

    def _qualify_name(self, name: str) -> str:
        return f"{self.package}.{name}" if name.partition(".")[0] in self.top_names else name

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Replace `importlib.import_module` for the bundle's modules."""
        return importlib.import_module(
            self._qualify_name(name), package and self._qualify_name(package)
        )

    def run_import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Replace `__import__` for the bundle's modules."""
        qualified_name = name if level else self._qualify_name(name)
        module = builtins.__import__(qualified_name, globals, locals, fromlist, level)
        if module is importlib:
            module = ModuleType(importlib.__name__)
            vars(module).update(vars(importlib), import_module=self.import_module)
        elif qualified_name != name and not fromlist:
            module = sys.modules[self._qualify_name(name.partition(".")[0])]
        return module


class _BundleLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: BundleImporter) -> None:
        super().__init__(name, path)
        self.importer = importer

    def get_code(self, fullname: str) -> CodeType:
        """Compile the source. Cached bytecode has no checksum, and would modify the bundle."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self.importer.run_import}
        super().exec_module(module)
