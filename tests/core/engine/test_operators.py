"""The kernels of a training step. Meta tensors use the GPU code path and fail on host reads."""

import copy
from collections import Counter

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pcp_core as pcp
from pcp_core.layers.padding import list_converted_layers
from tests.benchmarks.layers import VARIANTS
from tests.benchmarks.models import MODELS
from tests.reference import compute_layer_output

aten = torch.ops.aten


class KernelCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += not func.is_view
        # cuDNN's convolution has no bias: torch adds it, and sums its gradient, in other kernels.
        self.counts["add_"] += func is aten.convolution.default and args[2] is not None
        self.counts["sum"] += func is aten.convolution_backward.default and args[-1][2]
        return func(*args, **(kwargs or {}))


def count_step_kernels(model, x):
    model(x)
    with KernelCounter() as counter:
        model(x).sum().backward()
    return counter.counts


def count_added_kernels(model_name, padding, dtype=torch.float32):
    """Return the kernels that `padding` adds for each layer, at the GPU benchmark's batch size."""
    case = MODELS[model_name]
    with torch.device("meta"):
        model = case.create_model().to(dtype)
        x = torch.empty(case.batch_sizes["cuda"], *case.sample_shape, dtype=dtype)
    converted = VARIANTS[padding](copy.deepcopy(model), "training")
    layer_count = len(list_converted_layers(converted))
    added = count_step_kernels(converted, x) - count_step_kernels(model, x)
    return {name: count / layer_count for name, count in added.items()}


@pytest.mark.parametrize(
    ("model_name", "padding", "dtype", "table_kernels"),
    [
        ("resnet50", "apcp", torch.float32, ["sum", "addmm"]),
        ("unet", "apcp", torch.float32, ["sum", "addmm"]),
        ("srresnet", "apcp", torch.float32, ["sum", "addmm"]),
        ("srresnet", "apcp", torch.bfloat16, ["sum", "addmm", "_to_copy"]),
        ("srresnet", "spcp", torch.float32, ["sign", "sum", "addmm"]),
        ("srresnet", "pcp", torch.float32, []),
    ],
)
def test_ratio_strategy_adds_expected_kernels(model_name, padding, dtype, table_kernels):
    expected = dict.fromkeys([*table_kernels, "mul_", "mul"], 1)
    assert count_added_kernels(model_name, padding, dtype) == expected


@pytest.mark.parametrize("model_name", ["unet", "srresnet"])
def test_circular_adds_at_most_16_kernels(model_name):
    assert 0 < sum(count_added_kernels(model_name, "circular").values()) <= 16


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_border_correction_adds_at_most_16_kernels(memory_format):
    conv = torch.nn.Conv2d(64, 64, 7, padding=3, device="meta")
    x = torch.empty(8, 64, 512, 512, device="meta", memory_format=memory_format).requires_grad_()
    added = count_step_kernels(pcp.convert(copy.deepcopy(conv), "circular"), x.clone())
    added -= count_step_kernels(conv, x.detach().requires_grad_().clone())
    assert added["convolution"] == 2
    assert added.total() <= 16


def test_make_fx_graph_reads_updated_weights():
    conv, x = pcp.convert(torch.nn.Conv2d(2, 3, 3, padding=1), "apcp"), torch.randn(1, 2, 4, 4)
    with torch.no_grad():
        conv(x)
        graph = make_fx(conv)(x)
        conv.weight.normal_()
        assert_close(graph(x), compute_layer_output(conv, x, "apcp").float())
