"""Prepares samples for a task, and caches them within a memory budget."""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from pcp_core.data.images import to_float
from pcp_core.data.reader import hash_pixels
from pcp_core.data.sample_table import SampleTable
from pcp_core.data.splits import count_classes
from pcp_core.errors import PcpError, format_error, format_truncated_list
from pcp_core.formats.files import is_bitmap
from pcp_core.task import Sample, Task

_MAX_OVERSHOOT = 0.25


@dataclass
class CacheBudget:
    """Shared by all sets of a run. Nothing is evicted, since every epoch visits every image."""

    free_bytes: int


class ImageSet:
    def __init__(self, table: SampleTable, task: Task, budget: CacheBudget) -> None:
        self.table, self.task, self.budget = table, task, budget
        # Splits are drawn by file, so that the slices of one volume stay together.
        counts = {row: self._count_images(row) for row in table.rows}
        self.positions = [(row, index) for row in table.rows for index in range(counts[row])]
        self.names = [
            table.names[row] + f"[{index}]" * (counts[row] > 1) for row, index in self.positions
        ]
        self.index_by_label = _map_class_indices(table, task.classes)
        self.cache: dict[int, tuple[Tensor, ...]] = {}

    def _count_images(self, row: int) -> int:
        reader, task = self.table.reader, self.task
        with suppress(Exception):  # loading the sample reports the error
            if "array" in (encoded := reader.dataset[row]["image"]) or not is_bitmap(encoded):
                return len(reader.open_stack(row, "image", task.channels, task.dims))
        return 1

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        if index in self.cache:
            return self.cache[index]
        try:
            prepared = self.task.prepare(self._decode_sample(*self.positions[index]))
        except Exception as error:
            cause = str(error) if type(error) in (ValueError, PcpError) else format_error(error)
            raise PcpError(f"{self.names[index]} ({cause})") from error
        size = sum(tensor.untyped_storage().nbytes() for tensor in prepared)
        if size <= self.budget.free_bytes:
            self.budget.free_bytes -= size
            self.cache[index] = prepared
        return prepared

    def _decode_sample(self, row: int, index: int) -> Sample:
        reader, labels, task = self.table.reader, self.table.labels, self.task
        stack, mask = reader.open_stack(row, "image", task.channels, task.dims), None
        item, target = reader.dataset[row], None
        value_range = task.preprocessing.get("value_range")
        image = stack.decode_image(index).to_tensor(task.channels, value_range)
        if "target" in item:
            targets = reader.open_stack(row, "target", task.channels, task.dims)
            if len(targets) != len(stack):
                raise ValueError(f"it has {len(stack)} slices, but its target has {len(targets)}")
            target = targets.decode_image(index).to_tensor(task.channels, value_range)
        if "array" in item["image"] and task.target and value_range is None:
            _check_unnormalized(image)
        if "mask" in item:
            stacks = stack, reader.open_stack(row, "mask", None, task.dims)
            shape, mask_shape = ([*[len(s)] * (len(s) > 1), *s.size] for s in stacks)
            if shape != mask_shape:
                raise ValueError(f"it is {shape}, but its mask is {mask_shape}")
            mask = reader.read_mask(row, index, task.dims)
        label = self.index_by_label[labels[row]] if labels else None
        return Sample(image, mask, label, reader, target)

    def validate_samples(self, advance: Callable[[], None]) -> str:
        """Return a checksum of the set, or raise one error that lists every invalid sample."""
        errors, digest = [], hashlib.sha256()
        for index, name in enumerate(self.names):
            try:
                shapes = [(list(t.shape), t.item() if t.ndim == 0 else None) for t in self[index]]
                digest.update(f"{name} {shapes}\n".encode(errors="surrogateescape"))
                row, position = self.positions[index]
                if self.table.is_paired and position == 0:  # the table hashes only the targets
                    digest.update(hash_pixels(self.table.reader.dataset[row]["image"]))
            except PcpError as error:
                errors.append(error)
            advance()
        if errors:
            listed = format_truncated_list(errors)
            raise PcpError(f"{len(errors)} of {len(self)} images cannot be used: {listed}.")
        return digest.hexdigest()


def _check_unnormalized(image: Tensor) -> None:
    """Reject the result of a data set's `Normalize`, which the task would normalize again."""
    low, high = map(float, to_float(image).aminmax())
    if low < -_MAX_OVERSHOOT or high > 1 + _MAX_OVERSHOOT:
        raise ValueError(
            f"its values span {low:.4g} to {high:.4g}; expected 0 to 1. Remove the data set's "
            "normalization, or set data.value_range"
        )


def _map_class_indices(table: SampleTable, classes: list[str]) -> dict[str, int]:
    """Map each label to its index in `classes`: by name, else by index or ImageNet WordNet id."""
    labels = count_classes(table)
    name_counts = Counter(classes)
    indices = {name: index for index, name in enumerate(classes) if name_counts[name] == 1}
    # Declared classes match by position if the model has no names, or repeats some: ImageNet has
    # two classes called "crane".
    if len(table.class_names) == len(classes):
        pairs = zip(table.class_names, classes, strict=True)
        is_numbered = classes == list(map(str, range(len(classes))))
        has_same_order = all(declared == name for declared, name in pairs if name_counts[name] == 1)
        if has_same_order or (is_numbered and labels.keys().isdisjoint(classes)):
            indices = {name: index for index, name in enumerate(table.class_names)}
    if ambiguous := [name for name in labels if name_counts[name] > 1 and name not in indices]:
        positions = [index for index, name in enumerate(classes) if name == ambiguous[0]]
        raise PcpError(
            f"The model has several classes named '{ambiguous[0]}', at the indices {positions}. "
            "Label the images with indices or WordNet ids."
        )
    if not any(label in indices for label in labels):
        indices = {n: int(n) for n in labels if n.isdecimal() and int(n) < len(classes)}
        if not indices and labels:
            from timm.data import ImageNetInfo

            if classes == ImageNetInfo().label_descriptions():
                indices = {name: index for index, name in enumerate(ImageNetInfo().label_names())}
    if unknown := sorted(set(labels) - set(indices)):
        actual, expected = format_truncated_list(unknown), format_truncated_list(classes)
        raise PcpError(f"The classes {actual} are not among the model's: {expected}.")
    return indices
