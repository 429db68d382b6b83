import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command
from pcp_core.reporting.tables import Table


@define_command
@options.add_model_options()
def export_model(
    spec: options.ModelSpec,
    out: Annotated[Path, Option(help="A .onnx file, or .pt2 for a torch.export program.")],
    padding: options.Padding = None,
    images: options.DriftImages = None,
    force: options.Force = False,
    input_shape: options.InputShape = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
) -> CommandResult:
    """Write a model as a file that runs without pcp, checked against the original."""
    from pcp_core.converter.plan import Plan
    from pcp_core.exporting.export import check_destination, export
    from pcp_core.factory import ConversionPipeline

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shape = options.parse_shape(input_shape)
    pipeline = ConversionPipeline(
        plan=None if padding is None else Plan.parse_text(padding),
        example=shape,
        device=device or "auto",
        drift_images=images,
        on_drift="warn" if force else "raise",
        remedy=options.DRIFT_REMEDY.format("Repair it with `pcp convert --adapt IMAGES` first"),
    )
    check_destination(out.expanduser(), overwrite)
    model = pipeline.convert_model(spec)[0]
    # A .pt2 file loads only where the device of its trace exists.
    result = export(model if device else model.cpu(), out, shape, overwrite=overwrite)
    sizes = "dynamic batch and size" if result.dynamic_size else "the model's fixed input size"
    rows = [(str(list(shape)), f"{error:.1e}") for shape, error in result.errors.items()]
    title = f"Wrote {result.path}, with {sizes}. It matches the eager model"
    blocks: list[str | Table] = [Table(title, ("input shape", "relative error"), rows)]
    if result.tiling:
        overlap, alignment = (
            "×".join(str(axis[key]) for axis in result.tiling) for key in ("overlap", "alignment")
        )
        blocks.append(
            f"\nFor tiles without seams, start them at multiples of {alignment} pixels, and drop "
            f"{overlap} from each side that is not an image border."
        )
    checks = [{"shape": shape, "error": error} for shape, error in result.errors.items()]
    data = {"dynamic_size": result.dynamic_size, "checks": checks, "tiling": result.tiling}
    return CommandResult({"out": str(result.path), **data}, blocks)
