"""The user's code that a recipe names."""

from functools import partial
from typing import Any

from torch import nn

from pcp_core.errors import PcpError, format_error
from pcp_core.models import code_models, timm_models
from pcp_core.models.names import resolve_model_kind
from pcp_core.recipes.schema import Code, Recipe

BUILT_IN_LOGGERS = ("csv", "tensorboard")


def list_code_references(recipe: Recipe) -> dict[str, str]:
    """Return each `module:callable` or `file.py:callable` in `recipe`, by its key."""
    sections = {"loss": recipe.loss, "augment.transform": recipe.augment.transform}
    for index, logger in enumerate(recipe.loggers):
        sections[f"loggers.{index}"] = None if logger.name in BUILT_IN_LOGGERS else logger
    references = {key: code.name for key, code in sections.items() if code}
    if resolve_model_kind(recipe.model.name, allow_bare_directory=False) == "code":
        references["model"] = recipe.model.name
    sources = recipe.data.get_sources()
    return references | {f"data.{key}": s.path for key, s in sources.items() if s.is_code}


def check_code_trusted(recipe: Recipe, trust_code: bool) -> None:
    references = list_code_references(recipe)
    if timm_models.has_file_arguments(recipe.model.arguments):
        references["model"] = recipe.model.name
    if references and not trust_code:
        listed = " and ".join(f"{key}={name!r}" for key, name in references.items())
        raise PcpError(
            f"{listed} would run code or read files that the recipe names. If you trust it, pass "
            "--trust-code (in Python, trust_code=True)."
        )


def build_object(key: str, code: Code, *, is_factory: bool = False) -> Any:
    """Return an instance of the class that `code` names, or its function with bound arguments."""
    try:
        target = code_models.resolve_reference(code.name)
        if is_factory or isinstance(target, type):
            return target(**code.arguments)
        is_bound = isinstance(target, nn.Module) and not code.arguments
        return target if is_bound else partial(target, **code.arguments)
    except Exception as error:
        raise PcpError(f"Could not build {key}={code.name!r} ({format_error(error)}).") from error
