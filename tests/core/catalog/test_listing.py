"""Aliases, `pcp models list` and `pcp models show`."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pcp_core.catalog.references import set_alias
from pcp_core.models import registry
from tests.commands import run_cli, run_cli_json
from tests.core.catalog.helpers import add_model, compute_output, get_error, list_names, read_tree

FIXTURES = Path(__file__).parents[2] / "fixtures"


def update_entry(reference, **changes):
    path = registry.locate_entry(reference) / "entry.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_alias_moves_without_copying():
    outputs = [add_model(), add_model()]
    files = read_tree()
    for version, previous in (("1", None), ("2", "1")):
        assert run_cli_json("models", "alias", f"net@{version}", "best")["previous"] == previous
        assert compute_output("net@best").equal(outputs[int(version) - 1])
    assert [content for path, content in read_tree().items() if path not in files] == [b"2\n"]
    assert compute_output("net@latest").equal(outputs[1])
    assert run_cli_json("models", "show", "net@best")["aliases"] == ["best"]
    assert "net@2 @best" in run_cli("models", "list", "net@best").stdout
    assert "Move or remove that alias" in get_error("remove", "net@latest")
    assert run_cli_json("models", "remove", "net@best") == {"removed": "net@best"}
    assert read_tree() == files


def test_reader_always_sees_a_version_while_an_alias_moves():
    for _ in range(2):
        add_model()
    set_alias("net@1", "best")
    is_finished, versions = threading.Event(), set()

    def read_versions():
        while not is_finished.wait(0.0001):
            versions.add(registry.locate_entry("net@best").name)

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read_versions)
        try:
            list(pool.map(lambda index: set_alias(f"net@{index % 2 + 1}", "best"), range(20)))
        finally:
            is_finished.set()
    reader.result()
    assert versions
    assert versions <= {"1", "2"}


def test_aliases_and_versions_never_collide():
    add_model("net", "--version", "v1")
    run_cli_json("models", "alias", "net", "best")
    cases = {"v1": "a version", "7": "a number", "latest": "reserved", "../x": "Invalid alias"}
    for alias, message in cases.items():
        assert message in get_error("alias", "net", alias)
    for version in ("best", "latest"):
        assert "is an alias" in get_error("add", "saved", "net", "--version", version)
    assert "has no version '../net/v1'" in get_error("remove", "net@../net/v1")


def test_format_1_version_named_latest_keeps_its_meaning(switch_home):
    shutil.copytree(FIXTURES / "format-1/home/models/tiny/1", "homes/old/models/tiny/latest")
    switch_home("old")
    add_model("tiny")
    assert [registry.locate_entry(name).name for name in ("tiny@latest", "tiny")] == ["latest", "1"]


def test_list_filters_and_sorts():
    paddings = ["apcp:channels=sum", "zero/circular", "pcp", "apcp"]
    scores = [{"psnr": 20.0, "mse": 3.0}, {"psnr": None}, {"psnr": 30.0, "mse": 9.0}, {"psnr": 25}]
    for padding, values in zip(paddings, scores, strict=True):
        add_model(padding=padding)
        update_entry("net", scores={"validation": {"psnr": len(padding)}, "test": values})

    def list_versions(*options):
        return "".join(name.removeprefix("net@") for name in list_names(*options))

    cases = {
        "apcp": "14",
        "apcp:channels=sum": "1",
        "pcp": "3",
        "circular": "2",
        "circular/zero": "",
    }
    assert {padding: list_versions("--padding", padding) for padding in cases} == cases
    cases = {"test.psnr": "3412", "mse": "1324", "validation.psnr": "1243"}
    assert {metric: list_versions("--sort", metric) for metric in cases} == cases
    assert "30 (test)" in run_cli("models", "list", "--sort", "psnr").stdout
    assert list_versions("--task", "super_resolution") == "1234"
    rows = run_cli_json("models", "list", "--task", "segmentation")
    assert [row["name"] for row in rows] == ["unet"]
    assert "Did you mean 'segmentation'" in get_error("list", "--task", "segmentaton")
    assert "Available: mse, psnr" in get_error("list", "--sort", "dice")


def test_show_prints_matrices_as_tables():
    add_model()
    matrix = {"classes": ["cat", "dog"], "counts": [[10, 2], [0, 7]]}
    curves = {"cat": {"true_positive_rate": [0.0, 0.125, 1.0]}}
    update_entry("net", scores={"test": {"accuracy": 0.5, "confusion": matrix, "roc": curves}})
    output = run_cli("models", "show", "net").stdout
    rows = [line.split() for line in output.splitlines()]
    assert rows[-3:] == [["cat", "dog"], ["cat", "10", "2"], ["dog", "0", "7"]]
    assert ["test", "0.5"] in rows
    assert "0.125" not in output
    assert run_cli_json("models", "show", "net")["scores"]["test"]["roc"] == curves
