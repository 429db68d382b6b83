"""Tensors beyond the limits of 32-bit indices and of a CUDA grid."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pcp_core as pcp

pytestmark = [
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 60e9,
        reason="needs a GPU with 60 GB",
    ),
]


def compute_output_and_gradient(conv, x):
    y = conv(x := x.detach().requires_grad_())
    return y.detach(), torch.autograd.grad(y, x, y.detach())[0]


@pytest.mark.parametrize("shape", [(70_000, 8, 6, 6), (1_030, 8, 512, 512)], ids=["batch", "size"])
def test_last_samples_equal_those_of_a_small_batch(shape):
    # One test for all cases, so that parallel workers do not exhaust the memory.
    for name in ("pcp", "apcp", "replicate", "reflect", "circular"):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            conv = pcp.convert(nn.Conv2d(8, 8, 3, padding=1), name).to("cuda", torch.float16)
            x = torch.empty(shape, dtype=torch.float16, device="cuda", memory_format=memory_format)
            expected = compute_output_and_gradient(conv, x.normal_()[-2:])
            actual = [tensor[-2:].clone() for tensor in compute_output_and_gradient(conv, x)]
            assert_close(actual, list(expected), atol=0.03, rtol=0.01)
    del x
    torch.cuda.empty_cache()
