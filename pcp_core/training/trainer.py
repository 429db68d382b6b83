"""The training loop for all tasks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from random import Random
from typing import Any, NoReturn

import torch
from lightning_fabric import Fabric
from torch import Tensor
from torch.utils.data import DataLoader

from pcp_core.converter.losses import collect_losses
from pcp_core.errors import PcpError
from pcp_core.inference.scoring import score_set
from pcp_core.layers.layout import to_channels_last
from pcp_core.models.store import save
from pcp_core.reporting.figures import draw_curves
from pcp_core.reporting.progress import Reporter, select_evenly_spaced_steps
from pcp_core.runs.experiment import Experiment
from pcp_core.runs.hardware import DeviceContext, broadcast_buffers, isolate_child_processes
from pcp_core.runs.run_directory import RunDirectory, read_state, write_state
from pcp_core.training.batches import Batches
from pcp_core.training.loggers import build_logger
from pcp_core.training.optimization import LayerRates, Weights, copy_weights, update_average
from pcp_core.training.schedule import StepSchedule
from pcp_core.training.user_code import build_loss
from pcp_core.utils.seeding import seed_generators

# Reading a loss synchronizes the host with the GPU, which then idles until the next batch.
_MAX_PENDING_LOSSES = 50


@dataclass
class State:
    """The contents of a checkpoint besides the model and optimizer."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    """Since the last validation."""
    history: list[dict[str, float]] = field(default_factory=list)
    best_step: int = 0
    best_score: float | None = None
    step_seconds: float = 0.0
    data_seconds: float = 0.0
    """The part of `step_seconds` spent waiting for batches."""


class Trainer:
    def __init__(
        self, fabric: Fabric, experiment: Experiment, directory: RunDirectory, reporter: Reporter
    ) -> None:
        self.fabric, self.directory, self.reporter = fabric, directory, reporter
        self.experiment, self.recipe = experiment, experiment.recipe
        self.model = to_channels_last(experiment.model.to(fabric.device))
        self.rates = LayerRates(self.model, self.recipe.optimizer)
        self.optimizer = self.rates.build_optimizer()
        self.compute_loss = build_loss(experiment, fabric.device)
        self.schedule = StepSchedule(self.recipe.schedule, len(experiment.image_sets["train"]))
        self.context = DeviceContext.from_fabric(fabric, self.recipe.hardware)
        self.pending_losses: list[Tensor] = []
        self.monitored_metric = (self.recipe.metrics or [])[0]
        self.state = State()
        self.sign = 1 if experiment.task.metrics[self.monitored_metric] == "higher" else -1
        self.best_weights: Weights = {}
        self.average: Weights = {}
        if directory.checkpoint_path.is_file():
            checkpoint = read_state(directory.checkpoint_path)
            self.model.load_state_dict(checkpoint["model"])
            self.optimizer.load_state_dict(checkpoint["optimizer"])
            if checkpoint["precision"]:  # only 16-mixed has a gradient scaler to restore
                fabric.strategy.precision.load_state_dict(checkpoint["precision"])
            self.average = copy_weights(checkpoint.get("average", {}), fabric.device)
            self.state, self.best_weights = State(**checkpoint["state"]), checkpoint["best_model"]
            reporter.log_message(f"Resuming at step {self.state.step}.")
        trained: Any = torch.compile(self.model) if self.recipe.compile else self.model
        self.wrapped_model, self.wrapped_optimizer = fabric.setup(trained, self.optimizer)
        self.saved_step, self.saved_time = self.state.step, time.monotonic()
        codes = self.recipe.loggers if fabric.is_global_zero else []
        self.loggers = [build_logger(code, directory.path, self.state.step + 1) for code in codes]

    def run_training(self) -> None:
        """Train to the last step, then load the best weights into the model and save them."""
        status = "failed"
        try:
            if not self._must_stop():
                self._run_steps()
            status = "success"
        finally:
            for logger in self.loggers:
                logger.finalize(status)
        self.model.eval().load_state_dict(self.best_weights)
        self._write_progress(save_model=True)

    def _must_stop(self) -> bool:
        key = f"validation_{self.monitored_metric}"
        return self.schedule.must_stop([self.sign * row[key] for row in self.state.history])

    def _run_steps(self) -> None:
        fabric, state, settings = self.fabric, self.state, self.recipe.schedule
        step_count = self.schedule.step_count
        loader = DataLoader(
            Batches(self.experiment, fabric.global_rank, fabric.world_size),
            batch_size=None,
            sampler=range(state.step, step_count),
            num_workers=self.recipe.hardware.workers,
            pin_memory=fabric.device.type == "cuda",
        )
        validation_steps = select_evenly_spaced_steps(step_count, settings.validations)
        max_pending = 1 if fabric.device.type == "cpu" else _MAX_PENDING_LOSSES
        self.wrapped_model.train()
        self.rates.set_training_mode()
        with self.reporter.show_progress("Training", step_count, state.step) as advance:
            start_time = time.perf_counter()
            with isolate_child_processes():
                batch_iterator = iter(loader)
            for batch in batch_iterator:
                state.data_seconds += time.perf_counter() - start_time
                self._run_step(*fabric.to_device(batch))
                must_save = time.monotonic() - self.saved_time >= settings.checkpoint_seconds
                must_validate = state.step in validation_steps
                if must_save or must_validate or len(self.pending_losses) >= max_pending:
                    self._read_losses()
                state.step_seconds += time.perf_counter() - start_time
                if must_validate:
                    self._run_validation()
                    if self._must_stop() and state.step < step_count:
                        cause = f"{settings.early_stopping} validations without an improvement"
                        self.reporter.log_message(f"Stopping early, after {cause}.")
                        return
                elif must_save:
                    self._save_checkpoint()
                advance()
                start_time = time.perf_counter()

    def _run_step(self, x: Tensor, target: Tensor) -> None:
        fabric, state, settings = self.fabric, self.state, self.recipe.optimizer
        for group, rate in zip(self.optimizer.param_groups, self.rates.peak_rates, strict=True):
            group["lr"] = self.schedule.compute_learning_rate(rate, state.step)
        self.optimizer.zero_grad()
        # Dropout then depends on the step alone, and not on where the run was resumed.
        seed = Random(f"step {self.recipe.seed} {state.step} {fabric.global_rank}").getrandbits(63)
        with seed_generators(seed):
            if fabric.device.type != "cpu":
                torch.manual_seed(seed)
            mean_loss: Any = fabric.all_reduce(self._accumulate_gradients(x, target))
        self.pending_losses.append(mean_loss)
        model, optimizer = self.wrapped_model, self.wrapped_optimizer
        if settings.clip_norm:
            fabric.clip_gradients(
                model, optimizer, max_norm=settings.clip_norm, error_if_nonfinite=False
            )
        optimizer.step()
        state.step += 1
        if settings.ema_decay:
            update_average(self.average, self.model, settings.ema_decay, state.step)

    def _accumulate_gradients(self, x: Tensor, target: Tensor) -> Tensor:
        """Run the backward pass of each micro-batch, and return the mean loss."""
        count, model, losses = self.recipe.schedule.micro_batches, self.wrapped_model, []
        for index, (inputs, targets) in enumerate(
            zip(x.chunk(count), target.chunk(count), strict=True)
        ):
            with self.fabric.no_backward_sync(model, enabled=index < count - 1):
                with collect_losses(self.model) as auxiliary_losses:
                    output = self.experiment.task.run_model(model, inputs)
                loss = sum(auxiliary_losses, self.compute_loss(output, targets)) / count
                self.fabric.backward(loss)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _read_losses(self) -> None:
        losses, self.pending_losses = torch.stack(self.pending_losses).tolist(), []
        for step, loss in enumerate(losses, start=self.state.step + 1 - len(losses)):
            if not math.isfinite(loss):
                self._raise_divergence(f"The loss is {loss} at step {step}")
            if self.loggers:
                rate = self.schedule.compute_learning_rate(self.recipe.optimizer.lr, step - 1)
                self._log_metrics({"loss": loss, "lr": rate}, step)
        self.state.losses += losses

    def _log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics(metrics, step)

    @contextmanager
    def _use_weights(self, weights: Weights) -> Iterator[None]:
        """Give the model `weights` inside the block. Without any, it keeps its own."""
        previous = copy_weights(self.model.state_dict()) if weights else {}
        if weights:
            self.model.load_state_dict(weights)
        yield
        if weights:
            self.model.load_state_dict(previous)

    def _raise_divergence(self, cause: str) -> NoReturn:
        note = f"The checkpoint of step {self.saved_step} is preserved. " if self.saved_step else ""
        raise PcpError(f"{cause}, so {self.directory.path} stops. {note}Try a lower optimizer.lr.")

    def _check_weights(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.model.state_dict().values()):
            self._raise_divergence(f"The weights are not finite after step {self.state.step}")

    def _run_validation(self) -> None:
        state, metric = self.state, self.monitored_metric
        broadcast_buffers(self.fabric, self.model)
        self._check_weights()
        with self._use_weights(self.average):
            if self.average:
                broadcast_buffers(self.fabric, self.model)
            images = self.experiment.image_sets["validation"]
            score = score_set(self.context, self.model.eval(), images, [metric])[metric]
            if math.isnan(score):
                self._raise_divergence(f"The validation {metric} is nan after step {state.step}")
            is_best = state.best_score is None or self.sign * score >= self.sign * state.best_score
            if is_best:
                state.best_step, state.best_score = state.step, score
                self.best_weights = copy_weights(self.model.state_dict(), "cpu")
        self.rates.set_training_mode()
        self._log_metrics({f"validation_{metric}": score}, state.step)
        loss, rate = sum(state.losses) / len(state.losses), self.optimizer.param_groups[0]["lr"]
        row = {"step": state.step, "lr": rate, "loss": loss, f"validation_{metric}": score}
        state.history.append(row)
        state.losses = []
        self.reporter.log_message(
            f"step {state.step}/{self.schedule.step_count}  loss {loss:.4g}  "
            f"validation {metric} {score:.5g}{'  (best)' if is_best else ''}"
        )
        self._save_checkpoint()
        self._write_progress(save_model=is_best)

    def _save_checkpoint(self) -> None:
        if self.fabric.is_global_zero:
            self._check_weights()
            for logger in self.loggers:  # first, so that a crash repeats steps and skips none
                logger.save()
            checkpoint = {
                "model": self.model.state_dict(),
                "best_model": self.best_weights,
                "average": self.average,
                "optimizer": self.optimizer.state_dict(),
                "precision": self.fabric.strategy.precision.state_dict(),
                "state": asdict(self.state),
            }
            write_state(self.directory.checkpoint_path, checkpoint)
        self.saved_step, self.saved_time = self.state.step, time.monotonic()

    def _write_progress(self, *, save_model: bool) -> None:
        """Write the files derived from the checkpoint. A crash before this loses no data."""
        if self.fabric.is_global_zero:
            if save_model:
                with self._use_weights(self.best_weights):
                    save(self.model, self.directory.model_path, overwrite=True)
            history = self.state.history
            self.directory.write_history(history)
            draw_curves(self.directory.path / "curves.png", history, self.monitored_metric)
