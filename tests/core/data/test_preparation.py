"""`pcp data`. Every download goes to a loopback server that has the publishers' paths."""

import hashlib
import io
import re
import shlex
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image
from skimage.measure import block_reduce

import pcp_core as pcp
from pcp_core.data.cards import find_card_directory, get_data_registry
from pcp_core.data.preparation import DataPreparer
from pcp_core.recipes.loading import get_recipe_registry, load_recipe
from pcp_core.reporting.progress import Reporter
from tests.commands import run_cli, run_cli_json
from tests.fault_injection import capture_crash_states, limit_file_size

pytestmark = pytest.mark.usefixtures("working_directory")
FLOWERS_PATH = "/download.tensorflow.org/example_images/flower_photos.tgz"


def encode_image(seed, file_format="PNG", size=(34, 34)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), file_format)
    return stream.getvalue()


def encode_tiff(pixels):
    tifffile.imwrite(stream := io.BytesIO(), pixels)
    return stream.getvalue()


def encode_zip(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def encode_tgz(members):
    """A string as the content makes a symbolic link."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def create_benchmark_files(name, count, prefix="/jbhuang0604/SelfExSR/master/data/"):
    paths = [f"{prefix}{name}/image_SRF_2/img_{i + 1:03d}_SRF_2_HR.png" for i in range(count)]
    return {path: encode_image([count, index]) for index, path in enumerate(paths)}


def read_tree(directory):
    paths = sorted(filter(Path.is_file, Path(directory).rglob("*")))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def list_names(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


def get_expected_tree(files):
    return {Path(path).name.replace("_SRF_2_HR", ""): content for path, content in files.items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if (content := self.server.files.get(self.path)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        is_truncated = self.path in self.server.truncated_paths
        self.server.truncated_paths.discard(self.path)
        return self.wfile.write(content[:20] if is_truncated else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = create_benchmark_files("Set5", 5), []
        server.truncated_paths, server.url = set(), f"http://127.0.0.1:{server.server_port}"
        server.prepare = lambda *names: run_cli("data", "prepare", *names, "--mirror", server.url)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def register_card(register_strategies, tmp_path_factory):
    def register(**fields):
        texts = ("summary", "origin", "homepage", "licence", "layout", "preparation")
        path = tmp_path_factory.mktemp("cards") / "card.yaml"
        path.write_text(yaml.safe_dump(dict.fromkeys(texts, "text") | {"name": "mine"} | fields))

        class Plugin:
            @pcp.hookimpl
            def pcp_data(self):
                return [path]

        register_strategies(plugin=Plugin())

    return register


def test_every_built_in_recipe_has_cards_for_its_data():
    names = set()
    for recipe in get_recipe_registry().registrations:
        for source in load_recipe(recipe).data.get_sources().values():
            names |= {find_card_directory(p, Path.cwd()).name for p in source.list_local_paths()}
    assert names == {row["name"] for row in run_cli_json("data")}
    assert names == {"coco", "Set5", "Set14", "BSD100", "lungs", "flowers"}
    assert "licence:     CC BY 2.0." in run_cli("data", "show", "flowers").stdout


def test_command_in_the_error_prepares_the_recipe(server, disable_plotting):
    server.files |= create_benchmark_files("Set14", 14) | create_benchmark_files("BSD100", 100)
    for number in get_data_registry().get_item("coco").numbers:
        server.files[f"/train2017/{number:012d}.jpg"] = encode_image(number, "JPEG")
    arguments = "run", "srresnet", "schedule.steps=1", "model.arguments.channels=2", "metrics=[mse]"
    (command,) = set(re.findall(r"`pcp data prepare (.*?)`", run_cli(*arguments).stderr))
    assert server.prepare(*shlex.split(command)).exit_code == 0
    assert sorted(server.requests) == sorted(server.files)
    assert list_names() == ["BSD100", "Set14", "Set5", "coco"]
    assert read_tree("Set14") == get_expected_tree(create_benchmark_files("Set14", 14))
    assert list(run_cli_json(*arguments)["scores"]) == ["validation", "Set5", "Set14", "BSD100"]
    assert server.prepare("srresnet").stdout.count("Found") == 4
    assert len(server.requests) == len(server.files)


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        ("run unet", "lungs --source PATH"),
        ("validate densenet 'data.root=my data'", "flowers --root '{}/my data'"),
        ("compare study-densenet", "flowers"),
        ("eval bicubic Set5 Set14", "Set5 Set14"),
        ("eval bicubic sets/BSD100", "BSD100 --root {}/sets"),
        ("eval srresnet.coco_x2 --recipe srresnet", "Set5 Set14 BSD100"),
    ],
)
def test_commands_name_the_preparation_of_missing_data(arguments, command):
    Path("flowers").mkdir()
    stderr = run_cli(*shlex.split(arguments)).stderr
    assert re.search(rf"`pcp data prepare (coco )?{re.escape(command.format(Path.cwd()))}`", stderr)


def test_recipe_file_is_prepared_beside_it_or_in_the_root(server):
    Path("project/Set5").mkdir(parents=True)
    recipe = {"task": "super_resolution", "model": "srresnet", "schedule": {"steps": 1}}
    Path("project/my.yaml").write_text(yaml.safe_dump(recipe | {"data": {"train": "Set5"}}))
    assert server.prepare("project/my.yaml").exit_code == 0
    assert server.prepare("project/my.yaml", "--root", "a/b").exit_code == 0
    assert read_tree("project/Set5") == read_tree("a/b/Set5") == get_expected_tree(server.files)
    assert "No data needs" in server.prepare("quickstart").stdout


def test_flowers_are_reduced_without_the_duplicates(server):
    sizes = {"daisy/1_a.jpg": (333, 500), "roses/2_b_n.jpg": (320, 213), "tulips/3.jpg": (240, 159)}
    members = {name: encode_image(0, "JPEG", size) for name, size in sizes.items()}
    members |= {"roses/15922772266_1167a06620.jpg": members["tulips/3.jpg"], "LICENSE.txt": b"by"}
    server.files[FLOWERS_PATH] = encode_tgz({f"flower_photos/{n}": c for n, c in members.items()})
    assert "holds 3 images of 'flowers'; expected 3666" in server.prepare("densenet").stderr
    assert not Path("flowers").exists()
    assert server.prepare("densenet", "--allow-incomplete").exit_code == 0
    assert list(read_tree("flowers")) == ["LICENSE.txt", *sizes]
    actual = [Image.open(f"flowers/{name}").size for name in sizes]
    assert actual == [(240, 160), (160, 240), (159, 240)]
    assert server.requests == [FLOWERS_PATH]


@pytest.mark.parametrize("packaging", ["archive", "inner archives", "directories"])
def test_lungs_are_averaged_down(packaging):
    random, name = np.random.default_rng(0), "ID_0000_Z_0142.tif"
    image = random.integers(-3000, 3000, (512, 512), np.int16)
    mask = random.integers(0, 2, (512, 512), np.uint8) * 255
    parts = {"2d_images": encode_tiff(image), "2d_masks": encode_tiff(mask)}
    members = {f"{part}.zip": encode_zip({name: content}) for part, content in parts.items()}
    members |= {f"finding-lungs-in-ct-data/{n}": c for n, c in members.items()}
    members |= {"3d_images.zip": b"not opened", "lung_stats.csv": b""}
    if packaging == "directories":
        members = {f"{part}/{name}": content for part, content in parts.items()}
    Path("archive.zip").write_bytes(encode_zip(members))
    shutil.unpack_archive("archive.zip", "kaggle")
    source = "archive.zip" if packaging == "archive" else "kaggle"
    for is_new in (True, False):
        (result,) = run_cli_json(
            "data", "prepare", "unet", "--source", source, "--allow-incomplete"
        )
        assert (result["image_count"], result["is_new"]) == (2, is_new)
    actual_image, actual_mask = (tifffile.imread(f"lungs/{part}/{name}") for part in parts)
    assert (actual_image.dtype, actual_mask.dtype) == (np.int16, np.uint8)
    assert np.array_equal(actual_image, np.rint(block_reduce(image, 2, np.mean)))
    assert np.array_equal(actual_mask, 255 * (block_reduce(mask > 0, 2, np.sum) >= 2))


def test_source_with_several_data_sets_gives_each_its_files():
    sets = {n: create_benchmark_files(n, c, "data/") for n, c in (("Set5", 5), ("Set14", 14))}
    low_resolution = {path.replace("HR", "LR"): b"" for path in sets["Set5"]}
    Path("all.zip").write_bytes(encode_zip(sets["Set5"] | sets["Set14"] | low_resolution))
    run_cli_json("data", "prepare", *sets, "--source", "all.zip")
    assert [read_tree(name) for name in sets] == list(map(get_expected_tree, sets.values()))
    result = run_cli("data", "prepare", "Set5", "--source", "Set14", "--root", "other")
    assert "holds 14 images of 'Set5'; expected 5" in result.stderr
    assert list_names("other") == []


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Could not download .*404"), (b"<html>", "img_004.* cannot be")]
)
def test_failed_download_leaves_no_data_set_and_continues(server, content, message):
    path, files = list(server.files)[3], dict(server.files)
    server.files[path] = content
    result = server.prepare("Set5")
    assert result.exit_code == 1
    assert re.search(message, result.stderr)
    assert not list(Path().glob("[!.]*"))
    server.files, server.requests = files, []
    assert server.prepare("Set5").exit_code == 0
    assert server.requests == list(files)[3 : 4 if content else 5]
    assert (list_names(), read_tree("Set5")) == (["Set5"], get_expected_tree(files))


def test_truncated_download_is_repeated(server):
    server.truncated_paths = set(list(server.files)[:2])
    assert server.prepare("Set5").exit_code == 0
    assert read_tree("Set5") == get_expected_tree(server.files)


def test_killed_preparation_leaves_all_or_nothing(server, working_directory):
    (root := working_directory / "root").mkdir()
    states = capture_crash_states(
        lambda: server.prepare("Set5", "--root", root),
        root,
        working_directory / "states",
        lambda event, path: event != "open",
    )
    assert len(states) > 10
    for state in states:
        assert not (state / "Set5").exists() or len(read_tree(state / "Set5")) == 5
        assert server.prepare("Set5", "--root", state).exit_code == 0
        assert read_tree(state / "Set5") == get_expected_tree(server.files)


def test_full_disk_leaves_no_data_set():
    Path("Set5.zip").write_bytes(encode_zip(create_benchmark_files("Set5", 5)))
    with limit_file_size(1000):
        result = run_cli("data", "prepare", "Set5", "--source", "Set5.zip")
    assert "File too large" in result.stderr
    assert list_names() == ["Set5.zip"]


def test_concurrent_preparations_download_once(server):
    preparer = DataPreparer(reporter=Reporter(False), mirror=server.url)
    card = get_data_registry().get_item("Set5")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(preparer.prepare_directory, [card] * 3, [Path("Set5")] * 3))
    assert sorted(result.is_new for result in results) == [False, False, True]
    assert server.requests == list(server.files)


def test_existing_directory_is_never_changed(server):
    Path("Set5").mkdir()
    Path("Set5/img_001.png").write_bytes(content := encode_image(7))
    Path("sets.zip").write_bytes(encode_zip(server.files))
    assert "exists with 1 images, but 'Set5' has 5" in server.prepare("Set5").stderr
    assert "images differ" in run_cli("data", "prepare", "Set5", "--source", "sets.zip").stderr
    assert read_tree("Set5") == {"img_001.png": content}


@pytest.mark.parametrize(("name", "encode"), [("a.zip", encode_zip), ("a.tgz", encode_tgz)])
def test_archive_writes_nothing_outside_the_data_set(
    register_card, working_directory, name, encode
):
    register_card(image_count=2, include=r"photos/(.*)", rename=r"\1")
    image, outside = encode_image(0), working_directory / "outside"
    outside.mkdir()
    names = ["photos/../../../up.png", "photos/..\\..\\up.png", f"{outside}/absolute.png"]
    members = {"photos/link": str(outside)} if name == "a.tgz" else {}
    members |= dict.fromkeys([*names, "photos/link/b.png", "./photos/a.png"], image)
    Path(name).write_bytes(encode(members))
    run_cli_json("data", "prepare", "mine", "--source", name, "--root", "x/y/z")
    assert list(read_tree(".")) == [name, "x/y/z/mine/a.png", "x/y/z/mine/link/b.png"]


def test_plugin_card_verifies_its_checksum(server, register_card):
    archive = encode_zip({"a.png": encode_image(0)})
    checksum = hashlib.sha256(archive).hexdigest()
    register_card(image_count=1, url=f"{server.url}/a.zip", sha256=checksum, include=r"\w+\.png")
    server.files["/a.zip"] = archive + b"0"
    assert "does not match" in run_cli("data", "prepare", "mine").stderr
    server.files["/a.zip"] = archive
    assert run_cli_json("data", "prepare", "mine")[0]["image_count"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lungs", "requires a login. Download it from https://www.kaggle.com"),
        ("lung", "Did you mean 'lungs'"),
        ("Set5 --source absent", "absent does not exist"),
        ("Set5 --source bad.zip", "bad.zip cannot be used"),
        ("Set5 --source two.zip --allow-incomplete", "differ, but both would be img_001.png"),
        ("Set5 --mirror /tmp", "expected an http or https URL"),
    ],
)
def test_prepare_rejects_invalid_arguments(arguments, message):
    Path("bad.zip").write_bytes(b"PK")
    Path("two.zip").write_bytes(encode_zip({f"{i}/img_001.png": encode_image(i) for i in (0, 1)}))
    result = run_cli("data", "prepare", *arguments.split())
    assert (result.exit_code, list_names()) == (1, ["bad.zip", "two.zip"])
    assert message in result.stderr
