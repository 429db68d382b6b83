"""`fill`, `odd_reflect`, `geocyclic`, `cubemap` and per-side strategies, against references."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.engine.extension_plan import BorderCorrection
from tests import reference

SPHERES = ["geocyclic", "geocyclic:poles=true", "cubemap"]
PER_AXIS = ["fill:value=-1.5", "fill:value=2e-3", "odd_reflect", "zero", "circular", "reflect"]
PER_AXIS += ["replicate+zero", "zero+odd_reflect", "fill:value=3+symmetric", "circular+reflect"]


def draw_case(data, max_size=6, spheres=SPHERES):
    """Return a strategy, as a name or one per axis, and an input that it accepts."""
    lengths = st.integers(1, max_size)
    if (name := data.draw(st.sampled_from([None, None, None, *spheres]))) is None:
        size = data.draw(st.lists(lengths, min_size=1, max_size=3))
        names = [data.draw(st.sampled_from(PER_AXIS)) for _ in size]
        name, batch_size = names[0] if data.draw(st.booleans()) else names, 2
    elif name == "cubemap":
        size, batch_size = [data.draw(lengths)] * 2, data.draw(st.sampled_from([6, 12]))
    else:
        depth, height = data.draw(st.sampled_from([[], [], [3]])), data.draw(lengths)
        size, batch_size = [*depth, height + ("poles" in name), 2 * data.draw(lengths)], 2
    x = torch.randn(batch_size, *size, 2, dtype=torch.float64).movedim(-1, 1)
    return name, (x.contiguous() if data.draw(st.booleans()) else x).requires_grad_()


@given(st.data())
def test_convolution_matches_reference(map_size, data):
    name, x = draw_case(data, max_size=data.draw(st.sampled_from([3, 9])))
    dims, stride = x.dim() - 2, data.draw(st.integers(1, 2))
    kernel = [data.draw(st.integers(1, 4)) for _ in range(dims)]
    padding = [data.draw(st.sampled_from([k // 2, k // 2, 7 - dims])) for k in kernel]
    conv_class = getattr(nn, f"Conv{dims}d")
    conv = conv_class(2, 4, kernel, stride, padding, groups=data.draw(st.integers(1, 2))).double()
    expected = reference.compute_layer_output(conv, x, name)
    if any(padding):
        pcp.convert(conv, name)
    reference.assert_same_with_gradients(conv(x), expected, [x, conv.weight])
    assert_close(torch.vmap(conv)(x[None])[0], expected)  # the form for compilers and exporters


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fill:value=-0.25", {"mode": "constant", "constant_values": -0.25}),
        ("fill:value=1e+2+fill:value=-3", {"mode": "constant", "constant_values": (100, -3)}),
        ("odd_reflect", {"mode": "reflect", "reflect_type": "odd"}),
    ],
)
def test_pads_equal_numpy(name, options, size):
    conv = nn.Conv2d(1, 1, 1, padding=(11, 2), bias=False).double()
    nn.init.ones_(conv.weight)
    x = torch.randn(1, 1, size, 3, dtype=torch.float64)
    expected = np.pad(x[0, 0].numpy(), [(11, 11), (2, 2)], **options)
    assert_close(pcp.convert(conv, name)(x)[0, 0], torch.from_numpy(expected))


@pytest.mark.parametrize("name", [*SPHERES, "zero/fill:value=2", "odd_reflect", "replicate+zero"])
def test_large_input_gets_border_correction(name):
    conv = pcp.convert(nn.Conv2d(36, 36, 3, padding=1, groups=36), name)
    x = torch.randn(6, 36, 100, 100)
    assert_close(conv(x), torch.vmap(conv)(x[None])[0])
    assert type(conv.pcp_padding.plans.last_entry[1]) is BorderCorrection


@pytest.mark.parametrize("map_size", ["large"], indirect=True)
def test_correction_by_index_has_second_derivatives(map_size):
    conv = pcp.convert(nn.Conv2d(1, 1, 3, padding=1).double(), "cubemap")
    x = torch.randn(6, 1, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: conv(x).square(), x, fast_mode=True)


@pytest.mark.parametrize("name", [*SPHERES, "zero+reflect/circular"])
def test_infinite_value_reaches_only_its_copies(name):
    conv = pcp.convert(nn.Conv2d(2, 2, 3, padding=1), name)
    x = torch.randn(6, 2, 4, 4)
    x[0, :, 0, 0] = torch.inf  # a zero side must not read the first element
    assert_close(conv(x), torch.vmap(conv)(x[None])[0], equal_nan=True)


def test_odd_reflect_does_not_read_the_far_edge():
    x = torch.tensor([[[1.0, 3, 4, 5, torch.nan]]])
    assert pcp.convert(nn.AvgPool1d(3, 1, 1), "odd_reflect")(x)[0, 0, 0] == 1


def test_cube_pads_are_the_nearest_pixels_in_space():
    size = 4
    pixels = np.ndindex(6, size, size)
    points = torch.tensor([reference.locate_cube_pixel(*pixel, size) for pixel in pixels])
    conv = nn.Conv2d(3, 3, 1, padding=1, bias=False)
    nn.init.dirac_(conv.weight)
    padded = pcp.convert(conv, "cubemap")(points.view(6, size, size, 3).movedim(-1, 1).float())
    # Pixel centers are 2 apart within a face, and √2 across an edge.
    for lines in (padded[:, :, 1:-1], padded[:, :, :, 1:-1].mT):
        assert (lines.diff().square().sum(1) == torch.tensor([2, 4, 4, 4, 2])).all()


@given(st.sampled_from(["max", "avg"]), st.integers(2, 5), st.integers(1, 3), st.data())
def test_pool_matches_reference(kind, kernel, stride, data):
    name, x = draw_case(data)
    dims, width = x.dim() - 2, data.draw(st.integers(1, kernel // 2))
    names = [name] * dims if isinstance(name, str) else name
    if min(x.shape[2:]) < kernel - 2 * width * (dims < 3) or set(names) == {"zero"}:
        return
    options = {"count_include_pad": False} if kind == "avg" else {}
    ceil_mode = data.draw(st.booleans())
    pool_class = getattr(nn, f"{kind.title()}Pool{dims}d")
    pool = pool_class(kernel, stride, width, ceil_mode=ceil_mode, **options)
    # A zero side retains the pool's own padding, which it ignores.
    widths = [(width, width + stride)] * dims
    sides = [[side == "zero" for side in axis.split("+")] for axis in names]
    weight_names = ["+".join("zero" if s else "fill:value=1" for s in axis) for axis in sides]
    if dims == 3 and name in SPHERES:
        weight_names[0] = "zero"
    weights = reference.pad_reference(torch.ones_like(x), weight_names, widths)
    for dim, axis in enumerate(weight_names, 2):  # also in the corners
        weights.narrow(dim, 0, width).mul_(not axis.startswith("zero"))
        weights.narrow(dim, -width - stride, width + stride).mul_(not axis.endswith("zero"))
    padded, run_pool = reference.pad_reference(x, name, widths), getattr(F, f"{kind}_pool{dims}d")
    window = (..., *map(slice, pool(x).shape[2:]))
    if kind == "max":
        expected = run_pool(padded.where(weights > 0, -torch.inf), kernel, stride)[window]
    else:
        sums, counts = (run_pool(y, kernel, stride)[window] for y in (padded * weights, weights))
        expected = sums / counts
    reference.assert_same_with_gradients(pcp.convert(pool, name)(x), expected, [x])


class SamePool(nn.Module):
    def forward(self, x):
        return F.max_pool1d(F.pad(x, (1, 2), value=-2.0), 4, 2)


@pytest.mark.parametrize(
    ("name", "left", "right"), [("reflect+zero", 1, None), ("zero+circular", None, [0, 1])]
)
def test_zero_side_retains_explicit_pad_of_pool(name, left, right):
    x = -4 * torch.rand(3, 2, 7)
    padded = F.pad(x, (1, 2), value=-2.0)
    if left:
        padded[..., 0] = x[..., left]
    else:
        padded[..., -2:] = x[..., right]
    assert pcp.convert(SamePool(), name, example=x)(x).equal(F.max_pool1d(padded, 4, 2))


class Upsample(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def forward(self, x):
        return F.interpolate(x, scale_factor=2, mode=self.mode)


@pytest.mark.parametrize("name", SPHERES)
@pytest.mark.parametrize("mode", ["transposed", "bilinear", "bicubic"])
@settings(max_examples=3)
@given(size=st.sampled_from([2, 4, 6]))
def test_upsampling_reads_across_seams(name, mode, size):
    layer = nn.ConvTranspose2d(2, 2, 4, 2, 1).double() if mode == "transposed" else Upsample(mode)
    x = torch.randn(6, 2, size, size, dtype=torch.float64, requires_grad=True)
    expected = layer(reference.pad_reference(x, name, [(3, 3)] * 2))[..., 6:-6, 6:-6]
    reference.assert_same_with_gradients(pcp.convert(layer, name, example=x)(x), expected, [x])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("geocyclic", (1, 1, 4, 7), "'geocyclic' shifts rows .* odd width 7"),
        ("cubemap", (4, 1, 4, 4), "batch size 4; expected a multiple of 6"),
        ("cubemap", (1, 4, 4), "batch size 1; expected a multiple of 6"),
        ("cubemap", (6, 1, 4, 5), "square faces, but a feature map is 4×5"),
    ],
)
def test_invalid_input_is_rejected(map_size, name, shape, message):
    for layer in (nn.Conv2d(1, 1, 3, padding=1), nn.MaxPool2d(3, 1, 1)):
        with pytest.raises(pcp.PcpError, match=message):
            pcp.convert(layer, name)(torch.zeros(shape))


@pytest.mark.parametrize("name", ["geocyclic", "cubemap"])
def test_causal_axis_stays_causal(name):
    model = nn.Sequential(nn.ZeroPad2d((1, 1, 2, 0)), nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3, 1, 1))
    if name == "cubemap":
        with pytest.warns(pcp.PaddingWarning, match="causal"):
            pcp.convert(model, name)
    else:
        pcp.convert(model, name)
    x = torch.randn(6, 1, 4, 4, requires_grad=True)
    model[:2](x)[:, :, 0].sum().backward()
    assert not x.grad[:, :, 1:].any()
