"""Each command on an accelerator, against the CPU."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.commands import run_cli_json
from tests.toy_data import write_data, write_recipe

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
MODEL = "srresnet.coco_x2"


@pytest.fixture
def run_on_both(tmp_path, monkeypatch):
    """Return a function that gives a command's results on the CPU and on the default device."""
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path, 10)

    def run_command(*arguments):
        return [
            run_cli_json(*(str(text).replace("OUT", name) for text in arguments), *options)
            for name, options in (("cpu", ["--device", "cpu"]), ("default", []))
        ]

    return run_command


def test_eval_scores_are_equal(run_on_both):
    expected, actual = run_on_both("eval", MODEL, "photos", "task.patch=8", "metrics=[psnr, ssim]")
    assert actual["scores"]["photos"] == pytest.approx(expected["scores"]["photos"], rel=1e-5)


def test_predictions_differ_in_few_pixels(run_on_both):
    run_on_both("predict", MODEL, "photos/red/0.png", "--out", "OUT")
    expected, actual = (np.array(Image.open(f"{name}/0.png")) for name in ("cpu", "default"))
    assert (actual != expected).mean() < 1e-3


@pytest.mark.parametrize(
    "options",
    [["circular"], ["pcp", "--adapt", "photos"], ["fitted", "--fit", "photos"]],
    ids=lambda options: options[0],
)
def test_convert_measures_the_same_drift(run_on_both, options):
    arguments = ["--out", "OUT", "--steps", 2, "--force", "--input-shape", "1,3,16,16"]
    model = "srresnet" if "--fit" in options else MODEL  # fitting uses large crops
    arguments += ["--no-pretrained", "--arg", "channels=2"] * (model != MODEL)
    expected, actual = run_on_both("convert", model, "--padding", *options, *arguments)
    if model == MODEL:
        assert actual["drift"]["value"] == pytest.approx(expected["drift"]["value"], rel=0.02)
    assert actual["roll_test"] == expected["roll_test"]


def test_probe_errors_are_equal(run_on_both):
    options = ["--padding", "pcp,replicate", "--crop", 16, "--count", 2, "--out", "OUT.html"]
    expected, actual = run_on_both("probe", MODEL, *options)
    for name, errors in expected["strategies"].items():
        assert actual["strategies"][name]["relative"] == pytest.approx(errors["relative"], rel=1e-4)


def test_export_on_the_device_passes_its_check(run_on_both):
    device = torch.accelerator.current_accelerator().type
    result = run_cli_json("export", MODEL, "--out", "model.onnx", "--device", device)
    assert max(check["error"] for check in result["checks"]) < 1e-4


def test_bench_counts_the_same_parameters(run_on_both):
    results = run_on_both("bench", "unet", "--seconds", 0, "--input-shape", "1,1,16,16")
    expected, actual = ([cost["parameters"] for cost in result["costs"]] for result in results)
    assert actual == expected


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_run_converges(run_on_both, tmp_path, precision):
    recipe_path = write_recipe(tmp_path, "segmentation", hardware={"precision": precision})
    options = ["schedule.steps=80", "schedule.micro_batches=2", "optimizer.ema_decay=0.8"]
    splits = ["data.validation=2", "data.test=2"]
    assert run_cli_json("run", recipe_path, *options, *splits)["scores"]["test"]["dice"] > 0.6
