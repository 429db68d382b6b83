import json
from pathlib import Path

import jsonschema
import pytest

import pcp_core as pcp
from pcp_core.converter.plan import Plan
from pcp_core.recipes.loading import get_recipe_registry, load_recipe
from pcp_core.recipes.schema import build_json_schema
from pcp_core.utils.serialization import format_yaml, read_yaml
from tests.commands import run_cli, run_cli_json

MINIMAL_RECIPE = "task: segmentation\nmodel: unet\ndata: {train: images}\nschedule: {steps: 010}\n"
pytestmark = pytest.mark.usefixtures("working_directory")


def load_text(text, *overrides):
    Path("r.yaml").write_text(text)
    return load_recipe("r.yaml", overrides)


@pytest.mark.parametrize("name", get_recipe_registry().registrations)
def test_built_in_recipes_are_valid_and_start_with_usage_comment(name):
    subcommand = "compare" if name.startswith("study-") else "run"
    assert run_cli("recipes", "show", name).stdout.startswith(f"# pcp {subcommand} {name}")
    raw = read_yaml(get_recipe_registry().get_item(name))
    for content in (raw, run_cli_json("validate", name)["recipe"]):
        jsonschema.validate(content, build_json_schema())


def test_published_schema_is_current_and_strict():
    published = json.loads((Path(__file__).parents[3] / "docs" / "recipe.schema.json").read_bytes())
    assert published["$defs"].keys() == build_json_schema()["$defs"].keys()
    for name, definition in {**build_json_schema()["$defs"], "": build_json_schema()}.items():
        stored = published["$defs"].get(name, published)
        assert stored.get("properties", {}).keys() == definition.get("properties", {}).keys()
    content = read_yaml(get_recipe_registry().get_item("unet"))
    content["task"]["sise"] = 3
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content, published)


def test_exponents_and_leading_zeros_parse_as_numbers():
    recipe = load_text(MINIMAL_RECIPE + "optimizer: {lr: 1e-3, weight_decay: 5.E-2, clip_norm: 1}")
    assert (recipe.optimizer.lr, recipe.optimizer.weight_decay) == (0.001, 0.05)
    assert (recipe.optimizer.clip_norm, recipe.schedule.steps) == (1, 10)


def test_all_errors_are_reported_together():
    text = """
task: {name: segmentation, sise: 64}
model: unte
padding: acpc
layers: {head: [zero, pcp]}
data: {train: {path: a, limt: 3}, validation: 1.5}
optimiser: {}
optimizer: {lr: fast, name: lion}
schedule: {batch_size: true}
metrics: [dise]
"""
    with pytest.raises(pcp.PcpError) as exception_info:
        load_text(text)
    lines = str(exception_info.value).splitlines()
    expected = [
        "unknown key 'task.sise'. Did you mean 'size'",
        "model.name: Unknown model 'unte'. Did you mean 'unet'",
        "padding: Unknown padding strategy 'acpc'. Did you mean 'apcp'",
        "layers.head: 'pcp' cannot pad a single axis",
        "unknown key 'data.train.limt'. Did you mean 'limit'",
        "data.validation: expected a number below 1, got 1.5",
        "unknown key 'optimiser'. Did you mean 'optimizer'",
        "optimizer.lr: expected a number, got 'fast'",
        "optimizer.name: expected 'adamw', 'adam' or 'sgd'",
        "schedule: expected either steps or epochs",
        "schedule.batch_size: expected an integer, got True",
        "metrics: unknown metric 'dise'. Did you mean 'dice'",
    ]
    assert len(lines) == len(expected)
    for prefix in expected:
        assert any(line.startswith(f"r.yaml: {prefix}") for line in lines), prefix


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_RECIPE + "model: srresnet", "line 5, is not valid YAML: duplicate key 'model'"),
        ("", "must hold keys"),
        ("a: &a [*a, *a]", "more than 100,000 values"),
        pytest.param(
            "k0: &k0 {a: 1}\n"
            + "".join(f"k{i + 1}: &k{i + 1} {{<<: [*k{i}, *k{i}]}}\n" for i in range(60)),
            "more than 100,000 values",
            id="merges",
        ),
        pytest.param("a: " + "[" * 32 + "]" * 32, "more than 32 levels", id="deep"),
        pytest.param("a: " + "[" * 5000, "more than 32 levels", id="very deep"),
        pytest.param("#" * 2**20 + "\n", "larger than 1 MiB", id="large"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (MINIMAL_RECIPE + "format: 2", "format: expected 1, got 2"),
    ],
)
def test_invalid_files_are_rejected(text, message):
    with pytest.raises(pcp.PcpError, match=message):
        load_text(text)


def test_overrides_expand_shorthand_sections():
    recipe = load_text(
        MINIMAL_RECIPE + "padding: apcp",
        *(
            "task.size=64",
            "model.arguments.width=4",
            "padding.channels=sum",
            "data.train.masks=2024",
        ),
        *("layers.down1.0=reflect", "metrics=[cross_entropy]", "optimizer.lr=3e-4"),
    )
    assert (recipe.task.size, recipe.model.arguments) == (64, {"width": 4})
    assert recipe.padding == {"name": "apcp", "channels": "sum"}
    assert recipe.layers == {"down1.0": "reflect"}
    assert (recipe.data.train.path, recipe.data.train.masks) == ("images", "2024")
    assert (recipe.metrics, recipe.optimizer.lr) == (["cross_entropy"], 3e-4)


