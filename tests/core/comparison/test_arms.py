import shutil
from pathlib import Path

import pytest

import pcp_core as pcp
from pcp_core.comparison import charts
from pcp_core.comparison.arms import parse_arms
from pcp_core.comparison.sweep import Sweep
from tests.commands import run_cli, run_cli_json
from tests.toy_data import write_recipe

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-2-comparison"
EMPTY_SHARD = (99, 100)  # inspects and records the arms, and trains none
NETWORK = """
from torch import nn
def build():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"),
        nn.ReflectionPad2d(1),
        nn.Conv2d(2, 1, 3),
    )
"""


def record_arms(recipe, overrides=(), **options):
    defaults = {"out": "sweep", "seeds": 2, "jobs": 1, "shard": EMPTY_SHARD, "trust_code": True}
    return pcp.compare(recipe, overrides, **defaults | options)


@pytest.fixture
def code_recipe_path(recipe_path):
    Path("network.py").write_text(NETWORK)
    schedule = {"steps": 1, "batch_size": 2, "validations": 1}
    options = {"model": "network.py:build", "padding": None, "schedule": schedule}
    return write_recipe(recipe_path.parent, "segmentation", **options)


def test_parse_arms_keeps_spaces_and_quotes_in_values():
    texts = ["base", ' a:b=c  layers={"*": reflect}  data.train=my photos layers.up*.0=zero']
    overrides = ['layers={"*": reflect}', "data.train=my photos", "layers.up*.0=zero"]
    assert parse_arms(texts) == {"base": [], "a:b=c": overrides}


def test_every_output_states_what_each_arm_ran(code_recipe_path):
    arms = ["--arm", "base", "--arm", "apcp padding=apcp layers.2=circular optimizer.lr=3e-3"]
    options = ("--trust-code", "--jobs", 1)
    result = run_cli("compare", code_recipe_path, *arms, "--seeds", 2, "--out", "sweep", *options)
    assert result.exit_code == 0, result.stderr
    names = ("report.html", "results.md", "results.tex", "results.csv", "scores.csv")
    for text in [result.stdout, *(Path("sweep", name).read_text("utf-8") for name in names)]:
        for expected in ("reflect", "apcp; circular in 2", "optimizer.lr=0.003"):
            assert expected in text
    assert "apcp (circular in 1 of 2 layers)" in result.stdout
    assert "power of 80%" in result.stdout
    Path("network.py").unlink()  # a finished comparison opens without its code
    output = run_cli_json("compare", "sweep")
    expected = {"label": "base", "padding": "reflect", "settings": "optimizer.lr=0.02"}
    assert output["arms"]["base"] == expected
    assert [verdict["padding"] for verdict in output["verdicts"][:2]] == ["base", "apcp"]
    assert (output["power"], output["verdicts"][1]["detectable"] > 0) == (0.8, True)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", "padding=apcp:channels=mean description=other"),
        ("padding=null", "padding=zero/zero"),
        ("padding=zero layers.*=reflect", "padding=apcp layers.*=reflect"),
        ("padding=reflect", "padding=null layers.*=reflect"),
        ("", "optimizer.lr=2e-2 model.arguments.dropout=0.5 data.cache_mb=1"),
    ],
)
def test_identical_arms_are_rejected_before_writing(first, second, recipe_path):
    with pytest.raises(pcp.PcpError, match="'a' and 'b' are identical"):
        record_arms(recipe_path, arms={"a": first, "b": second})
    assert not Path("sweep").exists()


