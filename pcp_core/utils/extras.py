"""Imports the libraries that only an extra installs."""

import importlib
from typing import Any

from pcp_core.errors import PcpError

_EXTRAS_BY_MODULE = {
    "diffusers": "diffusers",
    "nibabel": "nifti",
    **dict.fromkeys(["onnx", "onnxruntime", "onnxscript"], "onnx"),
    "rasterio": "geo",
    "s3fs": "s3",
    "segmentation_models_pytorch": "smp",
    "spandrel": "spandrel",
    "tensorboard": "tensorboard",
    "transformers": "transformers",
    "zarr": "zarr",
}


def import_extra(module_name: str, purpose: str) -> Any:
    """Return the module, or raise an error that says which extra `purpose` needs."""
    package = module_name.partition(".")[0]
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if (error.name or package).partition(".")[0] != package:
            raise
        command = f"pip install 'pcp-padding[{_EXTRAS_BY_MODULE[package]}]'"
        raise PcpError(f"{purpose} needs {package}. Install it with: {command}") from error
