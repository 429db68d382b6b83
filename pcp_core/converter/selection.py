"""Resolves `include` and `exclude` to modules."""

from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from pcp_core.errors import PcpError, format_suggestion
from pcp_core.utils.torch_internals import COMPILED_MODULE

Filter = str | Iterable[str] | Callable[[str, nn.Module], bool]
"""Name patterns such as `layer4` or `*.conv2`, or a predicate of a name and its module."""

ModuleNames = Mapping[nn.Module, list[str]]


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of `torch.compile` and data parallelism."""
    if not isinstance(model, nn.Module):
        raise PcpError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    compiled = dict(model.named_children()).get(COMPILED_MODULE)
    return model if compiled is None else unwrap_model(compiled)


def list_patterns(selector: Filter | None) -> list[str]:
    if selector is None or callable(selector):
        return []
    patterns = [selector] if isinstance(selector, str) else list(selector)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise PcpError(f"include or exclude is {selector!r}; expected name patterns or a function.")
    return patterns


def select_modules(selector: Filter, names: ModuleNames, option: str, noun: str) -> set[nn.Module]:
    """Return the modules that `selector` matches. A pattern without a match is an error."""
    if callable(selector):
        return {m for m, aliases in names.items() if any(selector(name, m) for name in aliases)}
    modules = {name: module for module, aliases in names.items() for name in aliases}
    selected: set[nn.Module] = set()
    for pattern in list_patterns(selector):
        selected.update(modules[name] for name in match_names(pattern, modules, option, noun))
    return selected


def match_names(pattern: str, names: Collection[str], option: str, noun: str) -> list[str]:
    """Return the dotted `names` that match `pattern` or lie below a match. Raise if none does."""
    if matches := [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]:
        return matches
    raise PcpError(f"{option}='{pattern}' matches no {noun}.{format_suggestion(pattern, names)}")
