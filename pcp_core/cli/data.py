from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from pcp_core.cli.output import AsJson, CommandResult, build_listing, define_command
from pcp_core.errors import PcpError

app = Typer(help="List, describe and prepare the data sets of the built-in recipes.")


@app.callback(invoke_without_command=True)
def _run_default_command(context: Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_data(as_json=as_json)


@app.command("list")
@define_command
def list_data() -> CommandResult:
    """List the data sets that have a card."""
    from pcp_core.data.cards import get_data_registry

    registry, header = get_data_registry(), ("name", "package", "access", "summary")
    rows = [
        (name, package, "download" if card.url else "--source", card.summary)
        for name, registrations in registry.registrations.items()
        for card, package in registrations
    ]
    return build_listing(header, rows, registry.failures)


@app.command("show")
@define_command
def show_data(name: Annotated[str, Argument(help="A data set.")]) -> CommandResult:
    """Print a data set's origin, licence, layout and preparation."""
    from pcp_core.data.cards import format_prepare_command, get_data_registry

    card = get_data_registry().get_item(name)
    content = card.model_dump() | {"command": format_prepare_command([name], Path())}
    keys = ("origin", "homepage", "licence", "url", "layout", "preparation", "command")
    lines = [f"{key + ':':<13}{content[key]}" for key in keys if content[key]]
    return CommandResult(content, [f"{name}: {card.summary}\n", *lines])


@app.command("prepare")
@define_command
def prepare_data(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Data sets or recipes.")],
    source: Annotated[
        Path | None, Option(help="The publisher's files or archive, in place of a download.")
    ] = None,
    root: Annotated[
        Path | None, Option(help="As data.root. By default, the working directory or the recipe's.")
    ] = None,
    mirror: Annotated[
        str | None, Option(metavar="URL", help="A server with the publisher's paths.")
    ] = None,
    allow_incomplete: Annotated[
        bool, Option("--allow-incomplete", help="Accept a source that lacks some images.")
    ] = False,
) -> CommandResult:
    """Download data sets, and prepare them as the recipes expect."""
    from pcp_core.data.preparation import DataPreparer
    from pcp_core.recipes.data_cards import resolve_data_cards
    from pcp_core.reporting.progress import Reporter

    preparer = DataPreparer(
        reporter=Reporter(True),
        source=source and source.expanduser(),
        mirror=mirror,
        allow_incomplete=allow_incomplete,
    )
    cards, results, errors = resolve_data_cards(names, root and root.expanduser()), [], []
    for directory, card in cards.items():
        try:
            results.append(preparer.prepare_directory(card, directory))
        except PcpError as error:
            errors.append(str(error))
    lines = [
        f"{'Prepared' if r.is_new else 'Found'} {r.image_count} images in {r.directory}."
        for r in results
    ]
    blocks = lines if cards else ["No data needs to be prepared."]
    return CommandResult(list(map(asdict, results)), blocks, errors)
