"""The CUDA path, which needs only torch, timm, pyarrow and scikit-learn, and no download.

It runs the decoders, engine and networks as a job does, but with no store. Weights are random,
since speed does not depend on them. Each side runs once before it is timed.
"""

import functools
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import resources
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import timm
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.bench import Agreement, Bench, Comparison, Report, cosine, equal
from benchmarks.inputs import dictionary_and_signals, originals
from benchmarks.peers.eager import Radiographs, normalised
from benchmarks.peers.extraction import SIZES
from benchmarks.peers.fine_tuning import Loop
from benchmarks.peers.pillow import read
from benchmarks.timing import medians, timed
from cxrflow.engine.inline import InlineEngine
from cxrflow.hardware import usable_cores
from cxrflow.hashing import content_hash
from cxrflow.heads import omp
from cxrflow.imaging.isolated import Decoders
from cxrflow.imaging.signature import signature
from cxrflow.nets.network import Network, dump_network, load_network
from cxrflow.nets.runtime.inference import Extractor
from cxrflow.nets.specs import Augmentation, NetworkConfig, Phase, Schedule, Tap
from cxrflow.nets.training.augmentation import apply_changes
from cxrflow.nets.training.loop import Examples, FineTuning
from cxrflow.tasks.task import MultiClass

Study = Callable[[Bench], Report]
Decode = Callable[[Path, list[int]], dict[int, np.ndarray]]

_WORK_BATCH = 16


def _on_a_gpu(study: Study) -> Study:
    @functools.wraps(study)
    def checked(bench: Bench) -> Report:
        if not torch.cuda.is_available():
            yield "skipped: there is no GPU"
            return
        yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
        yield from study(bench)

    return checked


@_on_a_gpu
def extraction(bench: Bench) -> Report:
    paths = _repeated(originals(bench), bench.scaled(8_192))
    with _decoder(paths) as (decoder, decode):
        for names in (["resnet50"], list(SIZES)):
            yield from _extraction(bench, paths, names, decoder, decode)


