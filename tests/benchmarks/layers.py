"""The overhead of each strategy in a model, compared with its baseline implementation."""

import copy
from functools import partial

import torch
from torch import nn

import pcp_core as pcp
from pcp_core.benchmark.timing import measure_time_ratios
from pcp_core.engine import primitives
from pcp_core.utils.memory import disable_memory_trimming
from tests.benchmarks.baselines import use_padding_mode, use_ratio_map
from tests.benchmarks.measure import measure_peak_bytes, print_header, print_row
from tests.benchmarks.models import MODELS, get_model_case

INFERENCE, TRAINING = "inference", "training"
EAGER, COMPILED, CUDA_GRAPH = "eager", "compiled", "cuda-graph"


def _create_converter(name, *, frozen=True):
    def convert_model(model, mode):
        # The baselines do not convert pooling layers.
        pcp.convert(model, name, exclude=lambda _, m: isinstance(m, nn.MaxPool2d | nn.AvgPool2d))
        return pcp.freeze(model) if frozen and mode == INFERENCE else model

    return convert_model


VARIANTS = {
    "zero": lambda model, _: model,
    "ratio map": lambda model, _: use_ratio_map(model),
    **{name: _create_converter(name) for name in ("pcp", "spcp", "apcp")},
    **{f"{name} unfrozen": _create_converter(name, frozen=False) for name in ("spcp", "apcp")},
    "torch replicate": lambda model, _: use_padding_mode(model, "replicate"),
    "replicate": _create_converter("replicate"),
    "torch circular": lambda model, _: use_padding_mode(model, "circular"),
    "circular": _create_converter("circular"),
    "linear": _create_converter("linear"),
}
# Compiling takes minutes, and torch 2.14 fails on its own replicate in channels-last training.
COMPILED_VARIANTS = {
    INFERENCE: ["ratio map", "pcp", "apcp", "torch circular", "circular"],
    TRAINING: ["ratio map", "apcp"],
}


def _move_tensor(tensor, options):
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    if options.layout == "default" or tensor.dim() not in layouts:
        return tensor.to(options.device)
    return tensor.to(options.device, memory_format=layouts[tensor.dim()])


def create_job(model, x, mode, options):
    """Return a function that runs one inference pass or training step of `model`."""
    autocast = partial(torch.autocast, options.device, torch.bfloat16, options.device == "cuda")
    if options.execution == COMPILED:
        # A pass fills the baseline's cache, which would otherwise make it compile twice.
        with torch.no_grad(), autocast():
            model(x)
        model = torch.compile(model, dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9, fused=True)

    def run_inference():
        with torch.inference_mode(), autocast():
            model(x)

    def run_training_step():
        with autocast():
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    job = run_training_step if mode == TRAINING else run_inference
    return _capture_graph(job) if options.execution == CUDA_GRAPH else job


def _capture_graph(job):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    with torch.cuda.graph(graph, stream=stream):
        job()
    # The job keeps the tensors alive that the graph refers to.
    return lambda job=job: graph.replay()


def create_variants(name, mode, options):
    """Return the input, and a model for each variant that applies to `mode`.

    They share their parameters, whose addresses would otherwise change the times by up to 4%.
    """
    case, is_compiled = get_model_case(name), options.execution == COMPILED
    default_variants = COMPILED_VARIANTS[mode] if is_compiled else list(VARIANTS)[1:]
    if options.small_size is not None:
        primitives.MAX_SMALL_SIZES[options.device == "cpu"] = options.small_size
    torch.manual_seed(0)
    model, (channels, *size) = case.create_model().to(options.device), case.sample_shape
    batch_size = case.batch_sizes[options.device] if mode == TRAINING else 1
    x = torch.randn(batch_size, channels, *[options.size or length for length in size])
    for parameter in model.train(mode == TRAINING).parameters():
        parameter.data = _move_tensor(parameter.data, options)
    shared = {id(parameter): parameter for parameter in model.parameters()}
    return _move_tensor(x, options), {
        variant: VARIANTS[variant](copy.deepcopy(model, dict(shared)), mode)
        for variant in ["zero", *(options.variants or default_variants)]
        if mode == INFERENCE or not variant.endswith("unfrozen")
    }


def report_times(options):
    disable_memory_trimming()
    _print_tables(options, "time", _measure_time)


def report_memory(options):
    _print_tables(options, "peak memory", _measure_memory)


def _measure_time(x, models, mode, options):
    torch.compiler.reset()
    jobs = {variant: create_job(model, x, mode, options) for variant, model in models.items()}
    seconds, ratios = measure_time_ratios(jobs, options.seconds)
    return f"{seconds * 1e3:.3g} ms", ratios


def _measure_memory(x, models, mode, options):
    def create_copied_job(model):
        return create_job(copy.deepcopy(model), x.clone(), mode, options)

    peaks = {name: measure_peak_bytes(partial(create_copied_job, m)) for name, m in models.items()}
    return f"{peaks['zero'] / 2**20:.0f} MiB", {k: v / peaks["zero"] for k, v in peaks.items()}


def _print_tables(options, quantity, measure_variants):
    for mode in options.modes:
        for index, name in enumerate(options.models):
            x, models = create_variants(name, mode, options)
            baseline, ratios = measure_variants(x, models, mode, options)
            del ratios["zero"]
            if index == 0:
                title = f"{options.execution} {mode}: {quantity} over zero padding's"
                print_header(title, "model", "zero", *ratios)
            print_row(name, baseline, *(f"{ratio:.3f}" for ratio in ratios.values()))


def add_options(parser):
    parser.add_argument("--models", nargs="+", default=list(MODELS), help="or any of timm's")
    parser.add_argument("--size", type=int, help="the input's length along each axis")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    modes = [INFERENCE, TRAINING]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--layout", choices=["channels-last", "default"], default="channels-last")
    parser.add_argument("--execution", choices=[EAGER, COMPILED, CUDA_GRAPH], default=EAGER)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--small-size", type=int, help="replaces the engine's MAX_SMALL_SIZES")
    parser.add_argument("--seconds", type=float, default=20, help="for each row")
