"""Pushing and pulling, on each kind of storage."""

import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.shared_data import SharedDataMiddleware

import pcp_core as pcp
from pcp_core.catalog.transfer import pull_entry, push_entry
from pcp_core.models.sharing.remote import RemoteModel
from pcp_core.recipes.loading import load_recipe
from tests.commands import run_cli, run_cli_json
from tests.core.catalog import hub_server
from tests.core.catalog.helpers import (
    BLOCKS_SOURCE,
    NET_SOURCE,
    add_model,
    compute_output,
    get_error,
    list_names,
    read_tree,
    write_files,
)
from tests.core.catalog.servers import HOST, SECRET_KEY, Server
from tests.toy_data import write_recipe

SLOW_STORAGE = [pytest.param(name, marks=pytest.mark.slow) for name in ("s3", "hub", "seaweedfs")]
parametrize_slow_servers = pytest.mark.parametrize(
    "url", ["directory", *SLOW_STORAGE], indirect=True
)


def open_filesystem(url):
    filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False)
    filesystem.invalidate_cache()
    return filesystem, root


def read_remote_files(url):
    filesystem, root = open_filesystem(url)
    directories = ["pcp_model", "files", "versions/1"]
    paths = [p for name in directories for p in filesystem.ls(f"{root}/{name}", detail=False)]
    return {path: filesystem.cat_file(path) for path in [*paths, f"{root}/README.md"]}


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A home with a model that was trained from code, which has been deleted since."""
    directory = tmp_path_factory.mktemp("private-project")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("PCP_HOME", str(directory / "home"))
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, p, **k: Path(p).touch())
        write_files(
            {"src/net.py": NET_SOURCE, "src/catalog_blocks.py": BLOCKS_SOURCE.format("ELU")}
        )
        write_files(
            {"src/loss.py": "def compute_loss(y, target): return (y - target).abs().mean()"}
        )
        code = {"model": "src/net.py:build", "loss": "src/loss.py:compute_loss"}
        recipe = write_recipe(directory, "super_resolution", **code)
        result = pcp.run(recipe, out="run", trust_code=True, progress=False)
        output = compute_output("run", trust_code=True)
        run_cli_json("models", "add", "run", "net", "--description", "Doubles the size.")
        details = run_cli_json("models", "show", "net")
        for name in ("src", "run"):
            shutil.rmtree(name)
        del sys.modules["catalog_blocks"]
    assert details["scores"] == result.scores
    return directory, output, details


def test_trained_model_survives_push_and_pull(url, trained_project, switch_home, monkeypatch):
    directory, expected_output, expected = trained_project
    monkeypatch.setenv("PCP_HOME", str(directory / "home"))
    result = run_cli("models", "push", "net@1", url)
    assert result.stdout == f"Pushed net@1 to {url}@1.\n"
    assert "Uploading" in result.stderr
    switch_home("receiver")
    assert run_cli("models", "pull", url).stdout == f"Pulled {url}@1 as net@1.\n"
    with pytest.raises(pcp.PcpError, match="--trust-code"):
        compute_output("net")
    for name in ("net", f"{url}@1"):
        assert compute_output(name, trust_code=True).equal(expected_output)
    actual = run_cli_json("models", "show", "net")
    assert {**actual, "folder": None} == {**expected, "folder": None}
    assert actual["recipe"]["model"]["name"] == "src/net.py:build"
    for path, content in (read_tree() | read_remote_files(url)).items():
        for secret in (directory.name, SECRET_KEY, hub_server.TOKEN):
            assert secret.encode() not in content, path


def test_pulled_entry_is_scored_on_its_held_out_images(trained_project, switch_home, monkeypatch):
    directory, _, details = trained_project
    command = ["eval", "net", "--trust-code"]
    expected = {"test": details["scores"]["test"]}
    monkeypatch.setenv("PCP_HOME", str(directory / "home"))
    assert run_cli_json(*command)["scores"] == expected  # the sender needs no data.root
    push_entry("net", "shared")
    switch_home("receiver")
    pull_entry("shared")
    assert "Set data.root" in run_cli(*command).stderr
    shutil.copytree(directory / "photos", "copy/photos")
    assert run_cli_json(*command, "data.root=copy")["scores"] == expected
    result = run_cli(*command, "data.root=copy", "data.split_seed=1")
    assert "were in the model's train set" in result.stderr


@parametrize_slow_servers
def test_push_never_replaces_a_version(url, switch_home):
    first = add_model()
    assert [push_entry("net@1", url).is_new for _ in range(2)] == [True, False]
    switch_home("other")
    second = add_model()
    assert f"{url}@1 exists with another entry" in get_error("push", "net@1", url)
    assert "net@1 exists with another entry" in get_error("pull", url)
    assert push_entry("net@1", f"{url}@2").url == f"{url}@2"
    assert pull_entry(f"{url}@1", "net@theirs").name == "net@theirs"
    assert compute_output("net@theirs").equal(first)
    assert compute_output(url).equal(second)
    assert list_names(url) == [f"{url}@1", f"{url}@2"]


@pytest.mark.parametrize("is_same_entry", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_simultaneous_pushes_have_one_winner(url, is_same_entry, monkeypatch):
    outputs = [add_model(), add_model()]
    barrier, create_version = threading.Barrier(2, timeout=60), RemoteModel.create_version

    def create_simultaneously(self, entry):
        barrier.wait()  # both have seen that the version is free
        return create_version(self, entry)

    monkeypatch.setattr(RemoteModel, "create_version", create_simultaneously)
    with ThreadPoolExecutor(2) as pool:
        versions = [1, 1] if is_same_entry else [1, 2]
        futures = [pool.submit(push_entry, f"net@{v}", f"{url}@9") for v in versions]
    errors = [future.exception() for future in futures]
    if is_same_entry:
        assert sorted(future.result().is_new for future in futures) == [False, True]
    else:
        assert ["exists with another entry" in str(e) for e in errors if e] == [True], errors
    assert compute_output(f"{url}@9").equal(outputs[errors.index(None)])


def test_truncated_object_is_refused_and_repaired_by_a_push(url, switch_home):
    switch_home("sender")
    expected = add_model()
    push_entry("net", url)
    files = read_remote_files(url)
    (path,) = [path for path in files if path.endswith(".safetensors")]
    switch_home("receiver")
    for content in (files[path][:-1], files[path][:-1] + b"?"):
        open_filesystem(url)[0].pipe_file(path, content)
        assert "truncated or altered" in get_error("pull", url)
        with pytest.raises(pcp.PcpError, match="truncated or altered"):
            pcp.create_model(url)
        assert not any(read_tree().values())
    switch_home("sender")
    push_entry("net", url)
    switch_home("receiver")
    assert compute_output(pull_entry(url).name).equal(expected)


@parametrize_slow_servers
def test_url_follows_its_alias_and_downloads_once(url, switch_home, monkeypatch):
    outputs = [add_model(), add_model()]
    run_cli_json("models", "alias", "net@1", "production")
    push_entry("net@2", url)
    assert push_entry("net@production", url).alias == "production"
    switch_home("receiver")
    assert compute_output(f"{url}@production").equal(outputs[0])
    assert run_cli_json("models", "alias", f"{url}@latest", "production")["previous"] == "1"
    assert compute_output(f"{url}@production").equal(outputs[1])
    pull_entry(f"{url}@production")
    assert compute_output("net@production").equal(outputs[1])
    monkeypatch.setattr(RemoteModel, "download_files", None)
    assert compute_output(f"{url}@1").equal(outputs[0])
    assert "is an alias" in get_error("push", "net", f"{url}@production")
    assert "never removes" in get_error("remove", f"{url}@1")
    run_cli_json("models", "remove", f"{url}@production")
    assert "has no version 'production', only 1, 2" in get_error("show", f"{url}@production")


def test_cache_serves_an_unreachable_location_but_never_a_replaced_one(directory_url):
    outputs = [add_model(), add_model()]
    push_entry("net@1", directory_url)
    assert compute_output(Path(directory_url).as_uri()).equal(outputs[0])
    shutil.rmtree(directory_url)
    assert compute_output(f"{directory_url}@1").equal(outputs[0])
    with pytest.warns(pcp.PaddingWarning, match="Using the cached version 1"):
        assert compute_output(directory_url).equal(outputs[0])
    push_entry("net@2", f"{directory_url}@1")
    assert compute_output(f"{directory_url}@1").equal(outputs[1])
    cached_directory = Path(run_cli_json("models", "show", directory_url)["folder"])
    next(cached_directory.glob("*.safetensors")).write_bytes(b"")
    assert compute_output(directory_url).equal(outputs[1])


def test_recipe_records_the_version_of_an_alias(working_directory, directory_url):
    add_model()
    run_cli_json("models", "alias", "net", "production")
    push_entry("net@production", directory_url)
    names = {"net@production": "net@1", "shared/net@production": f"{directory_url}@1"}
    for name, expected in names.items():
        path = write_recipe(working_directory, "super_resolution", model=name)
        assert load_recipe(str(path)).model.name == expected


def test_transfers_show_a_progress_bar_on_a_terminal(monkeypatch):
    pcp.save(pcp.create_model("srresnet", blocks=8), "saved")
    run_cli_json("models", "add", "saved", "net")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    steps = []
    monkeypatch.setattr("rich.progress.Progress.advance", lambda _, task: steps.append(task))
    for arguments in (["push", "net", "shared"], ["pull", "shared", "copy"]):
        assert re.search(r"loading MiB.*0/3", run_cli("models", *arguments).stderr)
    assert len(steps) == 3 * 3  # 3 MiB are uploaded, verified and downloaded


def test_location_holds_one_model(directory_url, switch_home):
    add_model("cats")
    add_model("dogs")
    push_entry("cats", directory_url)
    assert "holds the model 'cats'" in get_error("push", "dogs", directory_url)
    push_entry("dogs", f"{directory_url}@2")
    assert pull_entry(directory_url).name == "cats@2"
    switch_home("stranger")
    add_model("cats")
    assert "shares no version with yours" in get_error("pull", directory_url)
    assert list_names() == ["cats@1"]


def test_push_updates_only_an_unedited_card(directory_url):
    card = Path(directory_url, "README.md")
    for version in (1, 2):
        add_model()
        push_entry("net", directory_url)
        assert f"# `net@{version}`" in card.read_text()
    card.write_text(text := card.read_text().replace("## Usage", "My notes.\n\n## Usage"))
    add_model()
    push_entry("net", directory_url)
    assert card.read_text() == text


def test_server_without_conditional_writes_is_refused(s3_url, moto_server):
    add_model()
    moto_server.hook = lambda environment: environment.pop("HTTP_IF_NONE_MATCH", None) and None
    assert "ignores conditional writes" in get_error("push", "net", s3_url)
    assert list_names(s3_url) == []
    assert "has no atomic writes" in get_error("push", "net", "memory://net")


def test_pushed_directory_is_pulled_from_a_web_server(directory_url, switch_home, monkeypatch):
    expected = add_model()
    push_entry("net", directory_url)
    monkeypatch.setenv("NO_PROXY", HOST)
    with Server(SharedDataMiddleware(NotFound(), {"/net": directory_url})) as server:
        assert "has no atomic writes" in get_error("push", "net", f"{server.url}/net")
        switch_home("receiver")
        assert compute_output(pull_entry(f"{server.url}/net@1").name).equal(expected)


def test_hub_repository_is_private_by_default(hub_repositories, monkeypatch):
    expected = add_model()
    push_entry("net", "hf://team/private")
    run_cli_json("models", "push", "net", "hf://team/public/models/net", "--public")
    run_cli_json("models", "push", "net", "hf://team/private", "--public")
    visibility = {name: repository.is_private for name, repository in hub_repositories.items()}
    assert visibility == {"team/private": True, "team/public": False}
    card = hub_repositories["team/private"].get_files()["README.md"].decode()
    assert "pcp.create_model('hf://team/private@1')" in card
    monkeypatch.delenv("HF_TOKEN")
    assert compute_output("hf://team/public/models/net").equal(expected)
    assert "not accessible with your credentials" in get_error("pull", "hf://team/private")
    assert "model repository" in get_error("push", "net", "hf://datasets/team/net")
    assert "--public is for hf://" in get_error("push", "net", "shared", "--public")
