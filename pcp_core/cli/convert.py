from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command
from pcp_core.reporting.tables import Table

if TYPE_CHECKING:
    from pcp_core.converter.report import Coverage

Patterns = list[str] | None


@define_command
@options.add_model_options()
def convert_model(
    spec: options.ModelSpec,
    padding: Annotated[str, Option(help=options.PADDING_HELP)],
    out: Annotated[Path | None, Option(help="A directory. By default, MODEL-PADDING.")] = None,
    include: Annotated[Patterns, Option(help="Convert only the matching layers.")] = None,
    exclude: Annotated[Patterns, Option(help="Skip the matching layers.")] = None,
    adapt: Annotated[
        Path | None, Option(metavar="IMAGES", help="Train the weights to match the original model.")
    ] = None,
    fit: Annotated[
        Path | None, Option(metavar="IMAGES", help="Train a learnable strategy, such as fitted.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Training steps for --adapt and --fit.")] = 1000,
    images: options.DriftImages = None,
    force: options.Force = False,
    input_shape: options.InputShape = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
) -> CommandResult:
    """Change a model's padding and save the result, unless its outputs drift too far."""
    from pcp_core.converter.plan import Plan
    from pcp_core.converter.selection import list_patterns
    from pcp_core.factory import ConversionPipeline
    from pcp_core.models.drift_record import write_drift
    from pcp_core.models.info import model_info
    from pcp_core.models.store import check_destination, save

    plan, shape = Plan.parse_text(padding), options.parse_shape(input_shape)
    plan.include = [*list_patterns(plan.include), *(include or [])] or None
    plan.exclude = [*list_patterns(plan.exclude), *(exclude or [])] or None
    strategy = Path(padding).stem if padding.lower().endswith((".yaml", ".yml")) else padding
    directory = (out or Path(options.format_file_stem(spec.name, f"-{strategy}"))).expanduser()
    check_destination(directory, overwrite)
    repair = "Adapt with more --steps or images" if adapt else "Repair it with --adapt IMAGES"
    model, coverage, drift = ConversionPipeline(
        plan=plan,
        example=shape,
        device=device or "auto",
        test_roll=True,
        fit_images=fit,
        adapt_images=adapt,
        steps=steps,
        drift_images=images,
        on_drift="warn" if force else "raise",
        remedy=options.DRIFT_REMEDY.format(repair),
    ).convert_model(spec)
    assert coverage is not None
    info, size = model_info(model), {"input_size": list(shape[1:])} if shape else {}
    save(model, directory, overwrite=overwrite, preprocessing=size | (info.preprocessing or {}))
    if drift:
        write_drift(directory, drift.to_dict())
    trust_argument = ", trust_code=True" if info.source and info.source.kind == "code" else ""
    call = f"pcp.load({str(directory)!r}{trust_argument})"
    blocks: list[Any] = [
        f"Converted {len(coverage.converted)} of {len(coverage.places)} places that pad.\n",
        _build_coverage_table(coverage),
        coverage.roll_test and f"\n{coverage.roll_test.message}",
        drift and f"\nAgainst the original: {drift}.",
        f"\nSaved to {directory}. Load it with:\n\n    import pcp_core as pcp\n    model = {call}",
    ]
    data = {"model": spec.name, "out": str(directory), "load": call, **coverage.to_dict()}
    return CommandResult({**data, "drift": drift and drift.to_dict()}, list(filter(None, blocks)))


def _build_coverage_table(coverage: "Coverage") -> Table:
    groups = defaultdict(list)
    for place in (*coverage.converted, *coverage.left):
        outcome = place.strategy or f"left: {place.reason}"
        groups[place.operation, outcome].append(place.layer or "(model)")
    rows = []
    for (operation, outcome), layers in groups.items():
        is_truncated = len(layers) > 4 and not outcome.startswith("left: ")
        names = [*layers[:2], "...", layers[-1]] if is_truncated else layers
        rows.append((str(len(layers)), operation, outcome, ", ".join(names)))
    return Table("", ("count", "operation", "padding", "layers"), rows)
