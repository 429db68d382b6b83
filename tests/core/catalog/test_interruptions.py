"""A transfer that is killed at any point loses nothing and exposes no partial entry."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pcp_core as pcp
from pcp_core.catalog.transfer import pull_entry, push_entry
from pcp_core.models import registry
from pcp_core.models.sharing.remote import RemoteModel
from tests.commands import run_cli_json
from tests.core.catalog.helpers import add_model, compute_output, get_error, read_tree
from tests.fault_injection import capture_crash_states, limit_file_size


def is_mutation(event, path):
    return event in ("os.rename", "os.mkdir") or path.endswith(".safetensors")


def check_versions(name, versions, outputs):
    """Assert that `name` has the first version, and that each visible version is complete."""
    assert versions in (["1"], ["1", "2"])
    assert compute_output(name).equal(outputs[len(versions) - 1])
    return len(versions)


def test_push_to_directory_is_atomic_under_kill(working_directory, directory_url):
    outputs = [add_model(), add_model()]
    push_entry("net@1", directory_url)
    arguments = Path(directory_url), working_directory / "states", is_mutation
    counts = set()
    for state in map(
        str, capture_crash_states(lambda: push_entry("net", directory_url), *arguments)
    ):
        counts.add(check_versions(state, RemoteModel(state).list_versions(), outputs))
        push_entry("net", state)
        assert RemoteModel(state).list_versions() == ["1", "2"]
    assert counts == {1, 2}


def test_pull_is_atomic_under_kill(working_directory, directory_url, switch_home, monkeypatch):
    outputs = [add_model(), add_model()]
    for version in "12":
        push_entry(f"net@{version}", directory_url)
    switch_home("receiver")
    pull_entry(f"{directory_url}@1")
    arguments = Path(os.environ["PCP_HOME"]), working_directory / "states", is_mutation
    counts = set()
    for state in capture_crash_states(lambda: pull_entry(directory_url), *arguments):
        monkeypatch.setenv("PCP_HOME", str(state))
        counts.add(check_versions("net", registry.list_versions("net"), outputs))
        assert pull_entry(directory_url).name == "net@2"
    assert counts == {1, 2}


def test_push_to_object_store_is_atomic_when_any_write_is_the_last(s3_url, moto_server):
    outputs = [add_model(), add_model()]
    push_entry("net@1", s3_url)
    written_paths, counts = set(), []

    def refuse_new_write(environment):
        """Each push gets one write further than the one before."""
        if environment["REQUEST_METHOD"] == "PUT" and environment["PATH_INFO"] not in written_paths:
            written_paths.add(environment["PATH_INFO"])
            return "403 Forbidden"
        return None

    moto_server.hook = refuse_new_write
    while counts[-1:] != [2]:
        with pytest.raises(pcp.PcpError, match="Could not access"):
            push_entry("net@2", s3_url)
        counts.append(check_versions(s3_url, RemoteModel(s3_url).list_versions(), outputs))
    assert counts == [1, 1, 1, 2]  # the manifest, the weights, the record and the card


def test_full_disk_leaves_no_partial_entry(directory_url, switch_home):
    add_model()
    with limit_file_size(1000):
        assert "Free disk space" in get_error("push", "net", directory_url)
    assert RemoteModel(directory_url).list_versions() == []
    push_entry("net", directory_url)
    switch_home("receiver")
    with limit_file_size(1000):
        assert "Free disk space" in get_error("pull", directory_url)
    assert read_tree() == {}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["push", "pull"])
def test_killed_process_leaves_no_partial_entry(command, s3_url, moto_server, switch_home):
    add_model()
    model = pcp.create_model("srresnet", "apcp", channels=256, blocks=24).eval()  # several parts
    run_cli_json("models", "add", pcp.save(model, "large"), "net")
    push_entry("net@1", s3_url)
    if command == "pull":
        push_entry("net@2", s3_url)
        switch_home("receiver")
        pull_entry(f"{s3_url}@1")
    is_half_done, is_killed = threading.Event(), threading.Event()

    def stall_later_part(environment):
        is_later_range = not environment.get("HTTP_RANGE", "bytes=0-").startswith("bytes=0-")
        if is_later_range or "partNumber=2" in environment["QUERY_STRING"]:
            is_half_done.set()
            is_killed.wait()
            return "403 Forbidden"
        return None

    moto_server.hook = stall_later_part
    arguments = ["models", command, *["net@2"] * (command == "push"), s3_url]
    with subprocess.Popen([sys.executable, "-m", "pcp_core", *arguments]) as process:
        is_stalled = is_half_done.wait(120)
        process.kill()
    moto_server.hook = None
    is_killed.set()
    assert is_stalled
    destination = RemoteModel(s3_url) if command == "push" else registry.LocalModel("net")
    assert destination.list_versions() == ["1"]
    assert run_cli_json(*arguments)["is_new"]
    assert compute_output(s3_url if command == "push" else "net").equal(compute_output("large"))
