"""Image similarity metrics. Each takes two gray images in 0 to 255; MSE and PSNR take any."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

REGION_METRICS = ("mse_border", "mse_inside")
WINDOW_SIZE = 11
_VALID_SPAN = slice(WINDOW_SIZE // 2, -(WINDOW_SIZE // 2))
_ISSM_A, _ISSM_B, _ISSM_C, _ISSM_E = 0.3, 0.5, 0.7, math.e


def compute_luma(rgb: Tensor, *, quantize: bool = True) -> Tensor:
    """Return BT.601 Y from RGB or gray in [0, 1]. `quantize` rounds both RGB and Y to 8 bits."""
    rgb = rgb.expand(3, -1, -1)
    levels = (rgb.clamp(0, 1) * 255).round().double() if quantize else rgb.double() * 255
    weights = torch.tensor([65.481, 128.553, 24.966], dtype=torch.float64) / 255
    y = 16 + torch.tensordot(weights, levels, 1)
    return (y.round() if quantize else y).float()


def _clip_output(output: Tensor, target: Tensor) -> tuple[Tensor, bool]:
    """Return `output` clipped to a range that holds `target`, and whether that has 8 bits."""
    low, high = map(float, target.aminmax())
    levels = target * 255
    is_8_bit = low >= 0 and high <= 1 and float((levels - levels.round()).abs_().max()) < 1e-3
    return output.clamp(min(low, 0), max(high, 1)), is_8_bit


def compute_level_pair(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return both images in 0 to 255, rounded and clipped only if `target` stays unchanged."""
    output, is_8_bit = _clip_output(output, target)
    a, b = output * 255, target * 255
    return (a.round(), b.round()) if is_8_bit else (a, b)


def compute_luma_pair(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return Y of both images, rounded and clipped only if `target` stays unchanged."""
    output, is_8_bit = _clip_output(output, target)
    return compute_luma(output, quantize=is_8_bit), compute_luma(target, quantize=is_8_bit)


def compute_mse(a: Tensor, b: Tensor) -> float:
    return float(F.mse_loss(a.double(), b.double()))


def compute_psnr(a: Tensor, b: Tensor) -> float:
    """Return PSNR capped at 100 dB, so that one perfect image does not make a mean infinite."""
    return -10 * math.log10(max(compute_mse(a, b) / 255**2, 1e-10))


def compute_ssim(a: Tensor, b: Tensor) -> float:
    """Return the mean SSIM (Wang et al. 2004) over the windows that lie inside the image."""
    return float(_compute_ssim_map(a, b)[(_VALID_SPAN,) * a.dim()].mean())


def compute_uiq(a: Tensor, b: Tensor) -> float:
    """Return UIQ (Wang and Bovik 2002): SSIM without its constants, in the same windows."""
    from scipy import ndimage

    pair = np.stack([a.double().numpy(), b.double().numpy()])
    window = (1, WINDOW_SIZE, WINDOW_SIZE)
    is_flat = (ndimage.maximum_filter(pair, window) == ndimage.minimum_filter(pair, window)).all(0)
    # Two flat windows give 0 / 0. The definition compares their means.
    with np.errstate(divide="ignore", invalid="ignore"):
        mean_scores = np.where(pair[0] == pair[1], 1, 2 * pair.prod(0) / np.square(pair).sum(0))
        scores = np.where(is_flat, mean_scores, _compute_ssim_map(a, b, K1=0, K2=0))
    return float(scores[_VALID_SPAN, _VALID_SPAN].mean())


def _compute_ssim_map(a: Tensor, b: Tensor, **constants: float) -> np.ndarray:
    """Use scikit-image, whose separable filter is several times as fast as torchmetrics'."""
    from skimage.metrics import structural_similarity

    pair = a.double().numpy(), b.double().numpy()
    options = {"gaussian_weights": True, "use_sample_covariance": False, **constants}
    return structural_similarity(*pair, data_range=255, full=True, **options)[1]


def compute_fsim(a: Tensor, b: Tensor) -> float:
    import piq

    pair = torch.stack([a, b])[:, None, None]
    if pair.min() < 0 or pair.max() > 255:
        raise ValueError(
            "fsim is defined for values inside the value range only. Widen value_range, or leave "
            "fsim out of metrics"
        )
    return float(piq.fsim(*pair, data_range=255.0, chromatic=False))


def compute_issm(a: Tensor, b: Tensor) -> float:
    """Return ISSM as in Aljanabi et al. 2019: it falls as SSIM rises; equal images are below 1."""
    from skimage.feature import canny

    pair = [image.numpy().astype(np.float64) for image in (a, b)]
    edges = [canny(image / 255, sigma=1, low_threshold=0.1, high_threshold=0.2) for image in pair]
    if all(edge.any() for edge in edges):
        correlation = np.corrcoef(edges[0].ravel(), edges[1].ravel())[0, 1]
    else:
        correlation = float(np.array_equal(*edges))
    joint_levels = pair[0].round() * 65536 + pair[1].round()
    probabilities = np.unique(joint_levels, return_counts=True)[1] / joint_levels.size
    entropy = -(probabilities * np.log2(probabilities)).sum()
    numerator = correlation * entropy * (_ISSM_A + _ISSM_B) + _ISSM_E
    denominator = _ISSM_A * correlation * entropy + _ISSM_B * entropy + _ISSM_C * compute_ssim(a, b)
    return float(numerator / (denominator + _ISSM_E))


METRIC_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], float]] = {
    "psnr": compute_psnr,
    "mse": compute_mse,
    "ssim": compute_ssim,
    "fsim": compute_fsim,
    "uiq": compute_uiq,
    "issm": compute_issm,
}


def compute_scores(
    a: Tensor, b: Tensor, border: Tensor, metrics: Sequence[str]
) -> dict[str, float | None]:
    """Return `metrics`. `border` marks the pixels of `mse_border`; an empty region scores None."""
    regions = dict(zip(REGION_METRICS, (border, ~border), strict=True))
    scores: dict[str, float | None] = {}
    for name in metrics:
        if (region := regions.get(name)) is None:
            scores[name] = METRIC_FUNCTIONS[name](a, b)
        else:
            scores[name] = compute_mse(a[..., region], b[..., region]) if region.any() else None
    return scores
