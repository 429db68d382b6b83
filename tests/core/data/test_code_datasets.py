import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import pcp_core as pcp
from pcp_core.data.image_set import CacheBudget, ImageSet
from pcp_core.data.sample_table import OpenOptions, open_table
from pcp_core.data.settings import Data, Source
from pcp_core.data.splits import draw_splits
from pcp_core.recipes.loading import load_recipe
from pcp_core.recipes.schema import build_task
from pcp_core.runs.held_out import find_seen_images
from tests.commands import run_cli, run_cli_json
from tests.interruptions import interrupt_run
from tests.toy_data import save_image, write_data, write_recipe

pytestmark = pytest.mark.usefixtures("working_directory", "disable_plotting")
TRUSTED = OpenOptions(trust_code=True)
FILE_CODE = """
from pathlib import Path
import numpy as np
Path("imported").touch()

class Records:
    "Reads from one open file, whose offset forked workers would share."
    def __init__(self, count):
        self.count, self.file = count, Path(__file__).with_name("records").open("rb", buffering=0)
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        self.file.seek(index * 768)
        pixels = np.frombuffer(self.file.read(768), np.uint8).reshape(16, 16, 3)
        return pixels, pixels[..., 0] > 127
"""
ITEMS = {}


def get_items(name="items"):
    return ITEMS[name]


def split_fake_data():
    from torchvision.datasets import FakeData

    return torch.utils.data.random_split(FakeData(9, (1, 8, 8), 3), [4, 5])[0]


def create_source(items, name="items", **options):
    ITEMS[name] = items
    return Source(path=f"{__name__}:get_items", arguments={"name": name}, **options)


def load_samples(source, task, target, **options):
    table = open_table(source, target, None, 0, TRUSTED)
    task = build_task({"name": task, **options}, sorted(set(table.labels or ())), {})
    images = ImageSet(table, task, CacheBudget(0))
    return [task.evaluation_pair(images[index]) for index in range(len(images))], table


def create_pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (12, 14, 3), np.uint8)


def write_code_recipe():
    Path("project").mkdir()
    Path("project/my_data.py").write_text(FILE_CODE)
    Path("project/records").write_bytes(np.random.default_rng(0).bytes(768 * 12))
    source = {"path": "my_data.py:Records", "arguments": {"count": 12}}
    data = {"train": source, "validation": 2, "test": 2, "cache_mb": 0}
    return write_recipe(Path("project"), "segmentation", data=data)


@pytest.mark.parametrize(
    "convert",
    [
        Image.fromarray,
        np.asarray,
        lambda pixels: Image.fromarray(pixels).convert("P" if pixels.ndim == 2 else "RGBA"),
        lambda pixels: torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1),
        lambda pixels: torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1) / 255,
    ],
    ids=["PIL", "array", "palette and alpha", "tensor", "ToTensor"],
)
def test_items_equal_their_files(convert):
    image, mask = create_pixels(0), (create_pixels(1)[..., 0] > 127) * np.uint8(255)
    for directory, pixels in (("images", image), ("masks", mask)):
        is_pillow = isinstance(convert(pixels), Image.Image)
        save_image(f"{directory}/0.png", convert(pixels) if is_pillow else pixels)
    sources = create_source([(convert(image), convert(mask))]), Source(path="images", masks="masks")
    (actual, table), (expected, file_table) = (
        load_samples(source, "segmentation", "mask", channels=3, size=None) for source in sources
    )
    assert_close(actual, expected)
    assert table.hash_images() == file_table.hash_images()


def test_torchvision_folder_equals_the_directory(working_directory):
    write_data(working_directory, 6)
    source = Source(path="torchvision.datasets:ImageFolder", arguments={"root": "photos"})
    (actual, table), (expected, _) = (
        load_samples(s, "classification", "label", size=16) for s in (source, Source(path="photos"))
    )
    assert_close(actual, expected, rtol=0, atol=0)
    assert table.class_names == ["blue $x^$", "red"]


def test_subset_of_generated_data_is_the_same_each_time():
    source = Source(path=f"{__name__}:split_fake_data")
    first, second = (open_table(source, "label", None, 0, TRUSTED) for _ in range(2))
    assert (first.labels, first.hash_images()) == (second.labels, second.hash_images())


def test_mappings_hold_volumes_and_pairs():
    volume = torch.rand(2, 11, 12, 13)
    source = create_source([{"image": volume / 2, "clean": volume}], target_column="clean")
    pairs, _ = load_samples(source, "restoration", "target", channels=2, dims=3, patch=8)
    assert_close(pairs, [(volume / 2, volume)])


