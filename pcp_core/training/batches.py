"""Training batches as a function of the seed and the step, so that resuming needs no state."""

import pickle
from functools import cached_property
from random import Random
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pcp_core.errors import PcpError
from pcp_core.runs.experiment import Experiment
from pcp_core.training.user_code import PairTransform

_CHECKED_SAMPLE_COUNT = 32


class Batches(Dataset[tuple[Tensor, Tensor]]):
    """Indexed by step. Each rank gets one shard of the same batch."""

    def __init__(self, experiment: Experiment, rank: int = 0, world_size: int = 1) -> None:
        self.images, self.recipe = experiment.image_sets["train"], experiment.recipe
        self.rank, self.world_size = rank, world_size
        self.epoch, self.permutation = -1, list[int]()

    def __getstate__(self) -> bytes:
        """Serialize by value for workers that are not forked.

        torch's pickler would open a file descriptor for each cached tensor, and cannot find
        a task that a notebook defined.
        """
        # A worker imports the transform itself.
        return cloudpickle.dumps({k: v for k, v in vars(self).items() if k != "transform"})

    def __setstate__(self, state: Any) -> None:
        vars(self).update(pickle.loads(state))

    @cached_property
    def transform(self) -> PairTransform | None:
        code = self.recipe.augment.transform
        return None if code is None else PairTransform(code, self.images.task)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        size = self.recipe.schedule.batch_size
        sample_indices = range(step * size + self.rank, (step + 1) * size, self.world_size)
        x, target = zip(*map(self.sample_pair, sample_indices), strict=True)
        return torch.stack(x), torch.stack(target)

    def sample_pair(self, sample_index: int) -> tuple[Tensor, Tensor]:
        epoch, position = divmod(sample_index, len(self.images))
        if epoch != self.epoch:
            self.epoch, self.permutation = epoch, list(range(len(self.images)))
            Random(f"order {self.recipe.seed} {epoch}").shuffle(self.permutation)
        random = Random(f"sample {self.recipe.seed} {sample_index}")
        prepared = self.images[self.permutation[position]]
        pair = self.images.task.training_pair(prepared, self.recipe.augment, random)
        if self.transform is None:
            return pair
        return self.transform.transform_pair(*pair, random.getrandbits(63))

    def check_transform(self) -> None:
        """Reject a transform with a generator of its own, which no checkpoint could restore."""
        for index in range(_CHECKED_SAMPLE_COUNT if self.transform else 0):
            for first, second in zip(self.sample_pair(index), self.sample_pair(index), strict=True):
                if first.shape != second.shape or not first.allclose(second, 0, 0, equal_nan=True):
                    raise PcpError(
                        "augment.transform gives different results for one seed, so the run could "
                        "not be repeated or resumed. Seed its generator in each call, from "
                        "random.getrandbits(32)."
                    )
