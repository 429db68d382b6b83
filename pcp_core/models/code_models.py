"""Builds models from `module:callable` and `file.py:callable` references."""

import importlib.util
import re
import sys
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from torch import nn

from pcp_core.errors import PcpError, format_error
from pcp_core.models.bundled_code import BundleImporter, find_bundle_root, resolve_arguments
from pcp_core.models.info import Source


def is_code_name(name: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", name, re.IGNORECASE) is not None


def split_file_reference(name: str) -> tuple[Path | None, str]:
    """Return the file path in `name` (`None` for a module) and the name of the callable."""
    location, _, attribute = name.rpartition(":")
    return (Path(location) if location.lower().endswith(".py") else None), attribute


def resolve_reference(name: str) -> Any:
    """Import `name`, which runs its code, and return the object that it refers to."""
    file, attribute = split_file_reference(name)
    if file and (root := find_bundle_root(file)):
        return attrgetter(attribute)(BundleImporter(root, file).import_main_file())
    # A file can import its siblings, and a module name resolves in the working directory.
    if (directory := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, directory)
    return attrgetter(attribute)(_import_file(file)) if file else resolve_name(name)


def build_from_code(source: Source) -> nn.Module:
    try:
        target = resolve_reference(source.name)
        arguments = resolve_arguments(source.arguments, split_file_reference(source.name)[0])
        model = target if isinstance(target, nn.Module) else target(**arguments)
    except Exception as error:
        raise PcpError(f"Could not build '{source.name}' ({format_error(error)}).") from error
    if not isinstance(model, nn.Module):
        raise PcpError(f"'{source.name}' returned {type(model).__name__}; expected an nn.Module.")
    return model


def _import_file(file: Path) -> ModuleType:
    name = file.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
