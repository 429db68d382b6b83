import math
import zlib
from pathlib import Path
from random import Random

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.data.settings import Data, Source
from pcp_core.data.splits import draw_splits
from pcp_core.recipes.schema import build_task
from tests.commands import run_cli, run_cli_json
from tests.interruptions import interrupt_run
from tests.toy_data import save_image

pytestmark = pytest.mark.usefixtures("working_directory", "disable_plotting")


def create_task(**options):
    return build_task({"name": "restoration", "patch": 16, **options}, [], {})


def create_pixels(seed, shape=(20, 24, 3)):
    return np.random.default_rng(seed).integers(60, 200, shape, np.uint8)


def write_pairs(count=8, input_name="{}.png", target_name="{}.png"):
    """Write targets, and inputs that are darker by 20 levels."""
    for index in range(count):
        save_image(f"clean/{target_name.format(index)}", create_pixels(index))
        save_image(f"dark/{input_name.format(index)}", create_pixels(index) - 20)


def write_recipe(task, train, **sections):
    recipe = {
        "task": {"name": "restoration", "patch": 12, **task},
        "model": {"name": "dncnn", "arguments": {"width": 4, "depth": 3}},
        "padding": "apcp",
        "data": {"train": train, "validation": 1, "test": 2},
        "augment": {"flip": True, "rotate": True},
        "optimizer": {"lr": 0.02},
        "schedule": {"steps": 6, "batch_size": 4, "validations": 2},
        "hardware": {"accelerator": "cpu"},
    }
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | sections))
    return "recipe.yaml"


@pytest.mark.parametrize("shape", [(1, 20, 24), (3, 20, 24), (5, 20, 24), (2, 12, 13, 14)])
def test_metrics_match_scikit_image(shape):
    a, b = create_pixels(0, shape), create_pixels(1, shape)
    task = create_task(channels=shape[0], dims=len(shape) - 1, border=3)
    scores = task.measure(torch.tensor(a) / 255, torch.tensor(b) / 255, list(task.metrics))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    errors = (a - b.astype(float)) ** 2
    inside = errors[:, *[slice(3, -3)] * task.dims]
    assert scores == pytest.approx(
        {
            "psnr": peak_signal_noise_ratio(a, b),
            "ssim": structural_similarity(a, b, **options),
            "mse": errors.mean(),
            "mse_inside": inside.mean(),
            "mse_border": (errors.sum() - inside.sum()) / (errors.size - inside.size),
        }
    )


def test_evaluation_noise_depends_only_on_the_pixels():
    task, images = (
        create_task(noise=25),
        [torch.tensor(create_pixels(i, (3, 64, 64))) for i in (0, 1)],
    )
    first, second, repeated = (
        torch.sub(*task.evaluation_pair(task.prepare(pcp.Sample(image))))
        for image in (*images, images[0] / 255)
    )
    assert_close(first, repeated, rtol=0, atol=0)
    # Stored runs are scored again with this noise, so its definition must not change.
    generator = np.random.RandomState(zlib.crc32((images[0] / 255).numpy().tobytes()))
    generator.uniform()
    assert np.allclose(first, generator.normal(0, 25 / 255, first.shape), atol=1e-6)
    assert float(first.std()) == pytest.approx(25 / 255, rel=0.03)
    assert abs(float((first * second).mean() / first.var())) < 0.05


def test_training_noise_is_drawn_only_from_random():
    task, state = create_task(noise=[10, 50]), torch.get_rng_state()
    prepared = task.prepare(pcp.Sample(torch.tensor(create_pixels(0, (3, 20, 20)))))
    pairs = [task.training_pair(prepared, pcp.Augmentation(), Random(s)) for s in [0, *range(40)]]
    assert_close(pairs[0], pairs[1], rtol=0, atol=0)
    deviations = sorted(float((x - target).std()) * 255 for x, target in pairs)
    assert 9 < deviations[0] < 15
    assert 45 < deviations[-1] < 54
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("input_name", "target_name"),
    [
        ("{}.png", "{}.tif"),
        ("rain-{}.png", "norain-{}.png"),
        ("{}_NOISY_SRGB_010.png", "{}_GT_SRGB_010.png"),
        ("a/img{}_sigma25.png", "a/img{}.png"),
    ],
)
def test_eval_pairs_directories_by_name(input_name, target_name):
    write_pairs(3, input_name, target_name)
    scores = run_cli_json("eval", "identity", "dark", "--targets", "clean")["scores"]["dark"]
    assert (scores["mse"], scores["psnr"]) == pytest.approx((400, 20 * math.log10(255 / 20)))


def test_eval_pairs_by_metadata():
    write_pairs(1)
    Path("metadata.csv").write_text("file_name,target\ndark/0.png,clean/0.png\n")
    assert pcp.evaluate("identity", ".")["."]["mse"] == 400


def test_super_resolution_uses_the_inputs_of_pairs():
    save_image("high/baby.png", np.full((41, 40, 3), 100, np.uint8))
    save_image("low/babyx2.png", np.full((20, 20, 3), 107, np.uint8))
    assert pcp.evaluate("bicubic", "low", ["metrics=[mse]"], targets="high")["low"]["mse"] == 36


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dark", "needs a `targets` directory or a metadata.csv. To restore clean images"),
        ("dark --targets dark", "separate directories"),
        ("dark --targets other", "other has no target for 1.png"),
        ("other --targets clean task.patch=8", "it is 30×30, but its target 24×20"),
        ("dark task.noise=[9,3]", "expected a positive number or [low, high]"),
        ("dark task.noise=0", "expected a positive number"),
        ("sample-photos --targets clean", "`targets` is for an image directory"),
    ],
)
def test_invalid_data_and_options_are_rejected(arguments, message):
    write_pairs(2)
    save_image("other/0.png", create_pixels(0, (30, 30, 3)))
    assert message in run_cli("eval", "identity", *arguments.split()).stderr


