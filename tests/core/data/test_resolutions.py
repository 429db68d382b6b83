import io
from pathlib import Path

import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from skimage import data

import pcp_core as pcp
from pcp_core.data.sample_table import OpenOptions, open_table
from pcp_core.data.settings import Data, Source
from pcp_core.data.splits import restore_splits
from tests.toy_data import save_image

pytestmark = pytest.mark.usefixtures("working_directory")
PHOTOS = [
    Image.fromarray(data.astronaut()[top : top + 300, 100:400]).resize((100, 94))
    for top in (0, 100, 200)
]


def write_versions(directory, **templates):
    """Write each photo under `templates`, whose keys are an operation and a scale, as `crop2`."""
    for key, template in templates.items():
        for name, photo in zip(("baby", "bird", "head"), PHOTOS, strict=True):
            scale = int(key[-1])
            image = photo.crop((0, 0, *(length - length % scale for length in photo.size)))
            image = image if key.startswith("crop") else image.reduce(scale)
            image = image.resize([n * scale for n in image.size]) if "blur" in key else image
            save_image(Path(directory, template.format(name)), image, compress_level=0)


def list_selected(directory, scale=2):
    table = open_table(Source(path=directory), None, None, 0, OpenOptions(scale))
    return table.get_names(table.rows)


@pytest.mark.parametrize(
    "templates",
    [
        {"crop2": "{}_SRF_2_HR.png", "small2": "{}_SRF_2_LR.png", "blur2": "{}_SRF_2_SRCNN.png"},
        {"crop1": "HR/{}.png", "small2": "LR_bicubic/X2/{}x2.png", "small3": "LR/X3/{}x3.png"},
        {"crop4": "GTmod4/{}.png", "crop1": "original/{}.png", "small4": "LRbicx4/{}.png"},
        {"crop1": "HR/{}.png", "crop4": "GTmod4/{}.png"},
        {"crop1": "DIV2K_valid_HR/{}.png", "small4": "DIV2K_valid_LR_unknown/X4/{}x4d.png"},
        {"crop1": "Canon_{}_HR.png", "blur2": "Canon_{}_LR2.png"},
        {"crop1": "{}_GT.bmp", "blur3": "{}_Bicubic.bmp", "blur2": "{}_ours.png"},
        {"crop1": "high_res/{}.png", "small2": "low_res/other-{}.png"},
        {"crop1": "HR_{}.tif", "small2": "LR_{}.tif"},
        {"crop1": "{}HR.png", "small2": "{}LR.png"},
        {"crop1": "{}.png", "small2": "{}x2.png", "small4": "{}_4x.png"},
        {"crop1": "{}.png", "small3": "{}-thumb.jpg"},
        {"crop1": "512/{}.png", "small2": "256/{}.png"},
    ],
    ids=lambda templates: next(iter(templates.values())),
)
def test_only_ground_truth_is_selected(templates):
    write_versions("set", **templates)
    with pytest.warns(pcp.PaddingWarning, match=f"Skipped {3 * len(templates) - 3} .* degraded"):
        names = list_selected("set")
    assert names == list(map(next(iter(templates.values())).format, ("baby", "bird", "head")))


@pytest.mark.filterwarnings("ignore::pcp_core.errors.PaddingWarning")
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_package_scores_as_its_ground_truth_for_the_scale(scale):
    for k in (2, 3, 4):
        stem = f"image_SRF_{k}/{{}}_SRF_{k}"
        write_versions("package", **{f"crop{k}": f"{stem}_HR.png", f"small{k}": f"{stem}_LR.png"})
    write_versions("plain", crop1="{}.png")
    overrides = [f"task.scale={scale}", "metrics=[psnr]"]
    scores = pcp.evaluate("bicubic", ["package", "plain"], overrides, progress=False)
    assert scores["package"] == scores["plain"]


@pytest.mark.parametrize(
    "names",
    [
        ["a/0001.png", "b/0001.png", "c/0001.png"],
        ["mustang.png", "mustang_GT.png", "mustang_x2.png"],
        ["high_tide.png", "low_tide.png", "beach_LR.png"],
    ],
)
def test_different_images_with_similar_names_are_kept(names):
    for name, photo, factor in zip(names, PHOTOS, (1, 1, 2), strict=True):
        save_image(f"set/{name}", photo.reduce(factor))
    assert list_selected("set") == sorted(names)


def test_similar_tiles_of_the_ground_truth_are_kept():
    for left in (0, 1, 2):
        save_image(f"set/HR/a_x{left}_y0.png", PHOTOS[0].crop((left, 0, left + 90, 90)))
    assert len(list_selected("set")) == 3


def test_parquet_rows_are_selected_by_their_file_names():
    rows = []
    for name, image in (
        ("a_LR.png", PHOTOS[0].reduce(2)),
        ("a_HR.png", PHOTOS[0]),
        (None, PHOTOS[1]),
    ):
        image.save(stream := io.BytesIO(), "PNG")
        rows.append({"image": {"bytes": stream.getvalue(), "path": name}})
    parquet.write_table(pyarrow.Table.from_pylist(rows), "set.parquet")
    with pytest.warns(pcp.PaddingWarning, match="a_LR.png"):
        assert list_selected("set.parquet") == ["row 1 of set.parquet", "row 2 of set.parquet"]


@pytest.mark.filterwarnings("ignore::pcp_core.errors.PaddingWarning")
def test_stored_splits_with_degraded_copies_are_restored():
    for directory in ("photos", "set"):
        write_versions(directory, crop1="{}_HR.png", small2="{}_LR.png")
    names = sorted(path.name for path in Path("set").iterdir())
    stored = {"train": names[:3], "validation": names[3:], "Set": names}
    settings = Data.model_validate({"train": "photos", "test": {"Set": "set"}})
    tables = restore_splits(settings, None, stored, "run").get_tables()
    assert {key: table.get_names(table.rows) for key, table in tables.items()} == stored
