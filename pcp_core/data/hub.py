"""Opens parquet files and Hub data sets through `datasets`."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import datasets
from datasets.utils.file_utils import xopen
from pyarrow import compute, parquet

from pcp_core.data.images import EncodedImage
from pcp_core.data.listing import check_single_split, list_images, parse_split_name, warn_skipped
from pcp_core.data.settings import HUB_PREFIX, Source
from pcp_core.errors import PcpError, format_error, format_suggestion, format_truncated_list

_UNDECODED_IMAGE = datasets.Image(decode=False)


class OpenedDataset(NamedTuple):
    dataset: Sequence[dict[str, EncodedImage]]
    rows: list[int]
    """The row indices of `source.split`."""
    labels: list[str] | None
    class_names: Sequence[str]


def open_dataset(source: Source, target: str | None, *, check_layout: bool) -> OpenedDataset:
    with _report_errors(source):
        if source.is_local:
            patterns = list(map(glob.escape, source.list_parquet_files()))
            dataset, is_zipped = datasets.Dataset.from_parquet(patterns), False
        else:
            dataset, is_zipped = _load_from_hub(source)
        has_label_column = source.label_column in (dataset.column_names or ())
        has_directory_labels = is_zipped and target == "label" and not has_label_column
        roles = ["image", target] if target and not has_directory_labels else ["image"]
        dataset = _select_columns(dataset, source, roles)
        if isinstance(dataset, datasets.IterableDataset):
            head = dataset.take(source.limit)
            features = datasets.Features({**head.features, "path": datasets.Value("string")})
            dataset = datasets.Dataset.from_generator(
                _embed_stream, features, gen_kwargs={"stream": head}
            )
        rows = _find_parquet_rows(source) if source.is_local else list(range(len(dataset)))
        if is_zipped:
            names = list_file_names(dataset)
            if check_layout:
                check_single_split(source.path, names)
            if has_directory_labels:
                parents = [PurePosixPath(name).parent.name for name in names]
                dataset = dataset.add_column("label", parents)
    labels, class_names = _read_labels(dataset, rows, source) if target == "label" else (None, [])
    if not source.is_local:
        dataset = dataset.with_transform(_embed_batch)
    return OpenedDataset(dataset, rows, labels, class_names)


def list_file_names(dataset: Any) -> list[str]:
    """Return each image's file name, if stored: `cat/1.png` for `zip://cat/1.png::train.zip`."""
    table = dataset.with_format("arrow")[:]
    has_column = "path" in table.column_names
    paths = table["path"] if has_column else compute.struct_field(table["image"], "path")
    return [(path or "").partition("::")[0].removeprefix("zip://") for path in paths.to_pylist()]


def choose_test_split(source: Source) -> str:
    """Return the test split, or else the validation split, or else the only one."""
    with _report_errors(source):
        if source.is_local:
            names = list(dict.fromkeys(map(_get_file_split, source.list_parquet_files())))
        else:
            repository = source.path.removeprefix(HUB_PREFIX)
            names = datasets.get_dataset_split_names(repository, source.subset)
    by_role = [[n for n in names if parse_split_name(n)[0] == r] for r in ("test", "validation")]
    candidates = ["test"] if "test" in names else by_role[0] or by_role[1] or names
    if len(candidates) != 1:
        listed = format_truncated_list(names)
        raise PcpError(f"{source.path} has the splits {listed}. Name one with data.split=NAME.")
    return candidates[0]


@contextmanager
def _report_errors(source: Source) -> Iterator[None]:
    if source.is_local and not Path(source.path).exists():
        raise PcpError(f"{source.path} does not exist.")
    try:
        yield
    except PcpError:
        raise
    except Exception as error:
        cause = format_error(error.__cause__ or error)
        raise PcpError(f"Could not open {source.path} ({cause}).") from error


