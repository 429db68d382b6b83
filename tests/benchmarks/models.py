"""The models whose layers are timed."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import timm
from torch import nn

from pcp_plugins.models.srresnet import SRResNet
from pcp_plugins.models.unet import UNet


class ModelCase(NamedTuple):
    create_model: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    batch_sizes: dict[str, int]
    """The training batch size for each device type."""


def create_3d_net():
    widths = pairwise([1, 16, 32, 32, 16])
    return nn.Sequential(*(m for w in widths for m in (nn.Conv3d(*w, 3, padding=1), nn.ReLU())))


def _create_timm_case(name, **arguments):
    create_model = partial(timm.create_model, name, **arguments)
    return ModelCase(create_model, (3, 224, 224), {"cpu": 4, "cuda": 128})


MODELS = {
    "resnet50": _create_timm_case("resnet50", zero_init_last=False),
    "densenet121": _create_timm_case("densenet121"),
    "efficientnet_b0": _create_timm_case("efficientnet_b0"),
    "convnext_tiny": _create_timm_case("convnext_tiny"),
    "tf_mobilenetv3_small_100": _create_timm_case("tf_mobilenetv3_small_100"),
    "mobilenetv2_100": _create_timm_case("mobilenetv2_100"),
    "nfnet_l0": _create_timm_case("nfnet_l0"),
    "srresnet": ModelCase(SRResNet, (3, 16, 16), {"cpu": 16, "cuda": 256}),
    "unet": ModelCase(UNet, (1, 512, 512), {"cpu": 2, "cuda": 16}),
    "3-d net": ModelCase(create_3d_net, (1, 32, 32, 32), {"cpu": 2, "cuda": 32}),
}


def get_model_case(name):
    return MODELS.get(name) or _create_timm_case(name)
