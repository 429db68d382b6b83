import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.runs.run_directory import RunDirectory
from pcp_plugins.tasks.segmentation import Segmentation
from tests.commands import run_cli, run_cli_json
from tests.launchers import launch_processes
from tests.strategies import Tracking
from tests.toy_data import RECIPES, write_data, write_recipe

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"
pytestmark = pytest.mark.usefixtures("working_directory")


def read_last_weights(directory):
    return torch.load(Path(directory) / "checkpoint.pt")["model"]


def read_history(directory):
    return list(csv.DictReader((Path(directory) / "history.csv").read_text().splitlines()))


@pytest.mark.parametrize(
    ("task", "metric", "min_score"),
    [
        ("super_resolution", "psnr", 19),
        ("segmentation", "dice", 0.8),
        ("classification", "accuracy", 1),
    ],
)
def test_each_task_converges_and_writes_all_run_files(working_directory, task, metric, min_score):
    result = run_cli(
        "run", write_recipe(working_directory, task), "schedule.steps=80", "--out", "run", "--json"
    )
    assert result.stderr.startswith("train: ")
    scores = json.loads(result.stdout)["scores"]
    assert scores["test"][metric] >= min_score
    expected_files = {
        "recipe.yaml",
        "run.json",
        "splits.json",
        "curves.png",
        "samples.png",
        "predictions.png",
    }
    assert expected_files <= {path.name for path in Path("run").iterdir()}
    assert [row["step"] for row in read_history("run")] == ["40", "80"]
    assert {entry.strategy for entry in pcp.coverage(pcp.load("run/model")).converted} == {"apcp"}
    assert run_cli_json("eval", "run")["scores"] == {"test": scores["test"]}


def test_run_saves_best_checkpoint(working_directory, monkeypatch, disable_plotting):
    dice_scores, weights = iter([0.2, 0.9, 0.5]), []

    def fake_score_set(context, model, *_):
        weights.append({key: value.clone() for key, value in model.state_dict().items()})
        return {"dice": next(dice_scores)}

    monkeypatch.setattr("pcp_core.training.trainer.score_set", fake_score_set)
    result = pcp.run(write_recipe(working_directory, "segmentation"), ["schedule.validations=3"])
    assert result.best_step == 4
    assert_close(pcp.load(result.folder / "model").state_dict(), weights[1], rtol=0, atol=0)


def test_run_applies_layer_strategies_to_timm_model(working_directory, disable_plotting):
    recipe_path = write_recipe(
        working_directory, "classification", model="test_resnet", layers={"conv1.0": "reflect"}
    )
    model = pcp.load(pcp.run(recipe_path, ["task.size=32", "optimizer.name=sgd"]).folder / "model")
    assert [entry.strategy for entry in pcp.coverage(model).converted][:2] == ["reflect", "apcp"]
    assert pcp.model_info(model).labels == ["blue $x^$", "red"]


@pytest.mark.slow
def test_killed_run_resumes_to_identical_weights(working_directory):
    recipe_path = write_recipe(working_directory, "segmentation")
    overrides = ["schedule.steps=90", "schedule.validations=3", "schedule.checkpoint_seconds=0"]
    command = [sys.executable, "-m", "pcp_core", "run", recipe_path, *overrides, "--out", "killed"]
    with subprocess.Popen(command) as process:
        while not Path("killed/curves.png").exists() and process.poll() is None:
            time.sleep(0.01)
        with (
            pytest.raises(pcp.PcpError, match="Another process"),
            RunDirectory(Path("killed")).acquire_lock(),
        ):
            pass
        time.sleep(0.1)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = pcp.run("killed", ["hardware.workers=1"])
    uninterrupted = pcp.run(recipe_path, overrides[:2], out="uninterrupted")
    assert_close(read_last_weights("killed"), read_last_weights("uninterrupted"), rtol=0, atol=0)
    assert (resumed.scores, read_history("killed")) == (
        uninterrupted.scores,
        read_history("uninterrupted"),
    )


