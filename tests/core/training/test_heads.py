"""A saved classifier gets a new head for other classes."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pcp_core as pcp
from tests.commands import run_cli
from tests.core.training.test_options import create_experiment
from tests.toy_data import save_image, write_recipe

pytestmark = pytest.mark.usefixtures("working_directory", "disable_plotting")
slow = pytest.mark.slow
RESNET_CONFIG = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
NET = """
from torch import nn
def build(num_classes=4):
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, num_classes, 1)
    return nn.Sequential(*layers, nn.Flatten())
"""


@pytest.mark.parametrize(
    ("name", "arguments", "head"),
    [
        ("densenet-121", {"blocks": [1], "growth": 2}, "classifier"),
        ("test_resnet", {}, "fc"),
        ("net.py:build", {}, "2"),
        pytest.param("torchvision:squeezenet1_1", {}, "classifier.1", marks=slow),
        pytest.param(
            "transformers:ResNetForImageClassification", RESNET_CONFIG, "classifier.1", marks=slow
        ),
        pytest.param("smp:Unet", {"encoder_name": "resnet18"}, "segmentation_head.0", marks=slow),
    ],
)
def test_saved_model_gets_a_new_head_and_keeps_the_rest(name, arguments, head):
    Path("net.py").write_text(NET)
    original = pcp.create_model(name, "apcp", num_classes=4, trust_code=True, **arguments)
    pcp.save(original, "saved")
    model = pcp.create_model("./saved", num_classes=3, trust_code=True)
    expected, x = original.state_dict(), torch.rand(1, 3, 64, 64)
    changed = {k for k, v in model.state_dict().items() if not torch.equal(v, expected[k])}
    assert changed == {f"{head}.weight", f"{head}.bias"}
    assert pcp.coverage(model).converted == pcp.coverage(original).converted
    output, loaded = model(x), pcp.load(pcp.save(model, "again"), trust_code=True)
    assert getattr(output, "logits", output).shape[1] == 3
    assert_close(loaded(x), output)


@pytest.mark.parametrize("old_labels", [["a", "red", "c"], ["red", "zebra"]])
def test_recipe_keeps_the_rows_of_known_classes(working_directory, old_labels):
    count = len(old_labels)
    torch.manual_seed(1)  # the recipe's seed would repeat the initial rows
    original = pcp.create_model("densenet-121", blocks=[1], growth=2, num_classes=count)
    pcp.save(original, "saved", labels=old_labels)
    assert run_cli("models", "add", "saved", "mine").exit_code == 0
    recipe_path = write_recipe(working_directory, "classification", model="mine")
    model = create_experiment(recipe_path, []).model
    blue, red = model.classifier.weight
    assert torch.equal(red, original.classifier.weight[old_labels.index("red")])
    assert not any(torch.equal(blue, row) for row in original.classifier.weight)


def test_run_is_fine_tuned_on_other_classes(working_directory):
    recipe_path = write_recipe(working_directory, "classification")
    pcp.run(recipe_path, out="first")
    shutil.rmtree("photos")
    for index, color in enumerate(torch.eye(3).repeat(8, 1)):
        path = Path("photos", "xyz"[index % 3], f"{index}.png")
        pixels = torch.rand(16, 16, 3) * 50 + 200 * color
        save_image(path, pixels.byte().numpy())
    result = pcp.run(recipe_path, ["model=./first", "schedule.steps=40"], out="second")
    assert result.scores["test"]["accuracy"] == 1
    assert pcp.model_info(pcp.load("second/model")).labels == ["x", "y", "z"]
