"""Resolves model names across directories, the user's registry, cards, code and libraries."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pcp_core.errors import PcpError, format_suggestion
from pcp_core.models import code_models, foreign, registry, requirements
from pcp_core.models.cards import get_card_registry
from pcp_core.models.checkpoints import split_selector
from pcp_core.models.entry import read_entry
from pcp_core.models.libraries.table import detect_directory_library
from pcp_core.models.manifest import FILE_NAME, create_missing_manifest_error
from pcp_core.models.repository import INDEX_SUFFIX, has_config, is_hub_id
from pcp_core.models.sharing import cache
from pcp_core.models.sharing.urls import parse_url

Kind = Literal["folder", "code", "user", "url", "card", "timm", "library", "checkpoint"]
SAVED_KINDS = ("folder", "user", "url")
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".bin", ".tar", INDEX_SUFFIX)
RUN_MODEL_DIRECTORY = "model"
"""The subdirectory of a run that contains its best model."""


def resolve_saved_directory(name: str) -> Path:
    """Return the saved model's directory for the path `name`, which may be a run directory."""
    path = Path(name).expanduser()
    return (
        path / RUN_MODEL_DIRECTORY if (path / RUN_MODEL_DIRECTORY / FILE_NAME).is_file() else path
    )


def locate_saved_model(name: str, kind: Kind) -> Path:
    """Return the directory of a model of the kind `folder`, `user` or `url`."""
    if kind == "folder":
        return resolve_saved_directory(name)
    directory = cache.fetch_entry(name) if kind == "url" else registry.locate_verified_entry(name)
    requirements.warn_plugin_changes(read_entry(directory))
    return directory


def is_checkpoint_name(name: str) -> bool:
    return split_selector(name)[0].name.lower().endswith(CHECKPOINT_SUFFIXES)


def make_name_absolute(name: str, base: Path) -> str:
    """Return `name` with its path resolved against the directory `base`, and its alias resolved.

    A stored recipe thus keeps its model when the alias moves.
    """

    def resolve_path(path: str | Path) -> str:
        return str((base / Path(path).expanduser()).resolve())

    if cache.is_model_url(name, base):
        with suppress(PcpError):  # loading the model reports the error
            name = str(url := parse_url(name, base))
            if not url.selector.isdecimal():
                return f"{url.location}@{cache.resolve_url(url)[0].version}"
        return name
    if "@" in name:
        with suppress(PcpError):
            model, selector = registry.parse_reference(name)
            return f"{model}@{model.resolve_version(selector)}"
    library, target = foreign.split_library_prefix(name)
    file, attribute = code_models.split_file_reference(name)
    if file is not None:
        return f"{resolve_path(file)}:{attribute}"
    is_path = "/" in target and ":" not in target and not is_hub_id(target, base)
    if is_path or is_checkpoint_name(target):
        return f"{library}:{resolve_path(target)}" if library else resolve_path(target)
    return name


def resolve_model_kind(name: str, allow_bare_directory: bool = True) -> Kind:
    """Return the kind of model that `name` refers to without building it, or raise `PcpError`.

    A recipe sets `allow_bare_directory=False`, since a run may be named after its model.
    """
    if cache.is_model_url(name):
        parse_url(name)  # rejects credentials
        return "url"
    has_separator = "/" in name or "\\" in name
    is_path = allow_bare_directory or has_separator
    if is_path and (resolve_saved_directory(name) / FILE_NAME).is_file():
        return "folder"
    if foreign.split_library_prefix(name)[0] is not None:
        return "library"
    if name.startswith(foreign.TIMM_PREFIXES):
        return "timm"
    if code_models.is_code_name(name):
        return "code"
    if name.lower().endswith(".py"):
        raise PcpError(f"Name the class or function that builds the model, as in {name}:build.")
    path = split_selector(name)[0]
    if is_checkpoint_name(name) or (has_separator and path.is_file()):
        if path.is_file():
            return "checkpoint"
        if not path.is_dir() and not registry.list_versions(name):
            raise PcpError(f"The checkpoint file {path} does not exist.")
    is_library_directory = has_config(path) if has_separator else detect_directory_library(path)
    if (is_path and is_library_directory) or is_hub_id(name):
        return "library"
    if has_separator:
        raise create_missing_manifest_error(name)
    if "@" in name or registry.list_versions(name):
        registry.locate_entry(name)
        return "user"
    architecture, _, tag = name.partition(".")
    cards = get_card_registry()
    if any(tag in card.weights for card, _ in cards.registrations.get(architecture, ())):
        return "card"  # avoids importing timm, which takes two seconds
    import timm

    if architecture in cards.registrations:
        if timm.is_model(architecture):
            package = cards.registrations[architecture][0][1]
            raise PcpError(f"The model name '{architecture}' is defined by {package} and timm.")
        tags = ", ".join(cards.get_item(architecture).weights) or "none"
        if tag:
            raise PcpError(f"'{architecture}' has no weights '{tag}'. Available tags: {tags}.")
        return "card"
    if timm.is_model(architecture):
        return "timm"
    all_names = [*registry.list_names(), *cards.registrations, *timm.list_models()]
    message = f"Unknown model '{name}'.{format_suggestion(name, all_names)}"
    raise PcpError(" ".join([message, *cards.failures]))


def check_name_available(name: str) -> None:
    """Raise `PcpError` if a registry entry called `name` would shadow a card or a timm model."""
    import timm

    architecture, _, tag = name.partition(".")
    cards = get_card_registry()
    has_card = architecture in cards.registrations
    is_card_name = has_card and (not tag or tag in cards.get_item(architecture).weights)
    if is_card_name or name in (*timm.list_models(), *timm.list_pretrained()):
        raise PcpError(f"name='{name}' is in use. Choose another, such as '{architecture}.mine'.")