def test_original_padding_of_model_counts_as_its_strategy(code_recipe_path):
    with pytest.raises(pcp.PcpError, match=r"identical.*\(reflect\)"):
        record_arms(code_recipe_path, arms={"a": [], "b": ["padding=reflect"]})
    arms = record_arms(code_recipe_path, arms={"zero": [], "b": ["padding=zero"]}).arms
    assert [arm.label for arm in arms.values()] == ["zero (reflect in 2 of 2 layers)", "b"]


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("b seed=1", "cannot change seed"),
        ("b metrics=[dice]", "cannot change metrics"),
        ("b task=super_resolution metrics=[psnr]", "cannot change (metrics|task.name)"),
        ("b hardware.workers=1", "cannot change hardware.workers"),
        ("b data.split_seed=1", "data.split_seed changes the test images"),
        ("b data.train.limit=18", "test images. To vary the training data"),
        ("b task.size=24", "task.size changes the test targets"),
        ("b optimizer.lrr=1", "Arm 'b': unknown key 'optimizer.lrr'"),
        ("b layers.missing=zero", "Arm 'b': .*matches no layer"),
        ("padding=zero", "expected 'NAME key=value"),
        ("a padding=zero", "named twice"),
        ("A padding=zero", "share a directory"),
        (".. padding=zero", "name '..' is invalid"),
    ],
)
def test_invalid_arms_are_rejected_before_writing(arm, message, recipe_path):
    with pytest.raises(pcp.PcpError, match=message):
        record_arms(recipe_path, arms=parse_arms(["a", arm]))
    assert not Path("sweep").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [("task.scale=3", "test (targets|inputs)"), ("task.patch=6", "definition of mse_border")],
)
def test_task_options_must_preserve_the_problem(override, message, working_directory):
    path = write_recipe(working_directory, "super_resolution", padding=None)
    with pytest.raises(pcp.PcpError, match=message):
        record_arms(path, ["task.patch=4", "data.train.limit=8"], arms={"a": [], "b": [override]})


@pytest.mark.slow
def test_arms_may_differ_in_model_input_size_and_training_data(recipe_path):
    path = write_recipe(recipe_path.parent, "classification", padding=None)
    Path("held-out/red").mkdir(parents=True)
    for name in ("0.png", "2.png"):
        shutil.move(Path("photos/red", name), "held-out/red")
    arms = {"a": [], "b": "task.size=24 model.arguments.growth=4", "c": "data.train.limit=12"}
    result = record_arms(path, ["data.test={new: held-out}"], arms=arms, shard=(0, 1))
    assert (result.failed, result.pending) == ({}, [])
    runs = [Sweep.from_directory(Path("sweep")).find_first_run(name) for name in arms]
    assert [len(run.read_splits()["train"]) for run in runs] == [14, 14, 8]
    assert "Cost on 1×3×24×24" in Path("sweep/results.md").read_text("utf-8")


def test_started_arm_keeps_its_overrides_even_after_it_was_dropped(code_recipe_path):
    record_arms(code_recipe_path, arms={"a": "optimizer.lr=0.1", "b": []}, shard=(0, 4))
    record_arms(code_recipe_path, arms={"b": "padding=pcp", "c": []})
    assert record_arms(code_recipe_path).arms["b"].padding == "pcp"
    with pytest.raises(pcp.PcpError, match=r"'a' .* started with another optimizer"):
        record_arms(code_recipe_path, arms={"a": "optimizer.lr=0.2", "b": []})


def test_arm_may_change_schedule_length_and_layer_rates(recipe_path):
    arms = {"a": [], "b": "schedule.epochs=1 optimizer.layers.down1.0=frozen"}
    record_arms(recipe_path, arms=arms)
    recipe = Sweep.from_directory(Path("sweep")).arms["b"].recipe
    assert (recipe.schedule.steps, recipe.schedule.epochs) == (None, 1)
    assert recipe.optimizer.layers == {"down1.0": "frozen"}


def test_changed_model_code_is_refused(code_recipe_path):
    record_arms(code_recipe_path, paddings="zero,pcp", shard=(0, 4))
    record = Path("sweep/comparison.json").read_bytes()
    Path("network.py").write_text(NETWORK.replace("Reflection", "Replication"))
    with pytest.raises(pcp.PcpError, match=r"arm 'zero' has changed.*model \(network differs\)"):
        record_arms(code_recipe_path, shard=(0, 1))
    assert Path("sweep/comparison.json").read_bytes() == record


@pytest.mark.slow
def test_arms_of_separate_calls_must_share_their_code(code_recipe_path):
    record_arms(code_recipe_path, paddings="zero,pcp", shard=(0, 4))
    Path("network.py").write_text(NETWORK.replace("Reflection", "Replication"))
    record_arms(code_recipe_path, paddings="apcp,spcp", shard=(0, 4))
    for name in ("zero", "apcp"):
        shutil.copytree(f"sweep/runs/{name}/seed-0", f"sweep/runs/{name}/seed-1")
    with pytest.raises(pcp.PcpError, match="'zero' and 'apcp' were started with different code"):
        record_arms(code_recipe_path, paddings="zero,apcp")


