"""Tests and times pcp on a GPU, offline and within ten minutes: `python -m tests.gpu`."""

import argparse
import contextlib
import os
import subprocess
import sys
import time

import psutil
import torch

_BENCHMARK = ["tests.benchmarks", "--device", "cuda", "--seconds", "2", "--suites"]
_LAYERS = [*_BENCHMARK, "layers", "--models", "resnet50"]
_RATIOS, _CIRCULAR = ["ratio map", "pcp", "apcp"], ["torch circular", "circular"]
_COMPILED = [*_LAYERS, "--execution", "compiled", "--modes", "training", "--variants"]
_UNCOMPILED = [*_LAYERS, "srresnet", "unet", "--variants", *_RATIOS, *_CIRCULAR]

# The timeout of each stage in seconds, and the modules that it runs at the same time.
STAGES = {
    # Compiling here fills Inductor's cache. The times that it prints mean nothing.
    "tests": (
        230,
        [
            ["pytest", "-q", "-n", "auto", "--maxprocesses", "12"],
            [*_COMPILED, "ratio map"],
            [*_COMPILED, "apcp"],
        ],
    ),
    "eager": (50, [_UNCOMPILED]),
    "cuda-graph": (50, [[*_UNCOMPILED, "--execution", "cuda-graph"]]),
    "compiled": (90, [[*_COMPILED, "ratio map", "apcp"]]),
    "lower-threshold": (45, [[*_UNCOMPILED, "--small-size", str(1 << 19)]]),
    "higher-threshold": (45, [[*_UNCOMPILED, "--small-size", str(1 << 25)]]),
    "streaming": (80, [[*_BENCHMARK, "device-streaming"]]),
}


def run_stage(timeout, commands):
    """Run `commands` concurrently, and return the outcome. Only the first one's output is shown."""
    deadline, environment = time.monotonic() + timeout, os.environ | {"HF_HUB_OFFLINE": "1"}
    processes = [
        psutil.Popen(
            [sys.executable, "-u", "-m", *command],
            env=environment,
            stdout=subprocess.DEVNULL if index else None,
        )
        for index, command in enumerate(commands)
    ]
    try:
        codes = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
    except psutil.TimeoutExpired:
        return f"timed out after {timeout} s"
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
    return "failed" if any(codes) else "passed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    names = parser.parse_args().stages
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    outcomes = {}
    for name in names:
        print(f"\n## {name}", flush=True)
        outcomes[name] = run_stage(*STAGES[name])
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(set(outcomes.values()) != {"passed"})
