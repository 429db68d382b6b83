"""Bicubic interpolation, the baseline of super-resolution."""

from torch import Tensor, nn
from torch.nn import functional as F


class Bicubic(nn.Module):
    def __init__(self, scale: int = 2) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        # `antialias` selects the kernel that MATLAB and Pillow use (a = −0.5).
        return F.interpolate(x, scale_factor=self.scale, mode="bicubic", antialias=True)
