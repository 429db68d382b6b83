import pytest
from torch import nn

import pcp_core as pcp
from tests.commands import run_cli, run_cli_json


def test_counts_match_analytical_values():
    model = nn.Conv2d(4, 8, 3, padding=1, bias=False)
    costs = pcp.bench(model, "zero,pcp,apcp,fitted", [(1, 4, 10, 10)], seconds=0)
    zero_cost, pcp_cost, apcp_cost, fitted_cost = costs
    assert zero_cost.flops == 2 * 8 * 4 * 9 * 100
    assert pcp_cost.flops == zero_cost.flops + 8 * 100
    assert apcp_cost.flops > pcp_cost.flops + model.weight.numel()
    channel_bytes = 4 * 100
    assert [cost.ratio_bytes for cost in costs] == [0, channel_bytes, 8 * channel_bytes, 0]
    assert zero_cost.parameters == apcp_cost.parameters == 288 < fitted_cost.parameters
    assert type(model) is nn.Conv2d


@pytest.mark.parametrize(
    ("arguments", "expected_shapes"),
    [
        (["srresnet", "--arg", "channels=2"], [[1, 3, 16, 16], [1, 3, 192, 192]]),
        (["test_resnet"], [[1, 3, 160, 160]]),
        (["unet", "--input-shape", "2,1,8,8"], [[2, 1, 8, 8]]),
    ],
)
def test_cli_resolves_input_shapes(arguments, expected_shapes):
    output = run_cli_json("bench", *arguments, "--seconds", 0, "--padding", "apcp")
    assert [cost["shape"] for cost in output["costs"]] == expected_shapes


def test_cli_reports_unsupported_input_shape():
    assert "multiples of 8" in run_cli("bench", "unet", "--input-shape", "1,1,9,9").stderr
