"""Devices, precision and processes."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from pcp_core.errors import PcpError, format_error
from pcp_core.recipes.schema import Hardware
from pcp_core.utils.devices import resolve_device, use_precision

if TYPE_CHECKING:
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import ClusterEnvironment

SLURM_STEP_VARIABLE = "SLURM_STEP_ID"
# SLURM reserves step ids from this value up for the batch script and the interactive shell.
_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0


def launch_fabric(hardware: Hardware) -> "Fabric":
    from lightning_fabric import Fabric

    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    try:
        environment, node_count, device_count = _detect_launcher(hardware)
        accelerator, _, index = hardware.accelerator.partition(":")
        if index and device_count > 1:
            raise ValueError("an index selects one device, but there are several processes")
        fabric = Fabric(
            accelerator=accelerator,
            devices=[int(index)] if index and accelerator != "cpu" else device_count,
            num_nodes=node_count,
            strategy="ddp" if node_count * device_count > 1 else "auto",
            precision=hardware.precision,
            plugins=[environment],
        )
    except (RuntimeError, ValueError) as error:
        raise PcpError(f"hardware ({hardware}) is unavailable: {format_error(error)}.") from error
    fabric.launch()
    return fabric


def _detect_launcher(hardware: Hardware) -> tuple["ClusterEnvironment", int, int]:
    """Return Fabric's environment, the node count and the process count per node."""
    from lightning_fabric.plugins.environments import lightning, slurm, torchelastic

    environment: ClusterEnvironment
    if torchelastic.TorchElasticEnvironment.detect():
        environment = torchelastic.TorchElasticEnvironment()
        node_count = environment.world_size() // int(os.environ["LOCAL_WORLD_SIZE"])
    elif _is_parallel_slurm_step() and slurm.SLURMEnvironment.detect():
        environment = slurm.SLURMEnvironment()
        node_count = int(os.environ.get("SLURM_NNODES", 1))
    else:
        return lightning.LightningEnvironment(), 1, hardware.devices or 1
    device_count = environment.world_size() // node_count
    if hardware.devices not in (None, device_count):
        raise ValueError(f"expected devices={device_count}, the launcher's processes per node")
    return environment, node_count, device_count


def _is_parallel_slurm_step() -> bool:
    # Fabric treats every batch script as an `srun` task, and would wait for the other tasks.
    step_id = os.environ.get(SLURM_STEP_VARIABLE, "")
    is_step = step_id.isdecimal() and int(step_id) < _FIRST_RESERVED_STEP_ID
    return is_step and os.environ.get("SLURM_NTASKS", "1") != "1"


@contextmanager
def isolate_child_processes(variables: Mapping[str, str] | None = None) -> Iterator[None]:
    """Exclude the working directory from `sys.path` in child processes, and set `variables`.

    Workers and resource trackers start with `python -m` or `-c`, which prepend it.
    """
    overrides = {"PYTHONSAFEPATH": "1", **(variables or {})}
    previous_values = {name: os.environ[name] for name in overrides if name in os.environ}
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


@dataclass(frozen=True)
class DeviceContext:
    """The device, precision and distributed rank with which this process runs inference."""

    device: torch.device
    precision: str
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_fabric(cls, fabric: "Fabric", hardware: Hardware) -> Self:
        return cls(fabric.device, hardware.precision, fabric.global_rank, fabric.world_size)

    @classmethod
    def from_hardware(cls, hardware: Hardware) -> Self:
        """Skip Fabric for a single process: it takes twice as long to import as torch."""
        may_have_peers = "WORLD_SIZE" in os.environ or _is_parallel_slurm_step()
        if may_have_peers or (hardware.devices or 1) > 1:
            return cls.from_fabric(launch_fabric(hardware), hardware)
        return cls(resolve_device(hardware.accelerator), hardware.precision)

    def use_precision(self) -> AbstractContextManager[None]:
        return use_precision(self.device, self.precision)

    def all_gather(self, local_items: list[Any]) -> list[Any]:
        """Return the `local_items` of all ranks, concatenated."""
        if self.world_size == 1:
            return local_items
        items_by_rank: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(items_by_rank, local_items)
        return [item for items in items_by_rank for item in items]


def broadcast_buffers(fabric: "Fabric", model: nn.Module) -> None:
    """Copy rank 0's buffers to all ranks, so all validate the batch norm statistics it saves."""
    if fabric.world_size > 1:
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, src=0)
