"""Compiling, checkpointing, data parallelism and folding."""

import copy
import shutil
import sys

import pytest
import timm
import torch
from timm.layers import Conv2dSame, StdConv2dSame
from timm.layers.pool2d_same import MaxPool2dSame
from timm.utils import reparameterize_model
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import fuse_conv_bn_eval
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pcp_core as pcp
from tests.layers import MixedPaddingModel, SameBlock, create_small_net
from tests.reference import EXTENSIONS, RATIOS, assert_same_with_gradients


def create_timm_layers():
    return nn.Sequential(
        Conv2dSame(3, 4, 3, 2),
        StdConv2dSame(4, 3, 3, 2),
        MaxPool2dSame(3, 2),
        nn.MaxPool2d(2, 2, ceil_mode=True),
    )


def check_compiled(model, sizes, **options):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **options)
    for size in sizes:
        x = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
        assert_same_with_gradients(compiled(x), model(x), [x, *model.parameters()])


@pytest.mark.parametrize("name", ["apcp", pytest.param("circular", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build_model", [MixedPaddingModel, SameBlock, create_timm_layers])
def test_every_padding_mechanism_compiles(build_model, name):
    check_compiled(pcp.convert(build_model().double(), name), [(32, 36), (37, 41)], backend="eager")


@pytest.mark.parametrize(
    "name", ["zero", *RATIOS, "apcp:differentiable=true", *EXTENSIONS, "zero/circular"]
)
def test_every_strategy_compiles(name):
    check_compiled(pcp.convert(create_small_net().double(), name), [(8, 9)], backend="aot_eager")


requires_compiler = pytest.mark.skipif(
    not shutil.which("g++"), reason="Inductor needs a C++ compiler"
)


@requires_compiler
def test_inductor_matches_eager():
    model = pcp.convert(create_small_net().double(), "circular")
    check_compiled(pcp.convert(model, "apcp", include="0"), [(8, 9)])


@requires_compiler
@torch.no_grad()
def test_inductor_runs_frozen_channels_last_model_at_any_size():
    torch.compiler.reset()
    model = create_frozen_model().to(memory_format=torch.channels_last)
    model.insert(1, nn.ReLU(inplace=True))
    compiled = torch.compile(model, fullgraph=True)
    for size in [(8, 9), (13, 6)]:
        x = torch.randn(2, 3, *size, dtype=torch.float64).to(memory_format=torch.channels_last)
        assert_close(compiled(x), model(x))


def create_frozen_model(name="apcp"):
    convolutions = [nn.Conv2d(3, 4, 5, padding=2), Conv2dSame(4, 4, 3, 2), nn.Conv2d(4, 3, 3, 1, 1)]
    return pcp.freeze(pcp.convert(nn.Sequential(*convolutions).double(), name))


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [pytest.param(name, False, marks=pytest.mark.slow) for name in ("pcp", "apcp")]
    + [("apcp", True)],
)
def test_frozen_model_compiles_for_inputs_smaller_than_kernel(name, dynamic):
    sizes = [(12, 9), (4, 5), (3, 2), (1, 7)]
    check_compiled(create_frozen_model(name), sizes, backend="aot_eager", dynamic=dynamic)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_frozen_graph_does_not_compute_ratio_table(is_frozen):
    operators = []

    def record_operators(graph, _):
        operators.extend(node.target for node in graph.graph.nodes)
        return graph

    model = create_frozen_model() if is_frozen else pcp.convert(create_frozen_model(), "apcp")
    check_compiled(model, [(12, 9)], backend=record_operators)
    assert ("sum" in operators) != is_frozen


def test_strict_export_of_frozen_layer_supports_size_one():
    conv = pcp.freeze(pcp.convert(nn.Conv1d(2, 3, 3, padding=1), "apcp"))
    shapes = [{2: torch.export.Dim("length", min=1)}]
    program = torch.export.export(conv, (torch.randn(1, 2, 9),), dynamic_shapes=shapes, strict=True)
    x = torch.randn(1, 2, 1)
    assert_close(program.module()(x), conv(x))


def test_vmap_over_weights_compiles():
    torch.compiler.reset()
    conv, x = pcp.convert(nn.Conv2d(3, 4, 3, padding=1), "apcp"), torch.randn(1, 3, 6, 7)
    weights = torch.randn(*conv.weight.shape, 2)

    def run_with_weight(weight):
        return torch.func.functional_call(conv, {"weight": weight}, x)

    ensemble = torch.compile(torch.vmap(run_with_weight, -1), fullgraph=True, backend="aot_eager")
    assert_close(ensemble(weights), torch.stack([run_with_weight(w) for w in weights.unbind(-1)]))


def test_compiled_model_tracks_weight_updates_conversion_and_freezing():
    torch.compiler.reset()
    model, x = create_small_net().eval(), torch.randn(1, 3, 8, 8)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for mutate_model in (
        lambda: None,
        lambda: pcp.convert(compiled, "pcp"),
        lambda: pcp.convert(compiled, "apcp"),
        lambda: pcp.convert(compiled, "apcp:channels=sum"),
        lambda: model[0].weight.data.add_(1),
        lambda: pcp.freeze(model)[0].weight.data.add_(1),
        lambda: pcp.restore(model),
    ):
        mutate_model()
        assert_close(compiled(x), model(x))


@pytest.mark.parametrize("name", ["apcp", "circular"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_preserves_gradients(map_size, name, use_reentrant):
    model = pcp.convert(MixedPaddingModel().double(), name)
    checkpointed, x = copy.deepcopy(model), torch.randn(2, 3, 16, 18).double().requires_grad_()
    model(x).square().sum().backward()
    checkpoint(checkpointed, x, use_reentrant=use_reentrant).square().sum().backward()
    assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in model.parameters()])


def run_ddp_worker(rank, directory, model, x):
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=2
    )
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    model(x[rank, None]).square().mean().backward()
    torch.save([p.grad for p in model.parameters()], directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel_matches_single_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    model = pcp.convert(
        pcp.convert(MixedPaddingModel().double(), "apcp"), "circular", include="rest"
    )
    x = torch.randn(2, 3, 16, 18).double()
    torch.multiprocessing.spawn(run_ddp_worker, (tmp_path, model, x), nprocs=2)
    expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    for rank in (0, 1):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), list(expected))


