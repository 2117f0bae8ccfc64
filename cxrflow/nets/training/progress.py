"""Where a schedule stands, worked out from the epochs that have run."""

from typing import NamedTuple

from cxrflow.nets.specs import Epoch, Schedule


class Upcoming(NamedTuple):
    """The phase, counted from 1, and the learning rate of the epoch to run next."""

    phase: int
    learning_rate: float


def next_epoch(schedule: Schedule, history: list[Epoch]) -> Upcoming | None:
    """What follows `history`, or None when the schedule is over."""
    phase = history[-1].phase if history else 0
    if history:
        done = sum(epoch.phase == phase for epoch in history)
        best = best_epoch(history)
        stalled = 0 if best is None else min(done, len(history) - best)
        improving = schedule.patience is None or stalled < schedule.patience
        if improving and done < schedule.phases[phase - 1].epochs:
            return Upcoming(phase, history[-1].rate / (1 + schedule.decay * done))
    if phase == len(schedule.phases):
        return None
    return Upcoming(phase + 1, schedule.phases[phase].rate)


def best_epoch(history: list[Epoch]) -> int | None:
    """The first epoch with the lowest validation loss, or None if there is no such loss."""
    losses = [(e.validation_loss, e.epoch) for e in history if e.validation_loss is not None]
    return min(losses)[1] if losses else None
