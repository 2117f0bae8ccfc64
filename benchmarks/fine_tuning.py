"""An epoch of each of the ensemble's phases, for each of its networks."""

import copy
from dataclasses import replace

import numpy as np
import torch

from benchmarks.bench import Bench, Comparison, Report, cosine, equal
from benchmarks.inputs import originals
from benchmarks.peers.fine_tuning import Loop
from benchmarks.peers.pillow import read
from benchmarks.timing import in_new_process, timed
from cxrflow.hardware import keep_freed_memory
from cxrflow.models.recipes.loading import load_recipe
from cxrflow.nets.devices import resolve
from cxrflow.nets.network import Network, load_network
from cxrflow.nets.specs import Schedule
from cxrflow.nets.training.batches import stream
from cxrflow.nets.training.loop import Examples, FineTuning
from cxrflow.nets.weights import fetch_weights
from cxrflow.tasks.task import MultiClass

_IMAGES, _HELD_OUT = 48, 8

Outcome = tuple[float, np.ndarray, np.ndarray]
"""Seconds, and the trained network's features and labels for images that it did not see."""


def compare(bench: Bench) -> Report:
    """Both sides start from the same weights and see the same batches.

    The peer's are decoded and augmented before its clock starts. Ours includes the checkpoints.
    """
    totals, features, labels = np.zeros(2), [], []
    for name in load_recipe("augmented-ensemble").networks:
        (bench.scratch / "base").write_bytes(fetch_weights(name))
        ours, theirs = (in_new_process(side, bench, name) for side in (_ours, _theirs))
        totals += ours[0], theirs[0]
        features.append((ours[1], theirs[1]))
        labels.append((ours[2], theirs[2]))
        yield Comparison(name, "plain loop", ours[0], theirs[0], cosine(features[-1:]))
    agreement = cosine(features) & equal("labels", *zip(*labels, strict=True), least=0.99)
    yield Comparison(f"all four, {bench.scaled(_IMAGES)} images", "plain loop", *totals, agreement)


def _ours(bench: Bench, name: str) -> Outcome:
    keep_freed_memory()
    tuning, _, _, unseen = _prepared(bench, name)
    seconds, _ = timed(lambda: [len(tuning.checkpoint()) for _ in tuning.epochs()])
    return seconds, *_outputs(_network_of(tuning, bench), unseen)


def _theirs(bench: Bench, name: str) -> Outcome:
    tuning, schedule, examples, unseen = _prepared(bench, name)
    network, seconds = _network_of(tuning, bench), 0.0
    for number, phase in enumerate(schedule.phases, 1):
        batches = list(stream(examples, tuning.plan(number, phase), "cpu"))
        seconds += timed(lambda: Loop(network, schedule, phase, "cpu").epoch(batches))[0]  # noqa: B023
    return seconds, *_outputs(network, unseen)


def _prepared(bench: Bench, name: str) -> tuple[FineTuning, Schedule, Examples, np.ndarray]:
    recipe = load_recipe("augmented-ensemble")
    network, (schedule,) = recipe.networks[name], recipe.schedules.values()
    schedule = replace(schedule, phases=tuple(replace(p, epochs=1) for p in schedule.phases))
    size, paths = network.size or 0, originals(bench)[: bench.scaled(_IMAGES) + _HELD_OUT]
    pixels = np.stack([read(path, [size])[size] for path in paths])
    _, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    examples = Examples(pixels[_HELD_OUT:], labels[_HELD_OUT:])
    tuning = FineTuning(
        bench.scratch / "base",
        schedule,
        examples,
        None,
        task=MultiClass(tuple(map(str, range(max(2, labels.max() + 1))))),
        size=size,
        stem_kernel=network.stem_kernel,
        seed=0,
        device="cpu",
        precision=resolve("cpu", bench.precision)[1],
    )
    return tuning, schedule, examples, pixels[:_HELD_OUT]


def _network_of(tuning: FineTuning, bench: Bench) -> Network:
    (bench.scratch / "weights").write_bytes(tuning.weights())
    return copy.deepcopy(load_network(bench.scratch / "weights"))


@torch.no_grad()
def _outputs(network: Network, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In fp32, with the stem's norm on this batch: after so few steps its average is no guide."""
    network.eval().stem.train()
    features = network.backbone(network.prepare(torch.from_numpy(pixels)))
    return features.numpy(), network.output(features).argmax(1).numpy()
