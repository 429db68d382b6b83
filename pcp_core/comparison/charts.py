"""The figures in a comparison's report, as data URLs."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcp_core.comparison.statistics import Verdict
from pcp_core.geometry import ceil_div
from pcp_core.reporting.figures import create_figure, encode_data_url, show_image
from pcp_core.task import Task

_WIDTH, _COLUMNS, _SAMPLE_COLUMNS = 12, 4, 6
_MIN_LOG_SCALE_RATIO = 30
_VERDICT_COLORS = {"better": "tab:green", "worse": "tab:red"}

History = list[dict[str, float]]


def plot_intervals(verdicts: Sequence[Verdict], baseline: str) -> str | None:
    """Plot the differences from `baseline` on one test set and metric."""
    intervals = [(v, v.difference, v.high) for v in verdicts]
    rows = [(v, mean, high) for v, mean, high in intervals if mean is not None and high is not None]
    if not rows:
        return None
    with create_figure((9, 1 + 0.35 * len(rows))) as figure:
        label = f"{verdicts[0].metric} on {verdicts[0].data}, less that of {baseline}"
        axes = figure.add_subplot(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
        axes.axvline(0, color="black", linewidth=0.8)
        for index, (verdict, mean, high) in enumerate(rows):
            color = _VERDICT_COLORS.get(verdict.verdict or "", "grey")
            axes.errorbar(mean, index, xerr=high - mean, fmt="o", color=color, capsize=3)
        axes.set_yticks(range(len(rows)), [row[0].padding for row in rows])
        return encode_data_url(figure)


def plot_curves(histories: Mapping[str, list[History]], metric: str) -> str:
    """Plot the mean over seeds, with a band from the minimum to the maximum."""
    keys = {"training loss": "loss", f"validation {metric}": f"validation_{metric}"}
    with create_figure((_WIDTH, 4.5)) as figure:
        for index, (title, key) in enumerate(keys.items(), start=1):
            axes, lines = figure.add_subplot(1, 2, index, title=title, xlabel="step"), []
            for runs in histories.values():
                by_step = defaultdict(list)  # early stopping ends runs at different steps
                for row in (row for run in runs for row in run):
                    by_step[row["step"]].append(row[key])
                steps = sorted(by_step)
                means, lows, highs = (
                    [float(reduce(by_step[step])) for step in steps]
                    for reduce in (np.mean, np.min, np.max)
                )
                lines += axes.plot(steps, means, marker=".")
                color = lines[-1].get_color()
                axes.fill_between(steps, lows, highs, color=color, alpha=0.12)
            low, high = axes.dataLim.intervaly
            if low > 0 and high > _MIN_LOG_SCALE_RATIO * low:
                axes.set_yscale("log")
                # The default labels are math text, which `create_figure` does not parse.
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter("")
        figure.legend(lines, list(histories), loc="outside lower center", ncols=_COLUMNS)
        return encode_data_url(figure)


def plot_error_maps(maps: Mapping[str, Tensor]) -> str:
    """Plot all `maps` on one color scale."""
    stacked = torch.stack(list(maps.values()))
    low, high = np.quantile(stacked.numpy(), [0.01, 0.995])
    column_count = 2 if stacked.shape[2] > 300 else min(len(maps), _COLUMNS)
    row_count = ceil_div(len(maps), column_count)
    height = (_WIDTH - 1) / column_count * stacked.shape[1] / stacked.shape[2] + 0.4
    with create_figure((_WIDTH, row_count * height)) as figure:
        for index, (name, errors) in enumerate(maps.items(), start=1):
            axes = figure.add_subplot(row_count, column_count, index, title=name)
            image = axes.imshow(errors.numpy(), "magma", vmin=low, vmax=high)
            axes.set_axis_off()
        shrink = min(2 / row_count, 1)
        figure.colorbar(image, ax=figure.axes, aspect=50, extend="both", shrink=shrink)
        return encode_data_url(figure)


def plot_samples(samples: Mapping[str, dict[str, Tensor]]) -> str:
    """Plot one sample under each arm. A panel that is equal for all is shown once."""
    common, distinct = [], []
    # A task option can add a panel to some arms.
    for column in zip_longest(*(sample.items() for sample in samples.values())):
        panels = {name: panel for name, panel in zip(samples, column, strict=True) if panel}
        title, image = next(iter(panels.values()))
        is_equal = all(t == title and i.equal(image) for t, i in panels.values())
        if is_equal and len(panels) == len(samples) > 1:
            common.append((title, image))
        else:
            distinct += [(f"{name}\n{t}", i) for name, (t, i) in panels.items()]
    shown = common + distinct if distinct else [(f"all arms\n{t}", i) for t, i in common]
    row_count = ceil_div(len(shown), _SAMPLE_COLUMNS)
    with create_figure((_WIDTH, row_count * (_WIDTH / _SAMPLE_COLUMNS + 0.6))) as figure:
        for index, (title, image) in enumerate(shown, start=1):
            axes = figure.add_subplot(row_count, _SAMPLE_COLUMNS, index)
            show_image(axes, re.sub(r":| (?=\(.* layers\))", "\n", title), image)
        return encode_data_url(figure)


def plot_task_chart(task: Task, scores: dict[str, Any]) -> str | None:
    with create_figure((9, 3.8)) as figure:
        task.chart(scores, figure)
        return encode_data_url(figure) if figure.axes else None
