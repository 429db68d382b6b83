"""`pcp.tiled` against the whole image and the tiling that each model's users have.

Every run is a new process, so tracing and its imports count, and the methods take turns.
"""

import itertools
import json
import math
import statistics
import sys
import tempfile
import threading
import time
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.nn import functional as F

import pcp_core as pcp
from pcp_core.benchmark.timing import measure_time_ratios
from pcp_core.layers.layout import to_channels_last
from pcp_core.utils.memory import disable_memory_trimming
from tests.benchmarks.measure import print_header, print_row, run_module


def slide_window(model, x, size, overlap):
    from monai.inferers import sliding_window_inference

    return partial(sliding_window_inference, x, size, 1, model, overlap)


def run_padded_tiles(model, x, tile, overlap):
    """Tile as Real-ESRGAN's script does."""
    y = None
    for top, left in itertools.product(*(range(0, n, tile) for n in x.shape[2:])):
        row, column = max(top - overlap, 0), max(left - overlap, 0)
        part = x[..., row : top + tile + overlap, column : left + tile + overlap]
        output = model(part)
        scale = output.shape[3] // part.shape[3]
        y = x.new_empty(*x.shape[:2], *(n * scale for n in x.shape[2:])) if y is None else y
        output = output[..., (top - row) * scale :, (left - column) * scale :]
        y[..., top * scale :, left * scale :][..., : tile * scale, : tile * scale] = output[
            ..., : tile * scale, : tile * scale
        ]
    return y


def create_photo(*size):
    from skimage import data

    photo = torch.tensor(data.astronaut()).permute(2, 0, 1)[None] / 255
    return F.interpolate(photo, size, mode="bicubic").contiguous(memory_format=torch.channels_last)


# Each case returns the model, the input, the usual tilings by name and the options of `tiled`.
def create_unet(size=4096):
    import segmentation_models_pytorch as smp

    model, x = smp.Unet("resnet34", encoder_weights=None), create_photo(size, size)
    return model, x, {"MONAI, 512": slide_window(model, x, 512, 0.25)}, {}


def create_dynunet():
    from monai.networks.nets import DynUNet

    model = DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3).to(
        memory_format=torch.channels_last_3d
    )
    x = torch.rand(1, 1, 256, 128, 128)
    return model, x, {f"MONAI, {n}": slide_window(model, x, n, 0.5) for n in (96, 128)}, {}


def create_vae():
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    # Encoding a larger photo would leave more memory on the heap for the decoder to reuse.
    x = vae.encode(2 * create_photo(128, 128) - 1).latent_dist.mode().repeat(1, 1, 8, 8)
    vae.tile_sample_min_size, vae.tile_latent_min_size = 512, 64
    decoder = torch.nn.Sequential(vae.post_quant_conv, vae.decoder)
    return decoder, x, {"diffusers": lambda: vae.tiled_decode(x).sample}, {"memory_limit": "500MB"}


def create_esrgan():
    from spandrel.architectures.ESRGAN import ESRGAN

    model, x = ESRGAN(num_blocks=6, scale=2), create_photo(640, 640)
    return model, x, {"tiles": partial(run_padded_tiles, model, x, 256, 10)}, {}


def create_srresnet(height):
    model, x = pcp.create_model("srresnet.coco_x2"), create_photo(height, 1024)
    return model, x, {"tiles": partial(run_padded_tiles, model, x, 256, 10)}, {}


CASES = {
    "U-Net, 4096²": (create_unet, ["MONAI, 512", "whole"]),
    "U-Net, 1216²": (partial(create_unet, 1216), ["MONAI, 512", "whole"]),
    "DynUNet, 256×128²": (create_dynunet, ["MONAI, 96", "MONAI, 128", "whole"]),
    "VAE, to 1024²": (create_vae, ["diffusers", "whole"]),
    "ESRGAN, 640²": (create_esrgan, ["tiles", "whole"]),
    "SRResNet, 1024²": (partial(create_srresnet, 1024), ["tiles", "whole"]),
    "SRResNet, 10240×1024": (partial(create_srresnet, 10240), []),
}


@torch.no_grad()
def measure_method(name, method, path):
    """Print the seconds and the added resident bytes of one run, less those of its result."""
    torch.manual_seed(0)
    model, x, tilings, options = CASES[name][0]()
    model = to_channels_last(model.eval())
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # weights that are mapped from a file would count
    jobs = {
        "whole": partial(model, x),
        **tilings,
        "pcp": partial(pcp.tiled, model, x, **options),
    }
    disable_memory_trimming()
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample_memory():
        while not is_done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    start = time.perf_counter()
    y = jobs[method]()
    seconds = time.perf_counter() - start
    is_done.set()
    print(json.dumps([seconds, max(*sizes, process.memory_info().rss) - sizes[0] - y.nbytes]))
    torch.save(y, path)


@torch.no_grad()
def report_device_times(options):
    """Time the cases that MONAI tiles in one process, with the model and the image on a device."""
    print_header(f"streaming on {options.device}", "case", "pcp (s)", "× pcp")
    for name in ("U-Net, 4096²", "U-Net, 1216²", "DynUNet, 256×128²"):
        if fnmatch(name, f"*{options.job}*"):
            model, x, tilings, _ = CASES[name][0]()
            model, x = to_channels_last(model.eval().to(options.device)), x.to(options.device)
            jobs = {"pcp": partial(pcp.tiled, model, x), "whole": partial(model, x)}
            jobs |= {key: partial(job.func, x, *job.args[1:]) for key, job in tilings.items()}
            seconds, ratios = measure_time_ratios(jobs, options.seconds)
            del ratios["pcp"]
            print_row(name, f"{seconds:.3g}", "; ".join(f"{k}: {v:.2f}" for k, v in ratios.items()))


def _format_error(actual_path, expected_path):
    actual, expected = torch.load(actual_path), torch.load(expected_path)
    error = (actual - expected) / (expected.max() - expected.min())
    return f"{error.abs().max():.1e}, {-10 * math.log10(error.square().mean() + 1e-30):.0f} dB"


def report_times(options):
    columns = ("case", "method", "seconds", "× pcp (range)", "MB", "largest error, PSNR")
    print_header("streaming", *columns)
    for name in (name for name in CASES if fnmatch(name, f"*{options.job}*")):
        methods = ["pcp", *CASES[name][1]]
        results = {method: [] for method in methods}
        with tempfile.TemporaryDirectory() as directory:
            paths = {method: Path(directory, method) for method in methods}
            for _, method in itertools.product(range(options.rounds), methods):
                results[method].append(
                    json.loads(run_module(__name__, name, method, paths[method]))
                )
            for method, runs in results.items():
                ratios = [run[0] / base[0] for run, base in zip(runs, results["pcp"], strict=True)]
                is_compared = method != "whole" and "whole" in methods
                print_row(
                    name,
                    method,
                    f"{statistics.median(run[0] for run in runs):.1f}",
                    f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                    f"{max(run[1] for run in runs) / 1e6:.0f}",
                    _format_error(paths[method], paths["whole"]) if is_compared else "",
                )


if __name__ == "__main__":
    measure_method(*sys.argv[1:])
