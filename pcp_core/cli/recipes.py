from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

from pcp_core.cli.output import (
    AsJson,
    CommandResult,
    build_listing,
    define_command,
    format_json,
)

app = Typer(help="List, show and copy the built-in recipes.")
RecipeName = Annotated[str, Argument(help="A built-in recipe.")]


@app.callback(invoke_without_command=True)
def _run_default_command(context: Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_recipes(as_json=as_json)


@app.command("list")
@define_command
def list_recipes() -> CommandResult:
    """List the built-in recipes."""
    from pcp_core.recipes.loading import get_recipe_registry
    from pcp_core.utils.serialization import read_yaml

    registry, header = get_recipe_registry(), ("name", "package", "description")
    rows = [
        (name, package, read_yaml(path).get("description", ""))
        for name, registrations in registry.registrations.items()
        for path, package in registrations
    ]
    return build_listing(header, rows, registry.failures)


@app.command("show")
@define_command
def show_recipe(name: RecipeName) -> CommandResult:
    """Print a recipe."""
    from pcp_core.recipes.loading import get_recipe_registry
    from pcp_core.utils.serialization import read_yaml

    path = get_recipe_registry().get_item(name)
    return CommandResult(read_yaml(path), [path.read_text(encoding="utf-8").removesuffix("\n")])


@app.command("copy")
@define_command
def copy_recipe(
    name: RecipeName, to: Annotated[Path, Argument(help="A new file, or a directory.")] = Path()
) -> CommandResult:
    """Copy a recipe, to edit it."""
    from pcp_core.recipes.loading import get_recipe_registry

    source, to = get_recipe_registry().get_item(name), to.expanduser()
    target = to / source.name if to.is_dir() else to
    with target.open("xb") as stream:
        stream.write(source.read_bytes())
    return CommandResult({"out": str(target)}, [f"Wrote {target}."])


@app.command("schema")
@define_command
def print_schema() -> CommandResult:
    """Print the JSON Schema of recipes, with the options of the installed tasks."""
    from pcp_core.recipes.schema import build_json_schema

    schema = build_json_schema()
    return CommandResult(schema, [format_json(schema)])
