"""Fine-tuning, as one resumable task for each network and fit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cxrflow.engine.contract import Engine, Slot
from cxrflow.graph.builtin import pixels
from cxrflow.graph.compute import RAY_WORTH_PASSES
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.graph.user.records import StepRecord
from cxrflow.hardware import keep_freed_memory, usable_cores
from cxrflow.hashing import fingerprint
from cxrflow.nets.named_code import NAMED_CODE, NamedCode
from cxrflow.nets.specs import Epoch, Schedule
from cxrflow.options import Execution
from cxrflow.progress import duration
from cxrflow.store import weights as records
from cxrflow.store.directory import Store
from cxrflow.tasks.task import Task

if TYPE_CHECKING:
    from cxrflow.nets.training.loop import FineTuning

_PASSES_PER_EXAMPLE = 3  # forward, and backward for inputs and for weights
_PASSES_WORTH_AN_ESTIMATE = 3_000

Labelled = tuple[list[str], list[Any]]
"""Image ids and their targets."""


@dataclass(frozen=True)
class FineTuningRun:
    """One network to fine-tune on one fit. Calling it on a worker trains, yielding each epoch
    and at last the hash of the weights."""

    network: str
    title: str
    store: Store
    execution: Execution
    base: str
    schedule: Schedule
    size: int
    stem_kernel: int | None
    task: Task
    seed: int
    train: Labelled
    validation: Labelled
    step: StepRecord | None = None
    """What gives its pictures, in place of the whole images."""
    code: NamedCode = field(default_factory=lambda: NAMED_CODE)
    """It travels with the task, so that a worker can build a user's module."""

    @property
    def pictures(self) -> Step:
        return self.step.pictures(self.size) if self.step else pixels(self.size)

    @cached_property
    def key(self) -> str:
        network = self.base, self.pictures.name, self.stem_kernel, len(self.task.classes)
        return fingerprint(network, asdict(self.schedule), self.seed, self.train, self.validation)

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.schedule.phases)

    @property
    def passes(self) -> int:
        return _PASSES_PER_EXAMPLE * self.epochs * len(self.train[0])

    def weights(self) -> str | None:
        return records.fine_tuned(self.store).get(self.key)

    def __call__(self, slot: Slot) -> Iterator[Epoch | str]:
        with self._resumed(slot) as tuning:
            yield from list(tuning.history)
            for epoch in tuning.epochs():
                self.store.checkpoints.save(self.key, tuning.checkpoint())
                yield epoch
            yield self.store.artifacts.put(tuning.weights())

    def estimate(self, slot: Slot) -> Iterator[float]:
        """Yield the core-seconds that remain, if the work would run on a CPU."""
        if self.execution.on(slot.gpu)[0] == "cpu":
            with self._resumed(slot) as tuning:
                yield tuning.estimate_seconds() * slot.cores

    @contextmanager
    def _resumed(self, slot: Slot) -> Iterator["FineTuning"]:
        from cxrflow.nets.devices import torch_threads
        from cxrflow.nets.training.loop import Examples, FineTuning

        def examples(ids: list[str], labels: list[Any]) -> Examples:
            return Examples(self.pictures.rows(self.store, ids), np.array(labels))

        keep_freed_memory()
        device, precision = self.execution.on(slot.gpu)
        with torch_threads(slot.cores):
            tuning = FineTuning(
                self.store.artifacts.path(self.base),
                self.schedule,
                examples(*self.train),
                examples(*self.validation) if self.validation[0] else None,
                task=self.task,
                size=self.size,
                stem_kernel=self.stem_kernel,
                seed=self.seed,
                device=device,
                precision=precision,
            )
            if (checkpoint := self.store.checkpoints.load(self.key)) is not None:
                tuning.restore(checkpoint)
            yield tuning


def fine_tune(job: Job, trainings: Sequence[FineTuningRun]) -> None:
    """Give each training its weights, unless the store has them."""
    pending = list({t.key: t for t in trainings if t.weights() is None}.values())
    if not pending:
        return
    passes = sum(training.passes for training in pending)
    engine = job.engines.pick(large=len(pending) > 1 and passes >= RAY_WORTH_PASSES)
    if passes >= _PASSES_WORTH_AN_ESTIMATE:
        pending = _longest_first(job, engine, pending)

    reported: Counter[int] = Counter()
    with job.progress.count("Fine-tuning", sum(t.epochs for t in pending), "epochs") as advance:
        for index, event in engine.fan_out(pending):
            training = pending[index]
            if isinstance(event, Epoch):
                records.add_epoch(job.store, training.key, asdict(event))
                job.progress.note(_describe(training, event))
                reported[index] += 1
                advance(1)
            else:
                records.add_fine_tuned(job.store, training.key, event)
                if spared := training.epochs - reported[index]:
                    advance(spared)


def _longest_first(job: Job, engine: Engine, pending: list[FineTuningRun]) -> list[FineTuningRun]:
    """Time each network on a CPU and say so. Long tasks go first, so that none ends alone."""
    samples = list({training.network: training for training in pending}.values())
    timed = engine.fan_out([training.estimate for training in samples])
    seconds = {samples[index].network: core_seconds for index, core_seconds in timed}
    if total := sum(seconds.get(training.network, 0) for training in pending):
        cores = usable_cores()
        job.progress.note(
            f"Fine-tuning on a CPU: about {duration(total / cores)} on {cores} "
            f"core{'s' * (cores > 1)} if every epoch runs. Repeating the command resumes it."
        )
    return sorted(pending, key=lambda training: -seconds.get(training.network, 0))


def _describe(training: FineTuningRun, epoch: Epoch) -> str:
    text = f"{training.title} epoch {epoch.epoch}/{training.epochs}: "
    text += f"loss {epoch.loss:.4f}, accuracy {epoch.accuracy:.1%}"
    if epoch.validation_loss is not None:
        text += f"; validation {epoch.validation_loss:.4f}, {epoch.validation_accuracy:.1%}"
    return text
