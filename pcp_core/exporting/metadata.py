"""The metadata of an ONNX file: what a program needs to run the model without pcp."""

import json
from importlib.metadata import version

from torch import nn

from pcp_core.models.info import list_strategy_names
from pcp_core.models.redaction import strip_local_paths
from pcp_core.models.timm_models import resolve_model_info


def build_metadata(model: nn.Module, tiling: list[dict[str, int]] | None) -> dict[str, str]:
    """Return JSON texts by key. Every key is present, with `null` for what is unknown."""
    info = resolve_model_info(model)
    content = {
        "version": version("pcp-padding"),
        "labels": info.labels,
        "preprocessing": info.preprocessing,
        "task": strip_local_paths(info.task),
        "padding": list_strategy_names(model),
        "tiling": tiling,
    }
    return {f"pcp.{key}": json.dumps(value) for key, value in content.items()}
