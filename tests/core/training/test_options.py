"""The trainer's options, against plain PyTorch loops."""

import copy
import csv
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.recipes.loading import load_recipe
from pcp_core.recipes.schema import Schedule
from pcp_core.reporting.progress import Reporter
from pcp_core.runs.experiment import build_experiment
from pcp_core.training.batches import Batches
from pcp_core.training.schedule import StepSchedule
from pcp_core.training.trainer import Trainer
from tests.core.training.test_training import read_history, read_last_weights
from tests.launchers import launch_processes
from tests.toy_data import write_recipe

pytestmark = pytest.mark.usefixtures("working_directory", "disable_plotting")

USER_CODE = """
import random, numpy, torch
def noisy_loss(output, target, weight=1):
    return weight * (output - target).square().mean() * (1 + random.random())
def add_noise(x, target):
    x += 0.01 * (random.random() + numpy.random.rand() + torch.rand_like(x))
    return x, target
def keep_in_range(x, target):
    assert -1e-6 < x.min() and x.max() < 1 + 1e-6
    return x, target
generator = numpy.random.default_rng()
def add_unseeded_noise(x, target):
    return x + generator.random(), target
"""
ALL_OPTIONS = [
    *("schedule.epochs=3", "schedule.micro_batches=2", "schedule.decay=step"),
    *("schedule.milestones=[2]", "schedule.early_stopping=2", "schedule.validations=3"),
    *("optimizer.name=adam", "optimizer.weight_decay=0.01", "optimizer.ema_decay=0.8"),
    *("optimizer.layers.blocks.0=frozen", "optimizer.layers.tail=1e-3", "loggers=[csv]"),
    *("loss=user.py:noisy_loss", "loss.arguments.weight=2", "augment.transform=user.py:add_noise"),
]


@pytest.fixture
def recipe_path(working_directory):
    Path("user.py").write_text(USER_CODE)
    return write_recipe(working_directory, "super_resolution")


def create_experiment(recipe_path, overrides):
    recipe = load_recipe(str(recipe_path), overrides)
    return build_experiment(recipe, Reporter(False), trust_code=True)


def interrupt_at_step(monkeypatch, step):
    run_step = Trainer._run_step

    def run_or_interrupt(trainer, *batch):
        if trainer.state.step == step:
            monkeypatch.setattr(Trainer, "_run_step", run_step)
            raise KeyboardInterrupt
        run_step(trainer, *batch)

    monkeypatch.setattr(Trainer, "_run_step", run_or_interrupt)
    return pytest.raises(KeyboardInterrupt)


def test_options_match_a_plain_training_loop(recipe_path):
    overrides = [
        *("model.arguments.batch_norm=false", "task.loss=mse", "schedule.warmup=0"),
        *("schedule.epochs=2", "schedule.validations=1", "schedule.micro_batches=2"),
        *("schedule.decay=step", "schedule.milestones=[1]", "optimizer.name=adam"),
        *("optimizer.weight_decay=0.1", "optimizer.ema_decay=0.5"),
        "optimizer.layers={head: Frozen, tail: '0.001'}",
    ]
    result = pcp.run(recipe_path, overrides, out="run")
    experiment = create_experiment(recipe_path, overrides)
    model, states = experiment.model, []
    groups = [
        {"params": [p], "lr": 1e-3 if "tail" in name else 0.02, "weight_decay": 0.1 * (p.dim() > 1)}
        for name, p in model.named_parameters()
        if "head" not in name
    ]
    optimizer = torch.optim.Adam(groups)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])
    for step in range(7):  # two epochs of 14 images, in batches of 4
        x, target = Batches(experiment)[step]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
        scheduler.step()
        states.append(copy.deepcopy(model.state_dict()))
    assert result.best_step == 7
    assert_close(read_last_weights("run"), states[-1], atol=1e-5, rtol=1e-4)
    weights = [0.5**age for age in reversed(range(7))]
    average = {
        key: sum(w * state[key] for w, state in zip(weights, states, strict=True)) / sum(weights)
        for key in states[0]
    }
    assert_close(dict(pcp.load("run/model").state_dict()), average, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "extra", [[], pytest.param(["compile=true", "hardware.workers=1"], marks=pytest.mark.slow)]
)
def test_all_options_resume_exactly(recipe_path, monkeypatch, extra):
    overrides = [*ALL_OPTIONS, *extra, "schedule.checkpoint_seconds=0"]
    expected = pcp.run(recipe_path, overrides, out="uninterrupted", trust_code=True)
    with interrupt_at_step(monkeypatch, 6):
        pcp.run(recipe_path, overrides, out="resumed", trust_code=True)
    with pytest.raises(pcp.PcpError, match=r"loss=.* and augment.transform=.*--trust-code"):
        pcp.run("resumed")
    assert pcp.run("resumed", trust_code=True).scores == expected.scores
    first, second = (torch.load(f"{name}/checkpoint.pt") for name in ("resumed", "uninterrupted"))
    for key in ("model", "average", "best_model"):
        assert_close(first[key], second[key], rtol=0, atol=0)
    assert read_history("resumed") == read_history("uninterrupted")
    assert read_logged_losses("resumed") == read_logged_losses("uninterrupted")
    assert list(read_logged_losses("resumed")) == list(range(1, 12))
    assert pcp.evaluate("resumed") == {"test": expected.scores["test"]}  # it needs no code


