"""Segmentation into foreground and background, or into several classes."""

from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import pcp_core as pcp
from pcp_plugins.tasks import transforms
from pcp_plugins.tasks.alignment import Model, bind_selection, crop_to_size
from pcp_plugins.tasks.dense import DenseOptions, DenseTask
from pcp_plugins.tasks.holes import draw_holes, run_with_holes
from pcp_plugins.tasks.logits import LogitConverter, OutputKind
from pcp_plugins.tasks.mask_labels import VOID, MaskLabeler
from pcp_plugins.tasks.transforms import resize_image, to_float


class SegmentationOptions(DenseOptions):
    size: int | None = Field(default=256, ge=8)
    """Images and masks are resized to this many pixels a side. With null they keep their size."""
    crop: int | None = Field(default=None, ge=8)
    """Train on random squares of this side."""
    channels: int = Field(default=1, ge=1)
    classes: int = Field(default=1, ge=1, le=255)
    """1 for masks of 0/1 or 0/255. Otherwise masks hold class numbers, with 0 for background."""
    ignore_index: int | None = None
    """The mask value that loss and metrics leave out. By default, 255 beside class numbers."""
    output: OutputKind = "auto"
    """The kind of the model's output. By default it is detected."""
    loss: Literal["cross_entropy", "dice", "cross_entropy+dice"] = "cross_entropy"
    holes: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of each image that random blobs hide, in training and scoring."""
    masked: bool = True
    """Run an image with `holes` through `run_masked`. Otherwise its holes are zeros."""


class Segmentation(DenseTask):
    name = "segmentation"
    Options = SegmentationOptions
    options: SegmentationOptions
    target = "mask"
    metrics: ClassVar = {"dice": "higher", "cross_entropy": "lower", "iou": "higher"}

    def __init__(self, options: Any, classes: list[str], preprocessing: dict[str, Any]) -> None:
        super().__init__(options, classes, preprocessing)
        self.labeler = MaskLabeler(options.classes, options.ignore_index)
        self.logit_converter = LogitConverter(options.output)
        self._output_count = options.classes
        if side := options.size or options.crop:
            self.preprocessing["input_size"] = [options.channels, *[side] * options.dims]

    @property
    def evaluation_batch(self) -> int:
        return 4 if self.options.size and self.dims == 2 else 1

    @property
    def resizes_input(self) -> bool:
        return self.options.size is not None

    @property
    def mask_values(self) -> Sequence[int]:
        return (0, 255) if self._output_count == 1 else range(self._output_count)

    def model_arguments(self) -> dict[str, Any]:
        return {"in_chans": self.options.channels, "num_classes": self.options.classes}

    def prepare(self, sample: pcp.Sample) -> tuple[Tensor, ...]:
        size, mask = self._get_input_size(sample.image), self.labeler.convert_mask(sample)
        if not self.options.size and min(size) < (self.options.crop or 0):
            sides = "×".join(map(str, reversed(size)))
            raise ValueError(f"it is {sides}, and task.crop is {self.options.crop}")
        return resize_image(sample.image, size), resize_image(mask[None], size, "nearest-exact")

    def _get_input_size(self, image: Tensor) -> list[int]:
        return [self.options.size] * self.dims if self.options.size else list(image.shape[1:])

    def training_pair(
        self, prepared: tuple[Tensor, ...], augment: pcp.Augmentation, random: Random
    ) -> tuple[Tensor, Tensor]:
        image, mask = prepared
        sides = list(filter(None, [self.options.crop, self.options.size]))
        if not sides:
            raise pcp.PcpError("To train with task.size=null, set task.crop.")
        size = [min(sides)] * self.dims
        box = transforms.sample_zoomed_size(size, augment, random)
        index = (slice(None), *transforms.sample_crop_box(image.shape[1:], box, random))
        image = resize_image(image[index], size)
        mask = resize_image(mask[index], size, "nearest-exact")
        image, mask = transforms.flip_and_rotate([image, mask], augment, random)
        return self._create_pair(image, mask, random.getrandbits(32))

    def evaluation_pair(self, prepared: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        image, mask = prepared
        return self._create_pair(image, mask, None)

    def _create_pair(self, image: Tensor, mask: Tensor, seed: int | None) -> tuple[Tensor, Tensor]:
        x, target = to_float(image), mask[0].long()
        if not self.options.holes:
            return x, target
        is_hole = draw_holes(image, self.options.holes, seed)
        return x.masked_fill(is_hole, torch.nan), target.masked_fill(is_hole, VOID)

    def run_model(self, model: Model, x: Tensor) -> Tensor:
        if self.options.holes:
            model = partial(run_with_holes, model, masked=self.options.masked)
        return self._compute_logits(model, x)

    def _compute_logits(self, model: Model, x: Tensor) -> Tensor:
        run_aligned = partial(self.aligner.run_model, bind_selection(self, model))
        output = run_aligned(x := self.normalize_batch(x))
        if output.dim() != x.dim():
            shape = list(output.shape)
            raise ValueError(f"the output is {shape}; expected [batch, classes, height, width]")
        logits = self.logit_converter.convert_output(output, run_aligned, x)
        if logits.shape[2:] != x.shape[2:]:
            size = self.aligner.get_covered_size(logits, x)
            mode = "bilinear" if self.dims == 2 else "trilinear"
            logits = F.interpolate(logits.float(), size, mode=mode)
        return crop_to_size(logits, list(x.shape[2:]))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        self._check_class_count(output)
        terms = {"cross_entropy": self._compute_cross_entropy, "dice": self._compute_dice_loss}
        first, *others = (terms[name](output, target) for name in self.options.loss.split("+"))
        return sum(others, first)

    def _compute_dice_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return 1 minus the soft Dice, averaged over images and foreground classes."""
        if self.options.classes == 1:
            classes, probabilities = [1], output.float().sigmoid()
        else:
            classes = self._list_foreground_classes()
            probabilities = output.float().softmax(1)[:, classes]
        probabilities = (probabilities * (target != VOID)[:, None]).flatten(2)
        is_class = torch.stack([target == index for index in classes], 1).flatten(2)
        # The added pixel makes two empty masks agree.
        overlap, total = (probabilities * is_class).sum(2), probabilities.sum(2) + is_class.sum(2)
        return 1 - ((2 * overlap + 1) / (total + 1)).mean()

    def _list_foreground_classes(self) -> list[int]:
        indices = range(1, max(self.options.classes, 2))
        return [index for index in indices if index != self.options.ignore_index]

    def _check_class_count(self, output: Tensor) -> None:
        if output.shape[1] != self.options.classes:
            raise ValueError(f"the model has {output.shape[1]} outputs, not {self.options.classes}")

    def _compute_cross_entropy(self, output: Tensor, target: Tensor) -> Tensor:
        is_labeled = target != VOID
        if self.options.classes == 1:
            foreground, weight = (target == 1).to(output.dtype), is_labeled.to(output.dtype)
            total = F.binary_cross_entropy_with_logits(
                output[:, 0], foreground, weight, reduction="sum"
            )
        else:
            total = F.cross_entropy(output, target, ignore_index=VOID, reduction="sum")
        return total / is_labeled.sum().clamp(1)  # a crop may be all void

    def _predict_classes(self, output: Tensor) -> Tensor:
        return (output[0] > 0).long() if self.options.classes == 1 else output.argmax(0)

    def infer(self, model: Model, image: Tensor) -> Tensor:
        # The model is only valid at the scale that it was trained on.
        x = to_float(transforms.resize_valid_pixels(image, self._get_input_size(image)))
        output, size = self._compute_logits(model, x[None])[0].float(), image.shape[1:]
        self._output_count = len(output)
        if len(output) == 1:
            return (resize_image(output, size)[0] > 0).byte() * 255
        if len(output) > VOID + 1:
            raise ValueError(f"the model has {len(output)} classes; a mask holds at most 256")
        if output.shape[1:] == size or pcp.is_traced(output):
            return resize_image(output, size).argmax(0).byte()
        # Class by class, since a map of every class at a photo's size may not fit in memory.
        max_logits, mask = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.uint8)
        for class_index, logits in enumerate(output):
            resized = resize_image(logits[None], size)[0]
            mask[resized > max_logits] = class_index
            max_logits = max_logits.maximum(resized)
        return mask

    def measure(self, output: Tensor, target: Tensor, metrics: Sequence[str]) -> dict[str, Any]:
        self._check_class_count(output[None])
        loss = float(self._compute_cross_entropy(output[None], target[None]))
        classes = max(self.options.classes, 2)
        # torchmetrics would make a map for each class, and takes seconds to import.
        pairs = (target * classes + self._predict_classes(output)).flatten()
        counts = pairs.bincount(minlength=classes**2)[: classes**2].view(classes, classes)
        if not counts.any():
            return dict.fromkeys(self.metrics)
        overlap, total = counts.diagonal(), counts.sum(0) + counts.sum(1)
        ratios = {"dice": 2 * overlap / total, "iou": overlap / (total - overlap)}
        foreground = self._list_foreground_classes()
        # A class that is in neither mask has no score. Two empty masks agree perfectly.
        scores = {k: float(v[foreground].nanmean().nan_to_num(1.0)) for k, v in ratios.items()}
        return {**scores, "cross_entropy": loss}

    def summarize(self, rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
        if not (labeled_rows := [row for row in rows if row["dice"] is not None]):
            raise pcp.PcpError(f"All {len(rows)} masks of the set are void, so it has no score.")
        return super().summarize(labeled_rows, metrics)

    def error_map(self, output: Tensor, target: Tensor) -> Tensor:
        errors = ((self._predict_classes(output) != target) & (target != VOID)).float()
        return errors if self.dims == 2 else errors.mean(0)

    def pictures(self, x: Tensor, target: Tensor, output: Tensor | None) -> dict[str, Tensor]:
        from matplotlib import colormaps

        colors = torch.tensor(colormaps["tab10"](range(10)), dtype=torch.float32)[:, :3]

        x = transforms.select_preview(x).nan_to_num(0.5)

        def overlay_mask(mask: Tensor) -> Tensor:
            mask = transforms.select_preview(mask[None])[0]
            blended = (x.clamp(0, 1) + colors[mask % 10].permute(2, 0, 1)) / 2
            return torch.where((mask > 0) & (mask != VOID), blended, x)

        predicted = {} if output is None else {"model": overlay_mask(self._predict_classes(output))}
        return {"input": x, **predicted, "target": overlay_mask(target)}
