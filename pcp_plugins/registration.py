"""Registers the built-in models, tasks, recipes and strategies without an entry point."""

from pathlib import Path

import pcp_core as pcp
from pcp_plugins.strategies.affine import Fill, OddReflect
from pcp_plugins.strategies.cubemap import Cubemap
from pcp_plugins.strategies.geocyclic import Geocyclic


def _list_yaml_files(name: str) -> list[Path]:
    """List the directory `name`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    directory = package / name if (package / name).is_dir() else package.parent / name
    return sorted(directory.glob("*.yaml"))


@pcp.hookimpl
def pcp_strategies() -> list[type[pcp.PaddingStrategy]]:
    return [Fill, OddReflect, Geocyclic, Cubemap]


@pcp.hookimpl
def pcp_models() -> list[Path]:
    return _list_yaml_files("registry")


@pcp.hookimpl
def pcp_generators() -> list[type]:
    from pcp_plugins.simulations import AdvectionDiffusion

    return [AdvectionDiffusion]


@pcp.hookimpl
def pcp_recipes() -> list[Path]:
    return _list_yaml_files("recipes")


@pcp.hookimpl
def pcp_data() -> list[Path]:
    return _list_yaml_files("data")


@pcp.hookimpl
def pcp_tasks() -> list[type["pcp.Task"]]:
    from pcp_plugins.tasks.classification import Classification
    from pcp_plugins.tasks.forecasting import Forecasting
    from pcp_plugins.tasks.restoration import Restoration
    from pcp_plugins.tasks.segmentation import Segmentation
    from pcp_plugins.tasks.super_resolution import SuperResolution

    return [SuperResolution, Restoration, Segmentation, Classification, Forecasting]
