"""Predicts a field over many time steps, by feeding a model its own output."""

import math
import statistics
from collections.abc import Sequence
from random import Random
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

import pcp_core as pcp
from pcp_plugins.tasks import transforms
from pcp_plugins.tasks.alignment import Model, bind_selection
from pcp_plugins.tasks.transforms import select_preview, to_float

_BORDER_WIDTH = 2


class ForecastingOptions(pcp.Settings):
    channels: int = Field(default=1, ge=1)
    training_steps: int = Field(default=4, ge=1)
    """The length of the rollouts that the loss covers."""
    scored_steps: int = Field(default=32, ge=1)
    """The length of the rollout from a trajectory's first frame that the metrics cover."""
    residual: bool = False
    """Add the model's output to its input, so that it predicts the change."""
    output_key: str | int | None = None
    """The output to use, if the model returns several. By default its main one."""


class Forecasting(pcp.Task):
    """A sample is a trajectory of `[channels, frames, height, width]`, and the model is 2-D."""

    name = "forecasting"
    Options = ForecastingOptions
    options: ForecastingOptions
    metrics: ClassVar = dict.fromkeys(["rmse", "rmse_final", "rmse_border", "rmse_inside"], "lower")
    dims = 3
    evaluation_batch = 16
    resizes_input = False

    @property
    def channels(self) -> int:
        return self.options.channels

    def model_arguments(self) -> dict[str, Any]:
        return {"in_chans": self.options.channels}

    def prepare(self, sample: pcp.Sample) -> tuple[Tensor, ...]:
        _, frame_count, *size = sample.image.shape
        for key in ("training_steps", "scored_steps"):
            if frame_count <= (step_count := getattr(self.options, key)):
                raise ValueError(
                    f"it has {frame_count} frames, and task.{key}={step_count} needs one more "
                    "than that"
                )
        if self.preprocessing.setdefault("input_size", [self.channels, *size])[1:] != size:
            expected = self.preprocessing["input_size"][1:]
            raise ValueError(f"its grid is {size}; expected {expected} as for the others")
        return (sample.image,)

    def training_pair(
        self, prepared: tuple[Tensor, ...], augment: pcp.Augmentation, random: Random
    ) -> tuple[Tensor, Tensor]:
        (frames,), length = prepared, self.options.training_steps + 1
        start = random.randint(0, frames.shape[1] - length)
        (frames,) = transforms.flip_and_rotate([frames[:, start : start + length]], augment, random)
        return to_float(frames[:, 0]), to_float(frames[:, 1:])

    def evaluation_pair(self, prepared: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        frames = to_float(prepared[0][:, : self.options.scored_steps + 1])
        return frames[:, 0], frames[:, 1:]

    def _roll_out(self, model: Model, x: Tensor, step_count: int) -> Tensor:
        run_step, frames = bind_selection(self, model), []
        for _ in range(step_count):
            if (output := run_step(x)).shape != x.shape:
                shapes = f"the output is {list(output.shape)}"
                raise ValueError(f"{shapes}; expected the input's shape {list(x.shape)}")
            frames.append(x := x + output if self.options.residual else output)
        return torch.stack(frames, 2)

    def run_model(self, model: Model, x: Tensor) -> Tensor:
        return self._roll_out(model, x, self.options.training_steps)

    def predict(self, model: Model, x: Tensor) -> Tensor:
        return self._roll_out(model, x, self.options.scored_steps)

    def infer(self, model: Model, image: Tensor) -> Tensor:
        """Return the trajectory with all frames after the first predicted."""
        if image.shape[1] < 2:
            raise ValueError("it has 1 frame; expected the initial one and one for each step")
        first = to_float(image[None, :, :1])
        return torch.cat([first, self._roll_out(model, first[:, :, 0], image.shape[1] - 1)], 2)[0]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().mean()

    def measure(self, output: Tensor, target: Tensor, metrics: Sequence[str]) -> dict[str, Any]:
        errors = (output.double() - target).square()
        is_border = torch.ones(target.shape[2:], dtype=torch.bool)
        is_border[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = False
        regions = errors, errors[:, -1], errors[..., is_border], errors[..., ~is_border]
        return {name: float(e.mean()) for name, e in zip(self.metrics, regions, strict=True)}

    def summarize(self, rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
        roots = {name: math.sqrt(statistics.fmean(row[name] for row in rows)) for name in metrics}
        # A tiny grid has no inside.
        return {name: None if math.isnan(root) else root for name, root in roots.items()}

    def error_map(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs().mean((0, 1))

    def pictures(self, x: Tensor, target: Tensor, output: Tensor | None) -> dict[str, Tensor]:
        predicted = {} if output is None else {"model": output[:, -1]}
        frames = {"input": x, **predicted, f"after {target.shape[1]} steps": target[:, -1]}
        low, high = x.aminmax()  # a field can have any unit
        scale = (high - low).clamp(min=1e-30)
        return {title: select_preview((frame - low) / scale) for title, frame in frames.items()}