def test_file_paths_resolve_against_file_and_overrides_against_cwd(working_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(working_directory / "home"))
    file = working_directory / "my é" / "r.yaml"
    file.parent.mkdir()
    file.write_text(MINIMAL_RECIPE, "utf-8-sig", newline="\r\n")
    for overrides, root in [
        ([], "my é"),
        (["data.root=data"], "data"),
        (["data.root=~/d"], "home/d"),
    ]:
        actual = load_recipe(str(file), overrides).data.get_sources()["train"].path
        assert Path(actual) == working_directory.resolve() / root / "images"


def test_recipes_copy_never_overwrites():
    assert "quickstart" in [row["name"] for row in run_cli_json("recipes")]
    assert run_cli_json("recipes", "copy", "unet") == {"out": "unet.yaml"}
    assert "File exists" in run_cli("recipes", "copy", "srresnet", "unet.yaml").stderr
    assert "lungs" in run_cli_json("validate", "unet.yaml")["missing_data"][0]


@pytest.mark.parametrize(
    "text", ["1.10", "01", "08", "yes", "No", "2024", "1_0", "1e3", "2024-13-01"]
)
def test_string_fields_are_not_coerced(text):
    recipe = load_text(
        f"task: segmentation\nmodel: unet\nschedule: {{steps: 1}}\ndescription: {text}\n"
        f"layers: {{{text}: reflect}}\ndata: {{train: {text}, classes: [{text}, null],\n"
        f"  test: {{{text}: {{path: {text}, split: {text}}}}}}}"
    )
    data = recipe.data
    assert (recipe.description, recipe.layers) == (text, {text: "reflect"})
    assert (data.train.path, data.classes) == (text, [text, "null"])
    assert (data.test[text].path, data.test[text].split) == (text, text)
    assert load_text(format_yaml(recipe.model_dump(mode="json"))) == recipe
    data = load_text(MINIMAL_RECIPE, f"data.train={text}", f"data.classes=[{text}, b]").data
    assert (data.train.path, data.classes) == (text, [text, "b"])
    Path("plan.yaml").write_text(f"layers: {{{text}: pcp}}\ninclude: {text}\nexclude: [{text}]")
    plan = Plan.parse_text("plan.yaml")
    assert (plan.layers, plan.include, plan.exclude) == ({text: "pcp"}, text, [text])


def test_override_preserves_path_with_yaml_syntax():
    for path in ("scans #2", "[v2] scans", "a: b", "*new"):
        assert load_text(MINIMAL_RECIPE, f"data.train={path}").data.train.path == path


def test_empty_sections_uppercase_names_and_quoted_numbers_load():
    recipe = load_text(
        """
task: {name: segmentation, size: "64", channels: '3', classes: }
model: {name: unet, arguments: }
padding: APCP
layers:
augment:
hardware: ~
data: {train: images, validation: "0.2", test: "3", value_range: ["0", "4095"]}
optimizer: {name: AdamW, lr: "1e-2"}
schedule: {steps: "10", batch_size: 08}
"""
    )
    expected = load_text(
        MINIMAL_RECIPE,
        *("task.size=64", "task.channels=3", "padding=APCP", "optimizer.lr=0.01"),
        *("data.validation=0.2", "data.test=3", "data.value_range=[0, 4095]"),
        "schedule.batch_size=8",
    )
    assert recipe == expected
    assert pcp.get_strategy(recipe.padding) == pcp.get_strategy("apcp")


def test_numeric_directory_name_is_disambiguated():
    Path("2024").mkdir()
    Path("01").mkdir()
    assert load_text(MINIMAL_RECIPE, 'data.validation="2024"').data.validation.path == "2024"
    assert load_text(MINIMAL_RECIPE, "data.validation=01").data.validation.path == "01"
    with pytest.raises(pcp.PcpError, match="2024 is both an image count and a directory"):
        load_text(MINIMAL_RECIPE, "data.validation=2024")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data=3", "data: expected a mapping of keys to values, got '3'"),
        ("metrics=dice", "metrics: expected a list, got 'dice'"),
        ("metrics=[]", "metrics: expected a length of at least 1, got []"),
        ("augment.flip=2", "augment.flip: expected true or false, got 2"),
        ("optimizer.lr=.inf", "optimizer.lr: expected a finite number, got inf"),
        ("optimizer.lr=0", "optimizer.lr: expected a number above 0, got 0"),
        ("seed=4294967296", "seed: expected a number below 4294967296, got 4294967296"),
        ("task.dims=4", "task.dims: expected 2 or 3, got 4"),
        ("data.value_range=[2, 1]", "data.value_range: expected [low, high], got [2.0, 1.0]"),
        ("schedule=", "schedule: this key is required"),
    ],
)
def test_errors_report_key_value_and_expected_type(override, message):
    with pytest.raises(pcp.PcpError) as exception_info:
        load_text(MINIMAL_RECIPE, override)
    assert str(exception_info.value) == f"r.yaml: {message}."
