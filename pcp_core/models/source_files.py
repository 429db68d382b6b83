"""Finds the files that a model's code imports, without running any of them."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from pcp_core.errors import PcpError, format_error

MAX_FILE_COUNT = 1000
_PARENT_DIRECTORY_COUNT = 3
_OWN_PACKAGES = dict.fromkeys(["pcp_core", "pcp_plugins"], "pcp-padding")
_MAIN_GUARD, _TYPE_GUARD = "__name__ == '__main__'", "TYPE_CHECKING"

_list_distributions_by_module = cache(metadata.packages_distributions)


def find_distribution(module: str) -> str | None:
    """Return the installed distribution that provides the top-level `module`."""
    with suppress(metadata.PackageNotFoundError):  # much faster than reading all file lists
        return metadata.distribution(_OWN_PACKAGES.get(module, module)).name
    return next(iter(_list_distributions_by_module().get(module, ())), None)


def find_module_file(path: Path) -> Path | None:
    """Return the source file of the package or module `path`, which has no suffix."""
    candidates = path / "__init__.py", path.with_name(f"{path.name}.py")
    return next(filter(Path.is_file, candidates), None)


class SourceCollector:
    """Collects the transitive imports of a module or file that no distribution provides."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, Path] = {}
        """By POSIX path relative to the directory from which each is imported."""
        self.distributions: set[str] = set()
        self.missing_modules: set[str] = set()
        self.dynamic_files: set[str] = set()
        """The names of the files that use `__file__`, or import a computed name."""
        self._pending: list[tuple[Path, tuple[str, ...]]] = []

    def add_file(self, path: Path, base: Path) -> None:
        """Add `path`, which is imported from the directory `base`, with its own imports."""
        relative_path = path.relative_to(base)
        if (known := self.files.get(relative_path.as_posix())) is not None:
            if known.resolve() != path.resolve():
                raise PcpError(f"{known} and {path} would both be copied as {relative_path}.")
            return
        self.files[relative_path.as_posix()] = path
        if len(self.files) > MAX_FILE_COUNT:
            raise PcpError(f"The model's code has more than {MAX_FILE_COUNT} files, the limit.")
        if path.suffix.lower() == ".py":
            self._pending.append((path, relative_path.parent.parts))

    def add_module(self, name: str) -> Path | None:
        """Add the module `name` and its parent packages. Return its file if it is copied."""
        top, file = name.partition(".")[0], None
        if (base := self._find_base(top)) is None:
            return None
        directory = base
        for part in name.split("."):
            if part == "*":  # `__all__` may name any submodule
                for path in sorted(directory.glob("*.py")):
                    self.add_file(path, base)
            elif file := find_module_file(directory := directory / part):
                self.add_file(file, base)
        return file

    def _find_base(self, top: str) -> Path | None:
        """Return the directory from which the top-level module `top` must be copied."""
        is_standard = top in sys.stdlib_module_names
        if find_module_file(self.root / top) and not (is_standard and top in sys.modules):
            return self.root
        if is_standard:
            return None
        if distribution := find_distribution(top):
            self.distributions.add(distribution)
            return None
        # The program that trained the model may have had a project directory on its path.
        parents = self.root.parents[:_PARENT_DIRECTORY_COUNT]
        bases = [self.root, Path.cwd(), *parents, *(Path(p).absolute() for p in sys.path)]
        # As in Python, a namespace package has the lowest precedence.
        for is_match in (find_module_file, Path.is_dir):
            for base in bases:
                with suppress(PermissionError):
                    if is_match(base / top):
                        return base
        self.missing_modules.add(top)
        return None

    def follow_imports(self) -> None:
        """Add the imports of all added files."""
        while self._pending:
            path, package = self._pending.pop()
            try:
                tree = ast.parse(path.read_bytes(), path.name)
            except (SyntaxError, ValueError) as error:
                raise PcpError(f"{path} is not valid Python ({format_error(error)}).") from error
            for node in _walk_executed_nodes(tree):
                for name in _list_imported_names(node, package):
                    self.add_module(name)
                if _may_read_files(node):
                    self.dynamic_files.add(path.name)


def _walk_executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes below `node`, except the blocks that an import never runs."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If):
        condition = ast.unparse(node.test).removeprefix("typing.")
        children = list(node.orelse) if condition in (_MAIN_GUARD, _TYPE_GUARD) else children
    for child in children:
        yield child
        yield from _walk_executed_nodes(child)


def _get_import_argument(node: ast.AST) -> ast.expr | None:
    if not (isinstance(node, ast.Call) and node.args):
        return None
    is_import = ast.unparse(node.func).endswith(("import_module", "__import__"))
    return node.args[0] if is_import else None


def _list_imported_names(node: ast.AST, package: tuple[str, ...]) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        parents = package[: max(len(package) - node.level + 1, 0)] if node.level else ()
        prefix = [*parents, *filter(None, [node.module])]
        return [".".join([*prefix, alias.name]) for alias in node.names]
    name = _get_constant_import(node)
    return [name] if name else []


def _get_constant_import(node: ast.AST) -> str | None:
    name = getattr(_get_import_argument(node), "value", None)
    return name if isinstance(name, str) and all(map(str.isidentifier, name.split("."))) else None


def _may_read_files(node: ast.AST) -> bool:
    is_computed_import = _get_import_argument(node) is not None and not _get_constant_import(node)
    return is_computed_import or (isinstance(node, ast.Name) and node.id == "__file__")
