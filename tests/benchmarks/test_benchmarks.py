"""The benchmarks compare equivalent computations."""

import copy
import re
from pathlib import Path

import pytest
import torch
from timm.layers import Conv2dSame, ScaledStdConv2d
from torch import nn
from torch.testing import assert_close

import pcp_core as pcp
from tests.benchmarks.__main__ import SUITES, create_parser
from tests.benchmarks.baselines import use_padding_mode, use_ratio_map
from tests.benchmarks.masks import create_usual_form
from tests.benchmarks.measure import measure_peak_bytes
from tests.gpu.__main__ import STAGES, run_stage


@pytest.mark.parametrize("name", ["pcp", "replicate", "circular"])
def test_baselines_match_converted_model(name):
    layers = [nn.Conv2d(3, 4, 3, padding=1), Conv2dSame(4, 4, 3, 2), ScaledStdConv2d(4, 2, 3)]
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 9, 8)
    converted = pcp.convert(copy.deepcopy(model), name, example=x)
    baseline = use_ratio_map(model) if name == "pcp" else use_padding_mode(model, name)
    assert_close(baseline(x), converted(x))


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("fill_holes", [False, True])
def test_usual_masked_form_matches_run_masked(fill_holes, is_fused):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1))
    x, valid = torch.rand(1, 1, 12, 12), torch.rand(1, 1, 12, 12) > 0.5
    expected = create_usual_form(model, fill_holes, is_fused)(x, valid)
    assert_close(pcp.run_masked(pcp.convert(model, "pcp"), x, valid, fill_holes), expected)


def test_peak_memory_counts_concurrent_allocations():
    assert measure_peak_bytes(lambda: lambda: torch.ones(1000).sin().cos()) in (8000, 12000)


def test_documented_suites_exist():
    page = (Path(__file__).parents[2] / "docs" / "speed.md").read_text("utf-8")
    assert set() < set(re.findall(r"--suites ([\w-]+)", page)) <= set(SUITES)


def test_gpu_stages_have_valid_options_and_fit_ten_minutes():
    assert sum(timeout for timeout, _ in STAGES.values()) < 600
    commands = [command for _, commands in STAGES.values() for command in commands]
    benchmarks = [command[1:] for command in commands if command[0] == "tests.benchmarks"]
    assert {create_parser().parse_args(arguments).device for arguments in benchmarks} == {"cuda"}


@pytest.mark.parametrize(
    ("timeout", "statement", "expected"),
    [(60, "pass", "passed"), (60, "1/0", "failed"), (0, "while 1: pass", "timed out after 0 s")],
)
def test_gpu_stage_reports_its_outcome(timeout, statement, expected):
    assert run_stage(timeout, [["timeit", "-n1", "pass"], ["timeit", "-n1", statement]]) == expected
