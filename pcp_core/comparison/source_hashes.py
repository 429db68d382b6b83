"""Hashes the source code that a definition depends on, without importing it.

A hash covers only the top-level statements that the definition reaches by name, so that a script
can gain another model or more seeds. Comments, docstrings and formatting do not affect it.
"""

import ast
import hashlib
import importlib.util
import inspect
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from pcp_core.errors import PcpError, format_error
from pcp_core.models.code_models import split_file_reference

_UNTRACKED_PACKAGES = {"pcp_core", "pcp_plugins", "torch", *sys.stdlib_module_names}
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_ALL_NAMES = "*"
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class _Module(NamedTuple):
    name: str
    path: Path


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def hash_reference(reference: str, directories: Sequence[Path]) -> dict[str, str]:
    """Return a hash by module for `module:callable` or `file.py:callable` in `directories`."""
    file, attribute = split_file_reference(reference)
    if file is None:
        module = _find_module(reference.rpartition(":")[0], directories)
    else:
        paths = (directory / file.expanduser() for directory in directories)
        module = next((_Module(file.stem, path) for path in paths if path.is_file()), None)
    if module is None:
        return {}
    # A module that resolves its attributes lazily binds no name.
    hashes = _hash_definition(module, attribute)
    return hashes or {module.name: hash_text(repr(_dump_node(_parse_module(module.path))))}


def hash_class(cls: type) -> dict[str, str]:
    """Return a hash by module for `cls`, from its bytecode if it has no file, as in a notebook."""
    if cls.__module__.partition(".")[0] in _UNTRACKED_PACKAGES:
        return {}
    path = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    if path.suffix == ".py" and path.is_file():
        # A factory's class depends on the factory's callers, and `type()` may bind no name.
        module, name = _Module(cls.__module__, path), cls.__qualname__
        hashes = {} if "<locals>" in name else _hash_definition(module, name)
        return hashes or _hash_definition(module, _ALL_NAMES)
    hashes = {key: value for base in cls.__bases__ for key, value in hash_class(base).items()}
    # Most special attributes, such as those of a dataclass, are generated.
    members = {k: v for k, v in vars(cls).items() if k == "__post_init__" or k[:2] != "__"}
    return hashes | {f"class {cls.__name__}": hash_text(_dump_object(members, cls.__module__, []))}


def _dump_object(value: Any, module: str, visited: list[object]) -> str:
    """Serialize constants, and the functions of `module` with the globals that they read."""
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    if inspect.isfunction(value) and value.__module__ == module and value not in visited:
        visited.append(value)
        used = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        used = {name: item for name, item in used.items() if not isinstance(item, dict | list)}
        value = [value.__code__, value.__defaults__, used]
    if isinstance(value, CodeType):
        value = [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, dict):
        value = [item for item in value.items() if item[1] is not None]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_dump_object(item, module, visited) for item in value)}]"
    return repr(value) if isinstance(value, str | bytes | int | float) else ""


def _hash_definition(entry: _Module, qualified_name: str) -> dict[str, str]:
    """Follow imports into the package of `entry`, and into any code that is not installed."""
    statements: dict[_Module, list[ast.stmt]] = {}
    reached: dict[_Module, set[int]] = defaultdict(set)
    queue, visited = [(entry, qualified_name.partition(".")[0])], set()
    root = entry.path.parents[entry.name.count(".") + (entry.path.stem == "__init__")]
    while queue:
        module, name = item = queue.pop()
        is_own = module.name.partition(".")[0] == entry.name.partition(".")[0]
        if item in visited or not (is_own or _INSTALL_DIRECTORIES.isdisjoint(module.path.parts)):
            continue
        visited.add(item)
        if module not in statements:
            statements[module] = _parse_module(module.path)
        is_variable = any(
            isinstance(s, ast.Assign | ast.AnnAssign) and _affects_name(s, name)
            for s in statements[module]
        )
        for index, statement in enumerate(statements[module]):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    bound_name = alias.asname or alias.name.partition(".")[0]
                    if _ALL_NAMES in (name, bound_name) or name == bound_name:
                        queue += _resolve_import(module, statement, alias, name, root)
            elif index not in reached[module] and (
                _affects_name(statement, name) or (is_variable and _calls_name(statement, name))
            ):
                reached[module].add(index)
                scope = symtable.symtable(ast.unparse(statement), str(module.path), "exec")
                queue += [(module, other) for other in _iterate_global_names(scope)]
                for node in ast.walk(statement):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        for alias in node.names:
                            queue += _resolve_import(module, node, alias, _ALL_NAMES, root)
    hashes = {}
    for module, body in statements.items():
        names = {name for other, name in visited if other == module}
        nodes = [body[index] for index in sorted(reached[module])]
        if dump := [*_list_used_imports(body, names), *map(_dump_node, nodes)]:
            hashes[module.name] = hash_text(repr(dump))
    return dict(sorted(hashes.items()))


