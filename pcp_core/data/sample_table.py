"""Opens any source as one kind of table: names, undecoded images, and their annotations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import NamedTuple

from pcp_core.data import directories
from pcp_core.data.code_datasets import CodeDataset
from pcp_core.data.images import EncodedImage
from pcp_core.data.listing import check_single_split, list_images, warn_skipped
from pcp_core.data.metadata import METADATA_FILE, read_metadata
from pcp_core.data.reader import SourceReader
from pcp_core.data.resolutions import find_degraded_copies
from pcp_core.data.settings import SAMPLE_PHOTOS, Source
from pcp_core.errors import PcpError

_UNPAIRED_REMEDY = " To restore clean images from synthetic noise, set task.noise."


@dataclass(frozen=True)
class SampleTable:
    """A subset of a data set's rows. The images stay on disk."""

    reader: SourceReader
    names: list[str]
    labels: list[str] | None
    rows: list[int]
    class_names: Sequence[str] = ()
    """The classes in the order that the data set declares, if it does."""
    is_paired: bool = False
    """Whether each image has a target image."""

    def select_rows(self, rows: list[int]) -> "SampleTable":
        return replace(self, rows=sorted(rows))

    def hash_images(self) -> dict[int, bytes]:
        return self.reader.hash_images(self.rows)

    def find_images(self, hashes: set[bytes]) -> list[int]:
        """Return the rows whose pixels have one of `hashes`."""
        return [row for row, h in self.hash_images().items() if h in hashes] if hashes else []

    def get_names(self, rows: Sequence[int]) -> list[str]:
        return [self.names[row] for row in rows]


class OpenOptions(NamedTuple):
    scale: int | None = None
    """Selects the ground truth, if a package has one for each scale."""
    trust_code: bool = False
    """Whether a source may be a callable."""


DEFAULT_OPTIONS = OpenOptions()


def open_table(
    source: Source,
    target: str | None,
    classes: list[str] | None,
    seed: int,
    options: OpenOptions = DEFAULT_OPTIONS,
    *,
    check_layout: bool = True,
) -> SampleTable:
    """Open `source`. `check_layout=False` allows split directories, for a run's stored split."""
    _check_source(source, options)
    class_names: Sequence[str] = ()
    dataset: Sequence[dict[str, EncodedImage]]
    file_names: list[str] = []
    target = target or ("target" if source.targets else None)
    if source.is_code or source.is_generated:
        dataset = CodeDataset(source, target)
        rows = list(range(len(dataset)))
        if rows:
            dataset.check_deterministic()
        labels, class_names = dataset.read_labels() if target == "label" else (None, [])
        names = [f"item {row} of {source.path.rpartition(':')[2]}" for row in rows]
    elif source.is_image_directory:
        columns = _list_directory(source, target, check_layout)
        names, labels = columns.pop("name"), columns.pop("label", None)
        rows, file_names = list(range(len(names))), names
        dataset = [{role: {"path": paths[row]} for role, paths in columns.items()} for row in rows]
    else:
        from pcp_core.data.hub import list_file_names, open_dataset  # a slow import

        dataset, rows, labels, class_names = open_dataset(source, target, check_layout=check_layout)
        names = [f"row {row} of {Path(source.path).name}" for row in range(len(dataset))]
        file_names = list_file_names(dataset) if target is None else []
    if target is None and file_names:
        named_rows = {row: file_names[row] for row in rows if file_names[row]}
        copies = find_degraded_copies(dataset, named_rows, options.scale)
        reason = "they are degraded or cropped copies of its other images"
        warn_skipped(source.path, [file_names[row] for row in copies], reason)
        rows = [row for row in rows if row not in copies]
    if classes is not None and labels is not None:
        rows = [row for row in rows if labels[row] in classes]
    if source.limit is not None and source.limit < len(rows):
        rows = sorted(Random(seed).sample(rows, source.limit))
    if not rows:
        detail = " of the selected classes" if classes else ""
        raise PcpError(f"{source.path} holds no images{detail}.")
    return SampleTable(
        SourceReader(dataset, rows), names, labels, rows, class_names, target == "target"
    )


def _check_source(source: Source, options: OpenOptions) -> None:
    if source.is_code and not options.trust_code:
        raise PcpError(
            f"The data set '{source.path}' would run code. If you trust it, pass --trust-code "
            "(in Python, trust_code=True)."
        )
    if source.arguments and not (source.is_code or source.is_generated):
        raise PcpError(f"`arguments` are for a callable, which {source.path} is not.")
    if source.targets and not (source.is_local and source.is_image_directory):
        raise PcpError(f"`targets` is for an image directory, which {source.path} is not.")


def _list_directory(source: Source, target: str | None, check_layout: bool) -> directories.Columns:
    directory, remedy = Path(source.path), _UNPAIRED_REMEDY * (target == "target")
    if source.path == SAMPLE_PHOTOS:
        if target is not None:
            raise PcpError(f"The sample photos have no {target}s.{remedy}")
        return directories.list_sample_photos()
    if target and (other_directory := {"mask": source.masks, "target": source.targets}.get(target)):
        columns = directories.pair_images(directory, Path(other_directory), target)
    elif target is not None and (directory / METADATA_FILE).is_file():
        columns = read_metadata(directory, target, getattr(source, f"{target}_column"))
    elif target in ("mask", "target"):
        raise PcpError(f"{directory} needs a `{target}s` directory or a {METADATA_FILE}.{remedy}")
    else:
        images = list_images(directory)
        columns = {"name": list(images), "image": list(images.values())}
    if check_layout:
        check_single_split(directory, columns["name"])
    if target == "label" and "label" not in columns:
        columns["label"] = directories.parse_class_directories(directory, columns["name"])
    return columns
