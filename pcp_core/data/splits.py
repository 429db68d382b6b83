"""Divides images into training, validation and test sets."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath
from random import Random

from pcp_core.data.listing import warn_skipped
from pcp_core.data.sample_table import DEFAULT_OPTIONS, OpenOptions, SampleTable, open_table
from pcp_core.data.settings import Data
from pcp_core.errors import PcpError, format_suggestion, format_truncated_list

SplitNames = dict[str, list[str]]
"""The names of the images in each split, as a run stores them."""


@dataclass(frozen=True)
class Splits:
    train: SampleTable
    validation: SampleTable
    tests: dict[str, SampleTable]

    @classmethod
    def from_tables(cls, tables: dict[str, SampleTable]) -> "Splits":
        """Build from `tables` with the keys `train`, `validation` and `test[.NAME]`."""
        tests = {k.removeprefix("test."): t for k, t in tables.items() if k.startswith("test")}
        return cls(tables["train"], tables["validation"], tests)

    def get_tables(self) -> dict[str, SampleTable]:
        return {"train": self.train, "validation": self.validation, **self.tests}

    def get_held_out_tables(self) -> dict[str, SampleTable]:
        """Return the test sets, or the validation set if there are none."""
        return self.tests or {"validation": self.validation}

    def list_classes(self) -> list[str]:
        """Return the training set's classes, sorted numerically if all are decimal."""
        names = sorted(count_classes(self.train))
        return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def count_classes(table: SampleTable) -> Counter[str]:
    return Counter(table.labels[row] for row in table.rows) if table.labels else Counter()


def draw_splits(data: Data, target: str | None, options: OpenOptions = DEFAULT_OPTIONS) -> Splits:
    """Draw the splits. Images with equal pixels stay in one split."""
    tables = _open_tables(data, target, options, check_layout=True)
    for name in data.classes or ():
        if (labels := tables["train"].labels) is not None and name not in labels:
            class_names = sorted(set(labels))
            raise PcpError(
                f"The data has no class '{name}'.{format_suggestion(name, class_names)} "
                f"It has: {format_truncated_list(class_names)}."
            )
    if not data.get_sources()["train"].is_local:
        tables["train"] = _drop_held_out_images(tables, data.train.path)
    _check_disjoint(tables)
    source = tables["train"]
    counts = {
        key: amount if isinstance(amount, int) else max(round(amount * len(source.rows)), 1)
        for key, amount in data.get_drawn_amounts().items()
    }
    groups = _shuffle_groups(source, data.split_seed, next(iter(counts.values()), 0))
    for key, count in counts.items():
        rows, groups = _take_groups(groups, count)
        tables[key] = source.select_rows(rows)
    if not groups:
        total = f"{len(source.rows)} images ({len(set(source.hash_images().values()))} distinct)"
        raise PcpError(f"Of {total}, validation and test leave none to train on.")
    tables["train"] = source.select_rows([row for group in groups for row in group])
    return Splits.from_tables(tables)


def restore_splits(
    data: Data,
    target: str | None,
    stored: SplitNames,
    origin: str,
    options: OpenOptions = DEFAULT_OPTIONS,
) -> Splits:
    """Return the splits of the run `origin`. A split missing from `stored` gets all other rows."""
    tables = _open_tables(data, target, options, check_layout=False)
    for key, table in tables.items():
        # A run keeps the degraded copies that it started with.
        names = set(stored.get(key.removeprefix("test."), ())) if key != "train" else set()
        if len(names) >= len(table.rows) and names <= set(table.names):
            tables[key] = table.select_rows([i for i, n in enumerate(table.names) if n in names])
    source, keys = tables["train"], ["train", *data.get_drawn_amounts()]
    row_by_name = {name: row for row, name in enumerate(source.names)}
    stored_names = {name for key in keys for name in stored.get(key, ())}
    other_rows = [row for row in source.rows if source.names[row] not in stored_names]
    changes = {"missing": sorted(stored_names - row_by_name.keys())}
    is_complete = "train" in stored and data.train.limit is None
    if is_complete and data.get_sources()["train"].is_image_directory:
        # A later release may list more formats than the one that stored the split.
        suffixes = {PurePosixPath(name).suffix for name in stored_names}
        other_names = source.get_names(other_rows)
        changes["added"] = [name for name in other_names if PurePosixPath(name).suffix in suffixes]
        if not any(changes.values()):
            warn_skipped(data.train.path, other_names, f"they are in no split of {origin}")
    if listed := [f"{kind}: {format_truncated_list(n)}" for kind, n in changes.items() if n]:
        raise PcpError(
            f"The data has changed: its images are not those that {origin} started with. "
            f"Restore it. These images differ ({'; '.join(listed)})."
        )
    for key in keys:
        rows = [row_by_name[name] for name in stored[key]] if key in stored else other_rows
        tables[key] = source.select_rows(rows)
    return Splits.from_tables(tables)


