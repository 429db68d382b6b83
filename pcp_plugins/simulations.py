"""Data sets that are computed, so that they need no download."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

_CORRELATION_PIXELS = 2.0
_MEAN, _DEVIATION = 0.5, 0.15


@dataclass(frozen=True)
class AdvectionDiffusion:
    """Exact solutions of `du/dt + velocity · ∇u = diffusivity ∇²u` from smooth random fields.

    Each item is `[1, frames, size, size]`. The units are one pixel and one frame.

    Attributes:
        velocity: Along the height and the width.
        walls: Close the top and the bottom with insulating walls. The width always wraps.
    """

    name: ClassVar = "advection-diffusion"
    count: int = 256
    size: int = 32
    frames: int = 33
    velocity: Sequence[float] = (0.3, 0.5)
    diffusivity: float = 0.05
    walls: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if len(self.velocity) != 2 or (self.walls and self.velocity[0]):
            expected = "[0, along the width] with walls" if self.walls else "two numbers"
            raise ValueError(f"velocity={list(self.velocity)}; expected {expected}")
        if self.diffusivity < 0:
            raise ValueError(f"diffusivity={self.diffusivity}; expected at least 0")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, range(self.count)[index]])
        noise = random.standard_normal((self.size, self.size))
        if self.walls:  # no flux crosses the mirror plane of a symmetric field
            noise = np.concatenate([noise, noise[::-1]])
        k_y = 2 * math.pi * np.fft.fftfreq(len(noise))[:, None]
        k_x = 2 * math.pi * np.fft.rfftfreq(self.size)
        k_squared = k_y**2 + k_x**2
        spectrum = np.fft.rfft2(noise) * np.exp(-k_squared * _CORRELATION_PIXELS**2 / 2)
        rate = -self.diffusivity * k_squared - 1j * (
            self.velocity[0] * k_y + self.velocity[1] * k_x
        )
        times = np.arange(self.frames)[:, None, None]
        fields = np.fft.irfft2(spectrum * np.exp(rate * times), noise.shape)[None, :, : self.size]
        return (_MEAN + _DEVIATION * fields / fields[0, 0].std()).astype(np.float32)
