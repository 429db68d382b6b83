import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pcp_core as pcp
from tests.layers import Gain, Ones
from tests.strategies import Functional, ModeRatio, ModeValue, NoisyRatio, Tracking


def create_model():
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 2, 3, padding=1))


def create_trained_model():
    model = pcp.convert(create_model(), Tracking())
    model(torch.rand(2, 2, 6, 6))
    return model.eval()


def test_state_has_its_declared_kind_and_follows_the_layer():
    conv = pcp.convert(nn.Conv2d(2, 3, 3, padding=1).double().eval(), Tracking())
    assert [name for name, _ in conv.named_parameters()][2:] == [
        "pcp_learned_mixer.0.weight",
        "pcp_learned_mixer.0.bias",
    ]
    assert [buffer.dtype for buffer in conv.buffers()] == [torch.float64, torch.int64]
    assert conv.pcp_learned_mixer[0].weight.dtype == torch.float64
    assert not conv.pcp_learned_mixer.training
    conv.to("meta", torch.float16)
    assert conv(torch.empty(1, 2, 4, 4, device="meta", dtype=torch.float16)).shape == (1, 3, 4, 4)
    assert conv.pcp_learned_call_count.dtype == torch.int64
    assert list(pcp.restore(conv).state_dict()) == ["weight", "bias"]
    assert not list(conv.children())


def test_converting_again_keeps_state_and_ignores_its_convolutions():
    model = create_trained_model()
    state = copy.deepcopy(model.state_dict())
    assert_close(pcp.convert(model, Tracking()).state_dict(), state)
    assert [place.layer for place in pcp.coverage(model).places] == ["0", "2"]
    assert type(model[0].pcp_learned_mixer[0]) is nn.Conv1d
    assert not any("pcp" in key for key in pcp.convert(model, "apcp").state_dict())


def test_state_survives_copies_and_files(tmp_path, register_strategies):
    pcp.register_plugin(Tracking)
    model, x = create_trained_model(), torch.rand(1, 2, 5, 5)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    copies = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        pcp.load(pcp.save(model, tmp_path / "saved"), model=create_model()),
        pcp.load(tmp_path / "state.pt", model=create_model()),
    ]
    for other in copies:
        assert_close(other.state_dict(), model.state_dict())
        assert other(x).equal(model(x))
        other.train()(x)
        assert (other[0].pcp_learned_call_count, model[0].pcp_learned_call_count) == (2, 1)


@pytest.mark.parametrize(
    ("create_state", "message"),
    [
        (lambda conv: [torch.ones(1)], "returned list; expected a dict"),
        (lambda conv: {"scale": 1.0}, "'scale' with a float; expected a Tensor"),
        (lambda conv: {"a.b": torch.ones(1)}, "without '.'"),
        (lambda conv: {"layer": nn.LazyLinear(1)}, "lazy module"),
        (lambda conv: {"layer": nn.Sequential(conv)}, "the layer itself"),
    ],
)
def test_invalid_state_is_rejected(create_state, message):
    class Invalid(Ones):
        def create_parameters(self, conv):
            return create_state(conv)

    with pytest.raises(pcp.PcpError, match=message):
        pcp.convert(create_model(), Invalid())


@pytest.mark.parametrize("padding", [ModeValue(), [ModeValue(), ModeValue()]], ids=str)
def test_extension_reads_the_layers_mode(padding):
    conv, pool, x = nn.Conv2d(2, 3, 3, padding=1), nn.AvgPool2d(3, 1, 1), torch.rand(1, 2, 5, 5)
    pcp.convert(nn.Sequential(pool, conv), padding)
    for training, value in [(True, 1), (False, 2), (True, 1)]:
        padded = F.pad(x, (1, 1, 1, 1), value=value)
        assert_close(conv.train(training)(x), F.conv2d(padded, conv.weight, conv.bias))
        assert_close(pool.train(training)(x), F.avg_pool2d(padded, 3, 1))


@torch.no_grad()
def test_ratio_caches_respect_mode_and_randomness():
    conv, x = nn.Conv1d(1, 1, 3, padding=1, bias=False), torch.rand(1, 1, 4)
    expected = conv(x)
    pcp.freeze(pcp.convert(conv, ModeRatio()))
    assert_close(conv.eval()(x), expected * torch.tensor([2, 1, 1, 2]))
    assert_close(conv.train()(x), expected)
    assert conv.pcp_frozen_table is None
    pcp.freeze(pcp.convert(conv.eval(), NoisyRatio()))
    assert not conv(x).equal(conv(x))


