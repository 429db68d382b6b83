import csv
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.comparison.arms import encode_directory_name
from tests.commands import run_cli, run_cli_json
from tests.layers import Gain, Ones
from tests.toy_data import save_image, write_recipe

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"
SWEEP_OPTIONS = {"paddings": "zero,apcp", "seeds": 2, "jobs": 1, "out": "sweep"}
pytestmark = pytest.mark.usefixtures("shorten_timings")


def read_details_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("sweep").rglob("details.pt")}


@pytest.mark.parametrize(
    ("task", "figure_count", "expected_texts"),
    [
        ("super_resolution", 6, ["bicubic", "overlapping tiles", "1×3×8×8", "1×3×192×192"]),
        pytest.param(
            "segmentation",
            6,
            ["dice on test", "Where the errors are", "1×1×16×16"],
            marks=pytest.mark.slow,
        ),
        ("classification", 7, ["accuracy on test", "By class"]),
    ],
)
def test_compare_writes_report_and_tables_for_each_task(
    task, figure_count, expected_texts, working_directory
):
    path = write_recipe(working_directory, task, description="<script>x</script>")
    path.write_text(path.read_text().replace("patch: 8", "patch: 8\n  tiling: patches"))
    output = run_cli_json(
        "compare", path, "--padding", "zero,zero/reflect", "--seeds", 2, "--jobs", 1
    )
    directory = Path("comparisons", task)
    page = (directory / "report.html").read_text("utf-8")
    sources = re.findall('(?:src|href)="([^"]*)', page)
    assert [source[:10] for source in sources] == ["data:image"] * figure_count
    assert all(text in page for text in expected_texts)
    assert "<script" not in page
    assert str(working_directory) not in page
    stored = json.loads((directory / "results.json").read_bytes())
    assert stored["verdicts"] == output["verdicts"]
    assert {cost["padding"] for cost in stored["costs"]} == {"zero", "zero/reflect"}
    rows = list(csv.DictReader((directory / "results.csv").read_text().splitlines()))
    assert [float(row["mean"]) for row in rows] == [v["mean"] for v in output["verdicts"]]
    for name in ("results.md", "results.tex"):
        assert "zero/reflect" in (directory / name).read_text("utf-8")
    if task == "super_resolution":
        untiled = pcp.evaluate(directory / "runs/zero/seed-1", overrides=["task.tiling=whole"])
        psnr = {tuple(s.values())[:4]: s["value"] for s in output["scores"]}
        overlapping = psnr["zero", 1, "test, overlapping tiles", "psnr"]
        assert overlapping == pytest.approx(untiled["test"]["psnr"])
        assert overlapping != pytest.approx(psnr["zero", 1, "test", "psnr"])


def test_seeds_are_paired_and_trial_matches_standalone_run(recipe_path):
    # The clipping threshold is never reached, so that arm must reproduce the baseline.
    arms = {"zero": "padding=zero", "clipped": "padding=zero optimizer.clip_norm=1e9"}
    arms["pcp"] = ["padding=pcp", "optimizer.lr=3e-3", "model.arguments.width=3"]
    result = pcp.compare(recipe_path, ["seed=7"], arms=arms, seeds=2, jobs=1, out="sweep")
    duplicate, other = (v for v in result.verdicts[:3] if v.padding != "zero")
    assert (duplicate.difference, duplicate.verdict) == (0, "not distinguishable")
    assert {score.seed for score in result.scores} == {7, 8}
    assert other.pairs == 2
    standalone = pcp.run(recipe_path, ["seed=8", *arms["pcp"]])
    models = (
        pcp.load(path / "model") for path in (standalone.folder, Path("sweep/runs/pcp/seed-8"))
    )
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_shards_and_repeated_calls_reuse_finished_runs(recipe_path):
    first = pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(0, 3))
    assert first.pending == ["apcp, seed 0", "zero, seed 1"]
    assert "2 runs are not finished" in Path("sweep/report.html").read_text("utf-8")
    previous_mtimes = read_details_mtimes()
    assert pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(1, 3)).pending == ["zero, seed 1"]
    assert not pcp.compare("sweep", seeds=3, jobs=1).pending
    assert previous_mtimes.items() < read_details_mtimes().items()
    previous_mtimes = read_details_mtimes()
    shutil.rmtree("photos")
    assert pcp.compare("sweep", paddings="apcp,zero").baseline == "apcp"
    assert read_details_mtimes() == previous_mtimes


def test_format_1_comparison_loads_and_accepts_more_seeds(recipe_path):
    def read_means(directory):
        rows = csv.DictReader((directory / "results.csv").read_text().splitlines())
        return {(row["metric"], row["padding"]): float(row["mean"]) for row in rows}

    stored = FIXTURES / "comparison"
    extended = pcp.compare(shutil.copytree(stored, "sweep"), ["data.root=."], seeds=3, shard=(4, 6))
    assert (extended.failed, extended.pending) == ({}, ["apcp, seed 2"])
    assert read_means(pcp.compare("sweep", seeds=2).folder) == pytest.approx(read_means(stored))


def test_format_1_comparison_opens_without_data_and_keeps_its_arms(recipe_path):
    result = pcp.compare(shutil.copytree(FIXTURES / "comparison", "sweep"))
    assert result.arms == {"zero": ("zero", "zero", ""), "apcp": ("apcp", "apcp", "")}
    assert result.verdicts[1].low == pytest.approx(-5.098321612234606)
    arms = {"zero": "padding=zero", "apcp": "padding=apcp optimizer.lr=0.1"}
    with pytest.raises(pcp.PcpError, match=r"'apcp' .* started with another optimizer"):
        pcp.compare("sweep", ["data.root=."], arms=arms)


