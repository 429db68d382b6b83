"""The forecasting task, and the simulation behind its recipes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import pcp_core as pcp
from pcp_core.recipes.schema import build_task
from pcp_plugins.simulations import AdvectionDiffusion


@pytest.mark.parametrize("walls", [False, True])
def test_simulation_matches_finite_differences(walls):
    velocity, diffusivity = (0 if walls else 0.3, 0.5), 0.1
    frames = AdvectionDiffusion(velocity=velocity, diffusivity=diffusivity, walls=walls)[3][0]
    modes = ["reflect" if walls else "wrap", "wrap"]  # SciPy's reflect repeats the edge
    first, second = np.array([1, -8, 0, 8, -1]) / 12, np.array([-1, 16, -30, 16, -1]) / 12
    field = frames[0].astype(float)
    for _ in range(400):
        field += 0.01 * sum(
            ndimage.correlate1d(field, diffusivity * second - speed * first, axis, mode=modes[axis])
            for axis, speed in enumerate(velocity)
        )
    assert np.abs(field - frames[4]).max() < 0.02 * np.abs(frames[4] - frames[0]).max()


def test_metrics_cover_the_rollout():
    task = build_task({"name": "forecasting", "scored_steps": 3, "residual": True}, [], {})
    x, target = task.evaluation_pair((torch.ones(1, 5, 6, 6),))
    output = task.predict(lambda field: field, x[None])[0]  # 2, 4 and 8
    scores = task.summarize([task.measure(output, target, task.metrics)], task.metrics)
    assert scores["rmse_final"] == 7
    assert scores["rmse"] == scores["rmse_border"] == pytest.approx(((1 + 9 + 49) / 3) ** 0.5)
    with pytest.raises(ValueError, match=r"3 frames, and task\.training_steps=4"):
        task.prepare(pcp.Sample(torch.ones(1, 3, 6, 6)))


def test_own_trajectories_are_scored_and_predicted(working_directory):
    shift = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    nn.init.zeros_(shift.weight).data[0, 0, 1, 0] = 1
    field = np.random.default_rng(0).normal(280, 9, (20, 24)).astype(np.float32)
    frames = np.stack([np.roll(field, step, 1) for step in range(6)])
    Path("fields").mkdir()
    np.save("fields/a.npy", frames)
    overrides = ["task=forecasting", "task.scored_steps=5"]
    assert pcp.evaluate(shift, "fields", overrides)["fields"]["rmse_border"] > 50
    assert (
        pcp.evaluate(pcp.convert(shift, "circular"), "fields", overrides)["fields"]["rmse"] < 1e-4
    )
    np.save("start.npy", frames * (np.arange(6) == 0)[:, None, None].astype(np.float32))
    written = pcp.predict(shift, "start.npy", "out", overrides=overrides).written
    np.testing.assert_allclose(np.load(written["start.npy"]), frames, atol=1e-4)


def test_positive_control_needs_no_download_and_favors_circular(
    working_directory, disable_plotting
):
    overrides = ["schedule.steps=80", "task.training_steps=1", "task.scored_steps=4"]
    overrides += ["data.train.arguments={count: 68, size: 12, frames: 5}"]
    zero, circular = (
        pcp.run("study-advection", [*overrides, f"padding={name}"]).scores["test"]["rmse_border"]
        for name in ("zero", "circular")
    )
    assert circular < 0.7 * zero
    with pytest.raises(pcp.PcpError, match="Did you mean 'advection-diffusion'"):
        pcp.run("study-advection", ["data.train=generated:advection"])


def test_eval_scores_a_generated_source(working_directory):
    overrides = ["task=forecasting", "arguments={count: 2, velocity: [0, 0], diffusivity: 0}"]
    identity = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(identity.weight)
    (scores,) = pcp.evaluate(identity, "generated:advection-diffusion", overrides).values()
    assert scores["rmse"] < 1e-6
