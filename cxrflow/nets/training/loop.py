"""Fine-tuning a network, an epoch at a time, so that it can stop and resume between any two."""

import copy
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import forbid_tf32
from cxrflow.nets.network import Network, dump_network, load_network
from cxrflow.nets.runtime.inference import tap_shape
from cxrflow.nets.specs import Epoch, Phase, Schedule, Tap
from cxrflow.nets.training.batches import Batch, Examples, plan_epoch, stream
from cxrflow.nets.training.checkpoint import Checkpoint
from cxrflow.nets.training.passes import Objective, Pass, TrainingForward, set_mode
from cxrflow.nets.training.progress import best_epoch, next_epoch

# Reading the loss makes the host wait for a GPU, so it is not read at every step.
_STEPS_BETWEEN_CHECKS = 8
_TIMED_IMAGES = 4


class FineTuning:
    """The fine-tuning of the network in `base` for `task`, with a new output layer.

    All randomness comes from the seed and the epoch's number. On a CPU with the same number of
    threads, a run that is restored from a checkpoint therefore equals one that never stopped.
    """

    def __init__(
        self,
        base: Path,
        schedule: Schedule,
        train: Examples,
        validation: Examples | None,
        *,
        task: Objective,
        size: int,
        stem_kernel: int | None,
        seed: int,
        device: str,
        precision: str,
    ) -> None:
        classes = len(task.classes)
        if classes < (2 if task.exclusive else 1) or len(train.targets) < 2:
            raise CxrflowError(
                "Fine-tuning needs at least two classes or one finding, and two training images."
            )
        if validation is not None and len(validation.targets) == 0:
            validation = None
        for examples in filter(None, (train, validation)):
            examples.check(size)
        if device == "cuda":
            forbid_tf32()
        self.history: list[Epoch] = []
        self._base, self._task = base, task
        self._schedule, self._train, self._validation = schedule, train, validation
        self._seed, self._device, self._precision = seed, device, precision
        with self._randomness(epoch=0):
            self._network = _starting_network(base, classes, size, stem_kernel)
        weights = task.class_weights(train.targets) if schedule.class_weights else np.ones(classes)
        if not task.exclusive:
            _start_at_prevalence(self._network.output, task.prevalence(train.targets), weights)
        with self._within_memory():
            self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._class_weights = torch.tensor(weights, dtype=torch.float32, device=device)
        self._best: dict[str, Tensor] = {}
        self._optimizer: torch.optim.Optimizer | None = None

    def epochs(self) -> Iterator[Epoch]:
        """Train what remains of the schedule, yielding each epoch as it ends."""
        step = None
        while upcoming := next_epoch(self._schedule, self.history):
            started, learning_rate = time.perf_counter(), upcoming.learning_rate
            number, phase = len(self.history) + 1, self._schedule.phases[upcoming.phase - 1]
            set_mode(self._network, phase.trains, self._schedule.freeze_batch_norm)
            if step is None or self._optimizer is None:
                step = self._pass()
            self._optimizer = self._optimizer or self._new_optimizer(self._network, phase)
            self._optimizer.param_groups[0]["lr"] = learning_rate
            with self._randomness(number), self._within_memory():
                training = self._run(step, self._train, self.plan(number, phase), self._optimizer)
            validation = self._validate()
            self._check_finite(learning_rate, training[0], validation[0] or 0)
            seconds = time.perf_counter() - started
            fields = (upcoming.phase, learning_rate, *training, *validation, seconds)
            self._end(Epoch(number, *fields))
            yield self.history[-1]

    def plan(self, epoch: int, phase: Phase) -> list[Batch]:
        """The batches of the epoch with this number."""
        augmentation = self._schedule.augmentation if phase.augment else None
        _, rng = self._draws(epoch)
        return plan_epoch(len(self._train.targets), self._schedule.batch_size, augmentation, rng)

    def weights(self) -> bytes:
        """The weights file of the network as it is, or at its best if the schedule keeps that."""
        state = self._network.state_dict()
        if self._best and self._best.keys() != self._changed_state().keys():
            # The best epoch came before the backbone was unfrozen, so it has the base's backbone.
            base = load_network(self._base)
            base = base.at(self._network.config.side * (2 if base.stem else 1))
            state |= base.backbone.state_dict(prefix="backbone.")
        return dump_network(self._network.config, state | self._best)

    def checkpoint(self) -> bytes:
        """All that `restore` needs to go on from the end of the latest epoch."""
        is_latest = best_epoch(self.history) == len(self.history)
        return Checkpoint(
            self._settings(),
            self.history,
            self._changed_state(),
            {} if is_latest else self._best,
            {} if self._optimizer is None else self._optimizer.state_dict()["state"],
        ).dump()

    def restore(self, checkpoint: bytes) -> None:
        """Go on from a checkpoint of a fine-tuning with the same settings, before any epoch."""
        saved = Checkpoint.load(checkpoint)
        if saved.settings != self._settings() or self.history:
            raise CxrflowError(
                "This checkpoint belongs to another fine-tuning, or this one has already begun. "
                "Restore it into a new one with the same network, schedule, labels and seed."
            )
        self.history = list(saved.history)
        self._network.load_state_dict(saved.network, strict=False)
        self._best = saved.best
        self._remember_if_best()
        if saved.optimizer:
            phase = self._schedule.phases[self.history[-1].phase - 1]
            self._optimizer = self._new_optimizer(self._network, phase)
            parameters = self._optimizer.param_groups[0]["params"]
            # Fused optimisers assume that state has its parameter's memory layout, which neither
            # safetensors nor load_state_dict keeps.
            for position, state in saved.optimizer.items():
                for name in state.keys() - {"step"}:
                    state[name] = torch.empty_like(parameters[position]).copy_(state[name])
            groups = self._optimizer.state_dict()["param_groups"]
            self._optimizer.load_state_dict({"state": saved.optimizer, "param_groups": groups})

    def estimate_seconds(self) -> float:
        """Roughly how long the rest of the schedule takes, if no phase ends early."""
        upcoming = next_epoch(self._schedule, self.history)
        if upcoming is None:
            return 0.0
        network = copy.deepcopy(self._network)
        validated = 0 if self._validation is None else len(self._validation.targets)
        timings: dict[str, tuple[float, float, float]] = {}
        seconds = 0.0
        with self._randomness(epoch=0):
            for number, phase in list(enumerate(self._schedule.phases, 1))[upcoming.phase - 1 :]:
                if phase.trains not in timings:
                    timings[phase.trains] = self._time_step(network, phase)
                forward, backward, update = timings[phase.trains]
                plan = self.plan(0, phase)
                shown = sum(len(batch.rows) for batch in plan)
                epochs = phase.epochs - sum(epoch.phase == number for epoch in self.history)
                seconds += epochs * (
                    (shown + validated) * forward + shown * backward + len(plan) * update
                )
        return seconds

    def _time_step(self, network: Network, phase: Phase) -> tuple[float, float, float]:
        """Seconds for an image's forward pass, for its backward pass, and for an update."""
        set_mode(network, phase.trains, self._schedule.freeze_batch_norm)
        logits = TrainingForward(network, self._device, self._precision)
        optimizer = self._new_optimizer(network, replace(phase, rate=1e-12))
        batch_size, size = self._schedule.batch_size, network.config.size
        count = min(batch_size, _TIMED_IMAGES) if self._device == "cpu" else batch_size
        pixels = torch.rand(count, size, size, device=self._device) * 255
        for _ in range(2):  # the first step also pays for allocation and for choosing kernels
            marks = [self._clock()]
            loss = logits(pixels).square().mean()
            marks.append(self._clock())
            loss.backward()
            marks.append(self._clock())
            optimizer.step()
            optimizer.zero_grad()
            marks.append(self._clock())
        forward, backward, update = np.diff(marks).tolist()
        return forward / count, backward / count, update

    def _clock(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def _randomness(self, epoch: int) -> Iterator[None]:
        """Seed an epoch, dropout included, and leave the process's own generators as they were."""
        seed, _ = self._draws(epoch)
        with torch.random.fork_rng([torch.cuda.current_device()] if self._device == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if self._device == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        """The batch size decides the weights, so it is never lowered automatically."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise CxrflowError(
                f"The GPU has too little free memory to train {self._network.config.backbone} in "
                f"batches of {self._schedule.batch_size}. Lower the schedule's batch_size."
            ) from error

    def _draws(self, epoch: int) -> tuple[int, np.random.Generator]:
        """An epoch's seed for torch, and the generator of its plan."""
        rng = np.random.default_rng([self._seed % 2**64, epoch])
        return int(rng.integers(2**63)), rng

    def _pass(self) -> Pass:
        return Pass(self._network, self._task, self._class_weights, self._device, self._precision)

    def _new_optimizer(self, network: Network, phase: Phase) -> torch.optim.Optimizer:
        schedule = self._schedule
        trained = [
            parameter
            for name, parameter in network.named_parameters()
            if phase.trains == "all" or not name.startswith("backbone.")
        ]
        if schedule.optimizer == "adam":
            return torch.optim.Adam(
                trained, phase.rate, weight_decay=schedule.weight_decay, fused=True
            )
        return torch.optim.SGD(
            trained, phase.rate, schedule.momentum, weight_decay=schedule.weight_decay, fused=True
        )

    def _run(
        self,
        step: Pass,
        examples: Examples,
        plan: list[Batch],
        optimizer: torch.optim.Optimizer | None,
    ) -> tuple[float, float]:
        """The mean loss and the accuracy over `plan`, trained on if `optimizer` is given."""
        totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        for count, (pixels, targets) in enumerate(stream(examples, plan, self._device), 1):
            totals += step(pixels, targets)
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()
            if count % _STEPS_BETWEEN_CHECKS == 0 and not totals[0].isfinite():
                break
        mean_loss, accuracy = (totals / sum(len(batch.rows) for batch in plan)).tolist()
        return mean_loss, accuracy

    def _validate(self) -> tuple[float | None, float | None]:
        if self._validation is None:
            return None, None
        set_mode(self._network, "nothing")
        count = len(self._validation.targets)
        plan = plan_epoch(count, self._schedule.batch_size, None, np.random.default_rng(0))
        return self._run(self._pass(), self._validation, plan, None)

    def _check_finite(self, learning_rate: float, *losses: float) -> None:
        # The last step of an epoch can ruin the weights with no loss to show it.
        total = torch.stack([parameter.detach().sum() for parameter in self._network.parameters()])
        if not math.isfinite(sum(losses) + total.sum().item()):
            raise CxrflowError(
                f"Fine-tuning {self._network.config.backbone} diverged in epoch "
                f"{len(self.history) + 1}: the loss is not finite at learning rate "
                f"{learning_rate:g}. Lower that phase's rate."
            )

    def _end(self, epoch: Epoch) -> None:
        self.history.append(epoch)
        self._remember_if_best()
        upcoming = next_epoch(self._schedule, self.history)
        if upcoming is None or upcoming.phase != epoch.phase:
            self._optimizer = None

    def _remember_if_best(self) -> None:
        if self._schedule.keep_best and best_epoch(self.history) == len(self.history):
            self._best = {name: t.to("cpu", copy=True) for name, t in self._changed_state().items()}

    def _changed_state(self) -> dict[str, Tensor]:
        """The state dict, less the backbone for as long as that is still the base's."""
        state = self._network.state_dict()
        if any(self._schedule.phases[epoch.phase - 1].trains == "all" for epoch in self.history):
            return state
        return {name: value for name, value in state.items() if not name.startswith("backbone.")}

    def _settings(self) -> str:
        counts = self._task.positives(self._train.targets).sum(axis=0)
        # Stored checkpoints end their counts at the last class that has an image.
        counts = np.trim_zeros(counts, "b").tolist()
        config = asdict(self._network.config)
        return json.dumps([config, asdict(self._schedule), self._seed, counts])


def _starting_network(base: Path, classes: int, size: int, stem_kernel: int | None) -> Network:
    parent = load_network(base)
    fine_tuned = parent.config.classes is not None
    if fine_tuned and parent.config.stem_kernel != stem_kernel:
        raise CxrflowError(
            f"The model to start from has stem kernel {parent.config.stem_kernel}, and this one "
            f"has {stem_kernel}. Give both the same stem, or start from pretrained weights."
        )
    config = replace(parent.config, size=size, stem_kernel=stem_kernel, classes=classes)
    network = Network(config, parent.backbone).eval()
    if fine_tuned:
        network.stem = parent.stem
    tap_shape(network, Tap(), size)  # refuses a size that the backbone cannot take
    return network


@torch.no_grad()
def _start_at_prevalence(
    output: torch.nn.Linear, prevalence: np.ndarray, class_weights: np.ndarray
) -> None:
    """Start sigmoid outputs at the constant with the least loss.

    From even odds, the first epochs would bend the backbone only to learn that findings are rare.
    Random weights would be noise that a rare finding's few positives never train away.
    """
    output.weight.zero_()
    output.bias.copy_(torch.from_numpy(np.log(class_weights * prevalence / (1 - prevalence))))
