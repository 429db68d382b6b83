"""Loads plugins, and indexes their strategies, tasks, model cards and recipes by name."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

import pluggy
from torch import nn

from pcp_core.errors import PcpError, format_error, format_suggestion
from pcp_core.plugins import hookspecs
from pcp_core.plugins.hookspecs import LayerNotes
from pcp_core.strategy import ExtensionStrategy, LayerStrategy, PaddingStrategy, RatioStrategy
from pcp_core.utils.options import list_options

Item = TypeVar("Item")
Parser = Callable[[Any], tuple[str, Item]]
"""Validates one value that a hook returned, and returns its name and item."""

STRATEGY_FAMILIES: dict[str, type[PaddingStrategy]] = {
    "ratio": RatioStrategy,
    "extension": ExtensionStrategy,
    "layer": LayerStrategy,
}
_NOUNS_BY_HOOK = {
    "pcp_strategies": "padding strategy",
    "pcp_models": "model",
    "pcp_tasks": "task",
    "pcp_recipes": "recipe",
    "pcp_data": "data set",
    "pcp_generators": "data generator",
}


class PluginRegistry(Generic[Item]):
    """The items of one hook. A plugin that fails is listed in `failures` and affects no other."""

    def __init__(self, manager: "PluginManager", hook_name: str, parse: Parser[Item]) -> None:
        self.noun, self.failures = _NOUNS_BY_HOOK[hook_name], list(manager.failures)
        parsed: dict[Any, tuple[str, Item, str]] = {}
        # pluggy lists wrappers last, so they receive the values of all other plugins.
        for implementation in getattr(manager.hook, hook_name).get_hookimpls():
            package = implementation.plugin_name.rpartition(":")[0]
            try:
                if implementation.wrapper or implementation.hookwrapper:
                    values = _call_hook(implementation.plugin, hook_name, list(parsed))
                else:
                    values = [*parsed, *manager.list_values(implementation.plugin, hook_name)]
                parsed = {value: parsed.get(value) or (*parse(value), package) for value in values}
            except Exception as error:
                self.failures.append(f"{hook_name} of {package} failed ({format_error(error)}).")
        self.registrations: dict[str, list[tuple[Item, str]]] = {}
        """For each name, every item and the package that provides it."""
        for name, item, package in sorted(parsed.values(), key=lambda entry: entry[0]):
            self.registrations.setdefault(name, []).append((item, package))

    def describe_conflict(self, name: str) -> str | None:
        providers = [
            f"{package} ({cls.__module__}.{cls.__qualname__})" if isinstance(cls, type) else package
            for cls, package in self.registrations[name]
        ]
        message = f"The {self.noun} name '{name}' is registered by {' and '.join(providers)}."
        return f"{message} Uninstall or rename one." if len(providers) > 1 else None

    def get_item(self, name: str) -> Item:
        if name not in self.registrations:
            unknown = f"Unknown {self.noun} '{name}'.{format_suggestion(name, self.registrations)}"
            expected = f"Expected one of: {', '.join(self.registrations)}."
            raise PcpError(" ".join([unknown, expected, *self.failures]))
        if conflict := self.describe_conflict(name):
            raise PcpError(conflict)
        return self.registrations[name][0][0]


class PluginManager(pluggy.PluginManager):
    """Caches one registry for each hook, until a plugin is added."""

    def __init__(self) -> None:
        super().__init__("pcp")
        self.add_hookspecs(hookspecs)
        self.failures: list[str] = []
        self.runtime_plugins: list[object] = []
        """Plugins without an entry point, which a worker process must register too."""
        self._registries: dict[str, PluginRegistry[Any]] = {}
        self._values: dict[tuple[int, str], list[Any]] = {}

    def add_plugin(self, plugin: object, package: str) -> None:
        if self.is_registered(plugin):
            return
        classes = self.list_values(plugin, "pcp_strategies")
        for cls in classes:
            _parse_strategy(cls)
        hooks = {name: self.parse_hookimpl_opts(plugin, name) for name in dir(plugin)}
        # pluggy's wrappers and the other hooks can contribute without returning a strategy.
        if not classes and not any(
            options["wrapper"]
            or options["hookwrapper"]
            or (options["specname"] or name) != "pcp_strategies"
            for name, options in hooks.items()
            if options is not None
        ):
            raise PcpError(
                f"{plugin!r} registers nothing; expected a strategy class, or a module or object "
                "whose @pcp.hookimpl functions return something."
            )
        self.register(plugin, name=f"{package}:{id(plugin)}")
        self._registries.clear()

    def list_values(self, plugin: object, hook_name: str) -> list[Any]:
        """Call a plugin's hook only once, so that the classes it creates keep their identity."""
        key = (id(plugin), hook_name)
        if key not in self._values or not self.is_registered(plugin):
            self._values[key] = _call_hook(plugin, hook_name)
        return self._values[key]

    def get_registry(self, hook_name: str, parse: Parser[Item]) -> PluginRegistry[Item]:
        if hook_name not in self._registries:
            self._registries[hook_name] = PluginRegistry(self, hook_name, parse)
        return self._registries[hook_name]


