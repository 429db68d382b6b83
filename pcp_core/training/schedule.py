"""The length of a run, its learning rate at each step, and when it stops early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pcp_core.recipes.schema import Schedule

_DEFAULT_MILESTONES = (0.5, 0.75)


@dataclass(frozen=True)
class StepSchedule:
    """`settings` for a training set of `image_count` images."""

    settings: Schedule
    image_count: int

    def _convert_to_steps(self, length: float) -> int:
        """Convert `length` from the unit of `settings`. A batch may span two epochs."""
        if self.settings.steps:
            return math.ceil(length)
        return math.ceil(length * self.image_count / self.settings.batch_size)

    @property
    def step_count(self) -> int:
        return self._convert_to_steps(self.settings.steps or self.settings.epochs or 0)

    def compute_learning_rate(self, peak_rate: float, step: int) -> float:
        settings, step_count = self.settings, self.step_count
        warmup_steps = round(settings.warmup * step_count)
        if step < warmup_steps:
            return peak_rate * (step + 1) / warmup_steps
        if settings.decay == "step":
            boundaries = [
                round(milestone * step_count)
                if milestone < 1
                else self._convert_to_steps(milestone)
                for milestone in settings.milestones or _DEFAULT_MILESTONES
            ]
            return peak_rate * settings.decay_factor ** sum(step >= b for b in boundaries)
        fraction = (step - warmup_steps) / (step_count - warmup_steps)
        cosine = (1 + math.cos(math.pi * fraction)) / 2
        return peak_rate * {"cosine": cosine, "linear": 1 - fraction, "constant": 1}[settings.decay]

    def must_stop(self, scores: Sequence[float]) -> bool:
        """Return whether the validation `scores`, of which higher is better, end the run."""
        limit = self.settings.early_stopping
        return bool(limit and scores) and len(scores) - scores.index(max(scores)) > (limit or 0)
