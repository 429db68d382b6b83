"""Compares converted layers with the reference implementation."""

import copy
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.engine import traced_rescaling
from tests import reference
from tests.layers import Fade, Gain
from tests.reference import EXTENSIONS, RATIOS, assert_same_with_gradients, compute_layer_output

RATIO_VARIANTS = [(name, {}) for name in RATIOS] + [
    ("spcp", {"channels": "sum"}),
    ("apcp", {"channels": "sum"}),
    ("apcp", {"differentiable": True}),
]
MEMORY_FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@st.composite
def draw_case(draw, max_sizes=(14, 9, 4)):
    """Return a convolution model, optionally with an asymmetric pad, its widths and an input."""
    torch.manual_seed(draw(st.integers(0, 99)))
    dims, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def draw_per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dims))

    padding_kind = draw(st.sampled_from(["symmetric", "symmetric", "same", "asymmetric"]))
    conv = getattr(nn, f"Conv{dims}d")(
        groups * draw(st.integers(1, 2)),
        groups * draw(st.integers(1, 2)),
        draw_per_axis(1, 6 - dims),
        stride=1 if padding_kind == "same" else draw_per_axis(1, 3),
        padding={"symmetric": draw_per_axis(0, 6 - dims), "same": "same", "asymmetric": 0}[
            padding_kind
        ],
        dilation=draw_per_axis(1, 4 - dims // 2),
        groups=groups,
        bias=draw(st.booleans()),
        dtype=torch.float64,
    )
    model, widths = nn.Sequential(conv), reference.get_widths(conv)
    if padding_kind == "asymmetric":
        widths = list(zip(draw_per_axis(0, 3), draw_per_axis(0, 3), strict=True))
        model.insert(0, getattr(nn, f"ZeroPad{dims}d")(sum(reversed(widths), ())))
    spans = [d * (k - 1) for d, k in zip(conv.dilation, conv.kernel_size, strict=True)]
    sizes = draw_per_axis(1, max_sizes[dims - 1])
    size = [max(n, span + 1 - sum(w)) for n, span, w in zip(sizes, spans, widths, strict=True)]
    x = torch.randn(draw(st.integers(1, 2)), conv.in_channels, *size, dtype=torch.float64)
    if dims > 1 and draw(st.booleans()):
        x = x.contiguous(memory_format=MEMORY_FORMATS[dims])
    return model, widths, x.requires_grad_()


def check_against_reference(case, name, options):
    model, widths, x = case
    if not any(map(any, widths)):
        return
    # Naming the layer converts an axis that is detected as causal too.
    pcp.convert(model, name, example=x, include=str(len(model) - 1), **options)
    expected = compute_layer_output(model[-1], x, name, widths, **options)
    with torch.no_grad():
        assert_close(model(x), expected)
        assert_close(model(x[0]), expected[0])
        assert_close(pcp.freeze(copy.deepcopy(model))(x), expected)
        assert_close(torch.vmap(model)(x[None])[0], expected)  # the symbolic form
    assert_same_with_gradients(model(x), expected, [x, *model.parameters()])


@given(draw_case(), st.sampled_from(RATIO_VARIANTS))
def test_ratio_strategies_match_reference(map_size, case, variant):
    check_against_reference(case, *variant)


@given(draw_case(), st.sampled_from(RATIO_VARIANTS), st.booleans())
def test_compiled_form_matches_reference(case, variant, is_frozen):
    (model, widths, x), (name, options) = case, variant
    assume(any(map(any, widths)))
    pcp.convert(model, name, example=x, **options)
    expected = compute_layer_output(model[-1], x, name, widths, **options)
    with (
        mock.patch.object(traced_rescaling, "_is_compiled", return_value=True),
        mock.patch("pcp_core.layers.padding.is_traced", return_value=True),
    ):
        actual = (pcp.freeze(model) if is_frozen else model)(x)
    assert_same_with_gradients(actual, expected, [x] if is_frozen else [x, *model.parameters()])


@given(draw_case(max_sizes=(30, 24, 12)), st.sampled_from(["zero", *EXTENSIONS]))
def test_extension_strategies_match_explicit_pad(map_size, case, name):
    check_against_reference(case, name, {})


@given(draw_case(max_sizes=(30, 24, 12)), st.data())
def test_per_axis_strategies_match_reference(map_size, case, data):
    names = [data.draw(st.sampled_from(["zero", *EXTENSIONS])) for _ in case[1]]
    check_against_reference(case, names, {})


@pytest.mark.parametrize(
    ("name", "expected"), [("zero", 7), ("pcp", 15.75), ("spcp", 5.25), ("apcp", 3.5)]
)
def test_output_matches_paper_example(name, expected):
    conv = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    conv.weight.data = torch.tensor([[[[1.0, -2, -1], [2, 1, 1], [-2, 1, -1]]]])
    x = torch.tensor([[[[5.0, 2], [1, 1]]]])
    assert pcp.convert(conv, name)(x)[0, 0, 0, 0].item() == expected


@pytest.mark.parametrize(("name", "mode"), reference.NUMPY_MODES.items())
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (12, 5)])
def test_identity_filter_output_matches_numpy_pad(name, mode, size):
    conv = nn.Conv2d(1, 1, 1, padding=(7, 9), bias=False)
    nn.init.ones_(conv.weight)
    x = torch.randn(1, *size)
    expected = np.pad(x.numpy(), [(0, 0), (7, 7), (9, 9)], mode)
    assert np.array_equal(pcp.convert(conv, name)(x).detach().numpy(), expected)


@pytest.mark.parametrize("name", RATIOS)
def test_fully_padded_window_returns_bias(map_size, name):
    conv = pcp.convert(nn.Conv2d(2, 3, 3, padding=4), name)
    assert conv(torch.randn(1, 2, 4, 4))[0, :, 0, 0].equal(conv.bias)