def test_strategy_with_state_noise_and_loss_resumes_exactly(
    working_directory, monkeypatch, register_strategies, disable_plotting
):
    pcp.register_plugin(Tracking)
    recipe_path = write_recipe(working_directory, "super_resolution", padding="tracking")
    uninterrupted = pcp.run(recipe_path, out="uninterrupted")
    original_loss = Tracking.compute_auxiliary_loss

    def compute_loss_until_step_5(self, x, **state):
        if state["call_count"] == 4:
            raise KeyboardInterrupt
        return original_loss(self, x, **state)

    with monkeypatch.context() as patch:
        patch.setattr(Tracking, "compute_auxiliary_loss", compute_loss_until_step_5)
        with pytest.raises(KeyboardInterrupt):
            pcp.run(recipe_path, out="resumed")
    assert pcp.run("resumed").scores == uninterrupted.scores
    weights = read_last_weights("resumed")
    assert_close(weights, read_last_weights("uninterrupted"), rtol=0, atol=0)
    assert {int(value) for key, value in weights.items() if key.endswith("call_count")} == {6}
    monkeypatch.setattr(Tracking, "compute_auxiliary_loss", lambda _, x, **state: x.new_tensor(1e3))
    pcp.run(recipe_path, ["schedule.steps=1"], out="offset")
    assert float(read_history("offset")[0]["loss"]) > 1e3


def test_nan_loss_stops_run_and_preserves_checkpoint(working_directory, monkeypatch):
    original_loss, factors = Segmentation.loss, iter([1, 1, 1, 1, torch.nan])

    def compute_diverging_loss(self, output, target):
        return original_loss(self, output, target) * (next(factors) if output.requires_grad else 1)

    monkeypatch.setattr(Segmentation, "loss", compute_diverging_loss)
    with pytest.raises(
        pcp.PcpError, match=r"loss is nan at step 5.*checkpoint of step 3 is preserved"
    ):
        pcp.run(write_recipe(working_directory, "segmentation"), out="run")
    assert_close(pcp.load("run/model").state_dict(), read_last_weights("run"))


def test_run_never_overwrites_existing_run(working_directory, disable_plotting):
    recipe_path = write_recipe(working_directory, "super_resolution")
    first, second = pcp.run(recipe_path), pcp.run(recipe_path, ["seed=1"])
    assert first.folder != second.folder
    assert first.scores != second.scores
    assert pcp.run(first.folder) == first
    for options, message in [
        ({"out": first.folder}, "holds a run"),
        ({"out": "photos"}, "is not empty"),
        ({"out": second.folder, "resume": True}, "started with another seed"),
    ]:
        with pytest.raises(pcp.PcpError, match=message):
            pcp.run(recipe_path, **options)
    (first.folder / "results.json").unlink()
    shutil.copy("photos/red/0.png", "photos/red/new.png")
    with pytest.raises(pcp.PcpError, match="images are not those that"):
        pcp.run(first.folder)


def test_run_directory_does_not_shadow_model_name(working_directory, disable_plotting):
    recipe_path = write_recipe(working_directory, "segmentation")
    first = pcp.run(recipe_path, out="unet")
    assert pcp.run(recipe_path, out="again").scores == first.scores
    assert pcp.run(recipe_path, ["model.name=./unet"], out="tuned").scores != first.scores


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.root=elsewhere", "does not exist. Set data.root"),
        ("task.patch=13", r"0\.png \(it is 30×24"),
        ("model=bicubic", "no parameters to train"),
        ("model.arguments.scale=3", "does not suit the task"),
        ("model=tests.layers:create_small_net", "--trust-code"),
        ("layers.nothing=pcp", "matches no layer"),
    ],
)
def test_run_rejects_invalid_recipe_before_creating_directory(working_directory, override, message):
    with pytest.raises(pcp.PcpError, match=message):
        pcp.run(write_recipe(working_directory, "super_resolution"), [override, "padding=null"])
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "fabric", "slurm"])
def test_distributed_scores_match_single_process_scores(working_directory, launcher):
    recipe_path = write_recipe(working_directory, "segmentation")
    command = ["-m", "pcp_core", "run", recipe_path, "schedule.steps=40", "--out", "run", "--json"]
    output = launch_processes(launcher, *command)
    scores = json.loads(output)["scores"]["test"]
    assert scores["dice"] > 0.5
    assert pcp.evaluate("run")["test"] == pytest.approx(scores, rel=1e-6)


