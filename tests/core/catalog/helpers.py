import os
from pathlib import Path

import torch

import pcp_core as pcp
from tests.commands import run_cli, run_cli_json

INPUT = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
NET_SOURCE = """
from torch import nn
from catalog_blocks import create_activation

def build():
    return nn.Sequential(
        nn.Conv2d(3, 12, 3, padding=1), create_activation(), nn.PixelShuffle(2)
    )
"""
BLOCKS_SOURCE = "from torch import nn\ndef create_activation(): return nn.{}()\n"


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def add_model(name="net", *options, padding="spcp"):
    """Register a model with new random weights, and return its output."""
    model = pcp.create_model("srresnet", padding, channels=2, blocks=1, outer_kernel=3).eval()
    run_cli_json("models", "add", pcp.save(model, "saved", overwrite=True), name, *options)
    return compute_output("saved")


def compute_output(name, **options):
    with torch.no_grad():
        return pcp.create_model(name, **options)(INPUT)


def get_error(*arguments):
    """Return the message of a `pcp models` command that must fail."""
    result = run_cli("models", *arguments)
    assert result.exit_code == 1, result.output
    assert "--debug" not in result.stderr
    return result.output


def list_names(*arguments):
    rows = run_cli_json("models", "list", *arguments)
    return [row["name"] for row in rows if row["origin"] in ("yours", "pushed")]


def read_tree(directory=None):
    paths = Path(directory or os.environ["PCP_HOME"]).rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file()}
