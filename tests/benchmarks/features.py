"""The duration of every other feature, at workload scales 1 and 10."""

import itertools
import os
import statistics
import tempfile
import timeit
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pcp_core as pcp
from pcp_core.catalog.transfer import push_entry
from pcp_plugins.tasks.image_quality import METRIC_FUNCTIONS
from tests.benchmarks.job_data import iterate_crops, write_images
from tests.benchmarks.measure import print_header, print_row, run_module

BUNDLED_MODEL = "srresnet.coco_x2"
_path_counter = itertools.count()


def _create_unique_path(directory, suffix=""):
    return directory / f"{next(_path_counter)}{suffix}"


def _create_resnet(scale, padding=None):
    """Return a ResNet with `4 * scale` blocks."""
    return pcp.create_model("resnet18", padding, layers=[scale] * 4, channels=[32] * 4).eval()


def _save_resnet(directory, scale, padding=None):
    pcp.save(_create_resnet(scale, padding), path := _create_unique_path(directory))
    return path


def _write_photos(directory, count, size):
    write_images(path := _create_unique_path(directory), "srresnet", count, size)
    return path / "images"


# Each case returns a Python callable, and the CLI arguments if the feature has a command.
def create_convert_case(directory, scale):
    model, path = _create_resnet(scale), _save_resnet(directory, scale)
    arguments = ["convert", path, "--padding", "apcp", "--out", _create_unique_path(directory)]
    return lambda: pcp.restore(pcp.convert(model, "apcp")), [*arguments, "--overwrite"]


def create_save_case(directory, scale):
    model = _create_resnet(scale, "apcp")
    return lambda: pcp.save(model, _create_unique_path(directory)), None


def create_load_case(directory, scale):
    return partial(pcp.load, _save_resnet(directory, scale, "apcp")), None


def create_drift_case(directory, scale):
    return partial(pcp.drift, _create_resnet(scale, "apcp")), None


def create_export_case(directory, scale):
    path = _save_resnet(directory, scale, "apcp")
    output_path = _create_unique_path(directory, ".onnx")
    call = partial(pcp.export, pcp.load(path), output_path, overwrite=True)
    return call, ["export", path, "--out", output_path, "--overwrite"]


def create_probe_case(directory, scale):
    path, images = _save_resnet(directory, 1), _write_photos(directory, 2 * scale, (480, 320))
    call = partial(pcp.probe, pcp.load(path), images, count=2 * scale, progress=False)
    arguments = ["probe", path, images, "--count", 2]
    return call, [*arguments, "--out", _create_unique_path(directory, ".html"), "--overwrite"]


def create_adapt_case(directory, scale):
    path, images = _save_resnet(directory, 1), _write_photos(directory, 10, (480, 320))

    def run_case():
        pcp.adapt(pcp.convert(pcp.load(path), "pcp"), images, steps=5 * scale, progress=False)

    arguments = ["convert", path, "--padding", "pcp", "--adapt", images, "--steps", 5, "--force"]
    return run_case, [*arguments, "--out", _create_unique_path(directory), "--overwrite"]


def create_predict_case(directory, scale):
    images = _write_photos(directory, 1, (400 * scale, 300))
    output_path = _create_unique_path(directory)
    call = partial(pcp.predict, BUNDLED_MODEL, images, output_path, overwrite=True, progress=False)
    return call, ["predict", BUNDLED_MODEL, images, "--out", output_path, "--overwrite"]


def create_evaluate_case(directory, scale):
    images = _write_photos(directory, 2 * scale, (480, 320))
    call = partial(pcp.evaluate, BUNDLED_MODEL, images, progress=False)
    return call, ["eval", BUNDLED_MODEL, images]


def create_compare_case(directory, scale):
    steps = f"schedule.steps={20 * scale}"

    def run_case():
        settings = {"paddings": "zero,apcp", "seeds": 2, "progress": False}
        pcp.compare("quickstart", [steps], out=_create_unique_path(directory), **settings)

    arguments = ["compare", "quickstart", steps, "--padding", "zero,apcp", "--seeds", 2]
    return run_case, [*arguments, "--out", _create_unique_path(directory)]


