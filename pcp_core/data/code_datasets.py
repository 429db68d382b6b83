"""Opens the map-style data set that a `module:callable` or `file.py:callable` returns."""

import io
import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from pcp_core.data.images import EncodedImage
from pcp_core.data.settings import GENERATED_PREFIX, Source
from pcp_core.errors import PcpError, format_error, format_truncated_list
from pcp_core.formats.raster import to_native
from pcp_core.models.code_models import resolve_reference
from pcp_core.plugins.registry import PluginRegistry, get_plugin_manager
from pcp_core.utils.seeding import seed_generators

_PROBE_COUNT = 16
_PNG_MODES = ("1", "P", "LA", "RGBA")
_ARRAY_MODES = ("L", "RGB", "I", "F")
_TENSOR_AXES = {2: "YX", 3: "CYX", 4: "CZYX"}
# The global generators are shared by all threads, and a data set need not be thread-safe.
_LOCK = threading.RLock()


class CodeDataset(Sequence[dict[str, Any]]):
    """Each item maps `image` and the role in `target` to values that depend only on its index."""

    def __init__(self, source: Source, target: str | None) -> None:
        self.source, self.target = source, target
        self._process_id: int | None = None
        self._last_item: tuple[int, dict[str, Any]] = -1, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.target)

    def get_dataset(self) -> Any:
        # A worker builds its own, since a forked one would share the offsets of its open files.
        if self._process_id != os.getpid():
            self._dataset = _build_dataset(self.source)
            self._process_id = os.getpid()
        return self._dataset

    def __len__(self) -> int:
        return len(self.get_dataset())

    def __getitem__(self, row: Any) -> Any:
        if (last_item := self._last_item)[0] != row:
            last_item = self._last_item = row, self._load_item(row, seed=row)
        return last_item[1]

    def _load_item(self, row: int, seed: int) -> dict[str, Any]:
        dataset = self.get_dataset()
        try:
            with _LOCK, seed_generators(seed):
                values = self._select_values(dataset[row])
                return {
                    role: _convert_label(value) if role == "label" else _encode_image(value, role)
                    for role, value in values.items()
                }
        except Exception as error:
            cause = str(error) if isinstance(error, PcpError) else format_error(error)
            raise PcpError(f"Item {row} of {self.source.path} cannot be used ({cause}).") from error

    def _select_values(self, item: Any) -> dict[str, Any]:
        roles = ["image", self.target] if self.target else ["image"]
        if isinstance(item, Mapping):
            keys = {role: getattr(self.source, f"{role}_column") for role in roles}
            if missing := [role for role in roles if keys[role] not in item]:
                raise PcpError(
                    f"it has the keys {format_truncated_list(item)}. Name one with "
                    f"{missing[0]}_column=NAME"
                )
            return {role: item[key] for role, key in keys.items()}
        values = list(item) if isinstance(item, tuple | list) else [item]
        if len(values) < len(roles):
            raise PcpError(f"it has no {self.target}; expected (image, {self.target})")
        if self.target is None and len(values) > 1 and _is_image(values[1]):
            raise PcpError(
                "it has two images, but the task derives its input from one. Return only the "
                "ground truth, or use the task restoration without task.noise"
            )
        return dict(zip(roles, values, strict=False))

    def check_deterministic(self) -> None:
        for index in range(_PROBE_COUNT):
            row = index * len(self) // _PROBE_COUNT
            expected, actual = self[row], self._load_item(row, seed=len(self) + index)
            if _serialize_item(expected) != _serialize_item(actual):
                raise PcpError(
                    f"Item {row} of {self.source.path} changes each time it is read, so splits "
                    "could not be checked or resumed. Remove its random transforms, and use the "
                    "recipe's `augment`."
                )

    def read_labels(self) -> tuple[list[str], list[str]]:
        """Return each item's label, and the names in the data set's `classes` if they apply."""
        labels, dataset = [self[row]["label"] for row in range(len(self))], self.get_dataset()
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        names = getattr(dataset, "classes", None)
        names = list(map(str, names)) if isinstance(names, list | tuple) else []
        has_indices = all(isinstance(label, int) and label < len(names) for label in labels)
        is_remapped = getattr(dataset, "target_transform", None) is not None
        if has_indices and not is_remapped and len(set(names)) == len(names):
            return [names[label] for label in labels], names
        return list(map(str, labels)), []


def get_generator_registry() -> PluginRegistry[Any]:
    return get_plugin_manager().get_registry("pcp_generators", lambda cls: (cls.name, cls))


def _resolve_factory(source: Source) -> Any:
    if not source.is_generated:
        return resolve_reference(source.path)
    return get_generator_registry().get_item(source.path.removeprefix(GENERATED_PREFIX))


def _build_dataset(source: Source) -> Any:
    try:
        with _LOCK, seed_generators(0):  # for `random_split` and generated data
            dataset = _resolve_factory(source)(**source.arguments)
    except PcpError:
        raise
    except Exception as error:
        raise PcpError(f"Could not build '{source.path}' ({format_error(error)}).") from error
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, IterableDataset | str):
        raise PcpError(
            f"'{source.path}' returned {type(dataset).__name__}; expected a map-style data set, "
            "with __len__ and __getitem__."
        )
    return dataset


def _serialize_item(item: dict[str, Any]) -> list[Any]:
    return [
        value.get("bytes") or value["array"].tobytes() if isinstance(value, dict) else value
        for value in item.values()
    ]


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _convert_label(value: Any) -> int | str:
    is_scalar = isinstance(value, Tensor | np.ndarray | np.generic) and len(value.reshape(-1)) == 1
    value = value.item() if is_scalar else value
    if isinstance(value, str) and value:
        return value
    if isinstance(value, numbers.Real) and float(value).is_integer() and float(value) >= 0:
        return int(float(value))
    actual = repr(value) if isinstance(value, numbers.Real | str) else type(value).__name__
    raise PcpError(f"its label is {actual}; expected a class index or name")


def _encode_image(value: Any, role: str) -> EncodedImage:
    if not _is_image(value):
        raise PcpError(f"its {role} is {type(value).__name__}; expected an image, array or tensor")
    if isinstance(value, Image.Image) and value.mode in _PNG_MODES:
        # Palettes and transparency are then interpreted as they are in a file.
        value.save(stream := io.BytesIO(), "PNG", compress_level=0)
        return {"bytes": stream.getvalue()}
    if isinstance(value, Image.Image):
        is_plain = value.mode in _ARRAY_MODES or value.mode.startswith("I;16")
        pixels, axes = np.atleast_3d(np.asarray(value if is_plain else value.convert("RGB"))), "YXC"
    elif isinstance(value, Tensor):
        pixels = (value.float() if value.is_floating_point() else value).numpy(force=True)
        axes = "?" * value.ndim if role == "mask" else _TENSOR_AXES.get(value.ndim, "")
    else:
        pixels, axes = np.asarray(value), "?" * value.ndim
    return {"array": to_native(pixels), "axes": axes}
