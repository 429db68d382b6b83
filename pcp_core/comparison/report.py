"""Writes a comparison's page and tables."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from pcp_core.benchmark.costs import Cost, build_cost_tables, measure_costs
from pcp_core.comparison import charts
from pcp_core.comparison.result import Comparison
from pcp_core.comparison.statistics import Score
from pcp_core.comparison.sweep import Sweep, Trial
from pcp_core.comparison.tables import (
    build_arm_tables,
    build_mean_tables,
    build_verdict_tables,
    label_verdicts,
    list_table_notes,
    write_arm_csv,
    write_tables,
)
from pcp_core.comparison.trials import Details, score_references
from pcp_core.models.manifest import read_manifest
from pcp_core.models.store import load
from pcp_core.recipes.schema import build_task
from pcp_core.reporting.pages import write_page
from pcp_core.runs.hardware import DeviceContext
from pcp_core.task import Task
from pcp_core.utils.files import write_json
from pcp_core.utils.serialization import format_yaml

REPORT_FILE = "report.html"


def write_report(
    sweep: Sweep, result: Comparison, details: dict[Trial, Details], trust_code: bool
) -> None:
    write_arm_csv(sweep.path / "scores.csv", result, Score._fields, result.scores)
    groups = {name: [trial for trial in details if trial.arm == name] for name in sweep.arms}
    groups = {name: trials for name, trials in groups.items() if trials}
    tasks = {name: _build_task(sweep, trials[0]) for name, trials in groups.items()}
    references, costs = {}, []
    figures = _plot_figures(tasks, result, groups, details) if groups else {}
    # Concurrent training would distort the timings.
    if groups and not result.pending:
        name, task = next(iter(tasks.items()))
        names = [variant.name for variant in task.variants() if variant.model is not None]
        arguments = sweep.arms[name], task, trust_code
        references = _load_or_compute(sweep, "references", names, score_references, *arguments)
        firsts = {trials[0]: tasks[name].timed_shapes() for name, trials in groups.items()}
        shapes = {trial: value or [details[trial].input_shape] for trial, value in firsts.items()}
        costs = _load_or_compute(sweep, "costs", list(groups), _measure_costs, shapes, trust_code)
    verdicts, arm_tables = label_verdicts(result), build_arm_tables(result)
    verdict_tables = build_verdict_tables(verdicts)
    mean_tables = build_mean_tables(verdicts, references)
    labelled_costs = [Cost(**c | {"padding": result.get_label(c["padding"])}) for c in costs]
    cost_tables = [
        table._replace(header=["arm", *table.header[1:]])
        for table in build_cost_tables(labelled_costs)
    ]
    tables = [*verdict_tables[:1], *arm_tables, *mean_tables, *cost_tables, *verdict_tables[1:]]
    write_tables(sweep.path, result, tables, references=references, costs=costs)
    recipe = sweep.recipe.model_dump(mode="json", exclude={"padding": True, "data": {"root"}})
    write_page(
        sweep.path / REPORT_FILE,
        "comparison.html",
        title=f"Padding compared: {sweep.path.resolve().name}",
        result=result,
        sweep=sweep,
        table_notes=list_table_notes(result),
        arm_tables=arm_tables,
        verdict_tables=verdict_tables,
        mean_tables=mean_tables,
        cost_tables=cost_tables,
        figures=figures,
        recipe=format_yaml(recipe),
    )


def _build_task(sweep: Sweep, trial: Trial) -> Task:
    manifest = read_manifest(trial.run_directory.model_path)
    section = sweep.arms[trial.arm].recipe.task.model_dump()
    return build_task(section, manifest.labels or [], manifest.preprocessing or {})


def _plot_figures(
    tasks: dict[str, Task],
    result: Comparison,
    groups: dict[str, list[Trial]],
    details: dict[Trial, Details],
) -> dict[str, Any]:
    """Return the page's figures as data URLs. `groups` holds the trials of each arm."""
    error_maps, histories, samples, task_charts = {}, {}, {}, {}
    for arm, trials in groups.items():
        name, task = result.get_label(arm), tasks[arm]
        if maps := [m for trial in trials if (m := details[trial].error_map) is not None]:
            error_maps[name] = torch.stack(maps).mean(0)
        histories[name] = [trial.run_directory.read_history() for trial in trials]
        samples[name] = details[trials[0]].pictures
        if chart := charts.plot_task_chart(task, next(iter(details[trials[0]].scores.values()))):
            task_charts[name] = chart
    first_details = details[next(iter(groups.values()))[0]]
    primary = [v for v in label_verdicts(result) if (v.data, v.metric) == result.primary]
    return {
        "intervals": charts.plot_intervals(primary, result.get_label(result.baseline)),
        "curves": charts.plot_curves(histories, result.primary[1]),
        "error_maps": charts.plot_error_maps(error_maps) if error_maps else None,
        "mapped_images": first_details.mapped_images,
        "samples": [
            charts.plot_samples({name: panels[index] for name, panels in samples.items()})
            for index in range(len(first_details.pictures))
        ],
        "task_charts": task_charts,
    }


def _measure_costs(
    sweep: Sweep, shapes: dict[Trial, list[list[int]]], trust_code: bool
) -> list[dict[str, Any]]:
    """Time the model of each trial on its `shapes`, interleaved with the others of that shape."""
    device, costs = DeviceContext.from_hardware(sweep.recipe.hardware).device, []
    models = {t: load(t.run_directory.model_path, trust_code=trust_code).to(device) for t in shapes}
    for shape in dict.fromkeys(tuple(shape) for values in shapes.values() for shape in values):
        selected = {t.arm: model for t, model in models.items() if shape in map(tuple, shapes[t])}
        costs += measure_costs(selected, [shape])
    return list(map(asdict, costs))


def _load_or_compute(
    sweep: Sweep, name: str, key: list[str], compute: Callable[..., Any], *arguments: Any
) -> Any:
    """Cache `compute(sweep, *arguments)`, so a report rewrite is fast and needs no data."""
    path = sweep.get_cache_path(name)
    if not path.is_file() or json.loads(path.read_bytes())["key"] != key:
        write_json(path, {"key": key, "value": compute(sweep, *arguments)})
    return json.loads(path.read_bytes())["value"]
