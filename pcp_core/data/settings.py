"""The `data` section of a recipe."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from pcp_core.models.code_models import is_code_name, split_file_reference
from pcp_core.utils.schema import Settings

HUB_PREFIX = "hf:"
GENERATED_PREFIX = "generated:"
SAMPLE_PHOTOS = "sample-photos"
_PREFIXES = (HUB_PREFIX, GENERATED_PREFIX)


class Source(Settings):
    """The location and format of a data set."""

    path: str
    """A directory, a parquet file, `hf:owner/name` on the Hub, `sample-photos`, `generated:NAME`,
    or a `module:callable` or `file.py:callable` that returns a data set."""
    masks: str | None = None
    """The directory of masks, which have the file names of their images."""
    targets: str | None = None
    """The directory of clean images, which have the file names of the degraded ones in `path`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of a callable."""
    limit: int | None = Field(default=None, ge=1)
    """The maximum image count: a seeded random sample, or the first rows of a stream."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set, or of a directory of parquet files."""
    streaming: bool = False
    """Download only the first `limit` rows of a Hub data set."""
    image_column: str = "image"
    mask_column: str = "mask"
    label_column: str = "label"
    target_column: str = "target"

    @model_validator(mode="after")
    def _check_stream_limit(self) -> Self:
        if self.streaming and self.limit is None:
            raise ValueError("streaming needs a limit")
        return self

    @property
    def is_code(self) -> bool:
        return is_code_name(self.path) and not self.path.startswith(_PREFIXES)

    @property
    def is_generated(self) -> bool:
        return self.path.startswith(GENERATED_PREFIX)

    @property
    def is_local(self) -> bool:
        return not (self.path == SAMPLE_PHOTOS or self.path.startswith(_PREFIXES) or self.is_code)

    @property
    def is_image_directory(self) -> bool:
        is_directory = self.is_local and Path(self.path).is_dir() and not self.list_parquet_files()
        return is_directory or self.path == SAMPLE_PHOTOS

    def list_parquet_files(self) -> list[str]:
        path = Path(self.path)
        return sorted(map(str, path.glob("*.parquet"))) if path.is_dir() else [self.path]

    def list_local_paths(self) -> list[Path]:
        code_file = split_file_reference(self.path)[0] if self.is_code else None
        paths = self.path if self.is_local else code_file, self.masks, self.targets
        return [Path(path) for path in paths if path is not None]

    def resolve_paths(self, root: Path) -> "Source":
        """Return a copy whose local paths are resolved against `root`."""
        # A directory may have a name such as `scan:1`.
        is_path = self.is_local or (
            self.is_code and (split_file_reference(self.path)[0] or (root / self.path).exists())
        )
        paths = {"path": is_path and self.path, "masks": self.masks, "targets": self.targets}
        resolved = {key: str(root / Path(path).expanduser()) for key, path in paths.items() if path}
        return self.model_copy(update=resolved)


def _expand_path(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


def _get_union_tag(value: Any) -> str:
    return {int: "<count>", float: "<fraction>"}.get(type(value), "<other>")


def _check_ascending(value_range: list[float]) -> list[float]:
    if value_range[0] >= value_range[1]:
        raise ValueError(f"expected [low, high], got {value_range}")
    return value_range


ValueRange = Annotated[
    list[float], Field(min_length=2, max_length=2), AfterValidator(_check_ascending)
]
SourceOrPath = Annotated[Source, BeforeValidator(_expand_path, json_schema_input_type=Source | str)]
_Count = Annotated[int, Field(ge=0), Tag("<count>")]
_Fraction = Annotated[float, Field(ge=0, lt=1), Tag("<fraction>")]
_Source = Annotated[SourceOrPath, Tag("<other>")]
_NamedSources = Annotated[dict[str, SourceOrPath], Tag("<other>")]


class Data(Settings):
    root: str = "."
    """The base directory of the other paths. It is itself relative to the recipe's file."""
    train: SourceOrPath
    validation: Annotated[_Count | _Fraction | _Source, Discriminator(_get_union_tag)] = 0.1
    """A count or fraction of images to draw from `train`, or a separate source."""
    test: Annotated[_Count | _Fraction | _NamedSources, Discriminator(_get_union_tag)] = 0.1
    """A count or fraction of images to draw from `train`, or sources by name."""
    classes: list[str] | None = Field(default=None, min_length=2)
    """Keep only these classes."""
    value_range: ValueRange | None = None
    """The stored values that become 0 and 1. By default, 0 and the largest of the file's type."""
    split_seed: int = 0
    """Independent of the run's seed, so that runs with different seeds use the same split."""
    cache_mb: int = Field(default=1024, ge=0)
    """The memory limit for decoded images, per process."""

    def get_drawn_amounts(self) -> dict[str, int | float]:
        """Return the count or fraction of each split that is drawn from `train`."""
        # The test set comes first, so that it stays the same when the validation set changes.
        amounts = {"test": self.test, "validation": self.validation}
        return {key: n for key, n in amounts.items() if isinstance(n, int | float) and n}

    def get_sources(self) -> dict[str, Source]:
        """Return the sources by recipe key, with their paths resolved against `root`."""
        tests = self.test if isinstance(self.test, dict) else {}
        sources = {"train": self.train, "validation": self.validation}
        sources |= {f"test.{name}": source for name, source in tests.items()}
        root = Path(self.root)
        return {key: s.resolve_paths(root) for key, s in sources.items() if isinstance(s, Source)}
