"""Reads the labels, or the paths of masks or targets, that a directory's `metadata.csv` lists."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from pcp_core.data.listing import list_images, normalize_name, warn_skipped
from pcp_core.errors import PcpError, format_suggestion, format_truncated_list
from pcp_core.formats.files import has_image_suffix

METADATA_FILE = "metadata.csv"


def read_metadata(directory: Path, target: str, column: str) -> dict[str, list[str]]:
    """Return the images that `metadata.csv` lists, with the label or path from `column`."""
    path = directory / METADATA_FILE
    records = _read_records(path)
    header = list(map(_normalize_key, next(records)[1]))
    key = _normalize_key(column)
    keys = ("file_name", key if key in header else f"{key}_file_name")
    for key, requested in zip(keys, ("file_name", column), strict=True):
        if header.count(key) != 1:
            raise PcpError(
                f"{path} needs one column '{requested}'.{format_suggestion(requested, header)} "
                f"It has: {format_truncated_list(header)}."
            )
    images = list_images(directory)
    values: dict[str, str] = {}
    for location, fields in records:
        if not any(fields):
            continue
        row = dict(zip(header, map(normalize_name, fields), strict=False))
        name, value = (row.get(key, "") for key in keys)
        if not value or any(fields[len(header) :]):
            raise PcpError(f"{location}: '{name}' has no {target}, or the row has extra fields.")
        name = _find_image(name, images, location)
        value = images[_find_image(value, images, location)] if target != "label" else value
        value = re.sub(r"^(\d+)\.0$", r"\1", value)  # as pandas writes integers
        if values.setdefault(name, value) != value:
            raise PcpError(f"{location}: '{name}' is listed before with another {target}.")
    if not values:
        raise PcpError(f"{path} lists no images.")
    distinct_values = set(values.values())
    if target == "label":
        _check_label_spelling(distinct_values, path)
    unlisted = [n for n, file in images.items() if n not in values and file not in distinct_values]
    warn_skipped(directory, unlisted, f"{METADATA_FILE} does not list them")
    names = sorted(values)
    return {"name": names, "image": [images[n] for n in names], target: [values[n] for n in names]}


def _read_records(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and stripped fields of the header, and then of each row."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            lines = stream.readlines()
    except UnicodeDecodeError as error:
        raise PcpError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    start = next((i for i, line in enumerate(lines) if "file_name" in _normalize_key(line)), None)
    if start is None:
        raise PcpError(f"{path} needs a header with the column 'file_name'.")
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    while (first_line := start + reader.line_num) < len(lines):
        location = f"{path}, line {first_line + 1}"
        try:
            fields = next(reader)
        except csv.Error as error:
            raise PcpError(f"{location}: a quote is not closed ({error}).") from error
        # A quoted field may span lines, but must not include a line that is itself a record.
        for line in lines[first_line + 1 : start + reader.line_num]:
            parts = [part.strip(' "\n') for part in line.split(delimiter)]
            names = [part for part in parts if has_image_suffix(part)]
            if names and len(parts) > 1:
                raise PcpError(
                    f"{location}: a quote is not closed, so the row of '{names[0]}' would become "
                    "part of its field. Close or remove the quote."
                )
        yield location, [field.strip() for field in fields]


def _normalize_key(text: str) -> str:
    return text.strip().lower().replace(" ", "_")


def _check_label_spelling(labels: set[str], path: Path) -> None:
    """Reject two spellings of one label, which would silently become two classes."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label:
            raise PcpError(f"{path} has the labels '{other}' and '{label}'. Use one spelling.")


def _find_image(name: str, images: dict[str, str], location: str) -> str:
    normalized = name.replace("\\", "/").removeprefix("./")
    if normalized not in images:
        raise PcpError(f"{location}: there is no image '{name}'.")
    return normalized