@pytest.mark.parametrize("name", RATIOS)
def test_large_kernel_matches_reference(name):
    conv = pcp.convert(nn.Conv2d(2, 2, 13, padding=6, groups=2).double(), name)
    x = torch.randn(1, 2, 15, 5).double()
    assert_close(conv(x), compute_layer_output(conv, x, name))
    assert_close(torch.vmap(conv)(x[None])[0], conv(x))


@pytest.mark.parametrize("name", [*RATIOS, *EXTENSIONS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_reduced_precision_matches_reference(map_size, name, dtype, autocast):
    conv = pcp.convert(nn.Conv2d(64, 8, 3, padding=1).to(dtype), name)
    x = torch.randn(2, 64, 9, 8).to(dtype)
    if autocast:
        conv, x = conv.float(), x.float()
    with torch.autocast("cpu", dtype, enabled=autocast and dtype != torch.float32):
        y = conv(x.requires_grad_())
        with torch.no_grad():
            inference_output = conv(x)
    expected = compute_layer_output(conv, x, name)
    tolerance = 8 * torch.finfo(dtype).eps * expected.abs().max().item()
    for output in (y, inference_output):
        assert output.dtype == dtype
        assert_close(output.double(), expected, atol=tolerance, rtol=0)
    (gradient,), (expected_gradient,) = (torch.autograd.grad(out.sum(), x) for out in (y, expected))
    assert_close(gradient, expected_gradient, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [*RATIOS, *EXTENSIONS, "odd_reflect"])
def test_output_has_the_unconverted_memory_format(map_size, name):
    formats = (torch.channels_last, torch.contiguous_format)
    for batch_size, channels, width, memory_format in product((1, 2), (1, 4), (1, 2), formats):
        conv = nn.Conv2d(channels, 4, 2 * width + 1, padding=width)
        x = torch.randn(batch_size, channels, 9, 9).contiguous(memory_format=memory_format)
        expected = conv(x).stride()
        assert pcp.convert(conv, name)(x).stride() == expected


@pytest.mark.parametrize(
    "padding", ["pcp", "spcp", "apcp:differentiable=true", *EXTENSIONS, Gain(), Fade()], ids=str
)
def test_first_and_second_derivatives_pass_gradcheck(map_size, padding):
    conv = pcp.convert(nn.Conv2d(2, 2, 3, padding=1).double(), padding)
    names, values = zip(*conv.named_parameters(), strict=True)

    def call_conv(x, *values):
        return torch.func.functional_call(conv, dict(zip(names, values, strict=True)), x)

    inputs = (torch.randn(1, 2, 6, 7).double().requires_grad_(), *values)
    assert torch.autograd.gradcheck(call_conv, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call_conv, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["apcp", "reflect"])
def test_backward_does_not_mutate_residual_gradient(map_size, name):
    conv = pcp.convert(nn.Conv2d(2, 2, 3, padding=1).double(), name)
    x = torch.randn(1, 2, 8, 8).double().requires_grad_()
    expected = (compute_layer_output(conv, x, name) + x).relu()
    assert_same_with_gradients((conv(x) + x).relu_(), expected, [x, *conv.parameters()])


@pytest.mark.parametrize(
    "create_alias", [lambda g: g, lambda g: g.detach(), lambda g: g[0], lambda g: g.numpy()]
)
def test_backward_does_not_mutate_aliased_gradient(map_size, create_alias):
    conv, aliases = pcp.convert(nn.Conv2d(2, 2, 3, padding=1), "pcp"), []
    y = conv(torch.randn(1, 2, 8, 8))
    y.register_hook(lambda gradient: aliases.append(create_alias(gradient)))
    (2 * y).sum().backward()
    assert (aliases[0] == 2).all()


def test_backward_does_not_mutate_passed_or_returned_gradient(map_size):
    conv = pcp.convert(nn.Conv2d(2, 2, 3, padding=1), "pcp")
    y, grad_output = conv(torch.randn(1, 2, 8, 8)), torch.ones(1, 2, 8, 8)
    y.backward(grad_output, retain_graph=True)
    returned_gradient, _ = torch.autograd.grad((1 * y).sum(), [y, conv.weight])
    assert (grad_output == 1).all()
    assert (returned_gradient == 1).all()


@pytest.mark.parametrize("name", ["apcp", "circular"])
def test_plan_cache_is_bounded_and_correct_across_sizes(name):
    conv = pcp.freeze(pcp.convert(nn.Conv1d(1, 2, 3, 2, 1).double(), name))
    for size in [*range(1, 30), 2, 1]:
        x = torch.randn(1, 1, size).double()
        assert_close(conv(x), compute_layer_output(conv, x, name))
    assert len(conv.pcp_padding.plans.entries) <= 8


@pytest.mark.parametrize("name", [*RATIOS, *EXTENSIONS])
def test_layer_accepts_empty_batch_and_meta_tensors(map_size, name):
    conv = pcp.convert(nn.Conv2d(2, 3, 3, padding=1), name)
    assert conv(torch.zeros(0, 2, 8, 8)).shape == (0, 3, 8, 8)
    # Meta tensors hold no values, so any read by the host would fail.
    conv.to("meta")(torch.zeros(1, 2, 8, 8, device="meta")).sum().backward()
    assert conv.weight.grad.is_meta


def test_linear_pads_constant_channel_with_its_value():
    conv = pcp.convert(nn.Conv2d(1, 1, 3, padding=1), "linear")
    x = torch.full((1, 1, 4, 4), 2.0, requires_grad=True)
    y = conv(x)
    assert_close(y, y[..., 1:2, 1:2].expand_as(y))
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()