def _parse_module(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes(), str(path)).body
    except (SyntaxError, ValueError) as error:
        raise PcpError(f"{path} is not valid Python ({format_error(error)}).") from error


def _iterate_global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    # A class body can read a global before it binds the same name.
    is_function = isinstance(scope, symtable.Function)
    for symbol in scope.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or not is_function):
            yield symbol.get_name()
    for child in scope.get_children():
        yield from _iterate_global_names(child)


def _affects_name(statement: ast.AST, name: str) -> bool:
    """Return whether `statement` binds `name` or may change its object, as a registration does."""
    if name == _ALL_NAMES:
        is_script = isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test)
        return not (is_script or _is_docstring(statement))
    if isinstance(statement, _Definition):
        return name == statement.name or name in map(_get_root_name, statement.decorator_list)
    if isinstance(statement, ast.alias):
        return name == (statement.asname or statement.name.partition(".")[0])
    if isinstance(getattr(statement, "ctx", None), ast.Store):
        return _get_root_name(statement) == name or any(
            _affects_name(element, name) for element in getattr(statement, "elts", ())
        )
    return any(_affects_name(child, name) for child in ast.iter_child_nodes(statement))


def _calls_name(statement: ast.stmt, name: str) -> bool:
    """Return whether `statement` is a call such as `name.update(...)`."""
    return isinstance(statement, ast.Expr) and _get_root_name(statement.value) == name


def _get_root_name(node: Any) -> str | None:
    """Return `a` for an expression such as `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _list_used_imports(body: Iterable[ast.stmt], names: set[str]) -> list[str]:
    return sorted(
        f"{getattr(statement, 'module', '')} {alias.name} {alias.asname}"
        for statement in body
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names
        if any(_affects_name(alias, name) for name in names) or alias.name == _ALL_NAMES
    )


def _resolve_import(
    importer: _Module,
    statement: ast.Import | ast.ImportFrom,
    alias: ast.alias,
    name: str,
    root: Path,
) -> Iterator[tuple[_Module, str]]:
    """Yield the modules and names that `alias` imports. A star import provides `name`."""
    targets = [(alias.name, _ALL_NAMES)]
    if isinstance(statement, ast.ImportFrom):
        parts = importer.name.split(".") + ["__init__"] * (importer.path.stem == "__init__")
        parents = parts[: -statement.level] if statement.level else []
        source = ".".join([*parents, *filter(None, [statement.module])])
        member = name if alias.name == _ALL_NAMES else alias.name
        targets = [(source, member), (f"{source}.{member}".lstrip("."), _ALL_NAMES)]
    for module_name, member in targets:
        if module := _find_module(module_name, [root]):
            yield module, member


def _find_module(name: str, directories: Sequence[Path]) -> _Module | None:
    package, *parts = name.split(".")
    if not package or package in _UNTRACKED_PACKAGES:
        return None
    locations = [directory / package for directory in directories]
    # Only a dotted name would make `find_spec` import anything.
    if loaded_file := getattr(sys.modules.get(package), "__file__", None):
        path = Path(loaded_file)
        locations.append(path.parent if path.stem == "__init__" else path.with_suffix(""))
    elif package != "__main__" and (spec := importlib.util.find_spec(package)):
        locations += map(Path, spec.submodule_search_locations or ())
        locations += [Path(spec.origin).with_suffix("")] if spec.origin else []
    for stem in (location.joinpath(*parts) for location in locations):
        for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
            if path.is_file():
                return _Module(name, path)
    return None


def _dump_node(node: Any) -> Any:
    """Unlike `ast.dump`, omit docstrings, and the empty fields that Python versions add."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, list):
        return [_dump_node(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    values = [(name, _dump_node(value)) for name, value in ast.iter_fields(node)]
    return [type(node).__name__, *(item for item in values if item[1] not in (None, []))]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
