"""The benchmarks for docs/speed.md: `python -m tests.benchmarks`."""

import argparse

from tests.benchmarks import features, files, jobs, layers, masks, sizes, streaming

SUITES = {
    "layers": layers.report_times,
    "memory": layers.report_memory,
    "jobs": jobs.report_times,
    "features": features.report_times,
    "streaming": streaming.report_times,
    "device-streaming": streaming.report_device_times,
    "sizes": sizes.report_memory,
    "masks": masks.report_times,
    "photos": files.report_photo_times,
    "scene": files.report_scene_memory,
}


def create_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    default_suites = [name for name in SUITES if name != "device-streaming"]
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=default_suites)
    layers.add_options(parser)
    jobs.add_options(parser)
    return parser


if __name__ == "__main__":
    options = create_parser().parse_args()
    for suite in options.suites:
        SUITES[suite](options)
