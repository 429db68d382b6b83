"""`drift.json`: the drift that `pcp convert` measured for the saved model next to it."""

from pathlib import Path
from typing import Any

from pcp_core.models.manifest import FILE_NAME
from pcp_core.utils.files import compute_sha256, write_text
from pcp_core.utils.schema import Schema
from pcp_core.utils.serialization import read_versioned_json

FORMAT = 1
DRIFT_FILE = "drift.json"
DriftValues = dict[str, float | int | bool | None]


class _DriftRecord(Schema):
    format: int
    manifest_sha256: str
    """Invalidates the record when another model overwrites the saved one."""
    drift: DriftValues


def write_drift(directory: Path, drift: dict[str, Any]) -> None:
    checksum = compute_sha256(directory / FILE_NAME)
    record = _DriftRecord(format=FORMAT, manifest_sha256=checksum, drift=drift)
    write_text(directory / DRIFT_FILE, record.model_dump_json(indent=1) + "\n")


def read_drift(directory: Path) -> DriftValues | None:
    if not (path := directory / DRIFT_FILE).is_file():
        return None
    record = _DriftRecord.validate_content(read_versioned_json(path, FORMAT), path)
    return record.drift if record.manifest_sha256 == compute_sha256(directory / FILE_NAME) else None
