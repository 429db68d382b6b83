"""Gives a trained model a new head for other classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from pcp_core.errors import PcpError
from pcp_core.layers.padding import get_padding_state
from pcp_core.models.info import Source, model_info, set_model_info
from pcp_core.models.store import build_architecture
from pcp_core.models.weights import install_layers


def get_class_count(model: nn.Module) -> int | None:
    """Return the class count that `model` or its metadata declares."""
    info = model_info(model)
    arguments = info.source.arguments if info.source else {}
    counts = (
        getattr(model, "num_classes", None),
        arguments.get("num_classes"),
        (info.task or {}).get("classes"),
        len(info.labels or ()),
    )
    return next(filter(None, counts), None)


def _set_class_count(source: Source, count: int) -> Source:
    if source.kind == "transformers":
        labels = {str(index): f"LABEL_{index}" for index in range(count)}
        arguments = {"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}}
        return replace(source, arguments=source.arguments | arguments)
    key = "classes" if source.kind == "smp" else "num_classes"
    return replace(source, arguments=source.arguments | {key: count})


def replace_head(model: nn.Module, count: int, labels: Sequence[str] = ()) -> nn.Module:
    """Return a saved `model` rebuilt for `count` classes, with its padding and other weights.

    The head is each tensor whose shape depends on the class count. It is initialized anew, except
    for the rows of the `labels` that `model` has too.
    """
    info, state = model_info(model), model.state_dict()
    if info.source is None or info.source.kind in ("diffusers", "spandrel"):
        raise PcpError(f"The saved model has no classes, and cannot get num_classes={count}.")
    rebuilt = build_architecture(source := _set_class_count(info.source, count), state)
    resized = rebuilt
    if count == get_class_count(model):
        resized = build_architecture(_set_class_count(source, count + 1), state)
    paddings = {name: get_padding_state(module) for name, module in model.named_modules()}
    layers = {
        name: (padding.strategy, padding.site) for name, padding in paddings.items() if padding
    }
    install_layers(rebuilt, layers, Path(source.name))
    old_labels = info.labels or []
    rows = {
        i: old_labels.index(name) for i, name in enumerate(labels) if old_labels.count(name) == 1
    }
    initial = rebuilt.state_dict()
    shapes = {key: tensor.shape for key, tensor in (initial | resized.state_dict()).items()}
    for key, tensor in initial.items():
        if (trained := state[key]).shape != shapes[key]:
            if (len(trained), *trained.shape[1:]) == (len(old_labels), *tensor.shape[1:]):
                tensor[list(rows)] = trained[list(rows.values())].to(tensor.dtype)
            state[key] = tensor
    rebuilt.load_state_dict(state)
    for key, value in vars(model).items():
        if key.startswith("pcp_"):  # such as the images that it was trained on
            vars(rebuilt).setdefault(key, value)
    task = info.task | {"classes": count} if info.task and "classes" in info.task else info.task
    set_model_info(rebuilt, replace(info, source=source, labels=list(labels) or None, task=task))
    return rebuilt.eval()
