"""The metadata that `pcp models show` prints."""

from typing import Any

from pcp_core.models import foreign
from pcp_core.models.cards import get_card_registry
from pcp_core.models.drift_record import read_drift
from pcp_core.models.entry import ENTRY_FILE, read_entry
from pcp_core.models.info import list_strategy_names, model_info
from pcp_core.models.libraries.common import Request
from pcp_core.models.manifest import read_manifest
from pcp_core.models.names import SAVED_KINDS, Kind, locate_saved_model, resolve_model_kind
from pcp_core.models.registry import parse_reference


def describe_model(name: str) -> dict[str, Any]:
    """Return the metadata of the model `name`. Only another library's model is built for it."""
    kind = resolve_model_kind(name)
    details: dict[str, Any] = {"name": name, "kind": kind}
    architecture, _, tag = name.partition(".")
    directory = None
    if kind in SAVED_KINDS:
        directory = locate_saved_model(name, kind)
        if (directory / ENTRY_FILE).is_file():
            details |= read_entry(directory).model_dump(mode="json", exclude={"test_images"})
        elif drift := read_drift(directory):
            details["drift"] = drift
        if kind == "user":
            aliases = parse_reference(name)[0].read_aliases()
            details["aliases"] = [a for a, version in aliases.items() if version == directory.name]
    elif kind == "card":
        card = get_card_registry().get_item(architecture)
        details |= card.model_dump(mode="json", exclude={"name"}, exclude_none=True)
        if tag and (saved := card.weights[tag].saved):
            directory = card.directory / saved
    elif kind == "timm" and ":" not in name:
        import timm

        config, keys = timm.get_pretrained_cfg(name), ("input_size", "mean", "std")
        details["preprocessing"] = {key: list(getattr(config, key)) for key in keys}
        details["pretrained"] = timm.list_pretrained(f"{architecture}.*")
    elif kind in ("library", "checkpoint"):
        details |= _describe_foreign_model(name, kind)
    if directory is not None:
        manifest = read_manifest(directory)
        details |= {"folder": str(directory), "padding": manifest.list_strategies()}
        details |= manifest.model_dump(mode="json", include={"model", "task", "preprocessing"})
        details |= {"sha256": manifest.weights.sha256, "classes": len(manifest.labels or ())}
    return details


def _describe_foreign_model(name: str, kind: Kind) -> dict[str, Any]:
    if kind == "checkpoint":
        model = foreign.create_checkpoint_model(name, {})
    else:
        request = Request(pretrained=not foreign.is_architecture_name(name))
        model = foreign.create_library_model(name, request)
    info = model_info(model)
    return {
        "model": info.source and {"kind": info.source.kind, "name": info.source.name},
        "padding": list_strategy_names(model),
        "task": info.task,
        "preprocessing": info.preprocessing,
        "classes": len(info.labels or ()),
    }
