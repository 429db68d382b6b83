import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.catalog.registration import register_model
from pcp_core.models import registry
from tests.commands import run_cli, run_cli_json
from tests.toy_data import write_recipe

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"
INPUT = torch.ones(1, 3, 8, 8)


@pytest.fixture
def saved_directory(working_directory):
    return pcp.save(pcp.create_model("srresnet", "spcp", channels=2, blocks=1), "saved")


def list_model_names(*pattern):
    return [row["name"] for row in run_cli_json("models", "list", *pattern)]


def test_registered_run_retains_recipe_and_scores_and_loads_by_name(working_directory):
    result = pcp.run(write_recipe(working_directory, "super_resolution"))
    expected = pcp.create_model(result.folder)(INPUT)
    output = run_cli("models", "add", result.folder, "srresnet.mine").stdout
    assert output == "Added srresnet.mine@1.\n"
    shutil.rmtree("runs")
    details = run_cli_json("models", "show", "srresnet.mine")
    assert (details["scores"], details["recipe"]["padding"]) == (result.scores, "apcp")
    assert details["padding"] == ["apcp:channels=mean:differentiable=false"]
    assert pcp.create_model("srresnet.mine@1")(INPUT).equal(expected)
    assert pcp.evaluate("srresnet.mine") == {"test": result.scores["test"]}
    converted = run_cli_json("convert", "srresnet.mine", "--padding", "zero")
    assert converted["out"] == "srresnet.mine-zero"
    assert pcp.run("super_resolution.yaml", ["model=srresnet.mine"]).scores != result.scores


def test_eval_rejects_changed_training_data(working_directory):
    pcp.run(write_recipe(working_directory, "super_resolution"), out="run")
    run_cli_json("models", "add", "run", "mine")
    shutil.copy("photos/red/0.png", "photos/a.png")
    for name in ("run", "mine"):
        assert "The data has changed" in run_cli("eval", name).stderr


def test_versions_increment_and_are_never_reused(saved_directory):
    for options in ([], ["--version", "best"], []):
        run_cli_json("models", "add", saved_directory, "mine", *options)
    assert list_model_names("mine") == ["mine@1", "mine@2", "mine@best"]
    assert run_cli_json("models", "show", "mine")["version"] == "2"
    assert (
        "mine@best exists"
        in run_cli("models", "add", saved_directory, "mine", "--version", "best").stderr
    )
    assert "several versions" in run_cli("models", "remove", "mine").stderr
    assert run_cli_json("models", "remove", "mine@2") == {"removed": "mine@2"}
    assert run_cli_json("models", "add", saved_directory, "mine")["version"] == "3"
    assert "has no version '2'" in run_cli("models", "show", "mine@2").stderr


def test_concurrent_writers_get_distinct_versions(saved_directory):
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda _: register_model(str(saved_directory), "mine"), range(8)))
    assert sorted(entry.version for entry in entries) == list("12345678")
    assert all(
        pcp.create_model(e.versioned_name)(INPUT).equal(pcp.load(saved_directory)(INPUT))
        for e in entries
    )


@pytest.mark.parametrize("name", ["../out", "a/b", "A", "", "resnet50", "unet", "srresnet.coco_x2"])
def test_invalid_or_reserved_names_are_rejected(saved_directory, name):
    assert run_cli("models", "add", saved_directory, name).exit_code == 1
    assert run_cli("models", "remove", name).exit_code == 1
    assert not registry.get_registry_root().exists()


@pytest.mark.parametrize("file", ["pcp.json", "*.safetensors"])
def test_modified_entry_is_rejected(saved_directory, file):
    register_model(str(saved_directory), "mine")
    with next(registry.locate_entry("mine").glob(file)).open("ab") as stream:
        stream.write(b" ")
    with pytest.raises(pcp.PcpError, match="altered"):
        pcp.create_model("mine")
    assert run_cli_json("models", "remove", "mine") == {"removed": "mine@1"}


def test_list_and_show_cover_cards_and_timm():
    assert {"unet", "srresnet.coco_x2"} <= set(list_model_names())
    assert {"densenet-121", "densenet-121.ra_in1k", "densenet121"} <= set(
        list_model_names("densenet*121*")
    )
    assert "resnet50.a1_in1k" in run_cli_json("models", "show", "resnet50")["pretrained"]
    assert "multiples of 8" in run_cli("models", "show", "unet").stdout
    assert "no pretrained weights" in run_cli("convert", "unet", "--padding", "pcp").stderr


def test_plugin_cards_build_and_report_name_conflicts(register_strategies, tmp_path):
    for name in ("small", "unet"):
        card = f"{{name: {name}, summary: s, task: t, builder: 'tests.layers:create_small_net'}}"
        (tmp_path / f"{name}.yaml").write_text(card)

    class Plugin:
        @pcp.hookimpl
        def pcp_models(self):
            return tmp_path.glob("*.yaml")

    register_strategies(plugin=Plugin())
    model = pcp.create_model("small", "pcp").eval()
    assert pcp.load(pcp.save(model, tmp_path / "saved"))(INPUT).equal(model(INPUT))
    with pytest.raises(pcp.PcpError, match="'unet' is registered by pcp-padding and Plugin"):
        pcp.create_model("unet")


def test_format_1_registry_loads(monkeypatch):
    monkeypatch.setenv("PCP_HOME", str(FIXTURES / "home"))
    expected = safetensors.torch.load_file(FIXTURES / "expected.safetensors")
    model = pcp.create_model("tiny@1")
    assert_close(model(expected["input"]), expected["registry"], atol=1e-5, rtol=1e-4)
    details = run_cli_json("models", "show", "tiny")
    assert details["recipe"]["schedule"]["steps"] == 6
    assert list(details["scores"]) == ["validation", "test"]
