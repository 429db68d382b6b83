"""Parses `LOCATION[@SELECTOR]`, where the location is a URL or a shared directory."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pcp_core.errors import PcpError
from pcp_core.models.entry import check_name

MARKER_FILE = "pcp_model/name.json"
"""Identifies a location that holds the versions of one model."""

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]+)://(?P<user>[\w.-]+@)?"
    r"([\w.-]*|\[[0-9a-f:]+\])(?P<port>:\d+)?(/[^?#\x00-\x1f]*)?",
    re.IGNORECASE,
)
# For other schemes, the text before `@` may be a token.
_SCHEMES_WITH_USER = ("abfs", "abfss", "az", "sftp", "ssh", "smb", "ftp")
_SCHEMES_WITHOUT_PORT = ("s3", "s3a", "gs", "gcs", "hf")
_FILE_PREFIX = re.compile(r"file://(localhost(?=/))?(/(?=[a-z]:))?", re.IGNORECASE)


class ModelUrl(NamedTuple):
    location: str
    """A URL without credentials, or an absolute path."""
    selector: str
    """A version, an alias, or an empty string."""

    def __str__(self) -> str:
        return f"{self.location}@{self.selector}" if self.selector else self.location


def has_scheme(text: str) -> bool:
    return "://" in text


def has_marker(directory: str | Path) -> bool:
    return os.path.isfile(os.path.join(directory, MARKER_FILE))  # noqa: PTH113, PTH118


def parse_url(text: str, base: Path = Path()) -> ModelUrl:
    """Parse `text`, in which a directory is relative to `base`. No error repeats a credential."""
    if match := _FILE_PREFIX.match(text):
        text = unquote(text[match.end() :])
    if has_scheme(text):
        _check_no_credentials(text)
        scheme, _, path = text.partition("://")
        text = f"{scheme.lower()}://{path.rstrip('/')}"
    else:
        text = str(base / Path(text).expanduser())
    location, _, selector = text.rpartition("@")
    if not location or re.search(r"[/\\]", selector) or has_marker(text):
        location, selector = text, ""
    else:
        check_name(selector, "version")
    location = location.rstrip("/") if has_scheme(text) else str(Path(location).resolve())
    return ModelUrl(location, selector)


def _check_no_credentials(url: str) -> None:
    match = _URL.fullmatch(url)
    scheme = match["scheme"].lower() if match else ""
    if (
        match is None
        or "::" in url.rpartition("]")[2]  # fsspec would chain another URL
        or (match["user"] and scheme not in _SCHEMES_WITH_USER)
        or (match["port"] and scheme in _SCHEMES_WITHOUT_PORT)
    ):
        raise PcpError(
            "The URL is invalid, or holds credentials or a query; expected "
            "SCHEME://HOST/PATH[@VERSION]. Configure credentials for the store's library, as with "
            "AWS_ACCESS_KEY_ID or `hf auth login`."
        )