def _extraction(
    bench: Bench, paths: list[Path], names: list[str], decoder: str, decode: Decode
) -> Report:
    files = {name: _random_weights(bench, name) for name in names}
    extractors = [Extractor(files[name], Tap(), SIZES[name], "cuda", "bf16") for name in names]
    sizes = sorted({SIZES[name] for name in names})

    def decoded(rows: range) -> dict[int, np.ndarray]:
        images = []
        for row in rows:
            images.append(decode(paths[row], sizes))
            signature(images[-1][224])
        return {size: np.stack([image[size] for image in images]) for size in sizes}

    def features(pixels: dict[int, np.ndarray]) -> list[np.ndarray]:
        return [e(pixels[SIZES[name]]) for name, e in zip(names, extractors, strict=True)]

    cached = _through_engine(decoded, len(paths))
    decoding, _ = timed(lambda: _through_engine(decoded, len(paths)))
    from_files, ours = timed(lambda: _through_engine(lambda r: features(decoded(r)), len(paths)))
    from_pixels, _ = timed(
        lambda: _through_engine(lambda rows: features(cached[rows[0] // _WORK_BATCH]), len(paths))
    )

    models = {name: load_network(files[name]).backbone.cuda() for name in names}
    with torch.inference_mode():
        exact = [
            model(normalised(torch.from_numpy(cached[0][SIZES[name]]).cuda(), model)).cpu().numpy()
            for name, model in models.items()
        ]
    agreement = cosine(zip(ours[0], exact, strict=True))
    seconds, batch = min((_tuned_loop(models, paths, size), size) for size in (32, 128))
    work = f"{' + '.join(names)}, {len(paths):,} images"
    loop = f"tuned DataLoader loop over the PNGs (batch {batch})"
    yield Comparison(f"{work} from pixels", loop, from_pixels, seconds, agreement)
    yield Comparison(f"{work} from PNGs", loop, from_files, seconds, agreement)
    yield Comparison(f"{work} from PNGs", f"{decoder} alone", from_files, decoding, agreement)


def _through_engine(work: Callable[[range], object], count: int) -> list:
    results: dict[int, object] = {}

    def stage(batch: pa.Table) -> dict[str, pa.Table]:
        start = batch["start"][0].as_py()
        results[start] = work(range(count)[start : start + _WORK_BATCH])
        return {}

    stage.on_gpu = True  # type: ignore[attr-defined]
    batches = [pa.table({"start": [start]}) for start in range(0, count, _WORK_BATCH)]
    list(InlineEngine("cuda").map(lambda slot: stage, batches, wants_gpu=True))
    return [results[start] for start in sorted(results)]


@contextmanager
def _decoder(paths: list[Path]) -> Iterator[tuple[str, Decode]]:
    """cxrflow reads PNGs with imagecodecs and kornia-rs. Without them, Pillow stands in."""
    if find_spec("imagecodecs") and find_spec("kornia_rs"):
        decoders, ids = Decoders(), {path: content_hash(path.read_bytes()) for path in set(paths)}
        yield (
            "cxrflow's decoders",
            lambda path, sizes: decoders.decode(path, ids[path], sizes).pixels,
        )
        return
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:
        yield "Pillow", lambda path, sizes: pool.submit(read, path, sizes).result()


@torch.inference_mode()
def _tuned_loop(models: dict[str, torch.nn.Module], paths: list[Path], batch: int) -> float:
    def run() -> None:
        parts = []
        for pixels in loader:
            for name, model in models.items():
                images = normalised(pixels[SIZES[name]].cuda(non_blocking=True), model)
                with torch.autocast("cuda", torch.bfloat16):
                    parts.append(model(images.contiguous(memory_format=torch.channels_last)))
        torch.cat([part.flatten() for part in parts]).cpu()

    for model in models.values():
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    loader = _loader(paths, [SIZES[name] for name in models], batch)
    with torch.backends.cudnn.flags(True, benchmark=True):
        run()
        return timed(run)[0]


@_on_a_gpu
def fine_tuning(bench: Bench) -> Report:
    paths = _repeated(originals(bench), bench.scaled(1_024))
    labels = np.arange(len(paths)) % len(set(paths)) % 3
    for recipe in ("transfer", "augmented-ensemble"):
        file = resources.files("cxrflow.models.recipes") / "builtin" / f"{recipe}.toml"
        fields = tomllib.loads(file.read_text())
        (settings,) = fields["schedules"].values()
        phases = tuple(Phase(**phase | {"epochs": 2}) for phase in settings["phases"])
        schedule = Schedule(
            phases,
            settings["optimizer"],
            settings["batch_size"],
            freeze_batch_norm=settings.get("freeze_batch_norm", False),
            augmentation=Augmentation(**settings["augmentation"]),
        )
        totals = np.zeros(2)
        for network in fields["networks"].values():
            row = _fine_tuning(bench, paths, labels, schedule, network)
            totals += row.ours, row.theirs
            yield row
        yield f"{recipe}: {totals[1] / totals[0]:.2f}x as fast in all"


def _fine_tuning(
    bench: Bench, paths: list[Path], labels: np.ndarray, schedule: Schedule, network: dict
) -> Comparison:
    """The second epoch of each phase. Both sides get the same weights and batches."""
    size = network["size"]
    decoded = {path: read(path, [size])[size] for path in set(paths)}
    examples = Examples(np.stack([decoded[path] for path in paths]), labels)
    tuning = FineTuning(
        _random_weights(bench, network["backbone"]),
        schedule,
        examples,
        None,
        task=MultiClass(("a", "b", "c")),
        size=size,
        stem_kernel=network.get("stem_kernel"),
        seed=0,
        device="cuda",
        precision="bf16",
    )
    (start := bench.scratch / "start").write_bytes(tuning.weights())
    history = list(tuning.epochs())

    theirs, losses, peer = 0.0, [], load_network(start)
    plans = [tuning.plan(e.epoch, schedule.phases[e.phase - 1]) for e in history]
    rows = [batch.rows.tolist() for plan in plans for batch in plan]
    loaded = iter(_loader(paths, [size], rows))

    def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch, pixels in zip(plans[epoch], loaded, strict=False):
            wanted = torch.from_numpy(labels[batch.rows]).pin_memory().cuda(non_blocking=True)
            yield apply_changes(pixels[size].cuda(non_blocking=True), batch.changes), wanted

    with torch.backends.cudnn.flags(True, benchmark=True):
        for number, phase in enumerate(schedule.phases):
            loop = Loop(peer, schedule, phase, "cuda")
            losses.append(loop.epoch(batches(2 * number)))
            theirs += timed(functools.partial(loop.epoch, batches(2 * number + 1)))[0]
    found, expected = history[0].loss, losses[0]
    return Comparison(
        f"{network['backbone']} at {size} px, an epoch of each phase on {len(paths):,} images",
        "tuned DataLoader loop over the PNGs",
        sum(epoch.seconds for epoch in history[1::2]),
        theirs,
        Agreement(f"first loss {found:.3f} and {expected:.3f}", abs(found - expected) < 0.05),
    )


@_on_a_gpu
def pursuit(bench: Bench) -> Report:
    atoms, signals = dictionary_and_signals(bench)
    gpu, cpu = (functools.partial(omp, atoms, signals, 50, device=d) for d in ("cuda", "cpu"))
    agreement = equal("atoms", gpu()[0], cpu()[0], 0.99)
    seconds = medians(5, gpu) + medians(1, cpu)
    yield Comparison(f"{len(signals):,} signals", f"{usable_cores()} cores", *seconds, agreement)


def _repeated(paths: list[Path], count: int) -> list[Path]:
    return [paths[number % len(paths)] for number in range(count)]


def _loader(paths: list[Path], sizes: list[int], batches: int | list[list[int]]) -> DataLoader:
    return DataLoader(
        Radiographs(paths, sizes),
        batch_size=batches if isinstance(batches, int) else 1,
        batch_sampler=None if isinstance(batches, int) else batches,
        num_workers=usable_cores(),
        pin_memory=True,
        persistent_workers=True,
    )


def _random_weights(bench: Bench, name: str) -> Path:
    path = bench.scratch / name
    if not path.exists():
        torch.manual_seed(0)
        backbone = timm.create_model(name, num_classes=0)
        # A new norm that is zero would switch its branch off, and zeros are quick to compute.
        for layer in backbone.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.data.clamp_(min=0.2)
        published = backbone.pretrained_cfg
        config = NetworkConfig(name, SIZES[name], published["mean"], published["std"])
        path.write_bytes(dump_network(config, Network(config, backbone).state_dict()))
    return path
