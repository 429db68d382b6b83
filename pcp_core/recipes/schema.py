"""The schema of a recipe."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from pcp_core.data.settings import Data
from pcp_core.plugins.registry import PluginRegistry, get_plugin_manager
from pcp_core.task import Augmentation, Task
from pcp_core.utils.schema import Settings

FROZEN = "frozen"


def get_task_registry() -> PluginRegistry[type[Task]]:
    return get_plugin_manager().get_registry("pcp_tasks", lambda cls: (cls.name, cls))


def expand_bare_name(value: Any) -> Any:
    """Expand a string `value` to the section `{"name": value}`."""
    return {"name": value} if isinstance(value, str) else value


class TaskChoice(Settings):
    """The task's name, and its options."""

    model_config = ConfigDict(extra="allow")
    name: str

    @classmethod
    def get_field_hint(cls, key: str, siblings: Mapping[str, Any]) -> Any:
        registrations = get_task_registry().registrations.get(str(siblings.get("name")))
        if registrations and key != "name":
            return registrations[0][0].Options.get_field_hint(key, siblings)
        return super().get_field_hint(key, siblings)


class Model(Settings):
    name: str
    """A name that `pcp models` lists, a saved model's directory, or `file.py:callable`."""
    pretrained: bool = False
    weights: str | None = None
    """A safetensors file or torch.save checkpoint to start from."""
    arguments: dict[str, Any] = Field(default_factory=dict)


def _check_layer_rate(value: Any) -> Any:
    if value != FROZEN and not (type(value) in (int, float) and 0 < value < math.inf):
        raise ValueError(f"expected a learning rate above 0 or '{FROZEN}', got {value!r}")
    return value


LayerRate = Annotated[float | Literal["frozen"], BeforeValidator(_check_layer_rate)]


def _check_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|[a-z]+(:\d+)?", name := name.lower()):
        raise ValueError(f"expected auto, cpu, cuda, cuda:N or mps, got {name!r}")
    return name


class Code(Settings):
    """An object of the user's code, which runs only with `--trust-code`."""

    name: str
    """`module:callable` or `file.py:callable`."""
    arguments: dict[str, Any] = Field(default_factory=dict)


CodeOrName = Annotated[Code, BeforeValidator(expand_bare_name, json_schema_input_type=Code | str)]


class Augment(Augmentation):
    transform: CodeOrName | None = None
    """Takes and returns an input and its target, after the other augmentations."""


class Optimizer(Settings):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = Field(default=1e-3, gt=0)
    layers: dict[str, LayerRate] = Field(default_factory=dict)
    """A learning rate or `frozen`, by layer or parameter pattern. The last match applies."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Applies to filters and matrices, not to biases and norms."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """For Adam and AdamW, the first beta."""
    beta2: float = Field(default=0.999, ge=0, lt=1)
    clip_norm: float | None = Field(default=None, gt=0)
    ema_decay: float | None = Field(default=None, gt=0, le=1)
    """Validate and save a moving average of the weights. With 1, all steps count equally."""


class Schedule(Settings):
    steps: int | None = Field(default=None, ge=1)
    """The number of optimizer steps. Set this or `epochs`."""
    epochs: int | None = Field(default=None, ge=1)
    """The number of passes over the training images."""
    batch_size: int = Field(default=16, ge=1)
    """The images of one optimizer step, over all processes and micro-batches."""
    micro_batches: int = Field(default=1, ge=1)
    """Accumulate the gradients of this many parts of each batch, to save memory."""
    decay: Literal["cosine", "linear", "constant", "step"] = "cosine"
    milestones: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, min_length=1)
    """Where step decay applies: steps or epochs, or fractions below 1. By default 0.5 and 0.75."""
    decay_factor: float = Field(default=0.1, gt=0, le=1)
    """Multiplies the learning rate at each milestone."""
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """The fraction of the steps over which the learning rate rises."""
    validations: int = Field(default=10, ge=1)
    """How many times the model is validated, at even intervals. With `epochs`, once in each."""
    early_stopping: int | None = Field(default=None, ge=1)
    """Stop after this many validations without an improvement."""
    checkpoint_seconds: float = Field(default=60.0, ge=0)
    """The interval between checkpoints. One is also written at each validation."""

    @model_validator(mode="after")
    def _resolve_length(self) -> Self:
        if self.epochs and "validations" not in self.model_fields_set:
            self.validations = self.epochs
        if self.milestones and self.decay != "step":
            raise ValueError(f"milestones need decay=step, but decay={self.decay}")
        if (length := self.steps or self.epochs) and max(self.milestones or [0]) >= length:
            unit = "steps" if self.steps else "epochs"
            raise ValueError(f"milestones={self.milestones} must lie below {unit}={length}")
        if self.batch_size % self.micro_batches:
            raise ValueError(
                f"batch_size={self.batch_size} must be a multiple of "
                f"micro_batches={self.micro_batches}"
            )
        return self


class Hardware(Settings):
    accelerator: Annotated[str, AfterValidator(_check_device_name)] = "auto"
    """A device, such as `cpu`, `cuda`, `cuda:1` or `mps`. By default the best present."""
    devices: int | None = Field(default=None, ge=1)
    """Processes on each machine. By default, as torchrun or SLURM started them, or else one."""
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    workers: int = Field(default=0, ge=0)
    """Extra processes that load batches."""


class Recipe(Settings):
    format: Literal[1] = 1
    description: str = ""
    task: Annotated[
        TaskChoice, BeforeValidator(expand_bare_name, json_schema_input_type=TaskChoice | str)
    ]
    model: Annotated[Model, BeforeValidator(expand_bare_name, json_schema_input_type=Model | str)]
    padding: Any = None
    """A strategy for all layers. By default, the model's padding is unchanged."""
    layers: dict[str, Any] = Field(default_factory=dict)
    """Strategies by layer pattern, applied after `padding`."""
    data: Data
    augment: Augment = Augment()
    loss: CodeOrName | None = None
    """Takes a batch's output and target, and replaces the task's training loss."""
    optimizer: Optimizer = Optimizer()
    schedule: Schedule
    metrics: list[str] | None = Field(default=None, min_length=1)
    """By default, all of the task's. The first selects the best checkpoint."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    compile: bool = False
    """Train through `torch.compile`."""
    loggers: list[CodeOrName] = Field(default_factory=list)
    """`csv`, `tensorboard`, or code that returns a logger of Lightning Fabric."""
    hardware: Hardware = Hardware()


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of `Recipe`, with the options of each installed task."""
    schema, registry = Recipe.model_json_schema(), get_task_registry()
    choices = []
    for name in registry.registrations:
        options = registry.get_item(name).Options.model_json_schema()
        schema["$defs"] |= options.pop("$defs", {})
        properties = {"name": {"const": name}, **options["properties"]}
        required = ["name", *options.get("required", [])]
        choices.append({**options, "properties": properties, "required": required})
    schema["$defs"]["TaskChoice"] = {"anyOf": choices}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def build_task(
    section: dict[str, Any],
    classes: list[str],
    preprocessing: dict[str, Any],
    value_range: list[float] | None = None,
) -> Task:
    cls = get_task_registry().get_item(section["name"])
    values = {key: value for key, value in section.items() if key != "name"}
    options = cls.Options.validate_content(values, Path("task"))
    if value_range:
        preprocessing = {**preprocessing, "value_range": value_range}
    return cls(options, classes, preprocessing)
