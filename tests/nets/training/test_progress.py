import pytest

from cxrflow.nets.specs import Epoch, Phase, Schedule
from cxrflow.nets.training.progress import next_epoch


def follow(schedule, validation_losses):
    history = []
    while upcoming := next_epoch(schedule, history):
        loss = validation_losses[len(history)]
        history.append(Epoch(len(history) + 1, *upcoming, 1, 0, loss, 0, 0))
    return history


def test_the_rate_decays_within_a_phase_and_starts_afresh_in_the_next():
    history = follow(Schedule((Phase(3, 0.6), Phase(2, 0.3)), decay=0.5), [None] * 5)
    assert [epoch.rate for epoch in history] == pytest.approx([0.6, 0.4, 0.2, 0.3, 0.2])


def test_patience_ends_a_phase_and_the_next_gets_its_own():
    schedule = Schedule((Phase(9), Phase(9)), patience=2)
    history = follow(schedule, [5, 6, 4, 4, 7, 6, 3, 5, 5, 1])
    assert [epoch.phase for epoch in history] == [1] * 5 + [2] * 4


def test_without_validation_every_epoch_runs():
    assert len(follow(Schedule((Phase(4),), patience=1), [None] * 4)) == 4
