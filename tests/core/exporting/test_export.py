import json
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pcp_core as pcp
from tests.core.converter.test_deployment import create_timm_layers
from tests.layers import Gain, MixedPaddingModel, SameConv, create_small_net
from tests.reference import EXTENSIONS, RATIOS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
parametrize_format = pytest.mark.parametrize("suffix", [".onnx", ".pt2"])


def run_file(path, x):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(x)
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})[0])


def verify_export(model, path, shapes):
    result = pcp.export(model, path, (1, 3, 40, 48))
    assert result.dynamic_size
    assert model.training
    assert b"pcp_core/" not in path.read_bytes()
    if path.suffix == ".onnx":
        (input_info,) = onnxruntime.InferenceSession(path).get_inputs()
        assert input_info.shape == ["batch", 3, "height", "width"]
    for shape in shapes:
        x = torch.randn(shape)
        assert_close(run_file(path, x), model.eval()(x), atol=1e-4, rtol=1e-4)
    return result


@parametrize_format
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("linear", "spcp", "symmetric")))
        for name in [*RATIOS, *EXTENSIONS, "zero/circular", Gain()]
    ],
    ids=str,
)
def test_exported_strategy_matches_eager_at_other_sizes(name, suffix, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 5, 2, 2), nn.Conv2d(4, 2, 3, padding=3, dilation=3))
    shapes = [(1, 3, 33, 27), (5, 3, 2, 7), (1, 3, 1, 1)]
    result = verify_export(pcp.convert(model, name), tmp_path / f"model{suffix}", shapes)
    assert {shape[2] % 2 for shape in result.errors} == {0, 1}
    assert (1, 3, 1, 1) in result.errors


@parametrize_format
@pytest.mark.parametrize("name", ["apcp", "circular"])
@pytest.mark.parametrize("create_model", [MixedPaddingModel, create_timm_layers])
@pytest.mark.slow
def test_export_supports_every_padding_mechanism(create_model, name, suffix, tmp_path):
    verify_export(
        pcp.convert(create_model(), name),
        tmp_path / f"model{suffix}",
        [(1, 3, 33, 27), (2, 3, 34, 64)],
    )


@parametrize_format
@pytest.mark.slow
def test_export_supports_size_dependent_padding(suffix, tmp_path):
    model = pcp.convert(nn.Sequential(SameConv(), nn.MaxPool2d(3, 1, 1)), "circular")
    verify_export(model, tmp_path / f"model{suffix}", [(1, 3, 33, 27), (2, 3, 4, 6)])


def test_exported_program_runs_without_pcp(tmp_path):
    model, x = pcp.convert(create_small_net().eval(), "apcp"), torch.ones(1, 3, 9, 7)
    pcp.export(model, tmp_path / "model.pt2")
    code = """
import sys, torch
sys.modules["pcp_core"] = sys.modules["pcp_plugins"] = None
torch.save(torch.export.load("model.pt2").module()(torch.ones(1, 3, 9, 7)), "y.pt")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "y.pt"), model(x))


class ExportMismatchModel(nn.Module):
    def forward(self, x):
        return x + x.shape[-1] % 2 if not torch.compiler.is_exporting() else x + 0


@parametrize_format
def test_output_mismatch_writes_no_file(suffix, tmp_path):
    with pytest.raises(pcp.PcpError, match=r"Nothing was written.*differs"):
        pcp.export(ExportMismatchModel(), tmp_path / f"model{suffix}", (1, 3, 8, 8))
    assert list(tmp_path.iterdir()) == []


def test_fixed_size_model_exports_with_static_size(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.Flatten(), nn.Linear(72, 2))
    result = pcp.export(pcp.convert(model, "pcp"), tmp_path / "model.onnx", (1, 3, 6, 6))
    assert not result.dynamic_size
    x = torch.randn(7, 3, 6, 6)
    assert_close(run_file(result.path, x), model(x))


def test_export_rejects_invalid_output_paths(tmp_path):
    (tmp_path / "model.onnx").write_text("existing")
    for name, message in [("model.onnx", "exists"), ("model.pt", "must end in")]:
        with pytest.raises(pcp.PcpError, match=message):
            pcp.export(create_small_net(), tmp_path / name)
    assert (tmp_path / "model.onnx").read_text() == "existing"


def test_reported_overlap_tiles_exported_model_exactly(tmp_path):
    model = pcp.create_model("unet", width=2).eval()
    row_tiling, column_tiling = pcp.export(model, tmp_path / "net.pt2", (1, 1, 32, 32)).tiling
    assert row_tiling == column_tiling
    x, split, overlap = (
        torch.rand(1, 1, 16, 160),
        9 * column_tiling["alignment"],
        column_tiling["overlap"],
    )
    left = run_file(tmp_path / "net.pt2", x[..., : split + overlap])[..., :split]
    right = run_file(tmp_path / "net.pt2", x[..., split - overlap :])[..., overlap:]
    assert_close(torch.cat([left, right], 3), model(x))
    with pytest.raises(pcp.PcpError, match="wraps around"):
        pcp.Tiler(pcp.convert(model, "circular")).needs(x)


@pytest.mark.parametrize(
    "branch_condition",
    [lambda h, w: h > w + 8, lambda h, w: h * w > 300**2, lambda h, w: w % 32 == 5],
)
def test_onnx_export_rejects_shape_dependent_branch(tmp_path, branch_condition):
    class ShapeBranchingConv(nn.Conv2d):
        def forward(self, x):
            return super().forward(-x if branch_condition(*x.shape[2:]) else x)

    model = pcp.convert(ShapeBranchingConv(1, 1, 3, padding=1), "reflect")
    with pytest.raises(pcp.PcpError, match="branches on its input's shape"):
        pcp.export(model, tmp_path / "model.onnx", (1, 1, 16, 16))
    assert not list(tmp_path.iterdir())


def test_export_supports_circular_interpolation(tmp_path):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(1, 1, 3), nn.Upsample(None, 2, "bilinear"))
    result = pcp.export(pcp.convert(model, "circular"), tmp_path / "model.onnx", (1, 1, 8, 8))
    assert result.dynamic_size
    assert max(result.errors.values()) < 1e-5


def test_onnx_metadata_describes_the_model(tmp_path):
    preprocessing = {"input_size": [3, 8, 8], "mean": [0.5], "std": [0.25]}
    model = pcp.convert(nn.Conv2d(3, 2, 5, padding=2), "zero/replicate")
    pcp.save(model, tmp_path / "saved", preprocessing=preprocessing, labels=["Föhn", 'a"b'])
    pcp.export(pcp.load(tmp_path / "saved", model=model), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert {key: json.loads(text) for key, text in metadata.items() if key[:4] == "pcp."} == {
        "pcp.version": pcp.__version__,
        "pcp.labels": ["Föhn", 'a"b'],
        "pcp.preprocessing": preprocessing,
        "pcp.task": None,
        "pcp.padding": ["zero/replicate"],
        "pcp.tiling": [{"overlap": 2, "alignment": 1}] * 2,
    }
    assert [output.name for output in session.get_outputs()] == ["output"]


def test_onnx_outputs_have_stable_names(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.output = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            y = x * self.output
            return {"a": y, "b": (x, y)}

    x = torch.ones(1, 3, 4, 4)
    pcp.export(Model(), tmp_path / "model.onnx", x)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    outputs = session.run(["output", "output_1", "output_2"], {"input": x.numpy()})
    assert [output.mean() for output in outputs] == [2, 1, 2]
