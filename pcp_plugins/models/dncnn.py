"""DnCNN (Zhang et al. 2017), which predicts the degradation and subtracts it from its input."""

from torch import Tensor, nn


class DnCNN(nn.Module):
    """Takes and returns images in [0, 1]. `depth` is the number of convolutions."""

    def __init__(
        self, in_chans: int = 3, width: int = 32, depth: int = 8, batch_norm: bool = True
    ) -> None:
        super().__init__()
        if depth < 2:
            raise ValueError(f"depth must be at least 2, not {depth}")
        layers: list[nn.Module] = [nn.Conv2d(in_chans, width, 3, padding=1), nn.ReLU(inplace=True)]
        for _ in range(depth - 2):
            layers.append(nn.Conv2d(width, width, 3, padding=1, bias=not batch_norm))
            layers += [nn.BatchNorm2d(width)] if batch_norm else []
            layers.append(nn.ReLU(inplace=True))
        self.body = nn.Sequential(*layers)
        self.tail = nn.Conv2d(width, in_chans, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x - self.tail(self.body(x))
