"""Change how a PyTorch model pads its convolutions: `import pcp_core as pcp`."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `pcp --help` does not import torch.
_NAMES_BY_MODULE = {
    "converter.conversion": ["convert", "freeze", "restore"],
    "converter.losses": ["collect_losses"],
    "converter.report": ["Coverage", "Place", "coverage"],
    "converter.roll_test": ["RollTest"],
    "engine.primitives": ["is_traced"],
    "errors": ["PaddingWarning", "PcpError"],
    "factory": ["create_model"],
    "masking.run": ["run_masked"],
    "models.info": ["ModelInfo", "model_info"],
    "models.store": ["load", "save"],
    "plugins.registry": ["register_plugin"],
    "plugins.hookspecs": ["LayerNotes", "hookimpl"],
    "plugins.strategy_parser": ["get_strategy"],
    "utils.schema": ["Settings"],
    "streaming.tiler": ["Tiler", "tiled"],
    "inference.prediction": ["Predictions", "predict"],
    "adaptation.adapt": ["adapt"],
    "analysis.drift": ["Drift", "drift"],
    "adaptation.fitting": ["fit_padding"],
    "analysis.probe": ["probe"],
    "analysis.probe_result": ["Probe"],
    "comparison.compare": ["compare"],
    "comparison.compare_scores": ["compare_scores"],
    "comparison.result": ["Comparison"],
    "comparison.statistics": ["Verdict"],
    "benchmark.costs": ["Cost", "bench"],
    "task": ["Augmentation", "Sample", "Task", "Variant"],
    "inference.evaluation": ["evaluate"],
    "training.run": ["RunResult", "run"],
    "strategy": ["ExtensionStrategy", "PaddingStrategy", "RatioStrategy", "Taps"],
    "strategy.layer": ["ConvolutionCall", "LayerStrategy"],
    "testing.conformance": ["check_strategy"],
    "exporting.export": ["ExportResult", "export"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:
    from pcp_core.adaptation.adapt import adapt as adapt
    from pcp_core.adaptation.fitting import fit_padding as fit_padding
    from pcp_core.analysis.drift import Drift as Drift
    from pcp_core.analysis.drift import drift as drift
    from pcp_core.analysis.probe import probe as probe
    from pcp_core.analysis.probe_result import Probe as Probe
    from pcp_core.benchmark.costs import Cost as Cost
    from pcp_core.benchmark.costs import bench as bench
    from pcp_core.comparison.compare import compare as compare
    from pcp_core.comparison.compare_scores import compare_scores as compare_scores
    from pcp_core.comparison.result import Comparison as Comparison
    from pcp_core.comparison.statistics import Verdict as Verdict
    from pcp_core.converter.conversion import convert as convert
    from pcp_core.converter.conversion import freeze as freeze
    from pcp_core.converter.conversion import restore as restore
    from pcp_core.converter.losses import collect_losses as collect_losses
    from pcp_core.converter.report import Coverage as Coverage
    from pcp_core.converter.report import Place as Place
    from pcp_core.converter.report import coverage as coverage
    from pcp_core.converter.roll_test import RollTest as RollTest
    from pcp_core.engine.primitives import is_traced as is_traced
    from pcp_core.errors import PaddingWarning as PaddingWarning
    from pcp_core.errors import PcpError as PcpError
    from pcp_core.exporting.export import ExportResult as ExportResult
    from pcp_core.exporting.export import export as export
    from pcp_core.factory import create_model as create_model
    from pcp_core.inference.evaluation import evaluate as evaluate
    from pcp_core.inference.prediction import Predictions as Predictions
    from pcp_core.inference.prediction import predict as predict
    from pcp_core.masking.run import run_masked as run_masked
    from pcp_core.models.info import ModelInfo as ModelInfo
    from pcp_core.models.info import model_info as model_info
    from pcp_core.models.store import load as load
    from pcp_core.models.store import save as save
    from pcp_core.plugins.hookspecs import LayerNotes as LayerNotes
    from pcp_core.plugins.hookspecs import hookimpl as hookimpl
    from pcp_core.plugins.registry import register_plugin as register_plugin
    from pcp_core.plugins.strategy_parser import get_strategy as get_strategy
    from pcp_core.strategy import ExtensionStrategy as ExtensionStrategy
    from pcp_core.strategy import PaddingStrategy as PaddingStrategy
    from pcp_core.strategy import RatioStrategy as RatioStrategy
    from pcp_core.strategy import Taps as Taps
    from pcp_core.strategy.layer import ConvolutionCall as ConvolutionCall
    from pcp_core.strategy.layer import LayerStrategy as LayerStrategy
    from pcp_core.streaming.tiler import Tiler as Tiler
    from pcp_core.streaming.tiler import tiled as tiled
    from pcp_core.task import Augmentation as Augmentation
    from pcp_core.task import Sample as Sample
    from pcp_core.task import Task as Task
    from pcp_core.task import Variant as Variant
    from pcp_core.testing.conformance import check_strategy as check_strategy
    from pcp_core.training.run import RunResult as RunResult
    from pcp_core.training.run import run as run
    from pcp_core.utils.schema import Settings as Settings
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("pcp-padding")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__
