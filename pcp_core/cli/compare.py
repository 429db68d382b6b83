import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcp_core.cli.model_options import TrustCode
from pcp_core.cli.output import CommandResult, define_command
from pcp_core.cli.scores import Overrides
from pcp_core.errors import PcpError
from pcp_core.reporting.tables import Table


@define_command
def compare_strategies(
    recipe: Annotated[
        str, Argument(help="A YAML file, a built-in recipe, or a comparison to continue.")
    ],
    overrides: Overrides = None,
    arm: Annotated[
        list[str] | None,
        Option(metavar="'NAME [KEY=VALUE]...'", help="An arm. Repeat it, the baseline first."),
    ] = None,
    padding: Annotated[
        str | None, Option(help="One arm per strategy. By default, zero,pcp,spcp,apcp.")
    ] = None,
    seeds: Annotated[int | None, Option(help="Runs per arm. By default, 5.")] = None,
    out: Annotated[
        Path | None, Option(help="The directory. By default, comparisons/RECIPE.")
    ] = None,
    jobs: Annotated[
        int | None, Option(help="Concurrent runs. By default, one per GPU or core.")
    ] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Train only shard I (0-based).")] = "0/1",
    level: Annotated[float, Option(help="The simultaneous confidence level.")] = 0.95,
    trust_code: TrustCode = False,
) -> CommandResult:
    """Train arms with paired seeds, and report which differences are significant."""
    from pcp_core.comparison.arms import parse_arms
    from pcp_core.comparison.compare import compare
    from pcp_core.comparison.report import REPORT_FILE
    from pcp_core.comparison.tables import (
        build_arm_tables,
        build_verdict_tables,
        label_verdicts,
        list_table_notes,
    )

    if not (match := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise PcpError(f"--shard='{shard}' is invalid; expected I/N, such as 0/4.")
    result = compare(
        recipe,
        overrides or (),
        arms=parse_arms(arm) if arm else None,
        paddings=padding,
        seeds=seeds,
        out=out,
        jobs=jobs,
        shard=(int(match[1]), int(match[2])),
        level=level,
        trust_code=trust_code,
    )
    blocks: list[str | Table] = [*build_arm_tables(result), ""]
    for table in build_verdict_tables(label_verdicts(result))[:1]:
        title = f"{table.title}, against {result.get_label(result.baseline)}"
        blocks += [table._replace(title=title), "", *list_table_notes(result)]
    if result.pending:
        blocks.append(f"\n{len(result.pending)} runs are not finished.")
    blocks.append(f"\nAll metrics, costs and figures: {Path(result.folder or '', REPORT_FILE)}")
    errors = [f"{trial} failed: {reason}" for trial, reason in result.failed.items()]
    return CommandResult(result.to_dict(), blocks, errors)
