from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from pcp_core.cli.output import AsJson, CommandResult, define_command
from pcp_core.errors import format_truncated_list
from pcp_core.reporting.score_tables import build_score_tables
from pcp_core.reporting.tables import Table

if TYPE_CHECKING:
    from pcp_core.catalog.listing import ModelListing
    from pcp_core.catalog.transfer import Transfer

app = Typer(help="List, add, name, share and remove models.")
Reference = Annotated[str, Argument(metavar="NAME[@VERSION]")]
_URL_HELP = "One model's directory, s3://BUCKET/PATH or hf://OWNER/NAME."


@app.callback(invoke_without_command=True)
def _run_default_command(context: Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_models(pattern=None, as_json=as_json)


@app.command("list")
@define_command
def list_models(
    pattern: Annotated[
        str | None, Argument(help="Such as 'resnet*', which includes timm, or a URL.")
    ] = None,
    task: Annotated[str | None, Option(help="Only models for this task.")] = None,
    padding: Annotated[str | None, Option(help="Only models that use this strategy.")] = None,
    sort: Annotated[
        str | None, Option(metavar="[SET.]METRIC", help="List the best score first.")
    ] = None,
) -> CommandResult:
    """List your models, the built-in ones and plugins'."""
    from pcp_core.catalog import listing

    models = listing.list_models(pattern, task=task, padding=padding, sort=sort)
    blocks: list[str | Table] = [_build_model_table(models, sort)]
    if not models:
        filters = " with these filters" if task or padding else ""
        blocks = [f"No model matches '{pattern or '*'}'{filters}. Wildcards are * and ?."]
    elif pattern is None:
        blocks.append("\nFor timm's models too, pass a pattern: pcp models list 'resnet*'")
    return CommandResult(list(map(asdict, models)), blocks)


def _build_model_table(models: "list[ModelListing]", sort: str | None) -> Table:
    rows = []
    for model in models:
        key = sort and model.find_score_key(sort)
        score = f"{model.scores[key]:.5g} ({key.rpartition('.')[0]})" if key else ""
        name = " @".join([model.name, *model.aliases])
        rows.append([name, *[score] * bool(sort), model.origin, model.task or "", model.summary])
    return _escape_table(
        Table("", ["name", *filter(None, [sort]), "origin", "task", "summary"], rows)
    )


def _escape_table(table: Table) -> Table:
    """Escape control characters, with which a pulled entry's text could command the terminal."""

    def escape_cells(cells: Iterable[str]) -> list[str]:
        return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in cell) for cell in cells]

    title, *header = escape_cells([table.title, *table.header])
    return Table(title, header, list(map(escape_cells, table.rows)))


@app.command("show")
@define_command
def show_model(name: str) -> CommandResult:
    """Show a model's metadata and scores. --json adds curves and checksums."""
    from pcp_core.catalog.description import describe_model
    from pcp_core.utils.serialization import format_yaml

    details = describe_model(name)
    summary = {key: value for key, value in details.items() if key != "scores"}
    summary |= {"files": list(details["files"])} if "files" in details else {}
    blocks: list[str | Table] = [format_yaml(summary).rstrip("\n")]
    for table in build_score_tables(details.get("scores") or {}):
        blocks += ["", _escape_table(table)]
    return CommandResult(details, blocks)


@app.command("add")
@define_command
def add_model(
    source: Annotated[
        str, Argument(help="A run, a saved model, an entry or another library's model.")
    ],
    name: str,
    version: Annotated[str | None, Option(help="By default, the next number.")] = None,
    description: Annotated[str | None, Option(help="By default, that of the recipe.")] = None,
    include: Annotated[
        list[Path] | None, Option(help="A file or directory that the model's code reads.")
    ] = None,
) -> CommandResult:
    """Copy a model into your registry, with its code, recipe and scores."""
    from pcp_core.catalog.registration import register_model

    entry = register_model(source, name, version, description=description, includes=include or ())
    blocks = [f"Added {entry.versioned_name}."]
    if code_files := [path.partition("/")[2] for path in entry.files if "/" in path]:
        blocks.append(f"It holds a copy of {format_truncated_list(code_files, 30)}.")
    return CommandResult(entry.model_dump(mode="json"), blocks)


@app.command("alias")
@define_command
def set_alias(name: Reference, alias: str) -> CommandResult:
    """Point NAME@ALIAS to a version. NAME may be a URL."""
    from pcp_core.catalog import references

    result = references.set_alias(name, alias)
    suffix = f" It was version {result['previous']}." if result["previous"] else ""
    return CommandResult(
        result, [f"{result['name']}@{alias} is version {result['version']}.{suffix}"]
    )


@app.command("push")
@define_command
def push_model(
    name: Reference,
    url: Annotated[str, Argument(metavar="URL[@VERSION]", help=_URL_HELP)],
    public: Annotated[bool, Option("--public", help="Make a new Hub repository public.")] = False,
) -> CommandResult:
    """Copy a version from your registry to a URL. It never replaces one."""
    from pcp_core.catalog.transfer import push_entry

    transfer = push_entry(name, url, public=public)
    return _report_transfer(transfer, f"Pushed {transfer.name} to", transfer.url)


@app.command("pull")
@define_command
def pull_model(
    url: Annotated[str, Argument(metavar="URL[@VERSION]", help=_URL_HELP)],
    name: Annotated[
        str | None, Argument(metavar="[NAME[@VERSION]]", help="By default, as it was pushed.")
    ] = None,
) -> CommandResult:
    """Copy a version from a URL into your registry. No code runs."""
    from pcp_core.catalog.transfer import pull_entry

    transfer = pull_entry(url, name)
    return _report_transfer(transfer, f"Pulled {transfer.url} as", transfer.name)


def _report_transfer(transfer: "Transfer", action: str, target: str) -> CommandResult:
    blocks = [f"{action} {target}." if transfer.is_new else f"{target} is up to date."]
    if transfer.alias:
        blocks.append(f"{target.rpartition('@')[0]}@{transfer.alias} refers to it.")
    return CommandResult(asdict(transfer), blocks)


@app.command("remove")
@define_command
def remove_model(name: Reference) -> CommandResult:
    """Delete a version from your registry. With NAME@ALIAS or URL@ALIAS, delete only the alias."""
    from pcp_core.catalog.references import remove_reference

    reference = remove_reference(name)
    return CommandResult({"removed": reference}, [f"Removed {reference}."])
