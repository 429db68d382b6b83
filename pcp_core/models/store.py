"""`save` and `load`."""

import os
import shutil
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.converter.conversion import restore
from pcp_core.converter.selection import unwrap_model
from pcp_core.errors import PaddingWarning, PcpError
from pcp_core.layers.freezing import set_frozen_sums
from pcp_core.layers.padding import get_padding_state
from pcp_core.models import cards, code_models, foreign, timm_models, weights_file
from pcp_core.models.architecture_diff import find_architecture_difference
from pcp_core.models.bundled_code import find_bundle_root
from pcp_core.models.checkpoints import read_checkpoint, split_selector
from pcp_core.models.info import (
    LIBRARY_NAMES,
    ModelInfo,
    Source,
    mark_trained_with_strategy,
    set_model_info,
)
from pcp_core.models.libraries import table
from pcp_core.models.libraries.common import Request
from pcp_core.models.manifest import FILE_NAME, FORMAT, LayerRecord, Manifest, read_manifest
from pcp_core.models.migration import migrate_layers
from pcp_core.models.repository import has_config
from pcp_core.models.seen_images import export_seen_images, import_seen_images
from pcp_core.models.weights import (
    check_state_compatible,
    install_layers,
    match_storage,
    set_weights,
)
from pcp_core.utils import files
from pcp_core.utils.module_state import rollback_on_error

_BASE_FORMAT = 2  # earlier releases can load a model that needs no later format
_LOAD_REMEDY = "To load it, build the architecture and call pcp.load(..., model=architecture)."


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    preprocessing: dict[str, Any] | None = None,
    labels: list[str] | None = None,
) -> Path:
    """Write `model` with its padding to the directory `folder` atomically, and return its path.

    Args:
        model: A model, converted or not. If FSDP shards it, every process must call `save`.
        folder: A new or empty directory.
        overwrite: Replace the saved model in `folder`. Other files there are preserved.
        preprocessing: How inputs are prepared; by default taken from `model_info`.
        labels: The name of each class; by default taken from `model_info`.

    Examples:
        >>> directory = pcp.save(pcp.create_model("srresnet", "apcp"), "saved")
        >>> sorted(path.name for path in directory.iterdir())
        ['pcp.json', 'weights-....safetensors']
    """
    model, directory = unwrap_model(model), Path(folder).expanduser()
    if not (directory / files.LOCK_NAME).exists():  # otherwise a concurrent write is in progress
        check_destination(directory, overwrite)
    layers = {
        name: LayerRecord.from_strategy(padding.strategy, padding.site)
        for name, module in model.named_modules()
        if (padding := get_padding_state(module))
    }
    tensors = weights_file.collect_tensors(model) | export_seen_images(model)
    info, destination = _resolve_current_info(model), directory.resolve()
    has_library = info.source and info.source.kind in LIBRARY_NAMES
    has_sides = any(layer.has_sides for layer in layers.values())
    sibling = destination / FILE_NAME if directory.is_dir() else destination
    with files.create_temporary_directory(sibling) as temporary_directory:
        (staging := temporary_directory / "model").mkdir()
        weights = weights_file.write_weights(tensors, staging)
        content = {
            "format": FORMAT if has_library or has_sides else _BASE_FORMAT,
            "pcp_version": version("pcp-padding"),
            "model": _stage_source(info.source, directory, staging),
            "weights": weights,
            "layers": layers,
            "preprocessing": preprocessing or info.preprocessing,
            "labels": labels or info.labels,
            "task": info.task,
        }
        text = Manifest.validate_content(content, directory / FILE_NAME).model_dump_json(indent=1)
        (staging / FILE_NAME).write_text(text + "\n", encoding="utf-8")
        if not files.rename_if_absent(staging, destination):
            with files.lock_directory(destination):
                check_destination(directory, overwrite)
                _replace_contents(staging, destination, weights.file)
    return directory


def check_destination(directory: Path, overwrite: bool) -> None:
    if (directory / FILE_NAME).is_file():
        if not overwrite:
            raise PcpError(
                f"{directory} already holds a saved model. Choose another directory, or replace it "
                "with --overwrite (in Python, overwrite=True)."
            )
    elif directory.is_file() or (directory.is_dir() and any(directory.glob("[!.]*"))):
        raise PcpError(f"{directory} is not a saved model; expected a new or empty directory.")


def _replace_contents(staging: Path, destination: Path, weights_name: str) -> None:
    """Move the manifest last: it names the weights, so the old model stays valid until then."""
    old_weights_name = None
    with suppress(PcpError):
        old_weights_name = read_manifest(destination).weights.file
    for bundle in filter(Path.is_dir, list(staging.iterdir())):
        files.rename_if_absent(bundle, destination / bundle.name)
    for name in (weights_name, FILE_NAME):
        files.rename_atomically(staging / name, destination / name)
    if old_weights_name and old_weights_name != weights_name:
        (destination / old_weights_name).unlink(missing_ok=True)


