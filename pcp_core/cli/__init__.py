"""The `pcp` command. Subcommands import torch only when they run, so `--help` is fast."""

import gc
from typing import Annotated

import typer

from pcp_core.cli import data, models, plugins, recipes
from pcp_core.cli.bench import benchmark_model
from pcp_core.cli.compare import compare_strategies
from pcp_core.cli.compare_scores import compare_score_file
from pcp_core.cli.convert import convert_model
from pcp_core.cli.evaluate import evaluate_model
from pcp_core.cli.export import export_model
from pcp_core.cli.predict import predict_images
from pcp_core.cli.probe import probe_model
from pcp_core.cli.run import run_recipe
from pcp_core.cli.validate import validate_recipe
from pcp_core.utils.memory import disable_memory_trimming

app = typer.Typer(
    help="Change how a PyTorch model pads its convolutions.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 120},
    rich_markup_mode=None,  # prints a usage error as one line instead of a panel
)
app.command("convert")(convert_model)
app.command("probe")(probe_model)
app.command("export")(export_model)
app.command("validate")(validate_recipe)
app.command("run")(run_recipe)
app.command("eval")(evaluate_model)
app.command("predict")(predict_images)
app.command("compare")(compare_strategies)
app.command("compare-scores")(compare_score_file)
app.command("bench")(benchmark_model)
app.add_typer(plugins.app, name="plugins")
app.add_typer(models.app, name="models")
app.add_typer(recipes.app, name="recipes")
app.add_typer(data.app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"pcp {version('pcp-padding')}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _declare_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    pass


def main() -> None:
    # At the default threshold, garbage collection takes 10% of the startup time.
    gc.set_threshold(50_000)
    disable_memory_trimming()
    try:
        app()
    finally:
        gc.freeze()  # the collections at exit would walk all of torch's objects
