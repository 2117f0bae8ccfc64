"""CUDA against the CPU. The weights are random, so these need no download."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import resolve
from cxrflow.nets.runtime.inference import Extractor
from cxrflow.nets.specs import Phase, Schedule, Tap
from cxrflow.nets.training import passes
from cxrflow.nets.training.loop import Examples, FineTuning
from cxrflow.tasks.task import MultiClass

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

PHASED = Schedule(
    (Phase(2, 1e-3, "head", augment=False), Phase(2, 1e-4)), "sgd", 4, freeze_batch_norm=True
)
PLAIN = Schedule((Phase(2, 1e-5),), "sgd", 8, decay=0.5, class_weights=True)


@pytest.fixture
def memory_limit():
    def limit(megabytes):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (megabytes << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def tuning(noise):
    def make(weights, schedule, stem, device, precision="fp32", count=30, size=64):
        labels = (np.arange(count) % 3 == 0).astype(int)
        pixels = noise(count, size) // 2 + (labels[:, None, None] * 120).astype(np.uint8)
        examples = Examples(pixels, labels)
        settings = {"task": MultiClass(("a", "b")), "size": size, "stem_kernel": stem, "seed": 0}
        return FineTuning(
            weights, schedule, examples, examples, **settings, device=device, precision=precision
        )

    return make


@pytest.mark.parametrize(("asked", "least"), [("fp32", 0.99999), ("auto", 0.999)])
@pytest.mark.parametrize("kind", ["pooled", "statistics", "map"])
def test_features_are_the_cpus_whatever_the_batch_and_thread(
    random_network, noise, least_cosine, kind, asked, least
):
    _, weights = random_network("resnet18")
    pixels = noise(300, 64)
    extractor = Extractor(weights, Tap(kind), 64, *resolve("cuda", asked))
    features = extractor(pixels)
    expected = Extractor(weights, Tap(kind), 64, "cpu", "fp32")(pixels[::10])
    assert features.dtype == expected.dtype
    assert least_cosine(features[::10], expected) > least
    with ThreadPoolExecutor(8) as pool:
        apart = list(pool.map(extractor, np.array_split(pixels[::-1], 41)))
    np.testing.assert_array_equal(np.concatenate(apart)[::-1], features)


def test_every_family_gives_the_cpus_features(family, random_network, noise, least_cosine):
    _, weights = random_network(family)
    pixels = noise(3, 64)
    expected = Extractor(weights, Tap(), 64, "cpu", "fp32")(pixels)
    for asked, least in (("fp32", 0.99999), ("auto", 0.995)):
        features = Extractor(weights, Tap(), 64, *resolve("cuda", asked))(pixels)
        assert least_cosine(features, expected) > least


def test_an_extractor_can_be_built_while_another_runs(random_network, noise):
    _, weights = random_network("resnet18")

    def features(_):
        extractor = Extractor(weights, Tap(), 64, "cuda", "fp32")
        return [extractor(noise(4, 64)) for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(features, range(6))
    assert all(np.array_equal(first, other) for other in others)


def test_a_dropped_extractor_gives_back_its_memory_and_threads(random_network, noise):
    _, weights = random_network("resnet18")
    held = []
    for _ in range(3):
        Extractor(weights, Tap(), 224, "cuda", "fp32")(noise(1, 224))
        gc.collect()
        for thread in threading.enumerate():
            if thread.name.startswith("cxrflow-gpu"):
                thread.join(10)
                assert not thread.is_alive()
        held.append(torch.cuda.memory_allocated())
    assert held[2] - held[0] < 1 << 20


def test_the_batch_is_halved_until_it_fits(random_network, noise, least_cosine, memory_limit):
    _, weights = random_network("resnet18")
    pixels = noise(40, 224)
    memory_limit(600)
    tight = Extractor(weights, Tap(), 224, "cuda", "fp32")
    features = tight(pixels)
    memory_limit(8000)
    roomy = Extractor(weights, Tap(), 224, "cuda", "fp32")
    assert tight.batch < roomy.batch
    assert least_cosine(features, roomy(pixels)) > 0.99999


def test_a_gpu_with_no_room_is_a_clear_error(random_network, tuning, memory_limit):
    _, weights = random_network("resnet18")
    memory_limit(20)
    with pytest.raises(CxrflowError, match="too little free memory"):
        Extractor(weights, Tap(), 1024, "cuda", "fp32")
    memory_limit(200)
    with pytest.raises(CxrflowError, match="batch_size"):
        list(tuning(weights, PLAIN, None, "cuda", size=1024, count=8).epochs())


@pytest.mark.parametrize(("schedule", "stem"), [(PHASED, 7), (PLAIN, None)], ids=["frozen", "live"])
def test_fine_tuning_makes_the_cpus_updates(random_network, tuning, schedule, stem, monkeypatch):
    captures = []
    capture = passes.capture
    monkeypatch.setattr(passes, "capture", lambda *a: captures.append(a) or capture(*a))
    _, weights = random_network("resnet10t")
    cpu, gpu = (tuning(weights, schedule, stem, device) for device in ("cpu", "cuda"))
    start = safetensors.torch.load(cpu.weights())
    for expected, found in zip(cpu.epochs(), gpu.epochs(), strict=True):
        assert found.loss == pytest.approx(expected.loss, rel=0.01)
        assert found.validation_loss == pytest.approx(expected.validation_loss, rel=0.01)
    assert len(captures) == len(schedule.phases)
    expected, found = (safetensors.torch.load(each.weights()) for each in (cpu, gpu))
    errors = [
        (found[name] - expected[name]).float().norm() / (expected[name] - before).float().norm()
        for name, before in start.items()
    ]
    assert torch.stack(errors).nanmedian() < 0.02


@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "live"])
def test_every_family_trains_as_it_would_without_a_graph(
    family, freeze, random_network, tuning, monkeypatch
):
    _, weights = random_network(family)
    schedule = Schedule((Phase(1, 1e-6),), "sgd", 4, freeze_batch_norm=freeze)
    settings = (weights, schedule, None, *resolve("cuda", "auto"), 16)
    (replayed,) = tuning(*settings).epochs()
    monkeypatch.setattr(passes.Pass, "_captured", lambda self, *_: self._eager)
    (eager,) = tuning(*settings).epochs()
    assert replayed.loss == pytest.approx(eager.loss, rel=0.03)


def test_a_fine_tuning_resumes_and_learns(random_network, tuning):
    _, weights = random_network("resnet10t")
    schedule = Schedule((Phase(8, 1e-3),), "adam", 8)
    first, second = (tuning(weights, schedule, 3, *resolve("cuda", "auto")) for _ in range(2))
    next(first.epochs())
    second.restore(first.checkpoint())
    assert [epoch.epoch for epoch in second.epochs()] == list(range(2, 9))
    assert second.history[-1].accuracy == 1