def _resolve_current_info(model: nn.Module) -> ModelInfo:
    """Return the info of `model`, without its source if that now builds another architecture."""
    info = timm_models.resolve_model_info(model)
    if info.source is None or info.source.kind == "code":
        return info
    source, class_count = info.source, getattr(model, "num_classes", None)
    if class_count is not None and source.kind == "timm":
        source = replace(source, arguments={**source.arguments, "num_classes": class_count})
    labels = info.labels if class_count in (None, len(info.labels or ())) else None
    # spandrel reads the weights to build an architecture.
    state = model.state_dict() if source.kind == "spandrel" else {}
    build = partial(build_architecture, source, state)
    if difference := find_architecture_difference(model, build, "cpu" if state else "meta"):
        message = f"The model is no longer what '{source.name}' builds. {difference} {_LOAD_REMEDY}"
        warnings.warn(message, PaddingWarning, stacklevel=3)
    return replace(info, source=None if difference else source, labels=labels)


def _stage_source(source: Source | None, directory: Path, staging: Path) -> Source | None:
    """Return the source to save. An entry's code is copied, since the entry may be removed."""
    if source and source.kind == "code":
        file, attribute = code_models.split_file_reference(source.name)
        if file and (root := find_bundle_root(file)) and root.is_dir():
            shutil.copytree(root, staging / root.name, copy_function=shutil.copyfile)
            return replace(source, name=f"{file.relative_to(root.parent).as_posix()}:{attribute}")
    return _relocate_source(source, directory, relative=True)


def _relocate_source(source: Source | None, directory: Path, *, relative: bool) -> Source | None:
    """Make the file in `source` absolute, or relative to `directory` so both can move together."""
    if source is None or source.kind != "code":
        return source
    file, attribute = code_models.split_file_reference(source.name)
    if file is None:
        return source
    file = (directory / file).resolve()
    if relative and file.anchor == directory.resolve().anchor:
        file = Path(os.path.relpath(file, directory.resolve()))
    return replace(source, name=f"{file.as_posix()}:{attribute}")


def load(
    folder: str | os.PathLike[str], *, model: nn.Module | None = None, trust_code: bool = False
) -> nn.Module:
    """Load a model with its padding, in evaluation mode. No code is unpickled.

    Args:
        folder: The directory that `save` or `pcp convert` wrote, a directory from
            `save_pretrained` or timm's `save_for_hf`, or a checkpoint file.
        model: The architecture, if `folder` does not describe it. It gets the padding and the
            weights in place, and stays on its device.
        trust_code: Build the architecture by importing the code that the manifest names.

    Examples:
        >>> model = pcp.load(pcp.save(pcp.create_model("srresnet", "apcp"), "saved"))
        >>> {place.strategy for place in pcp.coverage(model).converted}
        {'apcp'}
    """
    path = Path(folder).expanduser()
    if split_selector(path)[0].is_file() or (has_config(path) and not (path / FILE_NAME).is_file()):
        return _load_foreign(path, model)
    manifest, tensors = weights_file.read_snapshot(path)
    layers = {name: (r.build_strategy(), r.site) for name, r in manifest.layers.items()}
    source = _relocate_source(manifest.model, path, relative=False)
    prefix = weights_file.WEIGHT_PREFIX
    state = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    if model is None:
        if source is None:
            raise PcpError(f"{path} does not say how to build its architecture. {_LOAD_REMEDY}")
        if source.kind == "code" and not trust_code:
            raise PcpError(
                f"Loading {path} would run the code '{source.name}'. If you trust it, pass "
                "--trust-code (in Python, trust_code=True), or build the model and pass model=."
            )
        with torch.random.fork_rng([]):
            model = build_architecture(source, state)
    root = unwrap_model(model)
    with rollback_on_error(root):
        modules = dict(restore(root).named_modules())
        if manifest.format == 1:
            layers = migrate_layers(layers, manifest.inner_names, root)
        install_layers(root, layers, path)
        check_state_compatible(root, state, path)
    match_storage(root, state)
    set_weights(root, state, path)
    for name in manifest.layers:
        if (sums := tensors.get(weights_file.FROZEN_PREFIX + name)) is not None:
            device = next(modules[name].parameters()).device
            set_frozen_sums(modules[name], sums.to(device, copy=True))
    if manifest.layers:
        mark_trained_with_strategy(root)
    set_model_info(root, ModelInfo(source, manifest.preprocessing, manifest.labels, manifest.task))
    import_seen_images(root, tensors, path)
    return model.eval()


def _load_foreign(path: Path, model: nn.Module | None) -> nn.Module:
    if model is not None:
        foreign.load_weights(unwrap_model(model), read_checkpoint(path))
        return model.eval()
    if not path.is_dir():
        return foreign.create_checkpoint_model(path, {})
    with torch.random.fork_rng([]):
        return foreign.create_library_model(str(path.resolve()), Request(pretrained=True))


def build_architecture(source: Source, state: dict[str, Tensor]) -> nn.Module:
    if source.kind in LIBRARY_NAMES:
        return table.rebuild_model(source, state)
    if source.kind == "code":
        return code_models.build_from_code(source)
    if source.kind == "timm":
        return timm_models.rebuild_timm_model(source)
    return cards.build_from_card(cards.get_card_registry().get_item(source.name), source.arguments)
