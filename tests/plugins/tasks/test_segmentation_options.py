"""The Dice loss, IoU and holes."""

from random import Random

import pytest
import torch
from torch.testing import assert_close
from torchmetrics.functional.classification import multiclass_jaccard_index

import pcp_core as pcp
from pcp_core.recipes.schema import build_task
from tests.toy_data import write_recipe


def create_task(**options):
    return build_task({"name": "segmentation", **options}, [], {})


@pytest.mark.parametrize("classes", [1, 4])
def test_dice_loss_matches_monai(classes):
    from monai.losses import DiceLoss

    output, target = torch.randn(3, classes, 9, 8), torch.randint(max(classes, 2), (3, 9, 8))
    multiclass = {"softmax": True, "to_onehot_y": True, "include_background": False}
    options = {"sigmoid": True} if classes == 1 else multiclass
    expected = DiceLoss(smooth_nr=1, smooth_dr=1, **options)(output, target[:, None])
    task = create_task(classes=classes, loss="dice")
    assert_close(task.loss(output, target), expected)
    # Void pixels change nothing.
    padded = torch.cat([output, output], 3), torch.cat([target, torch.full_like(target, 255)], 2)
    assert_close(task.loss(*padded), expected)
    total = create_task(classes=classes, loss="cross_entropy+dice").loss(output, target)
    assert_close(total, expected + create_task(classes=classes).loss(output, target))


def test_iou_matches_torchmetrics():
    output, target = torch.randn(4, 9, 8), torch.randint(4, (9, 8))
    target[0] = 255
    expected = multiclass_jaccard_index(output.argmax(0), target, 4, None, ignore_index=255)
    scores = create_task(classes=4, loss="dice").measure(output, target, ["iou"])
    assert scores["iou"] == pytest.approx(expected[1:].mean().item())
    entropy = torch.nn.functional.cross_entropy(output[None], target[None], ignore_index=255)
    assert scores["cross_entropy"] == pytest.approx(entropy.item())


@pytest.mark.parametrize("dims", [2, 3])
def test_holes_cover_their_fraction_and_are_fixed_for_scoring(dims):
    task, size = create_task(size=20, dims=dims, holes=0.25), [20] * dims
    prepared = torch.rand(1, *size), torch.ones(1, *size, dtype=torch.uint8)
    x, target = task.evaluation_pair(prepared)
    assert x.isnan().float().mean() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(x[0].isnan(), target == 255)
    assert torch.equal(task.evaluation_pair(prepared)[1], target)
    first, second = (task.training_pair(prepared, pcp.Augmentation(), Random(i)) for i in (0, 1))
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize("masked", [True, False])
def test_holes_are_masked_or_filled_with_zeros(masked):
    task, model = create_task(size=16, holes=0.3, masked=masked), pcp.create_model("unet", "pcp")
    x = task.evaluation_pair((torch.rand(1, 16, 16), torch.zeros(1, 16, 16)))[0][None]
    model.eval()
    expected = pcp.run_masked(model, x, x.isfinite()) if masked else model(x.nan_to_num())
    assert_close(task.run_model(model, x), expected)


@pytest.mark.parametrize("extra", [[], pytest.param(["compile=true"], marks=pytest.mark.slow)])
def test_masked_training_converges(working_directory, disable_plotting, extra):
    overrides = ["task.holes=0.2", "task.loss=cross_entropy+dice", "schedule.steps=40", *extra]
    result = pcp.run(write_recipe(working_directory, "segmentation"), overrides, out="run")
    assert result.scores["test"]["dice"] > 0.7
    assert pcp.evaluate("run")["test"] == result.scores["test"]
    assert list(pcp.predict("run", "photos/red/0.png", "masks-out").written) == ["0.png"]