def read_logged_losses(directory):
    paths = sorted(Path(directory).glob("logs/csv/*/metrics.csv"))
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    return {int(row["step"]): row["loss"] for row in rows if row["loss"]}


@pytest.mark.slow
def test_options_run_in_two_processes(recipe_path):
    overrides = [*ALL_OPTIONS[:-3], "model.arguments.batch_norm=false", "task.loss=mse"]
    launch_processes("torchrun", "-m", "pcp_core", "run", recipe_path, *overrides, "--out", "two")
    pcp.run(recipe_path, overrides, out="one")
    assert_close(read_last_weights("two"), read_last_weights("one"), atol=1e-4, rtol=1e-3)


def test_frozen_layers_keep_their_weights_and_statistics(recipe_path):
    overrides = ["optimizer.layers={'*': frozen, blocks.0.norm2: 0.1, '*.conv1.bias': 0.01}"]
    pcp.run(recipe_path, overrides, out="run")
    initial = create_experiment(recipe_path, overrides).model.state_dict()
    changed = {k for k, v in read_last_weights("run").items() if not torch.equal(v, initial[k])}
    assert changed == {"blocks.0.conv1.bias", *(k for k in initial if "blocks.0.norm2" in k)}


def test_early_stopping_counts_ties_and_survives_a_resumption(recipe_path, monkeypatch):
    scores = iter([1, 3, 2, 3, 9])
    monkeypatch.setattr("pcp_core.training.trainer.score_set", lambda *_: {"psnr": next(scores)})
    overrides = ["schedule.validations=6", "schedule.early_stopping=2"]
    with interrupt_at_step(monkeypatch, 3):
        pcp.run(recipe_path, overrides, out="run")
    assert pcp.run("run").best_step == 4
    Path("run/results.json").unlink()
    assert pcp.run("run").best_step == 4
    assert [row["step"] for row in read_history("run")] == ["1", "2", "3", "4"]


@given(st.integers(2, 60), st.sets(st.integers(1, 59), min_size=1, max_size=3))
def test_step_decay_matches_torch(step_count, milestones):
    milestones = sorted(step % (step_count - 1) + 1 for step in milestones)
    settings = Schedule(steps=step_count, decay="step", milestones=milestones, warmup=0)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
    for step in range(step_count):
        rate = StepSchedule(settings, 1).compute_learning_rate(0.5, step)
        assert rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_tensorboard_gets_each_step(recipe_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    pcp.run(recipe_path, ["loggers=[tensorboard]"], out="run")
    events = EventAccumulator("run/logs/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    expected = [float(row["validation_psnr"]) for row in read_history("run")]
    assert [event.value for event in events.Scalars("validation_psnr")] == pytest.approx(expected)


def test_torchvision_transform_moves_the_mask_with_the_image(working_directory):
    recipe_path = write_recipe(working_directory, "segmentation")
    flip = "{name: torchvision.transforms.v2:RandomVerticalFlip, arguments: {p: 1}}"
    x, target = Batches(create_experiment(recipe_path, []))[0]
    flipped = Batches(create_experiment(recipe_path, [f"augment.transform={flip}"]))[0]
    assert_close(flipped, (x.flip(-2), target.flip(-2)))


def test_transform_gets_a_classifier_input_before_normalization(working_directory, recipe_path):
    recipe_path = write_recipe(working_directory, "classification")
    batches = Batches(create_experiment(recipe_path, ["augment.transform=user.py:keep_in_range"]))
    assert_close(batches[0], Batches(create_experiment(recipe_path, []))[0])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("schedule={steps: 3, epochs: 2}", "either steps or epochs"),
        ("schedule.micro_batches=3", "multiple of micro_batches=3"),
        ("schedule.milestones=[3]", "need decay=step"),
        ("schedule={epochs: 9, decay: step, milestones: [30]}", "below epochs=9"),
        ("optimizer.layers.tial=0.1", "matches no layer or parameter"),
        ("optimizer.layers.tail=0", "a learning rate above 0 or 'frozen'"),
        ("optimizer.layers.*=frozen", "no parameters to train. Check optimizer.layers"),
        ("loss=dice", "Choose a built-in loss with task.loss"),
        ("loss=user.py:missing", "Could not build loss="),
        ("loss={name: torch.nn:L1Loss, arguments: {reduction: none}}", "expected a scalar"),
        ("augment.transform=torch:relu", "must take and return an input and its target"),
        ("augment.transform=user.py:add_unseeded_noise", "different results for one seed"),
        ("loggers=[wandb]", "expected csv, tensorboard, module:callable"),
    ],
)
def test_invalid_option_is_rejected_before_the_directory_exists(recipe_path, override, message):
    with pytest.raises(pcp.PcpError, match=message):
        pcp.run(recipe_path, [override], trust_code=True)
    assert not Path("runs").exists()


def test_run_resumes_after_its_task_gains_a_default_metric(working_directory):
    recipe_path = write_recipe(working_directory, "segmentation", schedule={"steps": 1})
    expected = pcp.run(recipe_path, ["metrics=[dice, cross_entropy]"], out="run")
    assert pcp.run(recipe_path, out="run", resume=True) == expected
    with pytest.raises(pcp.PcpError, match="another metrics"):
        pcp.run(recipe_path, ["metrics=[iou]"], out="run", resume=True)
