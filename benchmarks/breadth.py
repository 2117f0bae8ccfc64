"""Every command and call, on ten images and on many, and how jobs grow with their input."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from pydicom.uid import DigitalXRayImageStorageForPresentation, generate_uid

import cxrflow
from benchmarks.bench import Bench, Report, duration
from benchmarks.inputs import originals
from benchmarks.timing import command, medians, time_and_peak, timed
from cxrflow.data.phantoms import FINDINGS, draw_phantom

_Call = tuple[str, list[Any], dict[str, Any]]
_COUNT = "select label, count(*) from predictions group by 1"


def commands(bench: Bench) -> Report:
    """A command is a whole process. A call is made in one that has imported all it needs."""
    yield f"--help: {duration(*medians(5, lambda: command('--help')))}"
    cxrflow.open(bench.scratch / "warm-up", progress=False).demo()
    new = _dicoms(bench, 1)
    for title, source in (("10 images", _jpegs(bench, 10)), ("the data", bench.data.resolve())):
        yield f"{title}: command, call"
        places = [bench.scratch / title / side for side in ("command", "call")]
        workspace = cxrflow.open(places[1] / "store", progress=False)
        for (name, by_command), (_, by_call) in zip(
            *(_calls(source, next(new.glob("*.dcm")), place) for place in places), strict=True
        ):
            first = command(*_words(by_command), "--store", places[0] / "store").seconds
            second = _time_call(workspace, by_call)
            yield f"  {name}: {duration(first)}, {duration(second)}"
    yield from _other_inputs(bench, workspace)


def _calls(source: Path, new: Path, place: Path) -> Iterator[tuple[str, _Call]]:
    classes = sorted(folder.name for folder in source.iterdir())
    image, model = min((source / classes[0]).iterdir()), {"model": "m"}
    run = {"name": "m", "dataset": "d"}
    yield "ingest", ("ingest", [source], {"dataset": "d"})
    yield "train, with no audit", ("train", [], run | {"audit": False})
    yield "evaluate, which adds it", ("evaluate", ["m"], {})
    yield "run, with nothing new", ("run", [source], run)
    yield "extract", ("extract", [source], {"backbone": "resnet50"})
    yield "score, with nothing new", ("score", [source], model | {"out": place / "scores.csv"})
    yield "score of one new image", ("score", [new], model)
    yield "query", ("query", [_COUNT], {})
    yield from ((verb, (verb, [], {})) for verb in ("status", "recipes", "verify", "compact"))
    yield from ((verb, (verb, [image], {})) for verb in ("show", "similar"))
    yield "explain", ("explain", [image], model | {"out": place / "heat.png"})
    yield "ablate", ("ablate", ["m"], {})
    yield "export", ("export", ["m", place / "model"], {})
    yield "import", ("import_", [place / "model"], {"name": "copy"})
    yield "threshold", ("threshold", ["m"], {"label": classes[0], "sensitivity": 0.5})
    yield "remove", ("remove", [], {"features": "resnet50"})
    yield "forget", ("forget", [image], {"yes": True})


def _words(call: _Call) -> list[object]:
    verb, arguments, options = call
    words: list[object] = [verb.rstrip("_"), *arguments]
    for name, value in options.items():
        flag = "class" if name == "label" else name
        switch = [f"--{flag}" if value else f"--no-{flag}"]
        words += switch if isinstance(value, bool) else [f"--{flag}", value]
    return words


def _time_call(workspace: cxrflow.Workspace, call: _Call) -> float:
    verb, arguments, options = call
    return timed(lambda: getattr(workspace, verb)(*arguments, **options))[0]


def _other_inputs(bench: Bench, workspace: cxrflow.Workspace) -> Report:
    dicoms, jpegs = _dicoms(bench, bench.scaled(48)), _jpegs(bench, bench.scaled(400))
    batches = bench.scratch / "batches"
    for number, path in enumerate(sorted(jpegs.rglob("*.jpg"))[::2]):
        (batches / f"{number // 10}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, batches / f"{number // 10}")
    calls = [timed(lambda: workspace.score(b, model="m"))[0] for b in batches.iterdir()]  # noqa: B023
    yield f"score calls of 10 new JPEGs each: {duration(float(np.median(calls)))}"
    for title, source in (("DICOMs of 3,000 px", dicoms), ("JPEGs of 256 px", jpegs)):
        seconds, result = timed(lambda: workspace.score(source, model="m"))  # noqa: B023
        yield f"score call on {result.computed} {title}: {result.computed / seconds:.0f} images/s"
    model, paths = workspace.model("m"), sorted(jpegs.rglob("*.jpg"))
    one, many = medians(3, lambda: model.predict(paths[0]), lambda: model.predict(paths[:64]))
    yield f"warm predict: one JPEG {duration(one)}, {len(paths[:64])} of them {duration(many)}"


def growth(bench: Bench) -> Report:
    """With a small network, so that what grows beside the network shows."""
    small = {"networks.*.backbone": "resnet18.a1_in1k", "networks.*.size": 64}
    seeded = cxrflow.open(bench.scratch / "seeded", progress=False)
    seeded.run(_jpegs(bench, 60), name="m", set=small, audit=False)
    jobs = {"ingest": [], "extract": ["--backbone", "resnet18.a1_in1k"], "score": ["--model", "m"]}
    for verb, options in jobs.items():
        for count in (bench.scaled(1_000), bench.scaled(10_000)):
            store = shutil.copytree(seeded.store.root, bench.scratch / f"{verb}-{count}")
            source = _jpegs(bench, count)
            os.sync()
            seconds, peak = time_and_peak(verb, source, *options, "--store", store)
            yield f"{verb} of {count:,}: {duration(seconds)}, peak {peak:.2f} GB"


def _jpegs(bench: Bench, count: int) -> Path:
    """Class folders of drawn chests of 256 px, each of another patient."""

    def make(folder: Path) -> None:
        for patient in range(count):
            finding = FINDINGS[patient % 2]
            (folder / finding).mkdir(exist_ok=True)
            picture = Image.fromarray(draw_phantom(patient, 0, finding, seed=count))
            picture.save(folder / finding / f"{patient:08}_000.jpg", quality=90)

    return bench.kept(f"jpegs-{count}", make)


def _dicoms(bench: Bench, count: int) -> Path:
    """Uncompressed 12-bit files of 3,000 px, enlarged from the data."""

    def make(folder: Path) -> None:
        sources = originals(bench)
        for number in range(count):
            image = Image.open(sources[number % len(sources)]).convert("L").resize((3000, 3000))
            file = pydicom.Dataset()
            file.SOPClassUID = DigitalXRayImageStorageForPresentation
            file.SOPInstanceUID, file.Modality = generate_uid(), "DX"
            file.set_pixel_data(np.asarray(image).astype(np.uint16) << 4, "MONOCHROME2", 12)
            file.save_as(folder / f"{number}.dcm", enforce_file_format=True)

    return bench.kept(f"dicoms-{count}", make)