def test_compare_detects_changed_recipe_or_data(recipe_path):
    pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(0, 2))
    record = Path("sweep/comparison.json").read_bytes()
    with pytest.raises(pcp.PcpError, match="started with another optimizer"):
        pcp.compare(recipe_path, ["optimizer.lr=0.5"], **SWEEP_OPTIONS)
    assert Path("sweep/comparison.json").read_bytes() == record
    for directory in ("photos", "masks"):
        save_image(f"{directory}/new.png", torch.zeros(20, 20, dtype=torch.uint8).numpy())
    result = pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(1, 4))
    assert "images differ" in result.failed["apcp, seed 0"]
    assert {score.padding for score in result.scores} == {"zero"}


def test_failed_run_is_reported_and_retried(recipe_path, register_strategies):
    class Flaky(pcp.RatioStrategy):
        name = "flaky"

        def ratio(self, taps):
            return taps.real * (torch.nan if Path("broken").exists() else 1)

    register_strategies(Flaky)
    Path("broken").touch()
    options = ("--padding", "zero,flaky", "--seeds", 2, "--jobs", 1, "--out", "sweep")
    result = run_cli("compare", recipe_path, *options)
    assert result.exit_code == 1
    assert "flaky, seed 1 failed: The loss is nan at step 1" in result.stderr
    for name in ("report.html", "results.md", "results.tex"):
        assert "flaky, seed 0 failed" in Path("sweep", name).read_text("utf-8")
    assert len(read_details_mtimes()) == 2
    Path("broken").unlink()
    assert run_cli_json("compare", "sweep", "--jobs", 1)["failed"] == {}


def test_locked_run_stays_pending(recipe_path):
    pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(0, 4))
    for name in ("details.pt", "results.json"):
        Path("sweep/runs/zero/seed-0", name).unlink()
    with FileLock("sweep/runs/zero/seed-0/.lock"):
        result = pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(0, 4))
    assert not result.failed
    assert "zero, seed 0" in result.pending


def test_workers_inherit_plugins_and_isolate_crashes(recipe_path, register_strategies):
    class Crashing(pcp.RatioStrategy):
        name = "crashing"

        def ratio(self, taps):
            if torch.initial_seed() == 1:
                os._exit(9)
            return taps.real / taps.real

    register_strategies(Crashing)
    result = pcp.compare(recipe_path, **{**SWEEP_OPTIONS, "paddings": "crashing,zero", "jobs": 2})
    assert list(result.failed) == ["crashing, seed 1"]
    assert "process died" in result.failed["crashing, seed 1"]
    assert len(read_details_mtimes()) == 3


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_compare_takes_unregistered_instances(recipe_path, register_strategies, jobs):
    class Local(pcp.ExtensionStrategy):
        name = "local"
        value: float = 0.0

        def pad(self, x, widths):
            return torch.nn.functional.pad(x, (*widths[1], *widths[0]), value=self.value)

    options = {"paddings": [Local(value=2.0), Gain()], "jobs": jobs, "shard": (0, 1 + (jobs == 1))}
    result = pcp.compare(recipe_path, **SWEEP_OPTIONS | options)
    assert not result.failed
    model = pcp.load("sweep/runs/local,value=2.0/seed-1/model")
    assert pcp.coverage(model).converted[0].strategy == "local:value=2.0"


def test_compare_rejects_instances_that_no_string_names(recipe_path, register_strategies):
    class Labelled(Ones):
        name = "labelled"
        label: str = ""

    class Unnamed(type(pcp.get_strategy("zero"))):
        pass

    for strategy, message in [(Labelled(label="a:b"), "not rebuild"), (Unnamed(), "another name")]:
        with pytest.raises(pcp.PcpError, match=message):
            pcp.compare(recipe_path, paddings=["apcp", strategy])
    assert not Path("comparisons").exists()


def test_per_side_and_per_axis_strategies_get_distinct_directories():
    assert encode_directory_name("reflect+zero") != encode_directory_name("reflect/zero")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--padding", "zero"], "two strategies or more"),
        (["--padding", "apcp,apcp:channels=mean"], "named twice"),
        (["--padding", "zero,apc"], "Did you mean 'apcp'"),
        (["--seeds", "1"], "2 to 1000 seeds"),
        (["--shard", "4/4"], "counted from 0"),
        (["--level", "95"], "such as 0.95"),
        (["--out", "photos"], "not a comparison"),
        (["padding=pcp"], "with --padding"),
        (["hardware.devices=2"], "--jobs"),
        (["data.root=nowhere"], "does not exist"),
    ],
)
def test_compare_rejects_invalid_arguments_before_writing(arguments, message, recipe_path):
    result = run_cli("compare", recipe_path, *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not Path("comparisons").exists()


def test_new_runs_reuse_stored_splits(working_directory, disable_plotting, shorten_timings):
    recipe_path = write_recipe(
        working_directory, "classification", schedule={"steps": 1, "batch_size": 2}
    )
    pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(0, 4))
    first = Path("sweep/runs/zero/seed-0")
    # Emulate a record without `pixels`: different splits, and checksums of other image sizes.
    record, splits = (json.loads((first / n).read_bytes()) for n in ("run.json", "splits.json"))
    splits["test"], splits["validation"] = splits["validation"], splits["test"]
    del record["pixels"]
    (first / "run.json").write_text(json.dumps(record | {"data": dict.fromkeys(splits, "0")}))
    (first / "splits.json").write_text(json.dumps(splits))
    assert pcp.compare(recipe_path, **SWEEP_OPTIONS, shard=(1, 4)).failed == {}
    assert json.loads(Path("sweep/runs/apcp/seed-0/splits.json").read_bytes()) == splits
