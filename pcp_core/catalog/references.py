"""Aliases and removal, for a name in the registry or a URL."""

from pcp_core.errors import PcpError
from pcp_core.models import registry
from pcp_core.models.sharing.cache import is_model_url
from pcp_core.models.sharing.remote import RemoteModel
from pcp_core.models.sharing.urls import parse_url
from pcp_core.models.versions import VersionIndex


def open_model_index(reference: str) -> tuple[VersionIndex, str]:
    """Return the model of `NAME[@SELECTOR]` or `URL[@SELECTOR]`, and the selector."""
    if not is_model_url(reference):
        return registry.parse_reference(reference)
    url = parse_url(reference)
    (remote := RemoteModel(url.location)).read_name()
    return remote, url.selector


def set_alias(reference: str, alias: str) -> dict[str, str | None]:
    model, selector = open_model_index(reference)
    version, previous = model.set_alias(alias, selector)
    return {"name": str(model), "alias": alias, "version": version, "previous": previous}


def remove_reference(reference: str) -> str:
    """Delete an alias, or a version in the registry, and return its full name."""
    model, selector = open_model_index(reference)
    if model.is_alias(selector):
        model.write_alias(selector, None)
        return f"{model}@{selector}"
    if not isinstance(model, registry.LocalModel):
        raise PcpError(f"{model} has no alias '{selector}'. pcp never removes a pushed version.")
    return f"{model}@{model.remove_version(selector)}"
