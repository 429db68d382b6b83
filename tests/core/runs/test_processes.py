"""Output directories, child processes and launchers."""

import multiprocessing
import os
import subprocess
import sysconfig
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.recipes.loading import load_recipe
from pcp_core.recipes.schema import Hardware
from pcp_core.reporting.progress import Reporter
from pcp_core.runs import hardware
from pcp_core.runs.experiment import build_experiment
from pcp_core.training.batches import Batches
from tests.commands import run_cli_json
from tests.fault_injection import capture_crash_states
from tests.toy_data import write_recipe


@pytest.fixture
def recipe_path(working_directory, disable_plotting):
    schedule = {"steps": 2, "batch_size": 2, "validations": 2}
    return write_recipe(working_directory, "super_resolution", schedule=schedule)


@pytest.mark.parametrize("out", [".", "{}/empty", "{}/symlink", "{}/dangling"])
def test_run_reuses_existing_empty_directory(working_directory, recipe_path, monkeypatch, out):
    Path("empty").mkdir()
    Path("empty/.gitkeep").touch()
    Path("symlink").symlink_to("empty")
    Path("dangling").symlink_to("absent")
    monkeypatch.chdir("empty")
    pcp.run(recipe_path, out=out.format(working_directory))
    assert Path.cwd().samefile(working_directory / "empty")
    assert Path(out.format(working_directory), "results.json").is_file()


def test_run_resumes_after_kill_during_directory_creation(working_directory, recipe_path):
    def is_creation(event, path):
        return (
            event == "os.rename"
            and Path(path).parent == working_directory / "run"
            and path.endswith(("run.json", "splits.json"))
        )

    Path("run").mkdir()
    states = capture_crash_states(
        lambda: pcp.run(recipe_path, out=working_directory / "run"),
        working_directory / "run",
        working_directory / "states",
        is_creation,
    )
    assert len(states) == 3
    assert len({str(pcp.run(recipe_path, out=state, resume=True).scores) for state in states}) == 1


@pytest.mark.slow
def test_child_processes_import_nothing_from_the_working_directory(working_directory):
    recipe_path = write_recipe(
        working_directory, "super_resolution", schedule={"steps": 1, "batch_size": 2}
    )
    for module in ("psutil", "loky", "signal", "pickle", "multiprocessing"):
        Path(f"{module}.py").write_text("open('imported', 'w')\nraise ImportError")
    command = [Path(sysconfig.get_path("scripts"), "pcp"), "compare", recipe_path, "--shard", "0/2"]
    options = ["--padding", "zero,apcp", "--seeds", "2", "--jobs", "2"]
    subprocess.run([*command, *options], check=True, timeout=200)
    assert not Path("imported").exists()


def test_batches_pickle_without_shared_memory(recipe_path):
    experiment = build_experiment(load_recipe(str(recipe_path)), Reporter(False), trust_code=False)
    experiment.task.local_function = lambda: None  # like a task defined in a notebook
    batches = Batches(experiment)
    copied = ForkingPickler.loads(ForkingPickler.dumps(batches))
    assert not any(t.is_shared() for prepared in batches.images.cache.values() for t in prepared)
    assert_close(copied[3], batches[3], rtol=0, atol=0)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_data_workers_run_without_fork(recipe_path, method):
    previous_method = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        assert pcp.run(recipe_path, ["hardware.workers=1"]).scores == pcp.run(recipe_path).scores
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


@pytest.mark.parametrize("initial_precision", ["32-true", "16-mixed"])
def test_resume_restores_gradient_scaler(recipe_path, monkeypatch, initial_precision):
    def launch_with_scaler(settings):
        """Add the gradient scaler that Fabric creates only for GPUs."""
        scaler = torch.amp.GradScaler("cpu", init_scale=8 if not Path("run").exists() else 4)
        is_half = settings.precision == "16-mixed"
        return Fabric(
            accelerator="cpu",
            plugins=MixedPrecision("16-mixed", "cpu", scaler) if is_half else None,
        )

    def raise_interrupt(trainer, save_model):
        raise KeyboardInterrupt

    monkeypatch.setattr("pcp_core.training.run.launch_fabric", launch_with_scaler)
    with monkeypatch.context() as patch:
        patch.setattr("pcp_core.training.trainer.Trainer._write_progress", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            pcp.run(recipe_path, [f"hardware.precision={initial_precision}"], out="run")
    pcp.run("run", ["hardware.precision=16-mixed"])
    checkpoint = torch.load("run/checkpoint.pt")
    assert checkpoint["state"]["step"] == 2
    assert checkpoint["precision"]["scale"] == (8 if initial_precision == "16-mixed" else 4)


@pytest.mark.parametrize(
    "variables",
    [
        {"NTASKS": "2"},
        {"NTASKS": "4", "NTASKS_PER_NODE": "2", "NNODES": "2"},
        {"NTASKS": "2", "STEP_ID": "4294967290"},
        {"NTASKS": "2", "STEP_ID": "0", "JOB_NAME": "bash", "PROCID": "1"},
        {"NTASKS": "1", "STEP_ID": "0"},
    ],
)
def test_slurm_allocation_without_parallel_step_uses_one_node(recipe_path, monkeypatch, variables):
    job = {"NNODES": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "job"}
    monkeypatch.setattr(
        os, "environ", os.environ | {f"SLURM_{k}": v for k, v in (job | variables).items()}
    )
    scores = run_cli_json("run", recipe_path, "--out", "run")["scores"]
    assert run_cli_json("eval", "run")["scores"]["test"] == pytest.approx(scores["test"], rel=1e-3)
    monkeypatch.setattr(Fabric, "launch", lambda fabric: None)
    strategy = hardware.launch_fabric(Hardware(accelerator="cpu", devices=2)).strategy
    assert (strategy.num_processes, strategy.num_nodes) == (2, 1)
    assert not strategy.cluster_environment.creates_processes_externally
