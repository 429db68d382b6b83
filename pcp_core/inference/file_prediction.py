"""Runs a task on one file: in memory if it is small, and otherwise window by window."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from pcp_core.data.images import ImageStack, compute_luma, get_value_range, to_float
from pcp_core.formats import geotiff
from pcp_core.formats.files import open_raster, write_result
from pcp_core.formats.raster import Window, check_pixel_count, get_full_window
from pcp_core.inference.assembly import assemble_result
from pcp_core.inference.block_file import BlockFile
from pcp_core.inference.scoring import check_finite
from pcp_core.inference.streaming import WindowedInput, stream_image
from pcp_core.inference.transparency import BoundedImage, find_periodic_axes, quantize_values
from pcp_core.masking.mask import MaskedRun
from pcp_core.masking.run import call_masked, find_ratio_strategy
from pcp_core.runs.hardware import DeviceContext
from pcp_core.runs.process_group import ProcessGroup
from pcp_core.streaming.calls import TracingError
from pcp_core.streaming.tiler import Tiler
from pcp_core.task import Task

# Up to this size, a model that cannot be traced runs on the whole input.
_MAX_UNTILED_PIXELS = 1 << 21
_MAX_QUANTIZED_SAMPLES = 1 << 20
_WARM_UP_SIDES = {2: 256, 3: 64}

Model = Callable[[Tensor], Tensor]


@dataclass(kw_only=True)
class FilePredictor:
    model: nn.Module
    task: Task
    context: DeviceContext
    tiling: dict[str, Any]
    """The options of a `Tiler`."""
    max_pixels: float
    axes: str | None
    bands: Sequence[int] | None
    tiler: Tiler = field(init=False)

    def __post_init__(self) -> None:
        # As a method of the model, a function gets its mode, its device and its layers' names.
        run_model = MethodType(self._call_model, self.model)
        self.tiler = Tiler(run_model, device=self.context.device, **self.tiling)
        self.strategy = find_ratio_strategy(self.model) if self.task.is_streamable else None
        self.is_masked = False
        """Whether the current file's missing samples reach `_call_model` as NaN."""
        self.is_periodic = find_periodic_axes(self.model, self.task.dims)
        self.value_range = self.task.preprocessing.get("value_range")

    def _call_model(self, model: nn.Module, x: Tensor) -> Tensor:
        if not self.is_masked:
            return self.task.select_output(model(x), x)
        run = MaskedRun(False, self.strategy, uses_boxes=False)
        return self.task.select_output(call_masked(run, model, x, ~x[:, :1].isnan(), (), {}), x)

    def _open_stack(self, path: Path, resources: ExitStack) -> ImageStack:
        raster = resources.enter_context(open_raster({"path": path}, self.max_pixels))
        return ImageStack(
            raster, self.task.channels, self.task.dims, axes=self.axes, bands=self.bands
        )

    @torch.no_grad()
    def classify_file(self, path: Path) -> dict[str, Any]:
        """Return the table row of each image in `path`, by the suffix of its name."""
        with ExitStack() as resources:
            stack, rows = self._open_stack(path, resources), {}
            for index in range(len(stack)):
                image = stack.decode_image(index, self.max_pixels)
                x = image.to_tensor(self.task.channels, self.value_range)
                rows[f"[{index}]" * (len(stack) > 1)] = self.task.infer(self._run_model, x)
        return rows

    @torch.no_grad()
    def predict_file(self, path: Path, target: Path, stamp: str, group: ProcessGroup) -> None:
        """Compute the result for `path` with all of `group`, whose owner writes it."""
        with ExitStack() as resources:
            blocks = resources.enter_context(closing(BlockFile()))
            with group.share_errors():
                stack = self._open_stack(path, resources)
                if "geo_path" in stack.raster.metadata:
                    geotiff.check_paths(path, target)
                self.is_masked = self.strategy is not None and stack.raster.nodata is not None
                indices, image_group = range(len(stack)), group
                if len(stack) >= group.size:
                    indices, image_group = indices[group.rank :: group.size], ProcessGroup()
                for index in indices:
                    self._predict_image(
                        BoundedImage(stack, index, self.is_periodic), blocks, image_group
                    )
                blocks.send_to_owner(group)
            if group.is_owner:
                options: Any = {
                    "is_periodic": self.is_periodic,
                    "mask_values": self.task.mask_values,
                }
                write_result(target, assemble_result(stack, blocks, stamp=stamp, **options))

    def _predict_image(self, image: BoundedImage, blocks: BlockFile, group: ProcessGroup) -> None:
        stack, task = image.stack, self.task
        infer = partial(self._infer_bands, stack)
        read_input = partial(self._read_input, image)

        def store_block(offsets: Sequence[int], block: Tensor) -> None:
            self._store_block(stack, blocks, image.index, offsets, block)

        def warm_up_task() -> None:
            size = [min(length, _WARM_UP_SIDES[task.dims]) for length in stack.size]
            with suppress(ValueError, RuntimeError):  # the whole image then reports its own error
                infer(self._run_model, read_input(get_full_window(size)))

        must_stream = math.prod(stack.size) > self.max_pixels
        may_stream = not (task.resizes_input or self.tiler.runs_full_image(stack.size))
        if task.is_streamable and (must_stream or may_stream):
            chunks = stack.raster.chunks and [
                stack.raster.chunks[d] for d in stack.layout.spatial_dims
            ]
            with self.context.use_precision():
                is_streamed = stream_image(
                    self.tiler,
                    infer,
                    WindowedInput(read_input, stack.size, chunks),
                    group,
                    store_block=store_block,
                    warm_up=warm_up_task,
                    is_required=must_stream,
                    allows_grid=not task.resizes_input,
                )
            if is_streamed:
                return
        check_pixel_count(math.prod(stack.size), self.max_pixels)
        if group.is_owner:
            output = infer(self._run_model, read_input(get_full_window(stack.size)))
            store_block([0] * task.dims, output)

    def _read_input(self, image: BoundedImage, window: Window) -> Tensor:
        stack, channels = image.stack, self.task.channels
        decoded = stack.split_bands(stack.read_samples(image.index, window))
        if self.task.target is None:
            channels = len(stack.color_bands) if self.task.is_streamable else channels
        filled = image.fill_hidden(decoded, window) if self.task.target is None else decoded
        x = filled.to_tensor(channels, self.value_range)
        if not self.is_masked:
            return x
        # NaN follows the task's pads and resizing to the model.
        is_missing: Any = decoded.find_missing()
        return to_float(x).masked_fill(torch.from_numpy(is_missing.all(-1)), torch.nan)

    def _infer_bands(self, stack: ImageStack, model: Model, x: Tensor) -> Tensor:
        """Apply an image-to-image model to all bands: those beyond its channels as gray images."""
        channels, band_count = self.task.channels, len(stack.color_bands)
        if len(x) == channels:
            y: Any = self.task.infer(model, x)
            is_gray = band_count == 1 < channels and y.is_floating_point() and len(y) == 3
            return compute_luma(y) if is_gray else y
        if channels not in (1, 3):
            raise ValueError(
                f"it has {band_count} bands, but task.channels is {channels}. "
                "Select some with --bands"
            )
        rgb_count = 3 if stack.is_rgb and channels == 3 else 0
        parts = [x[:3]] * bool(rgb_count) + [x[i : i + 1] for i in range(rgb_count, len(x))]
        outputs = []
        for part in parts:
            y = self.task.infer(model, part.expand(channels, *part.shape[1:]))
            if len(y) != channels and len(parts) > 1:
                raise ValueError(
                    f"it has {band_count} bands, but the model turns {channels} into {len(y)}. "
                    "Select some with --bands"
                )
            outputs.append(compute_luma(y) if len(part) == 1 and len(y) == 3 else y)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _store_block(
        self,
        stack: ImageStack,
        blocks: BlockFile,
        index: int,
        offsets: Sequence[int],
        block: Tensor,
    ) -> None:
        if not block.is_floating_point():
            return blocks.add_block(index, (*offsets, 0), block[..., None].cpu().numpy(), True)
        dtype = stack.raster.dtype
        low, high = get_value_range(dtype, self.value_range)
        # In bands, so that a large result is never held twice as floats.
        row_count = max(_MAX_QUANTIZED_SAMPLES // block[:, 0].numel(), 1)
        for position, rows in enumerate(block.split(row_count, 1)):
            values = check_finite(rows.movedim(0, -1).float() * (high - low) + low).cpu().numpy()
            corner = (offsets[0] + position * row_count, *offsets[1:], 0)
            blocks.add_block(index, corner, quantize_values(values, dtype), False)
        return None

    def _run_model(self, x: Tensor) -> Tensor:
        return check_finite(self._run_tiled_or_untiled(x)).cpu()

    def _run_tiled_or_untiled(self, x: Tensor) -> Tensor:
        with self.context.use_precision():
            try:
                # A task enables gradients only to inspect the graph of a small probe.
                is_probe = torch.is_grad_enabled()
                if not (
                    is_probe
                    or self.task.target == "label"
                    or self.tiler.runs_full_image(x.shape[2:])
                ):
                    return self.tiler(x)
            except TracingError:
                if self.tiler.memory_limit or x.shape[2:].numel() > _MAX_UNTILED_PIXELS:
                    raise
            return self.tiler.model(x.to(self.context.device))
