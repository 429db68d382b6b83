"""A model repository on the Hugging Face Hub, where a commit is the atomic write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcp_core.errors import PcpError
from pcp_core.models.sharing.stores import Advance, Store

_MAX_COMMIT_ATTEMPTS = 20
_CONFLICT_STATUSES = (409, 412)
_OTHER_REPOSITORY_TYPES = ("buckets", "datasets", "spaces", "kernels")


class HubStore(Store):
    """Reads through fsspec. Writes use the client, since only it can make a conditional commit."""

    def __init__(self, location: str) -> None:
        import huggingface_hub

        super().__init__(location)
        self.hub: Any = huggingface_hub
        self.api = self.hub.HfApi(endpoint=self.filesystem.endpoint, token=self.filesystem.token)
        self.parts = self.root.removeprefix("models/").split("/")
        self.repository = "/".join(self.parts[:2])

    def prepare_writing(self, *, public: bool) -> None:
        if len(self.parts) < 2 or self.parts[0] in _OTHER_REPOSITORY_TYPES or "@" in self.root:
            raise PcpError(
                f"Cannot write to {self.location}; expected a model repository's main branch, as "
                "hf://OWNER/NAME[/DIRECTORY]."
            )
        with self.report_errors():
            self.api.create_repo(self.repository, private=not public, exist_ok=True)
        self.filesystem.invalidate_cache()

    def _get_path(self, name: str) -> str:
        return "/".join([*self.parts[2:], name])

    def _commit_files(
        self, contents: Mapping[str, Path | bytes], parent: str | None = None
    ) -> None:
        operations = [
            self.hub.CommitOperationAdd(self._get_path(name), content)
            for name, content in contents.items()
        ]
        message = f"Add {next(iter(contents)) if len(contents) == 1 else 'model files'}"
        try:
            self.api.create_commit(
                self.repository, operations, commit_message=message, parent_commit=parent
            )
        finally:
            self.filesystem.invalidate_cache()

    def _commit_with_retries(self, contents: Mapping[str, Path | bytes], *, replace: bool) -> bool:
        """Commit `contents` and return True, unless one exists and `replace` is False."""
        paths = list(map(self._get_path, contents))
        with self.report_errors():
            for _ in range(_MAX_COMMIT_ATTEMPTS):
                parent = None if replace else self.api.repo_info(self.repository).sha
                if not replace and self.api.get_paths_info(self.repository, paths, revision=parent):
                    self.filesystem.invalidate_cache()
                    return False
                try:
                    self._commit_files(contents, parent)
                    return True
                except self.hub.errors.HfHubHTTPError as error:
                    if error.response.status_code not in _CONFLICT_STATUSES:
                        raise
        raise PcpError(f"Other commits to {self.location} kept intervening. Try again.")

    def upload_files(self, paths: Mapping[str, Path], advance: Advance) -> None:
        # The client shows its own progress within the commit.
        self._commit_with_retries(paths, replace=True)
        advance(sum(path.stat().st_size for path in paths.values()))

    def write_bytes(self, name: str, content: bytes) -> None:
        self._commit_with_retries({name: content}, replace=True)

    def create_file(self, name: str, content: bytes) -> bool:
        return self._commit_with_retries({name: content}, replace=False)
