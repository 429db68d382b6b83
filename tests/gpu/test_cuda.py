"""The engine on a GPU."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pcp_core as pcp
from tests.reference import EXTENSIONS, RATIOS, compute_layer_output

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("name", [*RATIOS, *EXTENSIONS]),
]

# cuBLAS reads this once, and is not deterministic without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def create_layer_and_input(name):
    torch.manual_seed(0)
    conv = pcp.convert(nn.Conv2d(4, 4, 3, padding=1).cuda(), name)
    return conv, torch.randn(2, 4, 9, 8, device="cuda", requires_grad=True)


def run_step(conv, x):
    y = conv(x)
    return y.detach(), *torch.autograd.grad(y.square().sum(), [x, *conv.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_output_matches_reference(map_size, name, dtype):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(16, 8, 3, padding=1).to(dtype), torch.randn(2, 16, 9, 8).to(dtype)
    expected = compute_layer_output(conv, x, name).detach()
    y = pcp.convert(conv, name).cuda()(x.cuda())
    # cuDNN convolves float32 with the 10-bit mantissa of TF32.
    tolerance = 8 * max(torch.finfo(dtype).eps, 2**-10) * expected.abs().max().item()
    assert_close(y.cpu().double(), expected, atol=tolerance, rtol=0)


def test_step_does_not_synchronize(map_size, name):
    conv, x = create_layer_and_input(name)
    expected = run_step(conv, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_step(conv, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_deterministic_mode_is_bitwise_reproducible(map_size, name):
    conv, x = create_layer_and_input(name)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(run_step(conv, x), run_step(conv, x), atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_cuda_graph_replay_reads_updated_input_and_weights(map_size, name):
    conv, x = create_layer_and_input(name)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step(conv, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = run_step(conv, x)
    x.data.normal_()
    conv.weight.data.normal_()
    graph.replay()
    assert_close(captured, run_step(*copy.deepcopy((conv, x))), atol=1e-2, rtol=1e-2)
