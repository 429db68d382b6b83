"""Every weight update invalidates the cached ratios, unless the layer is frozen."""

from random import Random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import pcp_core as pcp
from tests.reference import RATIOS, compute_layer_output


def run_optimizer_step(conv, **options):
    conv.weight.grad = torch.randn_like(conv.weight)
    torch.optim.Adam([conv.weight], lr=0.5, **options).step()


MUTATIONS = {
    "step": run_optimizer_step,
    "fused step": lambda conv: run_optimizer_step(conv, fused=True),
    "load_state_dict": lambda conv: conv.load_state_dict(nn.Conv2d(2, 3, 3).state_dict()),
    "edit through data": lambda conv: conv.weight.data.lerp_(torch.randn_like(conv.weight), 0.5),
    "new data": lambda conv: setattr(conv.weight, "data", -conv.weight.data),
    "new parameter": lambda conv: setattr(conv, "weight", nn.Parameter(-2 * conv.weight)),
    "to": lambda conv: conv.to(torch.float64),
    "stride": lambda conv: setattr(conv, "stride", [2, 1]),
    "pruning": lambda conv: prune.random_unstructured(conv, "weight", 0.5),
    "weight norm": lambda conv: parametrizations.weight_norm(conv),
}


@pytest.mark.parametrize("name", RATIOS)
@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_mutation_invalidates_cached_ratios(name, mutation, mode):
    conv, x = pcp.convert(nn.Conv2d(2, 3, 3, padding=1), name).eval(), torch.randn(1, 2, 5, 4)
    with mode():
        conv(x)
    MUTATIONS[mutation](conv)
    x = x.to(conv.weight.dtype)
    with mode():
        assert_close(conv(x), compute_layer_output(conv, x, name).to(x.dtype))


@pytest.mark.parametrize("name", [*RATIOS, "symmetric"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_backward_succeeds_after_inference_mode(map_size, name, is_frozen):
    conv, x = nn.Conv2d(2, 3, 3, padding=1).double(), torch.randn(1, 2, 11, 13).double()
    with torch.inference_mode():
        pcp.convert(conv, name)
        (pcp.freeze(conv) if is_frozen else conv)(x)
    conv(x).sum().backward()
    (expected,) = torch.autograd.grad(compute_layer_output(conv, x, name).sum(), conv.weight)
    assert_close(conv.weight.grad, expected)


def test_frozen_ratios_persist_until_next_conversion():
    conv = pcp.freeze(pcp.convert(nn.Conv2d(2, 3, 3, padding=1, bias=False), "apcp")).double()
    x = torch.randn(1, 2, 5, 4).double()
    original_output = compute_layer_output(conv, x, "apcp")
    conv.weight.data *= 3
    assert_close(conv(x), 3 * original_output, atol=1e-6, rtol=0)
    assert list(conv.state_dict()) == ["weight"]
    assert_close(pcp.convert(conv, "apcp")(x), compute_layer_output(conv, x, "apcp"))


@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize("restore_first", [True, False])
def test_parametrization_and_conversion_commute(convert_first, restore_first):
    conv, x = nn.Conv2d(2, 3, 3, padding=1).double(), torch.randn(1, 2, 5, 4).double()
    if convert_first:
        pcp.convert(conv, "apcp")
    parametrize.register_parametrization(conv, "weight", nn.Tanhshrink())
    if not convert_first:
        pcp.convert(conv, "apcp")
    assert_close(conv(x), compute_layer_output(conv, x, "apcp"))
    if restore_first:
        pcp.restore(conv)
    parametrize.remove_parametrizations(conv, "weight")
    assert_close(conv(x), compute_layer_output(conv, x, "zero" if restore_first else "apcp"))
    assert type(pcp.restore(conv)) is nn.Conv2d


def test_overriding_ratio_resets_affine_in_sums():
    class Capped(type(pcp.get_strategy("apcp"))):
        def ratio(self, taps):
            return super().ratio(taps).clamp(max=1)

    conv = pcp.convert(nn.Conv1d(1, 1, 3, padding=1, bias=False), Capped())
    conv.weight.data = torch.tensor([[[1.0, 1, -1]]])
    assert conv(torch.tensor([[[3.0, 1]]])).tolist() == [[[2, 2]]]


@pytest.mark.parametrize("name", ["apcp", "circular"])
def test_one_layer_alternates_modes_layouts_and_precisions(map_size, name):
    conv, generator = pcp.convert(nn.Conv2d(2, 3, 3, padding=1), name), Random(0)
    for _ in range(60):
        memory_format = generator.choice([torch.contiguous_format, torch.channels_last])
        x = torch.randn(1, 2, 7, 6).contiguous(memory_format=memory_format).requires_grad_()
        is_inference, has_grad, is_autocast, is_updated = generator.choices([False, True], k=4)
        conv.weight.data *= -1 if is_updated else 1
        with (
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
            torch.autocast("cpu", enabled=is_autocast),
        ):
            y = conv(x)
        expected = compute_layer_output(conv, x, name)
        assert_close(y.double(), expected, atol=0.05 if is_autocast else 1e-5, rtol=0)
        assert is_inference or y.requires_grad == has_grad
