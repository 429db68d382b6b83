"""Selects a device, and the precision with which it computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from pcp_core.errors import PcpError, format_error


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, or for `auto` the accelerator if there is one."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name == "auto":
        return best
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # torch raises several types, by backend
        available = " or ".join(dict.fromkeys(["auto", "cpu", best.type]))
        raise PcpError(
            f"The device '{name}' is unavailable ({format_error(error)[:100]}); use {available}."
        ) from error


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 in full. By default, cuDNN rounds a convolution's operands by 5e-4."""
    with ExitStack() as stack:
        backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
        for backend in backends:
            # The flag is unreadable once a program has set `fp32_precision`, which then applies.
            with suppress(RuntimeError):
                if backend.allow_tf32:
                    backend.allow_tf32 = False
                    stack.callback(setattr, backend, "allow_tf32", True)
        yield


@contextmanager
def use_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Run inference in `precision`, one of Fabric's names."""
    # As in Fabric, bfloat16 replaces float16 on a CPU.
    dtype = torch.float16 if precision == "16-mixed" and device.type != "cpu" else torch.bfloat16
    with disable_tf32() if precision == "32-true" else torch.autocast(device.type, dtype):
        yield
