"""Why a model gave one image its label: a heat map, and the training images behind it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np
import pyarrow as pa

from cxrflow.data.sources.lookup import stored_paths
from cxrflow.data.spelling import fold
from cxrflow.data.splits.seen import SavedFit
from cxrflow.errors import CxrflowError
from cxrflow.explain.handle import ImageHandle
from cxrflow.explain.heat import heat_maps, peak
from cxrflow.graph.step import Step
from cxrflow.imaging.drawing import Picture, Tile, explanation_sheet
from cxrflow.locations import Location, check_writable, is_file, replacing
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import Model
from cxrflow.store.datasets import find_files, find_headers
from cxrflow.store.directory import Store
from cxrflow.store.neighbours import nearest
from cxrflow.tasks.task import Task

_SHOWN = 6
_CANDIDATES = 50
"""Neighbours to fetch, since some may have no picture left to show."""

Kind = Literal["atom", "neighbour"]


@dataclass(frozen=True)
class Evidence:
    image_id: str
    label: str
    """The label that the model was trained with."""
    path: str | None
    kind: Kind
    weight: float
    """An atom's coefficient in the code of the unit-length features, or a neighbour's cosine."""


@dataclass(frozen=True)
class Explanation:
    image_id: str
    model: str
    label: str
    """The model's prediction."""
    confidence: float
    explained: str
    """The class that the heat map is for."""
    probability: float
    """That of the explained class."""
    peak: tuple[float, float] | None
    """The hottest place, as shares of the width and height; None if the map is blank."""
    evidence: list[Evidence]
    out: str


def explain(model: Model, image: Location, label: str | None, out: Location) -> Explanation:
    """Draw into ``out`` why the model scores ``label``, by default the likeliest that it calls.

    If it calls no finding, that is the likeliest of all.
    """
    store, manifest, execution = model.store, model.manifest, model.execution
    task, number = manifest.task, None if label is None else _class_number(model, label)
    handle = ImageHandle.find(store, image)
    out = _destination(out, handle)
    sizes = sorted({fitted.size for fitted in manifest.fitted.values()})
    pixels = {size: handle.pixels(size)[None] for size in sizes}

    final, members, coded = manifest.predictions(), manifest.recipe.members, manifest.dictionaries
    wanted = [final, *map(manifest.vectors, members), *map(manifest.scores, coded)]
    rows = handle.rows(wanted, execution)
    [predicted] = rows[final].to_pylist()
    [called] = task.positives(task.targets([predicted["label"]]))
    probabilities = np.array(predicted["probabilities"])
    if number is None:
        number = int(np.where(called | ~called.any(), probabilities, -1).argmax())
    explained = manifest.classes[number]
    [heat] = heat_maps(model, pixels, [number], execution, [handle.image_id])

    fit = model.saved_fit
    training = fit.labelled("train")
    kind: Kind = "atom" if coded else "neighbour"
    if coded:
        ranked = _atoms(manifest, coded, rows)
    else:
        ranked = _neighbours(handle, manifest, rows, training.ids.to_pylist())
    shown = list(islice(_with_pictures(store, ranked, kind, training, sizes), _SHOWN))

    result = Explanation(
        image_id=handle.image_id,
        model=model.name,
        label=predicted["label"],
        confidence=predicted["confidence"],
        explained=explained,
        probability=float(probabilities[number]),
        peak=peak(heat),
        evidence=[evidence for evidence, _ in shown],
        out=out,
    )
    notes = [f"Model {result.model}"]
    if manifest.temperature is None:
        notes.append("its confidence is not calibrated")
    if fit.seen().find([handle.image_id])["part"][0].is_valid:
        notes.append("it was trained on this image")
    if predicted["unfamiliar"]:
        notes.append("this image is unlike its training images")
    if not shown:
        notes.append("with no training image stored, the heat map may mislead")
    if not all(fitted.sees_image for fitted in manifest.fitted.values()):
        notes.append("the heat map leaves out the members that take a step")
    others = [manifest.classes[at] for at in np.flatnonzero(called) if at != number]
    if others and not task.exclusive:
        notes.append(f"other findings called: {', '.join(others)}")
    measure = "coefficient" if coded else "cosine"
    sheet = explanation_sheet(
        handle.picture(sizes),
        heat,
        [
            Tile(picture, _tile_title(task, e.label, number), f"{measure} {e.weight:.3f}")
            for e, picture in shown
        ],
        title=_title(task, result),
        subtitle="; ".join(notes),
        heat_caption=f"{'What' if result.peak else 'No place'} raises the score for {explained}",
        tiles_caption="Training images in its sparse code" if coded else "Nearest training images",
    )
    with replacing(out) as file:
        sheet.save(file, "PNG")
    return result


