"""The result of a comparison. This module and the tables do not import torch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pcp_core.comparison.statistics import POWER, Score, Verdict

Scores = dict[str, dict[str, Any]]
"""By test set and metric."""


class ArmSummary(NamedTuple):
    label: str
    padding: str
    settings: str


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare` or `compare_scores`.

    Attributes:
        folder: The directory with the tables and, from `compare`, the runs and `report.html`.
            `None` from `compare_scores` without `out`.
        baseline: The arm that the others are compared with.
        primary: The primary test set and metric: the recipe's first of each.
        level: The simultaneous confidence level of all intervals.
        verdicts: One for each test set, metric and arm.
        scores: Each run's `padding` (the arm's name), `seed`, `data`, `metric` and `value`.
        failed: The runs that failed, and why.
        pending: The runs that are left to other processes.
        directions: Whether `higher` or `lower` is better, for each metric that gets verdicts.
        arms: From `compare`, by name: each arm's `label` in the tables, the `padding` that its
            layers have, and the `settings` in which the arms differ.
        notes: What the verdicts leave out: failed and pending runs, or missing cells.
        power: The power at which `Verdict.detectable` is computed.
    """

    folder: Path | None
    baseline: str
    primary: tuple[str, str]
    level: float
    verdicts: list[Verdict]
    scores: list[Score]
    failed: dict[str, str] = field(default_factory=dict)
    pending: list[str] = field(default_factory=list)
    directions: dict[str, str] = field(default_factory=dict)
    arms: dict[str, ArmSummary] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    power: float = POWER

    def get_label(self, arm: str) -> str:
        return self.arms[arm].label if arm in self.arms else arm

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "folder": self.folder and str(self.folder),
            "verdicts": list(map(asdict, self.verdicts)),
            "scores": [score._asdict() for score in self.scores],
            "arms": {name: summary._asdict() for name, summary in self.arms.items()},
        }