def test_splits_are_stratified_and_keep_duplicates_together():
    items = [(create_pixels(i // 2), torch.tensor(i // 20)) for i in range(40)]
    splits = draw_splits(Data(train=create_source(items), test=8, validation=4), "label", TRUSTED)
    hashes = [set(table.hash_images().values()) for table in splits.get_tables().values()]
    assert (list(map(len, hashes)), len(set.union(*hashes))) == ([14, 2, 4], 20)
    assert sorted(splits.train.labels[row] for row in splits.tests["test"].rows) == [*"00001111"]


def test_held_out_images_are_not_trained_on():
    items = [create_pixels(index) for index in range(8)]
    data = Data(train=create_source(items), test={"a": create_source(items[:1], "test")})
    with pytest.warns(pcp.PaddingWarning, match="test holds them too: item 0 of get_items"):
        assert 0 not in draw_splits(data, None, TRUSTED).train.rows
    with pytest.raises(pcp.PcpError, match=r"data.test.a shares images with data.train"):
        draw_splits(Data(train=data.train, test={"a": data.train}), None, TRUSTED)


class RandomFlips(list):
    def __getitem__(self, index):
        return create_pixels(index)[:: self.draw_step()], 0


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: torch.rand(()), random.Random(0).random]
)
def test_random_transforms_are_refused_and_change_no_generator(draw):
    items, state = RandomFlips(range(3)), (random.getstate(), torch.get_rng_state().tolist())
    items.draw_step = lambda: 1 if draw() < 0.5 else -1
    with pytest.raises(pcp.PcpError, match="changes each time it is read"):
        open_table(create_source(items), "label", None, 0, TRUSTED)
    assert (random.getstate(), torch.get_rng_state().tolist()) == state


@pytest.mark.parametrize(
    ("items", "target", "message"),
    [
        (iter([]), None, "returned list_iterator; expected a map-style"),
        ([], None, "holds no images"),
        (["a.png"], None, "Item 0 .*its image is str"),
        ([create_pixels(0)], "label", r"expected \(image, label\)"),
        ([(create_pixels(0), -1)], "label", "its label is -1"),
        ([(create_pixels(0), torch.eye(2)[0])], "label", "its label is Tensor"),
        ([(create_pixels(0), create_pixels(1))], None, "it has two images"),
        ([{"img": create_pixels(0)}], None, "keys img. Name one with image_column"),
        ([(torch.arange(-96.0, 96).view(3, 8, 8) / 48, 0)], "label", "span -2 to .* normalization"),
    ],
)
def test_invalid_data_sets_are_rejected(items, target, message):
    with pytest.raises(pcp.PcpError, match=message):
        load_samples(create_source(items), "classification", target)


def test_directory_with_a_colon_is_no_callable():
    assert Source(path="scan:1").resolve_paths(Path.cwd()).is_code
    Path("scan:1").mkdir()
    assert Source(path="scan:1").resolve_paths(Path.cwd()).is_image_directory
    assert not Source(path="hf:mnist").is_code


def test_run_resumes_exactly_with_workers_and_only_trusted_code_runs(monkeypatch):
    recipe = write_code_recipe()
    expected = pcp.run(recipe, out="whole", trust_code=True, progress=False)
    interrupt_run(monkeypatch, recipe, "stopped", trust_code=True)
    Path("imported").unlink()
    source = "project/my_data.py:Records", "arguments.count=3"
    for arguments in (
        ["run", recipe],
        ["run", "stopped"],
        ["eval", "whole"],
        ["eval", "whole", "data.test={a: 'my_data.py:Records'}"],
        ["eval", "whole", *source],
    ):
        assert "pass --trust-code" in run_cli(*arguments).stderr
    assert run_cli("validate", recipe).exit_code == 0
    assert not Path("imported").exists()
    actual = run_cli_json("run", "stopped", "hardware.workers=2", "--trust-code")
    assert actual["scores"] == expected.scores
    weights = [torch.load(f"{name}/checkpoint.pt")["model"] for name in ("whole", "stopped")]
    assert_close(*weights, rtol=0, atol=0)
    assert (
        run_cli_json("eval", "whole", "--trust-code")["scores"]["test"] == expected.scores["test"]
    )
    assert "was trained on" in run_cli("eval", "whole", *source, "--trust-code").stderr
    assert json.loads(Path("whole/splits.json").read_text())["test"][0].endswith(" of Records")

    Path("imported").unlink()
    model = pcp.load("whole/model")
    vars(model)["pcp_seen_images"] = {}  # the lookup then falls back to the stored recipe
    assert find_seen_images(model, load_recipe(str(recipe))) == {}
    assert not Path("imported").exists()


def test_spawned_worker_rebuilds_the_data_set():
    source = load_recipe(str(write_code_recipe())).data.get_sources()["train"]
    table = open_table(source, "mask", None, 0, TRUSTED)
    assert pickle.loads(pickle.dumps(table)).hash_images() == table.hash_images()


@pytest.mark.slow
def test_compare_needs_trust(shorten_timings):
    options = {"paddings": "zero,apcp", "seeds": 2, "jobs": 1, "progress": False}
    arguments = write_code_recipe(), ["schedule.steps=1"]
    assert "pass --trust-code" in run_cli("compare", arguments[0], "--jobs", 1, "--out", "a").stderr
    assert not Path("imported").exists()
    result = pcp.compare(*arguments, trust_code=True, **options)
    assert (result.failed, result.pending) == ({}, [])
