"""Prints the results and errors of all commands."""

import inspect
import json
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any, NamedTuple

import typer

from pcp_core.errors import PaddingWarning, PcpError, format_error
from pcp_core.reporting.tables import Table, escape_undecodable

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]


class CommandResult(NamedTuple):
    data: Any
    """The output with `--json`."""
    blocks: Sequence[str | Table]
    """The output without `--json`."""
    errors: Sequence[str] = ()
    """Printed to standard error. Any of them sets the exit status to 1."""


Command = Callable[..., CommandResult | None]


def merge_signatures(
    wrapper: Callable[..., Any], functions: Sequence[Callable[..., Any]], omitted: Collection[str]
) -> None:
    """Show typer the parameters of all `functions`, except `omitted`, as those of `wrapper`."""
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in omitted
    ]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]


def define_command(function: Command) -> Callable[..., None]:
    """Add `--json` and `--debug`, print the result, and turn an error into one line."""

    def run_command(as_json: AsJson = False, debug: Debug = False, **options: Any) -> None:
        try:
            # Standard output is reserved for the result.
            with redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.simplefilter("always", PaddingWarning)
                if not debug:
                    warnings.simplefilter("ignore", FutureWarning)
                    warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
                result = function(**options)
        except (Exception, KeyboardInterrupt) as error:
            if debug:
                raise
            is_interrupt = isinstance(error, KeyboardInterrupt)
            message = "Interrupted." if is_interrupt else f"Error: {_describe_error(error)}"
            print(message, *getattr(error, "__notes__", []), file=sys.stderr)
            raise typer.Exit(130 if is_interrupt else 1) from error
        if result is not None:
            for block in [format_json(result.data)] if as_json else result.blocks:
                _print_table(block) if isinstance(block, Table) else print(
                    escape_undecodable(block)
                )
            sys.stderr.writelines(
                f"Error: {escape_undecodable(message)}\n" for message in result.errors
            )
            raise typer.Exit(1 if result.errors else 0)

    merge_signatures(run_command, [function, run_command], ["options"])
    run_command.__doc__ = function.__doc__
    return run_command


def _describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    is_expected = isinstance(error, PcpError | OSError)
    return str(error) if is_expected else f"{format_error(error)} (--debug shows the traceback)"


def build_listing(
    header: Sequence[str], rows: Sequence[Sequence[str]], failures: Sequence[str]
) -> CommandResult:
    """Return `rows` as a table and as JSON objects, and warn about the plugins' `failures`."""
    for failure in failures:
        print_warning(failure)
    data = [dict(zip(header, row, strict=True)) for row in rows]
    return CommandResult(data, [Table("", header, rows)])


def print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def format_json(data: Any) -> str:
    """Serialize `data` with `null` for NaN and infinity, which JSON lacks."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)


def _print_table(content: Table) -> None:
    from rich import console, table

    if content.title:
        print(f"{content.title}:\n")
    columns = [table.Column(title, overflow="fold") for title in content.header]
    rendered = table.Table(*columns, box=None, pad_edge=False)
    for row in content.rows:
        rendered.add_row(*map(escape_undecodable, row))
    width = None if sys.stdout.isatty() else 1000
    console.Console(markup=False, highlight=False, emoji=False, width=width).print(rendered)