def create_run_case(directory, scale):
    options = [f"schedule.steps={30 * scale}", "schedule.validations=1", "schedule.micro_batches=2"]
    options += ["optimizer.ema_decay=0.9", "loggers=[csv]"]

    def run_case():
        pcp.run("study-advection", options, out=_create_unique_path(directory), progress=False)

    return run_case, ["run", "study-advection", *options, "--out", _create_unique_path(directory)]


def create_scores_case(directory, scale):
    values = np.random.default_rng(0).random((10 * scale, 5))
    rows = [f"arm{arm},{seed},{value}" for (arm, seed), value in np.ndenumerate(values)]
    (path := _create_unique_path(directory, ".csv")).write_text("\n".join(["arm,seed,dice", *rows]))
    return partial(pcp.compare_scores, path), ["compare-scores", path]


def create_push_case(directory, scale):
    os.environ["PCP_HOME"] = str(directory / "home")
    model = pcp.create_model("dncnn", "apcp", width=256, depth=2 + 4 * scale)
    path = pcp.save(model, _create_unique_path(directory))
    run_module("pcp_core", "models", "add", path, name := f"timed{scale}")

    def run_case():
        push_entry(name, str(_create_unique_path(directory)))

    return run_case, ["models", "push", name, _create_unique_path(directory)]


def create_metric_case(name, directory, scale):
    crops = iterate_crops(2, (480 * scale, 320))
    a, b = (torch.tensor(np.array(crop.convert("L"))).float() for crop in crops)
    return partial(METRIC_FUNCTIONS[name], a, b), None


CASES = {
    "convert, 4 blocks": create_convert_case,
    "save, 4 blocks": create_save_case,
    "load, 4 blocks": create_load_case,
    "drift, 4 blocks": create_drift_case,
    "export to ONNX, 4 blocks": create_export_case,
    "probe, 2 images": create_probe_case,
    "adapt, 5 steps": create_adapt_case,
    "predict, 0.12 megapixels": create_predict_case,
    "eval with all metrics, 2 images": create_evaluate_case,
    "compare, 4 runs of 20 steps": create_compare_case,
    "run with averaging and a logger, 30 steps": create_run_case,
    "compare-scores, 10 arms": create_scores_case,
    "push to a directory, 10 MB": create_push_case,
    **{f"{name}, 0.15 megapixels": partial(create_metric_case, name) for name in METRIC_FUNCTIONS},
}


def _measure_seconds(call):
    """Return the duration of one call, or the median of five if it takes under a second."""
    first_seconds = timeit.timeit(call, number=1)
    return first_seconds if first_seconds > 1 else statistics.median(timeit.repeat(call, number=1))


def report_times(options):
    print_header("seconds", "feature", "command", "Python", "Python, ten times as much", "growth")
    for name, create_case in CASES.items():
        if not fnmatch(name, f"*{options.job}*"):
            continue
        with tempfile.TemporaryDirectory() as directory:
            call, arguments = create_case(Path(directory), 1)
            large_call, _ = create_case(Path(directory), 10)
            if create_case is not create_compare_case:  # its workers repeat their imports
                call()
            small_seconds, large_seconds = _measure_seconds(call), _measure_seconds(large_call)
            cli_call = arguments and partial(run_module, "pcp_core", *arguments)
            cli_seconds = cli_call and timeit.timeit(cli_call, number=1)
        cells = [f"{n:.3g}" if n else "" for n in (cli_seconds, small_seconds, large_seconds)]
        print_row(name, *cells, f"{large_seconds / small_seconds:.1f}")
    show_help = partial(run_module, "pcp_core", "--help")
    print_row("help", f"{_measure_seconds(show_help):.3g}", "", "", "")