@dataclass(eq=False)
class _ClassPlugin:
    """The plugin for a strategy class that is registered without hooks."""

    cls: type[PaddingStrategy]

    @hookspecs.hookimpl
    def pcp_strategies(self) -> list[type[PaddingStrategy]]:
        return [self.cls]


def _call_hook(plugin: object, hook_name: str, other_values: Sequence[Any] = ()) -> list[Any]:
    """Call `plugin` through a separate manager, since pluggy stops at the first exception."""
    manager = PluginManager()
    manager.register(plugin)
    manager.check_pending()
    results = getattr(manager.hook, hook_name).call_extra([lambda: other_values], {})
    return [value for values in results for value in values]


def _parse_strategy(cls: Any) -> tuple[str, type[PaddingStrategy]]:
    if set(STRATEGY_FAMILIES.values()).isdisjoint(getattr(cls, "__mro__", ())):
        raise PcpError(
            f"{cls!r} is not a subclass of RatioStrategy, ExtensionStrategy or LayerStrategy"
        )
    if inspect.isabstract(cls):
        raise PcpError(f"{cls.__name__} lacks the method {', '.join(cls.__abstractmethods__)}")
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name := getattr(cls, "name", "")):
        raise PcpError(f"{cls.__name__}.name is {name!r}; expected a-z, 0-9, - and _")
    for option in list_options(cls):
        option.is_valid(option.default)  # raises for an unsupported type
    return name, cls


@cache
def get_plugin_manager() -> PluginManager:
    manager = PluginManager()
    # pluggy's loader stops at the first plugin that fails to import.
    for entry in entry_points(group="pcp"):
        package = entry.dist.name if entry.dist else entry.module
        try:
            manager.add_plugin(entry.load(), package)
        except (Exception, SystemExit) as error:
            cause = format_error(error)
            manager.failures.append(f"Plugin '{entry.name}' of {package} failed to load ({cause}).")
    return manager


def get_strategy_registry() -> PluginRegistry[type[PaddingStrategy]]:
    return get_plugin_manager().get_registry("pcp_strategies", _parse_strategy)


def get_layer_notes(module: nn.Module) -> LayerNotes:
    return get_plugin_manager().hook.pcp_layer_notes(module=module) or LayerNotes()


def register_plugin(plugin: object) -> None:
    """Add a plugin that is not installed as a package, for this process and its workers.

    Args:
        plugin: A strategy class, or a module or object with `@pcp.hookimpl` functions. A class
            that is defined again, as in a notebook, replaces its earlier definition.

    Examples:
        >>> class Wrap(type(pcp.get_strategy("circular"))):
        ...     name = "wrap"
        >>> pcp.register_plugin(Wrap)
        >>> print(pcp.get_strategy("wrap"))
        wrap
    """
    manager = get_plugin_manager()
    if isinstance(plugin, PaddingStrategy):
        raise PcpError(
            f"plugin='{plugin}' is an instance; expected its class, {type(plugin).__name__}."
        )
    if isinstance(plugin, type) and issubclass(plugin, PaddingStrategy):
        _register_strategy_class(manager, plugin)
    elif not manager.is_registered(plugin):
        manager.add_plugin(plugin, getattr(plugin, "__name__", type(plugin).__name__))
        manager.runtime_plugins.append(plugin)


def _register_strategy_class(manager: PluginManager, cls: type[PaddingStrategy]) -> None:
    name, _ = _parse_strategy(cls)
    for other, package in get_strategy_registry().registrations.get(name, []):
        if other is cls:
            return
        is_redefined = (other.__module__, other.__qualname__) == (cls.__module__, cls.__qualname__)
        if not (is_redefined and other in manager.runtime_plugins):
            raise PcpError(
                f"{cls.__name__}.name is '{name}', which {package} registers for "
                f"{other.__name__}. Give the class another name."
            )
        manager.runtime_plugins.remove(other)
        manager.unregister(
            next(p for p in manager.get_plugins() if isinstance(p, _ClassPlugin) and p.cls is other)
        )
    manager.add_plugin(_ClassPlugin(cls), cls.__module__)
    manager.runtime_plugins.append(cls)
