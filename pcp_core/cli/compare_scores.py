from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcp_core.cli.output import CommandResult, define_command
from pcp_core.reporting.tables import Table

Names = list[str] | None


@define_command
def compare_score_file(
    file: Annotated[Path, Argument(help="A CSV file with arm, seed and one column per metric.")],
    baseline: Annotated[str | None, Option(help="An arm. By default, the first.")] = None,
    primary: Annotated[str | None, Option(help="A metric. By default, the first.")] = None,
    higher: Annotated[Names, Option(help="A metric for which higher is better.")] = None,
    lower: Annotated[Names, Option(help="A metric for which lower is better.")] = None,
    ignore: Annotated[Names, Option(help="A column that is no metric.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark, if it is ambiguous.")] = None,
    level: Annotated[float, Option(help="The simultaneous confidence level.")] = 0.95,
    out: Annotated[Path | None, Option(help="A directory for the tables as files.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
) -> CommandResult:
    """Report which differences are significant, for paired scores from any trainer."""
    from pcp_core.comparison.compare_scores import build_score_tables, compare_scores
    from pcp_core.comparison.tables import list_table_notes

    result = compare_scores(
        file,
        baseline=baseline,
        primary=primary,
        higher=higher or (),
        lower=lower or (),
        ignore=ignore or (),
        decimal=decimal,
        level=level,
        out=out,
        overwrite=overwrite,
    )
    blocks: list[str | Table] = []
    for table in build_score_tables(result):
        blocks += [table._replace(title=f"{table.title}, against {result.baseline}"), ""]
    return CommandResult(result.to_dict(), [*blocks, *list_table_notes(result), *result.notes])
