"""Invalid records at a location, and credentials in URLs."""

import hashlib
import json
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcp_core as pcp
from pcp_core.catalog.transfer import pull_entry, push_entry
from pcp_core.models.entry import check_file_list
from pcp_core.models.redaction import redact_urls, strip_local_paths
from pcp_core.models.sharing.stores import Store
from pcp_core.models.sharing.urls import parse_url
from tests.commands import run_cli
from tests.core.catalog.helpers import add_model, get_error, read_tree

BUNDLE = "pcp_code-0123456789abcdef"


class PushedVersion:
    def __init__(self, directory):
        self.directory, self.path = Path(directory), Path(directory, "versions/1/entry.json")
        self.record = json.loads(self.path.read_bytes())
        checksum = self.record["manifest_sha256"]
        self.manifest = json.loads((self.directory / "files" / checksum).read_bytes())

    def write_record(self, **changes):
        self.path.write_text(json.dumps(self.record | changes))

    def add_file(self, name, content):
        checksum = hashlib.sha256(content).hexdigest()
        (self.directory / "files" / checksum).write_bytes(content)
        self.record["files"][name] = {"sha256": checksum, "size": len(content)}
        self.write_record()
        return checksum

    def write_manifest(self, **changes):
        checksum = self.add_file("pcp.json", json.dumps(self.manifest | changes).encode())
        self.write_record(manifest_sha256=checksum)


@pytest.fixture
def pushed(directory_url, switch_home):
    add_model()
    push_entry("net", directory_url)
    switch_home("receiver")
    return PushedVersion(directory_url)


def check_refused(pushed, expected_message):
    expected = read_tree(".")
    assert expected_message in get_error("pull", pushed.directory)
    assert read_tree(".") == expected


def test_file_outside_the_entry_is_refused(pushed, working_directory):
    names = ["../x.py", f"{BUNDLE}/../../x.py", f"{BUNDLE}/..\\x", str(working_directory / "x")]
    for name in [
        *names,
        "entry.json",
        "README.md",
        f"{BUNDLE}/a:b",
        f"{BUNDLE}//x",
        "x.safetensors",
    ]:
        pushed.add_file(name, b"x")
        check_refused(pushed, "may not hold the file")
        del pushed.record["files"][name]


@given(
    st.lists(st.sampled_from([BUNDLE, "/", "/", "\\", ".", "..", "C:", " ", "a", "\0"]), max_size=6)
)
def test_accepted_paths_stay_inside_the_bundle(parts):
    path = f"{BUNDLE}/{''.join(parts)}"
    try:
        check_file_list({path: 1})
    except pcp.PcpError:
        return
    for path_type in (PurePosixPath, PureWindowsPath):
        assert path_type(path).parts == tuple(path.split("/"))
        assert all(
            part.strip(". ") and not path_type(part).anchor for part in path_type(path).parts
        )


def test_invalid_record_is_refused(pushed):
    files, item = pushed.record["files"], pushed.record["files"]["pcp.json"]
    (weights,) = files.keys() - {"pcp.json"}
    cases = {
        "expected a string that matches": {"files": {"pcp.json": {**item, "sha256": "../x"}}},
        "the limit is 512 MiB": {"files": files | {"splits.json": {**item, "size": 1 << 30}}},
        "of disk space is free": {"files": files | {weights: {**item, "size": 1 << 60}}},
        "the limit is 1000": {"files": files | {f"{BUNDLE}/{i}": item for i in range(1000)}},
        "differ only in case": {"files": files | {f"{BUNDLE}/{c}": item for c in "aA"}},
        "is inconsistent": {"files": {"pcp.json": item}},
        "is not the record of": {"version": "2"},
        "Upgrade pcp": {"format": 99},
        "the limit is 33554432": {"description": " " * (32 << 20)},
    }
    for message, changes in cases.items():
        pushed.write_record(**changes)
        check_refused(pushed, message)
    pushed.path.write_text(json.dumps(pushed.record)[:-9])
    check_refused(pushed, "not valid JSON")


def test_location_cannot_choose_a_path_or_a_reserved_name(pushed):
    for name, message in {"../x": "name: expected", "unet": "is in use"}.items():
        (pushed.directory / "pcp_model/name.json").write_text(
            json.dumps({"format": 1, "name": name})
        )
        check_refused(pushed, message)
    (pushed.directory / "aliases").mkdir()
    (pushed.directory / "aliases/best").write_text("../versions/1")
    assert "missing version" in get_error("pull", f"{pushed.directory}@best", "mine")


