"""The `Task` specification: the interface between the trainer and a problem type."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import Field
from torch import Tensor

from pcp_core.errors import PcpError
from pcp_core.utils.model_outputs import select_tensor
from pcp_core.utils.schema import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SampleSource(Protocol):
    """The hashable data set of a `Sample`, for properties that one file does not determine."""

    def iterate_images(self) -> Iterator[Tensor]:
        """Decode each image as RGB, with the value range of its file type."""

    def iterate_masks(self) -> Iterator[Tensor]:
        """Decode each mask."""


@dataclass(frozen=True)
class Sample:
    """One decoded image.

    Attributes:
        image: `[channels, *size]`: `uint8`, or `float32` with the range at 0 to 1.
        mask: `[*size]` integers: gray levels or palette indices as stored, or 0 to 255
            for one color on black, white or transparency.
        label: The index of the class.
        source: Has `iterate_images()` and `iterate_masks()` over the sample's data set.
        target: The clean version of `image` in its format, if the data has pairs.
    """

    image: Tensor
    mask: Tensor | None = None
    label: int | None = None
    source: SampleSource | None = None
    target: Tensor | None = None


class Augmentation(Settings):
    """Random changes to training images."""

    flip: bool = False
    """Flip horizontally."""
    rotate: bool = False
    """Rotate by a multiple of 90 degrees."""
    zoom: float = Field(default=1.0, gt=0, le=1)
    """The minimum fraction of the area that a random crop keeps."""


@dataclass(frozen=True)
class Variant:
    """An additional evaluation configuration that a comparison reports.

    Attributes:
        name: The display name.
        options: Overrides of the task's options.
        metrics: The subset of the recipe's metrics to compute.
        model: A model that needs no training, to score in place of the trained ones.
    """

    name: str
    options: dict[str, Any]
    metrics: Sequence[str] | None = None
    model: str | None = None


class Task(ABC):
    """A problem type, such as segmentation.

    Attributes:
        name: The name in a recipe.
        Options: The schema of the other keys under a recipe's `task`.
        target: The annotation that the data must supply for each image.
        metrics: Each metric, with the direction that is better; `None` if it is not a scalar.
            The first is the default for choosing the best checkpoint.
        unjudged: The metrics on which a comparison gives no verdict.
        is_streamable: Whether `infer` takes `float32` images and, after one call, does not branch
            on their values. `pcp predict` can then trace it, and stream a file of any size.
    """

    name: ClassVar[str]
    Options: ClassVar[type[Settings]] = Settings
    target: ClassVar[Literal["mask", "label"] | None] = None
    metrics: ClassVar[dict[str, Literal["higher", "lower"] | None]]
    unjudged: ClassVar[tuple[str, ...]] = ()
    is_streamable: ClassVar[bool] = False

    def __init__(self, options: Any, classes: list[str], preprocessing: dict[str, Any]) -> None:
        """Copy the model's `preprocessing` (timm's keys). The copy is saved with the model."""
        self.options, self.classes, self.preprocessing = options, classes, dict(preprocessing)

    @classmethod
    def judged_metrics(cls) -> dict[str, str | None]:
        return {k: None if k in cls.unjudged else better for k, better in cls.metrics.items()}

    @classmethod
    def needs_pairs(cls, options: Any) -> bool:
        """Return whether, with these `options`, the data must supply each `Sample.target`."""
        return False

    @property
    def channels(self) -> int:
        """The channel count that images are converted to. Gray and RGB convert to each other."""
        return 3

    @property
    def dims(self) -> int:
        """The number of spatial axes. With 2, each slice of a volume is a sample."""
        return 2

    @property
    def resizes_input(self) -> bool:
        """Whether `infer` resizes its image, so that it cannot be applied to tiles."""
        return True

    @property
    def mask_values(self) -> Sequence[int]:
        """The values that a mask from `infer` can hold. Another one marks pixels without data."""
        return range(255)

    @property
    def evaluation_batch(self) -> int:
        """The evaluation batch size. Images in one batch must have the same size."""
        return 1

    def model_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments of a registry or timm model, such as `num_classes`."""
        return {}

    @abstractmethod
    def prepare(self, sample: Sample) -> tuple[Tensor, ...]:
        """Apply the preprocessing that is the same in every epoch. The result is cached.

        Raise `ValueError` for an invalid `sample`; it is reported before training starts.
        """

    @abstractmethod
    def training_pair(
        self, prepared: tuple[Tensor, ...], augment: Augmentation, random: Random
    ) -> tuple[Tensor, Tensor]:
        """Return an input and its target, of one size for all samples. Draw only from `random`."""

    @abstractmethod
    def evaluation_pair(self, prepared: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return an input and its target, deterministically."""

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss of a batch."""

    def select_output(self, output: Any, x: Tensor) -> Tensor:
        """Return the tensor that the task uses, from a tuple or dict that a model gave for `x`."""
        if self.target == "label":
            dim_count, channel_count = 2, len(self.classes)
        else:
            dim_count, channel_count = x.dim(), getattr(self.options, "classes", x.shape[1])
        key = getattr(self.options, "output_key", None)
        return select_tensor(output, dim_count, channel_count, key)

    def run_model(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the output for batch `x` as `loss` takes it. The first call is in eval mode."""
        return model(x)

    def predict(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the output for batch `x` during evaluation."""
        return self.run_model(model, x)

    def infer(self, model: Callable[[Tensor], Tensor], image: Tensor) -> Tensor | dict[str, Any]:
        """Return what `pcp predict` writes for `image`, which has the format of `Sample.image`.

        Return a floating-point image in the input's range, which gets the input's depth and
        alpha; a `uint8` mask of `[*size]`; or a row of values for a table.
        """
        raise PcpError(f"The task '{self.name}' does not predict on unlabelled images.")

    @abstractmethod
    def measure(self, output: Tensor, target: Tensor, metrics: Sequence[str]) -> dict[str, Any]:
        """Return one image's row for `summarize`."""

    def summarize(self, rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
        """Return a data set's scores as JSON values. By default, the mean over `rows`."""
        return {name: statistics.fmean(row[name] for row in rows) for name in metrics}

    @abstractmethod
    def pictures(self, x: Tensor, target: Tensor, output: Tensor | None) -> dict[str, Tensor]:
        """Return images in [0, 1] that visualize one sample, keyed by title."""

    def chart(self, scores: dict[str, Any], figure: "Figure") -> None:  # noqa: B027
        """Plot the non-scalar `scores` on `figure`."""

    def error_map(self, output: Tensor, target: Tensor) -> Tensor:
        """Return one image's per-pixel error. If implemented, a comparison shows its mean."""
        raise NotImplementedError

    def variants(self) -> list[Variant]:
        """Return the configurations that a comparison scores in addition to the recipe's."""
        return []

    def timed_shapes(self) -> list[list[int]]:
        """Return the input shapes that a comparison benchmarks. By default, one test image's."""
        return []
