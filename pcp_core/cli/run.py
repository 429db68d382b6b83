from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcp_core.cli import model_options as options
from pcp_core.cli.output import CommandResult, define_command
from pcp_core.cli.scores import Overrides, is_rank_zero
from pcp_core.reporting.score_tables import build_score_table


@define_command
def run_recipe(
    recipe: Annotated[str, Argument(help="A YAML file, a built-in recipe, or a run to continue.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="A new directory. By default, under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if any.")] = False,
    trust_code: options.TrustCode = False,
    device: options.Device = None,
    precision: options.Precision = None,
) -> CommandResult | None:
    """Train a model from a recipe, and score it."""
    from pcp_core.training.run import run

    overrides = [*(overrides or ()), *options.list_hardware_overrides(device, precision)]
    result = run(recipe, overrides, out=out, resume=resume, trust_code=trust_code)
    title = f"Scores of step {result.best_step}, the best on the validation images"
    paths = f"\nModel:  {result.folder / 'model'}\nFigure: {result.folder / 'predictions.png'}"
    data = {**asdict(result), "folder": str(result.folder)}
    blocks = (build_score_table(result.scores, title), paths)
    return CommandResult(data, blocks) if is_rank_zero() else None
