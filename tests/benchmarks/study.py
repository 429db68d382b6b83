"""Rewrites the tables of docs/study.md from its scores: `python -m tests.benchmarks.study`."""

import argparse
import csv
import json
import re
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import torch
from PIL import Image

from pcp_core.benchmark.costs import DEFAULT_STRATEGIES
from pcp_core.comparison import charts
from pcp_core.comparison.statistics import Score, compute_verdicts
from pcp_core.comparison.sweep import Sweep
from pcp_core.comparison.tables import build_mean_tables, build_verdict_tables
from pcp_core.recipes.loading import load_recipe
from pcp_core.recipes.schema import get_task_registry
from pcp_core.reporting.tables import write_csv
from pcp_core.runs.run_directory import read_state

DOCS = Path(__file__).parents[2] / "docs"
PAGE_PATH, SCORES_PATH = DOCS / "study.md", DOCS / "study-scores.csv"
LEVEL = 0.95


def read_rows():
    return list(csv.DictReader(SCORES_PATH.read_text("utf-8").splitlines()))


def collect_scores(root):
    """Replace the rows of each comparison under `root`: one per run and test set."""
    paths, rows = sorted(root.glob("study-*/results.json")), {}
    for row in read_rows():
        key = tuple(row.pop(name) for name in ("recipe", "padding", "seed", "data"))
        if key[0] not in (path.parent.name for path in paths):
            rows[key] = row
    for path in paths:
        results = json.loads(path.read_bytes())
        scores = [Score(**score) for score in results["scores"]] + [
            Score(name, "", data, metric, value)
            for name, scores_by_set in results["references"].items()
            for data, values in scores_by_set.items()
            for metric, value in values.items()
        ]
        for *key, metric, value in scores:
            rows.setdefault((path.parent.name, *key), {})[metric] = f"{value:.8g}"
    metrics = list(dict.fromkeys(metric for row in rows.values() for metric in row))
    lines = [[*key, *(row.get(metric, "") for metric in metrics)] for key, row in rows.items()]
    write_csv(SCORES_PATH, ["recipe", "padding", "seed", "data", *metrics], lines)


def write_error_maps(directory):
    trials = Sweep.from_directory(directory).list_trials()
    trial_maps = {trial: read_state(trial.details_path)["error_map"] for trial in trials}
    maps = {
        name: torch.stack([trial_maps[trial] for trial in trials if trial.arm == name]).mean(0)
        for name in DEFAULT_STRATEGIES
    }
    with urlopen(charts.plot_error_maps(maps)) as data_url:
        Image.open(data_url).convert("RGB").save(DOCS / "study-errors.webp", quality=80)


@cache
def build_tables(name):
    """Return the report tables of the recipe `name`, by title."""
    recipe, scores, references = load_recipe(name), [], {}
    for row in read_rows():
        if row["recipe"] != name:
            continue
        values = {metric: float(row[metric]) for metric in recipe.metrics if row.get(metric)}
        if row["seed"]:
            scores += [Score(row["padding"], row["seed"], row["data"], *v) for v in values.items()]
        else:
            references.setdefault(row["padding"], {})[row["data"]] = values
    paddings = list(dict.fromkeys(score.padding for score in scores))
    directions = get_task_registry().get_item(recipe.task.name).judged_metrics()
    verdicts = compute_verdicts(
        scores, paddings, directions, (scores[0].data, recipe.metrics[0]), LEVEL
    )
    tables = [*build_verdict_tables(verdicts), *build_mean_tables(verdicts, references)]
    return {table.title: table for table in tables}


def replace_tables(page):
    def format_table(match):
        return f"{match[1]}\n\n{build_tables(match[2])[match[3]].to_markdown()}"

    return re.sub(r"(<!-- table (\S+): (.*) -->)\n(?:\n(?:\|.*\n)+)?", format_table, page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="?", type=Path, help="read new scores from here")
    if directory := parser.parse_args().comparisons:
        collect_scores(directory)
        if (path := directory / "study-srresnet").is_dir():
            write_error_maps(path)
    PAGE_PATH.write_text(replace_tables(PAGE_PATH.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