@pytest.mark.parametrize("use_checkpoint", [False, True])
def test_losses_are_collected_once_for_each_call_in_training(use_checkpoint):
    model, x = pcp.convert(create_model(), Tracking()), torch.rand(2, 2, 6, 6)
    model(x)
    with pcp.collect_losses(model) as losses:
        y = checkpoint(model, x, use_reentrant=False) if use_checkpoint else model(x)
        copy.deepcopy(model)(x)
    bias = model[0].pcp_learned_mixer[0].bias
    (0 * y.sum() + losses[0]).backward()
    assert_close(bias.grad, 2 * (bias - x.mean()))
    assert len(losses) == 2
    with pcp.collect_losses(model.eval()) as losses:
        model(x)
    assert losses == []


def test_masked_values_do_not_reach_a_loss():
    class Regularized(Gain):
        def create_parameters(self, conv):
            return {"scale": nn.PReLU()}

        def compute_auxiliary_loss(self, x, scale):
            return scale(-x).sum()

        def ratio(self, taps, scale):
            return scale(-taps.real)

    conv, x = pcp.convert(nn.Conv1d(1, 1, 3, padding=1), Regularized()), torch.ones(1, 1, 40)
    x[..., 2] = torch.nan
    with pcp.collect_losses(conv) as losses:
        y = pcp.run_masked(conv, x, x.isfinite())
    assert losses == [-39 / 4]
    with torch.no_grad():
        assert_close(pcp.run_masked(conv, x, x.isfinite()), y)


class Parent(nn.Module):
    """Its explicit pad and functional convolution make it intercept its submodules' calls."""

    def __init__(self):
        super().__init__()
        self.conv, self.weight = nn.Conv2d(2, 2, 3), nn.Parameter(torch.randn(2, 2, 3, 3))

    def forward(self, x):
        return F.conv2d(self.conv(F.pad(x, (1, 1, 1, 1))), self.weight, padding=1)


@pytest.mark.parametrize(
    "runner", ["eager", "export", pytest.param("compile", marks=pytest.mark.slow)]
)
def test_a_strategys_own_calls_are_not_converted(runner):
    model, x = Parent(), torch.rand(1, 2, 6, 6)
    expected = 2 * F.conv2d(2 * model.conv(F.pad(x, (1, 1, 1, 1))), model.weight, padding=1)
    pcp.convert(model, Functional(), example=x)
    if runner == "export":
        model = torch.export.export(model, (x,)).module()
    elif runner == "compile":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(model(x), expected)


@pytest.mark.slow
def test_compiled_model_collects_losses_and_updates_buffers():
    model, x = create_trained_model().train(), torch.rand(2, 2, 6, 6)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        with pcp.collect_losses(compiled) as losses:
            compiled(x)
        assert len(losses) == 2
        assert_close(losses[0], (model[0].pcp_learned_mixer[0].bias - x.mean()).square().sum())
    assert model[0].pcp_learned_call_count == 3


def test_wrong_results_name_the_method():
    class Unpadded(pcp.LayerStrategy):
        def convolve(self, x, call):
            return call(x, widths=((0, 0), (0, 0)))

    class Unreduced(Ones):
        def compute_auxiliary_loss(self, x):
            return x

    x = torch.rand(1, 2, 5, 5)
    with pytest.raises(pcp.PcpError, match=r"convolve of 'Unpadded' returned \[1, 3, 3, 3\]; exp"):
        pcp.convert(create_model(), Unpadded())(x)
    with pytest.raises(pcp.PcpError, match=r"compute_auxiliary_loss of .* of shape \[\]"):
        pcp.convert(create_model(), Unreduced())(x)


def test_layer_strategy_refuses_folding_and_causal_layers():
    conv = pcp.convert(nn.Conv2d(2, 3, 3, padding=1), Functional()).eval()
    norm = nn.BatchNorm2d(3).eval()
    nn.init.normal_(norm.weight)
    with pytest.raises(pcp.PcpError, match="cannot be folded"):
        fuse_conv_bn_eval(conv, norm)
    causal = nn.Sequential(nn.ZeroPad2d((0, 0, 2, 0)), nn.Conv2d(2, 2, (3, 1)))
    with pytest.warns(pcp.PaddingWarning) as caught:
        pcp.convert(causal, Functional())
    assert "causal" in str(caught[0].message)


def test_spatial_dims_are_enforced():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Flatten(2), nn.Conv1d(2, 2, 3, 1, 1))
    with pytest.warns(pcp.PaddingWarning, match=r"'2' keeps its padding: it is 1-D.*=\(2,\)"):
        pcp.convert(model, Functional())
    assert [place.layer for place in pcp.coverage(model).converted] == ["0"]
    with pytest.raises(pcp.PcpError, match="no selected layer, such as '2': it is 1-D"):
        pcp.convert(model, Functional(), include="2")
    with pytest.raises(pcp.PcpError, match="spatial_dims is 2; expected a tuple"):
        type("Invalid", (Ones,), {"spatial_dims": 2})
