import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command
from pcp_core.cli.scores import is_rank_zero, split_overrides
from pcp_core.errors import PcpError
from pcp_core.reporting.tables import Table

_MAX_PRINTED_ROWS = 20


@define_command
@options.add_model_options(pretrained=True)
def predict_images(
    spec: options.ModelSpec,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT... [KEY=VALUE]...", help="Image files and directories.")
    ],
    out: Annotated[Path, Option(help="The directory for the results.")],
    tile: Annotated[
        int | None, Option(help="The height of a band, or with --overlap the side of a tile.")
    ] = None,
    overlap: Annotated[
        int | None, Option(help="Use a plain grid and accept seams; 0 for disjoint tiles.")
    ] = None,
    approximate: Annotated[bool, Option("--approximate", help="Allow inexact tiling.")] = False,
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Working memory, such as 500MB.")
    ] = None,
    max_megapixels: Annotated[float, Option(help="The limit for formats decoded whole.")] = 50,
    axes: Annotated[
        str | None, Option(help="The dimensions of an array or stack, such as CYX or ZYX.")
    ] = None,
    bands: Annotated[
        str | None, Option(metavar="N,N,...", help="The bands for the model, counted from 1.")
    ] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    precision: options.Precision = None,
) -> CommandResult | None:
    """Upscale, segment or classify images."""
    from pcp_core.inference.prediction import PREDICTIONS_FILE, predict
    from pcp_core.inference.preparation import add_task_arguments

    if bands is not None and not re.fullmatch(r" *\d+ *(, *\d+ *)*", bands):
        raise PcpError(f"--bands='{bands}'; expected numbers such as 4,3,2.")
    paths, overrides = split_overrides(inputs)
    overrides += options.list_hardware_overrides(device, precision)
    result = predict(
        add_task_arguments(spec, overrides, None).load_model(),
        paths,
        out,
        overrides,
        tile=tile,
        overlap=overlap,
        approximate=approximate,
        memory_limit=memory_limit,
        max_megapixels=max_megapixels,
        axes=axes,
        bands=None if bands is None else list(map(int, bands.split(","))),
        overwrite=overwrite,
    )
    if not is_rank_zero():
        return None
    written, skipped = ({k: str(v) for k, v in d.items()} for d in (result.written, result.skipped))
    summary = f"Wrote {len(written)} of {len(written | skipped | result.failed)} to {out}."
    blocks: list[str | Table] = [summary + f" {len(skipped)} were already done." * bool(skipped)]
    if result.rows:
        rows = [[name, *map(str, row.values())] for name, row in result.rows.items()]
        table = Table("", ["file", *next(iter(result.rows.values()))], rows[:_MAX_PRINTED_ROWS])
        blocks = [table, f"\nWrote {len(rows)} rows to {out / PREDICTIONS_FILE}."]
    data = {"written": written, "rows": result.rows, "failed": result.failed, "skipped": skipped}
    errors = [f"{name}: {cause}" for name, cause in result.failed.items()]
    return CommandResult(data, blocks, errors)