def _class_number(model: Model, label: str) -> int:
    if label in model.classes:
        return model.classes.index(label)
    if fold(label) in (folded := [fold(name) for name in model.classes]):
        return folded.index(fold(label))
    raise CxrflowError(
        f"{model.name} has no class {label!r}. Use one of {', '.join(model.classes)}."
    )


def _title(task: Task, result: Explanation) -> str:
    if task.exclusive:
        return f"{result.confidence:.1%} {result.label}"
    verdict = "called" if result.explained in result.label.split("|") else "not called"
    return f"{result.probability:.1%} {result.explained}, {verdict}"


def _tile_title(task: Task, label: str, explained: int) -> str:
    """A training image's class, or what is known of the explained finding in it."""
    if task.exclusive:
        return label
    words = {1: "{}", 0: "No {}"}.get(task.targets([label])[0, explained], "Unknown: {}")
    return words.format(task.classes[explained])


def _destination(out: Location, handle: ImageHandle) -> str:
    if not str(out).lower().endswith(".png"):
        raise CxrflowError(f"An explanation is a PNG picture. End the name {out} in .png.")
    path = check_writable(out)
    if is_file(path) and (
        handle.is_in(path) or find_files(handle.store, [path], "path")[0][0].is_valid
    ):
        raise CxrflowError(f"Writing {path} would replace a radiograph. Give --out another name.")
    return path


def _atoms(
    manifest: Manifest, coded: list[str], rows: Mapping[Step, pa.Table]
) -> list[tuple[str, float]]:
    """Atoms with a positive coefficient, largest first, as a weighted mean over dictionaries."""
    weights = np.array([manifest.recipe.members[name].weight for name in coded])
    totals: Counter[str] = Counter()
    for name, share in zip(coded, weights / weights.sum(), strict=True):
        vectors, [code] = manifest.vectors(name), rows[manifest.scores(name)].to_pylist()
        length = np.linalg.norm(vectors.values(rows[vectors]))
        for atom, coefficient in zip(code["atom_ids"], code["coefficients"], strict=True):
            totals[atom] += share * coefficient / length
    return [(atom, float(total)) for atom, total in totals.most_common() if total > 0]


def _neighbours(
    handle: ImageHandle, manifest: Manifest, rows: Mapping[Step, pa.Table], training: list[str]
) -> list[tuple[str, float]]:
    """Training images by their cosine with the image, in the features of the first member."""
    step = manifest.vectors(manifest.lead)
    [vector] = step.values(rows[step])
    found = nearest(
        handle.store, step.name, vector, _CANDIDATES, without=handle.image_id, among=training
    )
    return [(image_id, 1 - distance) for image_id, distance in found]


def _with_pictures(
    store: Store,
    ranked: list[tuple[str, float]],
    kind: Kind,
    training: SavedFit,
    sizes: list[int],
) -> Iterator[tuple[Evidence, Picture]]:
    """Passes over an image that was erased, or whose picture is nowhere to be had."""
    ids = [image_id for image_id, _ in ranked]
    paths, labels = stored_paths(store, ids), training.find(ids)["label"].to_pylist()
    held = find_headers(store, ids, "image_id")["image_id"].to_pylist()
    for (image_id, weight), label, stored in zip(ranked, labels, held, strict=True):
        if label is None or stored is None:
            continue
        try:
            picture = ImageHandle(store, image_id).picture(sizes)
        except CxrflowError:
            continue
        path = min(paths.get(image_id, []), default=None)
        yield Evidence(image_id, label, path, kind, weight), picture