def _load_from_hub(source: Source) -> tuple[Any, bool]:
    """Return the data set, and whether it is a zip archive of image files."""
    name = source.path.removeprefix(HUB_PREFIX)
    builder = datasets.load_dataset_builder(name, source.subset)
    files = (builder.config.data_files or {}).get(source.split.partition("[")[0], [])
    is_zipped = builder.name == "imagefolder" and any(f.lower().endswith(".zip") for f in files)
    # `datasets` takes the directory of the archive for the label of each image in it.
    options = {"drop_labels": True} if is_zipped else {}
    dataset = datasets.load_dataset(
        name, source.subset, split=source.split, streaming=source.streaming, **options
    )
    return dataset, is_zipped


def _select_columns(dataset: Any, source: Source, roles: list[str]) -> Any:
    """Return the column of each role under the role's name, with images left undecoded."""
    role_by_column = {getattr(source, f"{role}_column"): role for role in roles}
    for column, role in role_by_column.items():
        if (column_names := dataset.column_names) and column not in column_names:
            raise PcpError(
                f"{source.path} has no column '{column}'.{format_suggestion(column, column_names)} "
                f"It has: {format_truncated_list(column_names)}. Name one with {role}_column=NAME."
            )
        if role != "label":  # before renaming, or a stream would decode it
            dataset = dataset.cast_column(column, _UNDECODED_IMAGE)
    renamed = {column: role for column, role in role_by_column.items() if column != role}
    return dataset.select_columns(list(role_by_column)).rename_columns(renamed)


def _get_file_split(file: str) -> str:
    """Return the split in a shard's name, such as `test-00000-of-00004.parquet`."""
    return parse_split_name(Path(file).stem)[0] or "train"


def _find_parquet_rows(source: Source) -> list[int]:
    """Return the rows of the files of `source.split`, if the directory holds several splits."""
    files = source.list_parquet_files()
    splits = list(map(_get_file_split, files))
    selected = splits[0] if len(set(splits)) == 1 else parse_split_name(source.split)[0]
    if selected not in splits:
        listed = format_truncated_list(dict.fromkeys(splits))
        raise PcpError(f"{source.path} has no split '{source.split}', only {listed}.")
    if Path(source.path).is_dir():
        images = list_images(Path(source.path), include_unsupported=True, allow_empty=True)
        warn_skipped(source.path, images, "only its parquet files are read")
    counts = [parquet.read_metadata(file).num_rows for file in files]
    row_splits = (split for split, count in zip(splits, counts, strict=True) for _ in range(count))
    return [row for row, split in enumerate(row_splits) if split == selected]


def _embed_bytes(value: Any) -> Any:
    """Load the bytes of an image that only has a path into an archive or a Hub repository."""
    if not isinstance(value, dict) or value["bytes"]:
        return value
    with xopen(value["path"], "rb") as file:
        return {**value, "bytes": file.read()}


def _embed_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {column: list(map(_embed_bytes, values)) for column, values in batch.items()}


def _embed_stream(stream: datasets.IterableDataset) -> Iterator[dict[str, Any]]:
    for row in stream:
        embedded = {column: _embed_bytes(value) for column, value in row.items()}
        yield {**embedded, "path": row["image"]["path"]}  # `datasets` drops embedded images' paths


def _read_labels(dataset: Any, rows: list[int], source: Source) -> tuple[list[str], list[str]]:
    """Return each row's label, and the classes that the data set declares."""
    values, feature = list(dataset["label"]), dataset.features["label"]
    names = feature.names if isinstance(feature, datasets.ClassLabel) else []
    labels = [
        "" if value is None or (names and value < 0) else names[value] if names else str(value)
        for value in values
    ]
    if unlabeled_rows := [row for row in rows if not labels[row]]:
        raise PcpError(
            f"{source.path} has rows without a label: {format_truncated_list(unlabeled_rows)}. "
            "If this split is unlabelled, name another with split=NAME."
        )
    return labels, names
