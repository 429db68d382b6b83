"""Builds the loggers of a recipe."""

from pathlib import Path

from lightning_fabric.loggers.csv_logs import CSVLogger
from lightning_fabric.loggers.logger import Logger
from lightning_fabric.loggers.tensorboard import TensorBoardLogger

from pcp_core.errors import PcpError, format_error
from pcp_core.recipes.code import BUILT_IN_LOGGERS, build_object
from pcp_core.recipes.schema import Code


def build_logger(code: Code, directory: Path, first_step: int) -> Logger:
    """Return the logger of `code` for a run that continues at `first_step`."""
    if code.name not in BUILT_IN_LOGGERS:
        logger = build_object("loggers", code, is_factory=True)
        if not isinstance(logger, Logger):
            actual = type(logger).__name__
            raise PcpError(f"loggers={code.name!r} returned {actual}; expected a Fabric Logger.")
        return logger
    options = {"root_dir": directory / "logs", "name": code.name, **code.arguments}
    try:
        if code.name == "csv":
            # Each resumption gets a new version, since Fabric deletes the file of an existing one.
            return CSVLogger(**options)
        return TensorBoardLogger(**{"version": "", "purge_step": first_step, **options})
    except TypeError as error:
        raise PcpError(
            f"loggers={code.name!r} has invalid arguments ({format_error(error)})."
        ) from error
