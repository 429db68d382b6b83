from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command
from pcp_core.cli.scores import is_rank_zero, split_overrides
from pcp_core.reporting.score_tables import build_score_table


@define_command
@options.add_model_options(pretrained=True)
def evaluate_model(
    spec: options.ModelSpec,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA]... [KEY=VALUE]...",
            help="Directories, parquet files, hf: names or callables. By default, the run's tests.",
        ),
    ] = None,
    masks: Annotated[Path | None, Option(help="The directory of masks.")] = None,
    targets: Annotated[Path | None, Option(help="The directory of clean images.")] = None,
    recipe: Annotated[str | None, Option(help="Sets the task, metrics and test sets.")] = None,
    padding: options.Padding = None,
    input_shape: options.InputShape = None,
    device: options.Device = None,
    precision: options.Precision = None,
) -> CommandResult | None:
    """Score a model on data."""
    from pcp_core.converter.plan import Plan
    from pcp_core.factory import ConversionPipeline
    from pcp_core.inference.evaluation import evaluate
    from pcp_core.inference.preparation import add_task_arguments
    from pcp_core.recipes.loading import load_recipe

    data, overrides = split_overrides(inputs or [])
    overrides += options.list_hardware_overrides(device, precision)
    plan = None if padding is None else Plan.parse_text(padding)
    resolved_recipe = None if recipe is None else load_recipe(recipe, overrides)
    shape = options.parse_shape(input_shape)
    pipeline = ConversionPipeline(plan=plan, example=shape, on_drift="skip")
    model, _, _ = pipeline.convert_model(add_task_arguments(spec, overrides, resolved_recipe))
    scores = evaluate(
        model,
        data,
        overrides,
        masks=masks,
        targets=targets,
        recipe=resolved_recipe,
        trust_code=spec.trust_code,
    )
    result = CommandResult({"model": spec.name, "scores": scores}, [build_score_table(scores)])
    return result if is_rank_zero() else None