@pytest.mark.slow
def test_code_that_changes_during_comparison_fails_later_runs(code_recipe_path):
    Path("costs.py").write_text(
        "def compute_loss(output, target):\n"
        "    if output.requires_grad:\n"
        "        open(__file__, 'w').write('def compute_loss(a, b): return a.sum()')\n"
        "    return output.mean()\n"
    )
    overrides = ["loss=costs.py:compute_loss"]
    result = record_arms(code_recipe_path, overrides, paddings="zero,pcp", shard=(0, 2))
    assert list(result.failed) == ["zero, seed 1"]
    assert "loss (costs differs)" in result.failed["zero, seed 1"]


def test_redefined_strategy_is_refused(code_recipe_path, register_strategies):
    def define_strategy(factor):
        namespace = {"pcp": pcp, "__name__": "notebook", "FACTOR": factor}
        body = "name = 'scaled'\n def ratio(self, taps): return taps.real * FACTOR"
        exec(f"class Scaled(pcp.RatioStrategy):\n {body}", namespace)
        return namespace["Scaled"]()

    record_arms(code_recipe_path, paddings=[define_strategy(0.1), "zero"], shard=(0, 4))
    with pytest.raises(pcp.PcpError, match=r"strategy 'scaled' \(class Scaled differs\)"):
        record_arms(code_recipe_path, paddings=[define_strategy(0.2), "zero"], shard=(2, 4))
    result = record_arms(code_recipe_path, paddings=[define_strategy(0.1), "zero"], shard=(2, 4))
    assert not result.failed


def test_format_2_comparison_continues_from_another_directory(recipe_path):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    result = pcp.compare("comparison", ["data.root=."], jobs=1, shard=(3, 4), trust_code=True)
    assert (result.failed, result.pending) == ({}, ["base, seed 1"])
    assert result.arms["tuned"] == ("tuned", "apcp; reflect in down1.0", "optimizer.lr=0.003")
    recipe = Sweep.from_directory(Path("comparison")).list_trials()[3].run_directory.read_recipe()
    assert (recipe["optimizer"]["lr"], recipe["seed"]) == (0.003, 1)


def test_curves_average_the_runs_that_reached_each_step(monkeypatch):
    monkeypatch.setattr(charts, "encode_data_url", lambda figure: figure.axes[0])
    rows = [{"step": s, "loss": loss, "validation_x": 0} for s, loss in [(1, 2), (1, 4), (2, 0.01)]]
    axes = charts.plot_curves({"a": [rows[:1], rows[1:]]}, "x")
    assert axes.lines[0].get_xydata().tolist() == [[1, 3], [2, 0.01]]
    assert axes.get_yscale() == "log"
    assert "0.1" in [label.get_text() for label in axes.get_yticklabels()]


def test_restoration_arms_must_share_the_test_noise(working_directory):
    task, model = {"name": "restoration", "noise": 25, "patch": 8}, {"name": "network.py:build"}
    Path("network.py").write_text(NETWORK)
    path = write_recipe(working_directory, "super_resolution", model=model, metrics=["psnr"])
    overrides = [f"task={task}", "task.channels=1"]
    assert record_arms(path, overrides, arms={"a": [], "b": "task.patch=12"}).pending
    with pytest.raises(pcp.PcpError, match=r"task\.noise changes the test inputs"):
        record_arms(path, overrides, arms={"a": [], "b": "task.noise=5"})


@pytest.mark.slow
def test_masked_and_zero_filled_arms_train_on_a_callable_source(code_recipe_path):
    Path("source.py").write_text(
        "import torch\n"
        "def load(): return [(x, (x[0] > 0.5).long()) for x in torch.rand(16, 1, 16, 16)]"
    )
    arms = {"zero-filled": "task.masked=false", "zero": "padding=zero", "pcp": "padding=pcp"}
    overrides = ["data.train=source.py:load", "task.holes=0.25"]
    result = record_arms(code_recipe_path, overrides, arms=arms, shard=(0, 1))
    assert (result.failed, result.pending) == ({}, [])
    assert result.arms["zero-filled"].settings == "task.masked=false"
