from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command, print_warning
from pcp_core.errors import PcpError


@define_command
@options.add_model_options()
def probe_model(
    spec: options.ModelSpec,
    images: Annotated[
        list[Path] | None, Argument(help="Files and directories. By default, bundled photos.")
    ] = None,
    out: Annotated[Path | None, Option(help="The report. By default, MODEL-probe.html.")] = None,
    padding: Annotated[
        str | None, Option(help="Comma-separated strategies. By default, all.")
    ] = None,
    layer: Annotated[list[str] | None, Option(help="Compare only this module's output.")] = None,
    crop: Annotated[int, Option(help="The side of a crop.")] = 128,
    count: Annotated[int, Option(help="The number of images.")] = 12,
    input_shape: options.InputShape = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
) -> CommandResult:
    """Measure a model's border errors and rank the strategies, without training."""
    from pcp_core.analysis.probe import probe
    from pcp_core.plugins.strategy_parser import normalize_strategy_names
    from pcp_core.utils.devices import resolve_device
    from pcp_core.utils.files import check_writable

    report = (out or Path(f"{options.format_file_stem(spec.name)}-probe.html")).expanduser()
    if report.suffix.lower() not in (".html", ".htm"):
        raise PcpError(f"--out='{report}' is invalid; expected the name of an .html file.")
    check_writable(report, overwrite)
    paddings = None if padding is None else normalize_strategy_names(padding)
    shape, target = options.parse_shape(input_shape), resolve_device(device or "auto")
    model = spec.load_model().to(target)
    size = (shape[2], shape[3]) if shape and len(shape) == 4 else None
    result = probe(
        model, images, paddings=paddings, layers=layer, crop=crop, count=count, size=size
    )
    result.save(report, f"Border errors of {spec.name}")
    for strategy, reason in result.failed.items():
        print_warning(f"'{strategy}' could not be measured: {reason}")
    text = "\n".join(["", *result.findings(), f"\nHeat maps and the errors by layer: {report}"])
    data = {"model": spec.name, "out": str(report), **result.to_dict()}
    return CommandResult(data, [result.summary()._replace(title=""), text])