def _open_tables(
    data: Data, target: str | None, options: OpenOptions, *, check_layout: bool
) -> dict[str, SampleTable]:
    return {
        key: open_table(
            source, target, data.classes, data.split_seed, options, check_layout=check_layout
        )
        for key, source in data.get_sources().items()
    }


def _drop_held_out_images(tables: dict[str, SampleTable], origin: str) -> SampleTable:
    """Drop training images that a public data set repeats in other splits; users cannot."""
    train = tables["train"]
    held_out = {h for key, t in tables.items() if key != "train" for h in t.hash_images().values()}
    repeated = set(train.find_images(held_out))
    if len(repeated) > len(train.rows) / 2:
        return train  # it is the same split, which is an error
    warn_skipped(origin, train.get_names(list(repeated)), "validation or test holds them too")
    return train.select_rows([row for row in train.rows if row not in repeated])


def _check_disjoint(tables: dict[str, SampleTable]) -> None:
    """Reject held-out images that are also used for training or checkpoint selection."""
    seen: dict[bytes, tuple[str, str]] = {}
    for key, table in tables.items():
        hashes = table.hash_images()
        if rows := [row for row, digest in hashes.items() if digest in seen]:
            other_key, other_name = seen[hashes[rows[0]]]
            raise PcpError(
                f"data.{key} shares images with data.{other_key}: "
                f"{format_truncated_list(table.get_names(rows))}. The first has the pixels of "
                f"{other_name}. Keep each image in one split."
            )
        if not key.startswith("test."):
            seen |= {digest: (key, table.names[row]) for row, digest in hashes.items()}


def _group_duplicates(table: SampleTable) -> dict[int, list[int]]:
    """Return the groups of rows with equal pixels, keyed by their first row."""
    hashes, by_content = table.hash_images(), defaultdict(list)
    for row in table.rows:
        by_content[hashes.get(row, row)].append(row)
    groups: dict[int, list[int]] = {}
    for rows in by_content.values():
        # A blank image under several labels is a placeholder, and leaks no label.
        has_several_labels = len(count_classes(table.select_rows(rows))) > 1
        is_placeholder = has_several_labels and table.reader.is_uniform(rows[0])
        groups |= {row: [row] for row in rows} if is_placeholder else {rows[0]: rows}
    return groups


def _shuffle_groups(table: SampleTable, seed: int, draw_count: int) -> list[list[int]]:
    """Return the groups in a random order in which every prefix has the class proportions.

    `draw_count` images will be drawn from the start of that order.
    """
    # `random()` is the one method whose sequence Python keeps stable.
    random, by_class, groups = Random(seed), defaultdict(list), _group_duplicates(table)
    for row in table.rows:
        by_class[table.labels[row] if table.labels else None].append(row)
    keys = {row: random.random() for rows in by_class.values() for row in rows}
    positions: dict[int, tuple[float, float]] = {}
    for rows in by_class.values():
        first_rows = sorted((row for row in rows if row in groups), key=keys.__getitem__)
        # If a class's expected count is below 1, that count is its probability of being drawn.
        is_small = len(rows) * draw_count < len(table.rows)
        offset = 1 if len(first_rows) == 1 else random.random() if is_small else 0.5
        for index, row in enumerate(first_rows):
            positions[row] = (index + offset) / len(first_rows), random.random()
    return [groups[row] for row in sorted(groups, key=positions.__getitem__)]


def _take_groups(groups: list[list[int]], count: int) -> tuple[list[int], list[list[int]]]:
    """Return up to `count` rows in complete groups (at least one), and the remaining groups."""
    rows: list[int] = []
    remaining = []
    for group in groups:
        if len(rows) + len(group) <= count:
            rows += group
        else:
            remaining.append(group)
    return (rows, remaining) if rows or not groups else (groups[0], groups[1:])
