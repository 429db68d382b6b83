"""The options of every command that takes a model."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pcp_core.cli.output import Command, CommandResult, merge_signatures, print_warning
from pcp_core.errors import PcpError

if TYPE_CHECKING:
    from pcp_core.models.spec import ModelSpec as ModelSpec
else:
    ModelSpec = Any  # its module imports torch

PADDING_HELP = "A strategy (apcp, apcp:channels=sum, zero/circular) or a YAML plan."
DRIFT_REMEDY = "Nothing was written. {}, or pass --force if you will train the model anyway"
_MODEL_HELP = "A name, directory, checkpoint, Hub id, library:architecture or file.py:callable."

Padding = Annotated[str | None, Option(help=PADDING_HELP)]
InputShape = Annotated[
    str | None, Option(metavar="N,C,H,W", help="The example input's shape. By default, inferred.")
]
TrustCode = Annotated[bool, Option("--trust-code", help="Run a saved model's or recipe's code.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output.")]
Force = Annotated[bool, Option("--force", help="Write the model even if it fails the drift check.")]
DriftImages = Annotated[
    Path | None, Option(help="For the drift check. By default, bundled photos.")
]
Device = Annotated[
    str | None, Option(help="Such as cpu, cuda:1 or mps. By default, the best present.")
]
Precision = Annotated[
    Literal["32-true", "bf16-mixed", "16-mixed"] | None, Option(help="By default, float32.")
]


def list_hardware_overrides(device: str | None, precision: str | None) -> list[str]:
    values = {"accelerator": device, "precision": precision}
    return [f"hardware.{key}={value}" for key, value in values.items() if value]


def _parse_model_spec(
    name: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)],
    pretrained: Annotated[bool, Option(help="Use the architecture's default weights.")] = True,
    weights: Annotated[Path | None, Option(help="A checkpoint, as FILE or FILE#NAME.")] = None,
    arguments: Annotated[
        list[str] | None, Option("--arg", metavar="KEY=VALUE", help="An argument of the model.")
    ] = None,
    trust_code: TrustCode = False,
) -> ModelSpec:
    from pcp_core.models import code_models, foreign, spec

    is_callable = code_models.is_code_name(name) and not foreign.split_library_prefix(name)[0]
    if is_callable and weights is None and pretrained:
        print_warning(f"Without --weights, the model keeps the weights that {name} initializes.")
    values = dict(map(_parse_argument, arguments or []))
    return spec.ModelSpec(
        name=name, arguments=values, pretrained=pretrained, weights=weights, trust_code=trust_code
    )


def add_model_options(**constants: Any) -> Callable[[Command], Command]:
    """Replace a command's `spec` parameter with the model options, except those in `constants`."""

    def wrap_command(function: Command) -> Command:
        def run_command(**options: Any) -> CommandResult | None:
            names = inspect.signature(_parse_model_spec).parameters.keys() - constants.keys()
            spec = _parse_model_spec(**{name: options.pop(name) for name in names}, **constants)
            return function(spec, **options)

        merge_signatures(run_command, [_parse_model_spec, function], ["spec", *constants])
        run_command.__doc__ = function.__doc__
        return run_command

    return wrap_command


def format_file_stem(model_name: str, suffix: str = "") -> str:
    path = Path(model_name.rpartition(":")[2]).resolve()
    return re.sub(r"[^\w.-]+", "-", (path.stem if path.is_file() else path.name) + suffix)


def _parse_argument(argument: str) -> tuple[str, Any]:
    key, separator, text = argument.partition("=")
    if not separator:
        raise PcpError(f"--arg='{argument}' is invalid; expected KEY=VALUE.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return key, text


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = text.replace("x", ",").split(",")
    if len(parts) < 3 or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise PcpError(f"--input-shape='{text}': expected positive integers such as 1,3,224,224.")
    return tuple(map(int, parts))