@pytest.mark.parametrize("name", ["apcp", "circular"])
@pytest.mark.filterwarnings("ignore")
def test_graph_tracers_preserve_padding(name):
    model, x = pcp.convert(create_small_net().eval(), name), torch.randn(1, 3, 9, 8)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    assert_close(torch.jit.trace(model, x)(x), model(x))


@pytest.mark.parametrize("name", [*RATIOS, "reflect", "linear"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_batch_norm_folding_preserves_outputs_or_raises(name, tmp_path):
    model, x = pcp.convert(create_small_net().eval(), name), torch.randn(1, 3, 9, 8)
    model[1].weight.data = torch.tensor([-2.0, 3.0, 0.5, -1.0])
    model[1].running_mean.normal_()
    expected = model[:2](x)
    folded = fuse_conv_bn_eval(model[0], model[1])
    assert_close(pcp.freeze(folded)(x), expected)
    pcp.save(folded, tmp_path / "folded")
    assert_close(pcp.load(tmp_path / "folded", model=nn.Conv2d(3, 4, 3, padding=1))(x), expected)
    assert_close(fuse(model)(x), model(x))
    with pytest.raises(AssertionError, match="did not find fuser method"):
        fuse_modules(model, ["0", "1"])


def test_folding_into_custom_convolution_raises():
    with pytest.raises(pcp.PcpError, match="would change its 'spcp' ratios"):
        fuse_conv_bn_eval(
            pcp.convert(MixedPaddingModel(), "spcp").same.eval(), nn.BatchNorm2d(4).eval()
        )


@pytest.mark.parametrize("name", ["mobileone_s0", "fastvit_t8", "repvit_m0_9", "repghostnet_050"])
def test_reparameterization_raises_until_model_is_restored(name):
    model, x = timm.create_model(name).eval(), torch.randn(1, 3, 64, 64)
    original = model(x)
    with pytest.raises(pcp.PcpError, match=r"Call pcp\.restore"):
        reparameterize_model(pcp.convert(model, "pcp"))
    assert_close(reparameterize_model(pcp.restore(model))(x), original, atol=1e-4, rtol=1e-3)
