"""The directory of a comparison: its recipe, and a run for each arm and seed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock

from pcp_core.comparison.arms import Arm, Changes, encode_directory_name, select_data_changes
from pcp_core.errors import PcpError
from pcp_core.recipes.loading import resolve_recipe
from pcp_core.recipes.schema import Recipe
from pcp_core.runs.run_directory import RunDirectory
from pcp_core.utils.files import write_json
from pcp_core.utils.serialization import read_versioned_json

FORMAT = 2
_RECORD_FILE = "comparison.json"
_MAX_SEEDS = 1000

Fingerprints = dict[str, dict[str, str]]
"""For each strategy, task or callable, the hash of each module and the version of its plugin."""


@dataclass(frozen=True)
class Provenance:
    """What the runs of an arm are trained with. `comparison.json` stores the fields by name."""

    changes: Changes
    layers: dict[str, str]
    """The effective padding of each layer."""
    strategies: list[str]
    """The names of the strategies in the model."""
    architecture: list[str]
    """The kind and name of the model's `Source`, if it has one."""
    code: Fingerprints


@dataclass(frozen=True)
class Trial:
    arm: str
    seed: int
    path: Path

    @property
    def run_directory(self) -> RunDirectory:
        return RunDirectory(self.path)

    @property
    def details_path(self) -> Path:
        """The file with the report's inputs. It is written last, so it marks completion."""
        return self.path / "details.pt"

    @property
    def failure_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}-failed.txt")

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"


@dataclass(frozen=True)
class Sweep:
    path: Path
    recipe: Recipe
    """The base, which each arm changes."""
    arms: dict[str, Arm]
    seed_count: int
    provenances: dict[str, Provenance] = field(default_factory=dict)
    """By arm. It includes the arms of earlier calls, whose runs remain. Format 1 has none."""

    def __post_init__(self) -> None:
        if len(self.arms) < 2:
            raise PcpError(f"--arm is needed for two arms or more; got {list(self.arms)}.")
        names_by_directory: dict[str, str] = {}
        for name in [*self.provenances, *self.arms]:
            other = names_by_directory.setdefault(encode_directory_name(name).casefold(), name)
            if other != name:
                raise PcpError(f"The arms '{other}' and '{name}' would share a directory.")
        if not 2 <= self.seed_count <= _MAX_SEEDS:
            raise PcpError(f"seeds={self.seed_count} is invalid; expected 2 to {_MAX_SEEDS} seeds.")
        if (count := self.recipe.hardware.devices or 1) > 1:
            raise PcpError(f"hardware.devices={count}; expected 1 per run. Use --jobs for more.")

    @property
    def baseline(self) -> Arm:
        return next(iter(self.arms.values()))

    @staticmethod
    def has_record(path: Path) -> bool:
        return (path / _RECORD_FILE).is_file()

    @classmethod
    def from_directory(cls, path: Path, overrides: Sequence[str] = ()) -> Self:
        record = read_versioned_json(path / _RECORD_FILE, FORMAT)
        recipe = resolve_recipe(record["recipe"], str(path / _RECORD_FILE), path, overrides)
        changes = record.get("arms") or {name: {"padding": name} for name in record["paddings"]}
        arms = {name: Arm(name, values, recipe) for name, values in changes.items()}
        provenances = {name: Provenance(**v) for name, v in record.get("provenances", {}).items()}
        return cls(path, recipe, arms, record["seeds"], provenances)

    def check_directory(self) -> None:
        if self.path.is_file() or (any(self.path.glob("[!.]*")) and not self.has_record(self.path)):
            raise PcpError(f"out={self.path} is not a comparison. Use a new or empty directory.")

    @contextmanager
    def lock_record(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            yield

    def write_record(self) -> None:
        record = {
            "format": FORMAT,
            "recipe": self.recipe.model_dump(mode="json"),
            "paddings": list(self.arms),
            "arms": {name: arm.changes for name, arm in self.arms.items()},
            "seeds": self.seed_count,
            "provenances": {name: asdict(value) for name, value in self.provenances.items()},
        }
        write_json(self.path / _RECORD_FILE, record)

    def get_arm_path(self, name: str) -> Path:
        return self.path / "runs" / encode_directory_name(name)

    def get_cache_path(self, name: str) -> Path:
        return self.path / "runs" / f"{name}.json"

    def find_first_run(self, name: str | None = None) -> RunDirectory | None:
        """Return a run that has started: of the arm `name`, or else of any arm."""
        records = self.path.glob("runs/*/*/run.json")
        if name is not None:
            records = self.get_arm_path(name).glob("*/run.json")
        return next((RunDirectory(record.parent) for record in sorted(records)), None)

    def find_split_source(self, arm: Arm) -> RunDirectory | None:
        """Return a started run with the task, model and data of `arm`, to reuse its splits."""
        changes = {self.get_arm_path(n): p.changes for n, p in self.provenances.items()}
        for record in sorted(self.path.glob("runs/*/*/run.json")):
            other_changes = changes.get(record.parents[1], {})
            if select_data_changes(other_changes) == select_data_changes(arm.changes):
                return RunDirectory(record.parent)
        return None

    def list_trials(self) -> list[Trial]:
        """Return the trials ordered by seed, so that an unfinished sweep has complete pairs."""
        return [
            Trial(name, seed, self.get_arm_path(name) / f"seed-{seed}")
            for seed in range(self.recipe.seed, self.recipe.seed + self.seed_count)
            for name in self.arms
        ]