def test_segmentation_supports_native_image_size(working_directory):
    Path("net.py").write_text("import torch\nnet = torch.nn.Conv2d(1, 1, 3, padding=1)")
    recipe_path = write_recipe(working_directory, "segmentation", model="net.py:net")
    overrides = ["task.size=null"]
    for crop, message in [("null", "set task.crop"), (25, "30×24, and task.crop is 25")]:
        with pytest.raises(pcp.PcpError, match=message):
            pcp.run(recipe_path, [*overrides, f"task.crop={crop}"], trust_code=True)
    directory = pcp.run(recipe_path, [*overrides, "task.crop=16"], trust_code=True).folder
    model = pcp.create_model(directory, trust_code=True)
    x = torch.tensor(np.array(Image.open("photos/red/8.png").convert("L")))[None] / 255
    model.bias.data -= model(x).median().item() + 1e-4
    mask = np.array(Image.open(pcp.predict(model, "photos/red/8.png", "out").written["8.png"]))
    assert np.array_equal(mask, (model(x)[0] > 0) * 255)


def test_run_converges_with_mixed_precision_and_gradient_clipping(
    working_directory, disable_plotting
):
    overrides = ["hardware.precision=bf16-mixed", "optimizer.clip_norm=1", "schedule.steps=60"]
    assert (
        pcp.run(write_recipe(working_directory, "segmentation"), overrides).scores["test"]["dice"]
        > 0.7
    )


def test_run_trains_plugin_task(working_directory, register_strategies, disable_plotting):
    class Brightness(pcp.Task):
        name = "brightness"
        metrics = {"error": "lower"}  # noqa: RUF012

        def model_arguments(self):
            return {"num_classes": 1}

        def prepare(self, sample):
            return (sample.image[:, :16, :16] / 255,)

        def training_pair(self, prepared, augment, random):
            return self.evaluation_pair(prepared)

        def evaluation_pair(self, prepared):
            return prepared[0], prepared[0].mean()[None]

        def loss(self, output, target):
            return (output - target).abs().mean()

        def measure(self, output, target, metrics):
            return {"error": float(self.loss(output, target))}

        def pictures(self, x, target, output):
            return {"input": x}

    class Plugin:
        @pcp.hookimpl
        def pcp_tasks(self):
            return [Brightness]

    register_strategies(plugin=Plugin())
    result = pcp.run(
        write_recipe(working_directory, "classification"), ["task=brightness", "schedule.steps=60"]
    )
    assert result.scores["test"]["error"] < 0.1


def test_evaluate_scores_explicit_data_and_reports_mismatches(working_directory):
    pcp.run(write_recipe(working_directory, "classification"), ["schedule.steps=60"], out="run")
    shutil.rmtree("photos/blue $x^$")
    assert run_cli_json("eval", "run", "photos", "metrics=[accuracy, auroc]")["scores"] == {
        "photos": {"accuracy": 1.0, "auroc": None}
    }
    Path("photos/red").rename("photos/green")
    assert "green are not among the model's" in run_cli("eval", "run", "photos").stderr
    assert "Name the data" in run_cli("eval", "bicubic").stderr
    assert (
        "is task.scale 3 the model's"
        in run_cli(
            "eval", "bicubic", "photos", "--arg", "scale=2", "task.scale=3", "task.patch=4"
        ).stderr
    )


def test_format_1_run_loads_and_resumes(working_directory):
    write_data(working_directory)
    directory = shutil.copytree(FIXTURES / "run", working_directory / "run")
    expected = safetensors.torch.load_file(FIXTURES / "expected.safetensors")
    assert_close(
        pcp.create_model(directory)(expected["input"]), expected["run"], atol=1e-5, rtol=1e-4
    )
    result = pcp.run(directory, ["data.root=."])
    assert [row["step"] for row in read_history(directory)] == ["3", "6"]
    assert list(result.scores["test"]) == RECIPES["super_resolution"]["metrics"]


@pytest.mark.slow
def test_quickstart_beats_bicubic(working_directory):
    result = run_cli_json("run", "quickstart")
    bicubic = pcp.evaluate("bicubic", recipe="quickstart")
    assert result["scores"]["test"]["psnr"] > bicubic["test"]["psnr"]
