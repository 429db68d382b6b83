"""Entries are immutable and self-contained."""

import copy
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.catalog.transfer import pull_entry, push_entry
from pcp_core.models import registry, requirements
from tests.commands import run_cli, run_cli_json
from tests.core.catalog.helpers import (
    BLOCKS_SOURCE,
    INPUT,
    NET_SOURCE,
    add_model,
    compute_output,
    get_error,
    read_tree,
    write_files,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def save_code_model(monkeypatch, working_directory):
    """Return a function that saves a model as another process would, and returns its output."""

    def save_model(name, **arguments):
        with monkeypatch.context() as context, torch.no_grad():
            context.setattr(sys, "path", [str(working_directory), *sys.path])
            context.setattr(sys, "dont_write_bytecode", True)
            model = pcp.create_model(name, "apcp", example=INPUT, **arguments).eval()
            pcp.save(model, "saved", overwrite=True)
            output = model(INPUT)
        for key, module in list(sys.modules.items()):
            location = vars(module).get("__file__") or vars(module).get("__path__")
            if str(working_directory) in str(location):
                del sys.modules[key]
        return output

    return save_model


def list_code_files(entry):
    return sorted(path.partition("/")[2] for path in entry["files"] if "/" in path)


def test_versions_keep_their_own_code_in_one_process(save_code_model):
    outputs = []
    for activation in ("ReLU", "Sigmoid"):
        write_files({"net.py": NET_SOURCE, "catalog_blocks.py": BLOCKS_SOURCE.format(activation)})
        outputs.append(save_code_model("net.py:build"))
        result = run_cli("models", "add", "saved", "own")
        assert (result.stderr, "catalog_blocks.py, net.py" in result.stdout) == ("", True)
    write_files({"net.py": "raise SystemExit", "catalog_blocks.py": "raise SystemExit"})
    expected_files, expected_path = read_tree(), list(sys.path)
    for version in (1, 2, 1):
        assert compute_output(f"own@{version}", trust_code=True).equal(outputs[version - 1])
    assert (read_tree(), sys.path) == (expected_files, expected_path)
    assert "catalog_blocks" not in sys.modules
    next(registry.locate_entry("own@1").glob("*/catalog_blocks.py")).write_text("")
    for name in ("own@1", registry.locate_entry("own@1")):
        with pytest.raises(pcp.PcpError, match="altered"):
            pcp.create_model(name, trust_code=True)


PACKAGE = {
    "lab/__init__.py": "",
    "lab/nets/__init__.py": "from .small import Net",
    "lab/nets/small.py": """
import importlib, lab.gain
import lab.offsets.first as first
from torch import nn
from ..layers import *

class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 3, padding=1)

    def forward(self, x):
        from lab import late
        extra = importlib.import_module("lab.named").VALUE + wide.VALUE + late.VALUE
        return super().forward(x) * lab.gain.VALUE + first.VALUE + extra

if __name__ == "__main__":
    import lab.private
""",
    "lab/layers/__init__.py": "__all__ = ['wide']",
    **{
        f"lab/{n}.py": "VALUE = 2"
        for n in ("gain", "late", "named", "layers/wide", "offsets/first")
    },
}


@pytest.mark.parametrize("name", ["lab.nets:Net", "lab.nets.small:Net", "tools/net.v2.py:Net"])
def test_imported_modules_are_copied_transitively(name, save_code_model):
    write_files({**PACKAGE, "lab/private.py": "", "tools/net.v2.py": "from lab.nets import Net"})
    expected = save_code_model(name)
    entry = run_cli_json("models", "add", "saved", "own")
    assert list_code_files(entry) == sorted([*PACKAGE, *["net.v2.py"] * name.startswith("tools")])
    for directory in ("lab", "tools"):
        shutil.rmtree(directory)
    model = pcp.create_model("own", trust_code=True)
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(clone(INPUT), expected)


def test_installed_module_is_recorded_and_not_copied():
    arguments = {"in_channels": 3, "out_channels": 3, "kernel_size": 3}
    pcp.save(pcp.create_model("torch.nn:Conv2d", **arguments), "saved")
    entry = run_cli_json("models", "add", "saved", "own")
    assert (list_code_files(entry), list(entry["libraries"])) == ([], ["torch"])
    assert compute_output("own", trust_code=True).equal(compute_output("saved", trust_code=True))


def test_included_files_stay_with_models_derived_from_the_entry(save_code_model, working_directory):
    source = """
from pathlib import Path
from torch import nn

def build(path):
    count = int(Path(path).read_text()) * int((Path(__file__).parent / "c/count.txt").read_text())
    return nn.Conv2d(3, count, 3, padding=1)
"""
    write_files({"src/net.py": source, "src/c/count.txt": "2", "other/count.txt": "3"})
    for path in ("other/count.txt", str(working_directory / "other/count.txt")):
        expected = save_code_model("src/net.py:build", path=path)
        assert "is a local path" in get_error("add", "saved", "own")
    assert "does not exist" in get_error("add", "saved", "own", "--include", "absent")
    run_cli_json("models", "add", "saved", "own", "--include", "src/c", "--include", "other")
    assert not any(str(working_directory).encode() in content for content in read_tree().values())
    for directory in ("src", "other"):
        shutil.rmtree(directory)
    assert "does not exist" in get_error("add", "saved", "own")
    pcp.save(pcp.create_model("own", trust_code=True), "saved", overwrite=True)
    run_cli_json("models", "remove", "own")
    run_cli_json("models", "add", "saved", "derived")
    for name in ("saved", "derived"):
        assert compute_output(name, trust_code=True).equal(expected)


def test_add_reports_code_that_may_be_incomplete(save_code_model):
    write_files({"net.py": NET_SOURCE, "catalog_blocks.py": BLOCKS_SOURCE.format("ReLU")})
    save_code_model("net.py:build")
    Path("catalog_blocks.py").unlink()
    write_files({"net.py": NET_SOURCE + "print(__file__)"})
    os.utime("saved/pcp.json", (0, 0))
    messages = run_cli("models", "add", "saved", "own").stderr
    for expected in ("changed after the model", "imports catalog_blocks", "may read files"):
        assert expected in messages


def test_copied_entry_keeps_everything(switch_home, monkeypatch):
    monkeypatch.setenv("PCP_HOME", str(FIXTURES / "format-2-registry" / "home"))
    expected = run_cli_json("models", "show", "tiny@production")
    shutil.copytree(expected["folder"], "received")
    switch_home("receiver")
    for source, name in (("received", "first"), ("first@latest", "second")):
        run_cli_json("models", "add", source, name)
        actual = run_cli_json("models", "show", name)
        assert {key for key in actual if actual[key] != expected[key]} <= {
            *("name", "version", "added", "folder", "aliases")
        }
    Path("received/splits.json").write_text("{}")
    assert "altered" in get_error("add", "received", "third")


def test_entry_records_the_drift_of_its_conversion():
    options = ["--padding", "replicate", "--out", "saved", "--input-shape", "1,3,16,16", "--force"]
    add_model()
    expected = run_cli_json("convert", "net", *options, "--overwrite")["drift"]
    assert expected["value"] > 0
    assert run_cli_json("models", "add", "saved", "net")["drift"] == expected
    add_model()  # overwrites the saved model
    assert run_cli_json("models", "show", "net")["drift"] is None


def test_plugin_versions_are_recorded_and_compared(monkeypatch, switch_home):
    add_model()
    manifest = Path("saved/pcp.json")
    manifest.write_text(manifest.read_text().replace('"pcp-padding"', '"pcp-other"'))
    versions = {"pcp-padding": "1", "pcp-other": "1.2", "torch": "2"}
    monkeypatch.setattr(requirements, "find_version", versions.get)
    entry = run_cli_json("models", "add", "saved", "net")
    assert entry["plugins"] == {"pcp-other": "1.2", "pcp-padding": "1"}
    versions["pcp-padding"] = "2"
    pcp.create_model("net")
    versions["pcp-other"] = "2.0"
    with pytest.warns(pcp.PaddingWarning, match="'1.2' of the plugin 'pcp-other', and '2.0'"):
        pcp.create_model("net")
    push_entry("net", "shared")
    del versions["pcp-other"]
    switch_home("receiver")
    assert "not installed: ['pcp-other 1.2']" in run_cli("models", "pull", "shared").stderr


def test_model_card_describes_the_entry():
    add_model("net", "--description", "Sharpens *all* | photos.")
    card = (registry.locate_entry("net") / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["pipeline_tag"] == "image-to-image"
    for expected in (r"Sharpens \*all\* \| photos.", "| padding | spcp", "create_model('net@1')"):
        assert expected in card


@pytest.mark.parametrize("fixture", ["format-1", "format-1-image-hashes"])
def test_format_1_entry_is_pushed_and_stays_unchanged(fixture, switch_home):
    shutil.copytree(FIXTURES / fixture / "home", "homes/old")
    switch_home("old")
    expected_files, expected_output = read_tree(), compute_output("tiny@latest")
    assert run_cli_json("models", "list", "tiny")[0]["task"] == "super_resolution"
    assert [push_entry("tiny", "shared").is_new for _ in range(2)] == [True, False]
    assert read_tree() == expected_files
    expected = json.loads((registry.locate_entry("tiny") / "entry.json").read_bytes())
    switch_home("new")
    actual = run_cli_json("models", "show", pull_entry("shared").name)
    assert (actual["recipe"], actual["scores"]) == (expected["recipe"], expected["scores"])
    assert compute_output("tiny").equal(expected_output)


def test_format_2_registry_and_location_load(monkeypatch):
    directory = FIXTURES / "format-2-registry"
    expected = safetensors.torch.load_file(directory / "expected.safetensors")
    pulled_name = pull_entry(f"{directory}/shared@production").name
    assert run_cli_json("models", "add", directory / "converted", "other")["drift"]["value"] > 0
    models = [pcp.create_model(pulled_name, trust_code=True)]
    monkeypatch.setenv("PCP_HOME", str(directory / "home"))
    models.append(pcp.create_model("tiny@production", trust_code=True))
    with torch.no_grad():
        for model in models:
            assert_close(model(expected["input"]), expected["output"], atol=1e-5, rtol=1e-4)
    assert registry.read_local_recipe(registry.locate_entry("tiny"))["data"]["root"] == "/project"