def test_eval_accepts_images_smaller_than_a_training_patch():
    write_pairs(1)
    assert (
        pcp.evaluate("identity", "dark", ["task.patch=64"], targets="clean")["dark"]["mse"] == 400
    )


def test_inputs_with_one_target_stay_in_one_split():
    for index in range(12):
        save_image(f"clean/{index}.png", create_pixels(index // 3))
        save_image(f"dark/{index}.png", create_pixels(index // 3) - index)
    data = Data(train=Source(path="dark", targets="clean"), validation=3, test=3)
    tables = draw_splits(data, "target").get_tables().values()
    scenes = [{int(name[:-4]) // 3 for name in table.get_names(table.rows)} for table in tables]
    assert list(map(len, scenes)) == [2, 1, 1]


def test_paired_run_learns_and_predicts():
    write_pairs()
    recipe = write_recipe({"loss": "mse"}, {"path": "dark", "targets": "clean"})
    result = pcp.run(
        recipe, ["schedule.steps=50", "model.arguments.batch_norm=false"], out="run", progress=False
    )
    assert result.scores["test"]["mse"] < 20
    assert run_cli_json("eval", "run")["scores"]["test"] == pytest.approx(result.scores["test"])
    run_cli_json("predict", "run", "dark/0.png", "--out", "restored")
    assert np.abs(np.array(Image.open("restored/0.png"), int) - create_pixels(0)).mean() < 4


def test_changed_input_of_a_pair_is_refused_on_resume(monkeypatch):
    write_pairs()
    interrupt_run(monkeypatch, write_recipe({}, {"path": "dark", "targets": "clean"}), "run")
    save_image("dark/3.png", create_pixels(3) - 21)
    assert "images are not those that run started with" in run_cli("run", "run").stderr


def test_run_on_five_bands_resumes_exactly(monkeypatch):
    Path("scenes").mkdir()
    for index in range(6):
        pixels = create_pixels(index, (20, 24, 5)) * np.uint16(250)
        tifffile.imwrite(f"scenes/{index}.tif", pixels, planarconfig="contig", photometric=1)
    recipe = write_recipe({"noise": [5, 30], "channels": 5}, "scenes")
    expected = pcp.run(recipe, out="whole", progress=False)
    interrupt_run(monkeypatch, recipe, "stopped")
    assert pcp.run("stopped", ["hardware.workers=1"]).scores == expected.scores
    weights = [torch.load(f"{name}/checkpoint.pt")["model"] for name in ("whole", "stopped")]
    assert_close(*weights, rtol=0, atol=0)
    run_cli_json("predict", "whole", "scenes/0.tif", "--out", "restored")
    assert tifffile.imread("restored/0.tif").shape == (20, 24, 5)


@pytest.mark.slow
def test_compare_reports_the_input_as_reference(shorten_timings):
    write_pairs()
    recipe = write_recipe({"tiling": "patches"}, {"path": "dark", "targets": "clean"})
    options = {"paddings": "zero,apcp", "seeds": 2, "jobs": 1, "out": "sweep", "progress": False}
    assert not pcp.compare(recipe, ["schedule.steps=1", "metrics=[mse]"], **options).failed
    results = yaml.safe_load(Path("sweep/results.json").read_text())
    assert results["references"] == {"input": {"test": {"mse": 400}}}
    assert "overlapping tiles" in Path("sweep/results.md").read_text()


def test_dncnn_has_the_published_size():
    model = pcp.create_model("dncnn", None, in_chans=1, width=64, depth=17)
    filter_weights = sum(p.numel() for p in model.parameters() if p.dim() == 4)
    assert filter_weights == 9 * (64 + 15 * 64 * 64 + 64)


@pytest.mark.slow
def test_denoise_recipe_beats_its_input():
    baseline = pcp.evaluate("identity", recipe="denoise")["test"]["psnr"]
    assert pcp.run("denoise", progress=False).scores["test"]["psnr"] > baseline + 6


@pytest.mark.slow
def test_monai_model_restores_volumes():
    Path("volumes").mkdir()
    for index in range(5):
        np.save(f"volumes/{index}.npy", create_pixels(index, (17, 18, 19)))
    sizes = {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "channels": [4, 8]}
    model = {"name": "monai.networks.nets:UNet", "arguments": sizes | {"strides": [2]}}
    recipe = write_recipe(
        {"noise": 25, "dims": 3, "channels": 1}, "volumes", model=model, padding=None
    )
    scores = pcp.run(recipe, out="run", trust_code=True, progress=False).scores["test"]
    assert pcp.evaluate("run", trust_code=True)["test"] == pytest.approx(scores, rel=1e-4)


@pytest.mark.slow
def test_spandrel_denoiser_is_scored_and_fine_tuned():
    from spandrel.architectures.DnCNN import DnCNN

    write_pairs()
    torch.save(DnCNN(in_nc=3, out_nc=3, nc=8, nb=17, act_mode="R").state_dict(), "denoiser.pth")
    scores = pcp.evaluate("denoiser.pth", "clean", ["task=restoration", "task.noise=25"])["clean"]
    recipe = write_recipe({"noise": 25}, "clean", model="./denoiser.pth")
    assert pcp.run(recipe, ["schedule.steps=40"]).scores["test"]["psnr"] > scores["psnr"]
