"""Baseline implementations: a cached ratio map, and torch's `padding_mode`."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F


def _has_same_padding(layer):
    """Compare by class name, so that the baseline script does not import timm."""
    return type(layer).__name__ == "Conv2dSame"


def _compute_same_widths(layer, x):
    axes = zip(x.shape[2:], layer.kernel_size, layer.stride, strict=True)
    totals = [max((n - 1) // s * s + k - n, 0) for n, k, s in axes]
    return [width for total in totals[::-1] for width in (total // 2, total - total // 2)]


class RatioMapMixin:
    """Liu et al.'s formula, with a cached ratio map that one call applies in place."""

    input_shape = None

    def forward(self, x):
        y, bias = super().forward(x), self.bias
        if self.input_shape != x.shape:
            self.ratio, self.input_shape = self.compute_ratio_map(x).to(y.dtype), x.shape
            self.bias_shape = (-1, *[1] * len(self.kernel_size))
        if bias is None:
            return y.mul_(self.ratio)
        bias = (bias if bias.dtype is y.dtype else bias.to(y.dtype)).view(*self.bias_shape)
        return torch.lerp(bias, y, self.ratio, out=None if y.requires_grad else y)

    def compute_ratio_map(self, x):
        ones, window = x.new_ones(1, 1, *x.shape[2:]), x.new_ones(1, 1, *self.kernel_size)
        if _has_same_padding(self):
            ones = F.pad(ones, _compute_same_widths(self, x))
        convolve = F.conv3d if x.dim() == 5 else F.conv2d
        valid_counts = convolve(ones, window, None, self.stride, self.padding, self.dilation)
        return torch.where(valid_counts > 0, window.numel() / valid_counts, 1)


class ExplicitPadMixin:
    """Implements `padding_mode` for timm's layers, which ignore it."""

    def forward(self, x):
        if _has_same_padding(self):
            x = F.pad(x, _compute_same_widths(self, x), self.mode)
            return self._conv_forward(x, self.weight, self.bias)
        return super().forward(F.pad(x, self._reversed_padding_repeated_twice, self.mode))


@cache
def _create_subclass(mixin, base):
    return type(base.__name__, (mixin, base), {})


def _list_padded_layers(model):
    convolutions = (m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Conv3d))
    return [m for m in convolutions if any(m.padding) or _has_same_padding(m)]


def use_ratio_map(model):
    for layer in _list_padded_layers(model):
        layer.__class__ = _create_subclass(RatioMapMixin, type(layer))
    return model


def use_padding_mode(model, mode):
    for layer in _list_padded_layers(model):
        if type(layer) in (nn.Conv2d, nn.Conv3d):
            layer.padding_mode = mode
        else:
            layer.__class__ = _create_subclass(ExplicitPadMixin, type(layer))
            layer.mode, layer.padding = mode, (0, 0)
    return model
