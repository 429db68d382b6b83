"""Helpers for the commands that take overrides or print scores."""

from pathlib import Path
from typing import Annotated

from typer import Argument

Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe changes.")]


def split_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the paths and the `key=value` overrides in `arguments`."""
    overrides = [text for text in arguments if "=" in text and not Path(text).exists()]
    return [text for text in arguments if text not in overrides], overrides


def is_rank_zero() -> bool:
    from torch import distributed

    is_distributed = distributed.is_available() and distributed.is_initialized()
    return not is_distributed or distributed.get_rank() == 0
