"""From PNGs to committed features. Every side is a whole process, so start-up counts."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

import cxrflow
from benchmarks.bench import Agreement, Bench, Comparison, Report, cosine
from benchmarks.inputs import pngs
from benchmarks.peers.eager import pretrained
from benchmarks.peers.extraction import SIZES
from benchmarks.peers.openvino_script import convert
from benchmarks.timing import Finished, command, python
from cxrflow.hardware import usable_cores
from cxrflow.nets.devices import resolve

Features = Mapping[str, np.ndarray]

_IMAGES = 2_000
_TITLES = {"dataloader": "DataLoader loop", "ray_data": "Ray Data", "openvino_script": "OpenVINO"}


@dataclass(frozen=True)
class Peer:
    script: str
    batch: int
    workers: int

    def __str__(self) -> str:
        return f"{_TITLES[self.script]} (batch {self.batch}, {self.workers} workers)"


def resnet50(bench: Bench) -> Report:
    job = _Job(bench, ["resnet50"], trial_images=128)
    yield from job.against_peers(rounds=3)
    yield from job.on_ray()


def four_backbones(bench: Bench) -> Report:
    yield from _Job(bench, list(SIZES), trial_images=32).against_peers(rounds=1)


class _Job:
    def __init__(self, bench: Bench, backbones: list[str], trial_images: int) -> None:
        self.bench, self.backbones, self.name = bench, backbones, "+".join(backbones)
        self.count, self.trial_count = bench.scaled(_IMAGES), bench.scaled(trial_images)
        for backbone in backbones:
            pretrained(backbone)  # No side pays for the download.
        self.converted = bench.kept(f"openvino-{self.name}", lambda to: convert(backbones, to))
        self.stores, self.precision = 0, resolve("cpu", bench.precision)[1]

    def against_peers(self, rounds: int) -> Report:
        cores = usable_cores()
        loops = [self.tuned("dataloader", (1, 2, 4, 8, 32), sorted({0, 1, cores}))]
        loops += [self.tuned("ray_data", (1, 4, 16), [cores])]
        tuned = self.tuned("openvino_script", (1, 4, 8), [cores, 2 * cores])
        for peer, seconds in (*loops, tuned):
            yield f"best in trials on {self.trial_count} images: {peer}, {seconds:.0f} s projected"

        # The side that went first would otherwise fetch files and libraries from disk for all.
        for path in pngs(self.bench, self.count).iterdir():
            path.read_bytes()
        self.ours(self.trial_count)
        # The two quick sides are close, so they take turns, and each gets its median.
        turns = [(self.ours(self.count), self.theirs(tuned[0], self.count)) for _ in range(rounds)]
        ours, features = statistics.median(turn[0][0] for turn in turns), turns[0][0][1]
        theirs, expected = statistics.median(turn[1][0].seconds for turn in turns), turns[0][1][1]
        work = f"{self.count:,} PNGs"
        # OpenCV has no antialiased cubic filter, so that peer's pixels are a little different.
        yield Comparison(work, str(tuned[0]), ours, theirs, _agree(features, expected, 0.98))
        loop, _ = min(loops, key=lambda trial: trial[1])
        finished, expected = self.theirs(loop, self.count)
        yield Comparison(work, str(loop), ours, finished.seconds, _agree(features, expected))

    def on_ray(self) -> Report:
        """The steady state is the difference between a long job and a short one."""
        few = self.count // 10
        (inline, expected), (ray, features) = (self.ours(self.count, e) for e in ("inline", "ray"))
        yield f"{self.count:,} PNGs on Ray, with its start-up: {ray:.1f} s"
        yield Comparison(
            f"{self.count - few:,} more PNGs on Ray",
            "in process",
            ray - self.ours(few, "ray")[0],
            inline - self.ours(few, "inline")[0],
            _agree(features, expected),
        )

    def ours(self, count: int, engine: str = "auto") -> tuple[float, Features]:
        self.stores += 1
        store = self.bench.scratch / f"store-{self.stores}"
        options = [part for backbone in self.backbones for part in ("--backbone", backbone)]
        options += ["--engine", engine, "--device", "cpu", "--store", str(store)]
        options += ["--precision", self.bench.precision]
        seconds = command("extract", pngs(self.bench, count), *options).seconds
        workspace = cxrflow.open(store)
        ids = workspace.query("select image_id from files order by path")[0].to_pylist()
        return seconds, {name: workspace.features(name, ids) for name in self.backbones}

    def theirs(self, peer: Peer, count: int) -> tuple[Finished, Features]:
        out = self.bench.scratch / "features.npz"
        finished = python(
            *("-m", f"benchmarks.peers.{peer.script}", pngs(self.bench, count), out),
            *(*self.backbones, "--batch", peer.batch, "--workers", peer.workers),
            *("--converted", self.converted, "--precision", self.precision),
        )
        return finished, dict(np.load(out))

    def tuned(
        self, script: str, batches: Sequence[int], workers: Sequence[int]
    ) -> tuple[Peer, float]:
        """A peer's best batch size, then its best number of workers, and the time they promise."""

        def projected(peer: Peer) -> float:
            trial, _ = self.theirs(peer, self.trial_count)
            return trial.seconds + float(trial.output.split()[-1]) * (
                self.count / self.trial_count - 1
            )

        def search(folder: Path) -> None:
            tried = {p: projected(p) for p in (Peer(script, b, workers[-1]) for b in batches)}
            best = min(tried, key=tried.__getitem__)
            tried |= {p: projected(p) for p in (replace(best, workers=w) for w in workers[:-1])}
            trials = [(seconds, asdict(peer)) for peer, seconds in tried.items()]
            (folder / "trials.json").write_text(json.dumps(trials))

        precision = self.precision if script == "openvino_script" else "fp32"
        folder = self.bench.kept(f"trials-{script}-{self.name}-{self.count}-{precision}", search)
        trials = json.loads((folder / "trials.json").read_text())
        seconds, settings = min(trials, key=lambda trial: trial[0])
        return Peer(**settings), seconds


def _agree(ours: Features, theirs: Features, least: float = 0.999) -> Agreement:
    return cosine(((ours[name], theirs[name]) for name in ours), least)