def test_pulled_code_runs_only_when_trusted(pushed):
    pushed.write_manifest(model={"kind": "code", "name": "../../x.py:build", "arguments": {}})
    check_refused(pushed, "not one of its files")
    pushed.add_file(f"{BUNDLE}/net.py", b"open('executed', 'w')")
    pushed.write_manifest(model={"kind": "code", "name": f"{BUNDLE}/net.py:build", "arguments": {}})
    pull_entry(str(pushed.directory))
    for name in ("net", pushed.directory):
        assert run_cli("models", "show", name).exit_code == 0
        assert "--trust-code" in run_cli("bench", name).stderr
    assert not Path("executed").exists()


def test_pulled_text_stays_text_and_time_is_limited(pushed):
    text = "\x1b[2J<script>[a](b)"
    scores = {text: {"psnr": 1.0}}
    pushed.write_record(description=text, scores=scores, added="2999-01-01T00:00:00Z")
    pull_entry(str(pushed.directory))
    for arguments in (["list", "--sort", "psnr"], ["show", "net"]):
        output = run_cli("models", *arguments).output
        assert "[2J<script>" in output
        assert "\x1b" not in output
    (card,) = [content for path, content in read_tree().items() if path.name == "README.md"]
    assert b"&lt;script>\\[a\\](b)" in card
    add_model()
    assert "version: '2'" in run_cli("models", "show", "net@latest").stdout


def test_credentials_in_a_url_are_refused_and_never_printed(s3_url, moto_server):
    add_model()
    host = moto_server.url.removeprefix("http://")
    urls = [f"s3://key:{secret}@bucket/net" for secret in ("SECRET", "SECRET/+a", "12/SECRET")]
    urls += [f"http://SECRET@{host}/net", f"http://{host}/net?token=SECRET"]
    for url in urls:
        commands = [["push", "net", url], ["pull", url], ["show", url], ["list", url]]
        commands += [["add", url, "x"], ["alias", url, "x"], ["remove", url], ["push", url, "net"]]
        for arguments in commands:
            assert "SECRET" not in get_error(*arguments)
        assert "holds credentials" in run_cli("eval", url).stderr
    assert not any(b"SECRET" in content for content in read_tree(".").values())


def test_client_errors_are_redacted():
    with pytest.raises(pcp.PcpError) as error, Store("memory://net").report_errors():
        raise OSError('Could not connect to "http://key:SECRET@127.0.0.1:1/a?signature=SECRET"')
    assert '"http://127.0.0.1:1/a"' in str(error.value)
    assert error.value.__cause__ is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("S3://bucket/net/", ("s3://bucket/net", "")),
        ("s3://bucket/net@1.0", ("s3://bucket/net", "1.0")),
        ("hf://team/net@dev/sub@2", ("hf://team/net@dev/sub", "2")),
        ("abfs://container@account/net", ("abfs://container@account/net", "")),
        ("file:///shared/a%20b@best", ("/shared/a b", "best")),
        ("/shared/me@lab/net", ("/shared/me@lab/net", "")),
    ],
)
def test_url_parsing(text, expected):
    assert parse_url(text) == expected


def test_local_paths_are_stripped_under_any_key():
    root = "/home/me/project"
    cases = {
        root: ".",
        f"{root}/photos/train": "photos/train",
        "/home/me/loss.py:dice": "loss.py:dice",
        "/data/train/images": "train/images",
        "/data/test/images": "test/images",
        "smp:/home/me/unet": "smp:unet",
        "C:\\Users\\me\\last.ckpt#ema": "last.ckpt#ema",
        "~/masks": "masks",
        "file:///home/me/shared@2": "shared@2",
        "https://key:SECRET@127.0.0.1/a?b=SECRET": "https://127.0.0.1/a",
    }
    unchanged = ["hf:owner/name", "s3://bucket/net@2", "zero/circular", "/", "/m/01g317", 1, None]
    content = {"new_key": [{"nested": list(cases)}], "other": unchanged}
    actual = strip_local_paths(content, root, labels=["/m/01g317"])
    assert actual == {"new_key": [{"nested": list(cases.values())}], "other": unchanged}
    assert redact_urls("http://127.0.0.1:80/net@2") == "http://127.0.0.1:80/net@2"
