"""Gather the pictures, curves and commands of an evaluation, and render its report."""

import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from cxrflow.datasets.phantoms import DEMO_DATASET
from cxrflow.datasets.protocol import Protocol
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.report.content import Comparison, Content, ImageSample, Mistake
from cxrflow.evaluation.report.page import render
from cxrflow.imaging.drawing import overlay
from cxrflow.store import schemas
from cxrflow.store.runs import now
from cxrflow.store.sql import query
from cxrflow.workflows import steps
from cxrflow.workflows.ablate import ablate
from cxrflow.workflows.audit import fair_sample
from cxrflow.workflows.case import Case
from cxrflow.workflows.heat import heat_maps
from cxrflow.workflows.job import Job
from cxrflow.workflows.subject import Subject

if TYPE_CHECKING:
    from cxrflow.workflows.evaluate import Evaluation

_SAMPLE, _MISTAKES = 300, 6
_CURVES = "select * exclude (model) from curves where model = ? order by all"


def write_report(job: Job, case: Case, result: "Evaluation") -> tuple[str, list[str]]:
    """The page, and the ids of the images that it shows."""
    model, name = case.model, case.row["model"]
    sampled, sample = _sample(job, case)
    mistaken, mistakes = _mistakes(job, case)
    content = Content(
        model=name,
        dataset=case.dataset,
        recipe=case.row["recipe"],
        created=now(),
        scope=result.scope,
        notes=_notes(case),
        synthetic=case.dataset == DEMO_DATASET,
        metrics=result.metrics,
        outcomes=case.tested.outcomes,
        audit=result.audit,
        by_column=result.by_column,
        comparisons=[Comparison(*pair) for pair in result.differences.items()],
        curves=query(job.store, _CURVES, [name]).to_pylist() if model.recipe.fine_tuned else [],
        ablations=[] if case.outside else _ablations(job, name),
        sample=sample,
        mistakes=mistakes,
        commands=_commands(job, case, list(result.differences)),
        recipe_json=model.shareable().recipe.model_dump_json(indent=2, exclude_none=True),
        versions=model.versions,
    )
    return render(content), sorted({*sampled, *mistaken})


def _sample(job: Job, case: Case) -> tuple[list[str], ImageSample]:
    tested = case.tested.of_saved_fit()
    rows = fair_sample(tested.outcomes.truth, _SAMPLE)
    ids, pixels = [tested.ids[row] for row in rows], steps.pixels()
    stored = job.store[pixels.table].find(ids, ["image_id"])["image_id"].is_valid().to_pylist()
    if all(stored):
        pictures = pixels.rows(job.store, ids).load()
    else:
        found = {i: p[steps.KEPT_SIZE] for i in ids if (p := _pixels(job, i, {steps.KEPT_SIZE}))}
        rows, ids = rows[[image in found for image in ids]], list(found)
        pictures = np.array(list(found.values()), np.uint8).reshape(-1, *pixels.column.shape)
    features = case.model.vectors(case.model.lead).rows(job.store, ids).load()
    return ids, ImageSample(pictures, tested.outcomes.truth[rows], features)


def _mistakes(job: Job, case: Case) -> tuple[list[str], list[Mistake]]:
    tested, classes = case.tested.of_saved_fit(), case.model.classes
    said, truth = tested.outcomes.predicted, tested.outcomes.truth
    confidence = tested.outcomes.probabilities[np.arange(len(said)), said]
    wrong = np.flatnonzero(said != truth)
    sizes = {steps.KEPT_SIZE, *(fitted.size for fitted in case.model.fitted.values())}
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")][:_MISTAKES]
    found = {row: pixels for row in worst if (pixels := _pixels(job, tested.ids[row], sizes))}
    if not found:
        return [], []
    stacked = {size: np.stack([pixels[size] for pixels in found.values()]) for size in sizes}
    ids, labels = [tested.ids[row] for row in found], said[list(found)].tolist()
    heat = heat_maps(job.store, case.model, stacked, labels, job.execution.here(), ids)
    mistakes = [
        Mistake(
            pixels=picture,
            overlay=overlay(picture, warmth),
            truth=classes[truth[row]],
            predicted=classes[said[row]],
            confidence=float(confidence[row]),
            caption=_caption(case, tested.ids[row]),
        )
        for row, picture, warmth in zip(found, stacked[steps.KEPT_SIZE], heat, strict=True)
    ]
    return ids, mistakes


def _pixels(job: Job, image: str, sizes: set[int]) -> dict[int, np.ndarray] | None:
    """None for an image whose file is gone and whose pixels were not kept."""
    subject = Subject(job.store, image)
    try:
        return {size: subject.pixels(size) for size in sizes}
    except CxrflowError:
        return None


def _caption(case: Case, image: str) -> str | None:
    if not case.reporting.identify:
        return None
    patients = [f"patient {patient}" for patient in sorted(case.facts.patients.get(image, ()))]
    return ", ".join([case.facts.paths([image])[image], *patients])


def _ablations(job: Job, name: str) -> list[dict[str, object]]:
    rows = ablate(job.store, name)
    return [asdict(row) for row in rows] if len(rows) > 1 else []


def _notes(case: Case) -> list[str]:
    model, notes = case.model, []
    if case.tested.left_out:
        counts = "; ".join(f"{count:,} {reason}" for reason, count in case.tested.left_out.items())
        notes.append(f"Images left out: {counts}.")
    if case.tested.outcomes.fits.any():
        notes.append("The audit and the pictures are of the first fit, which is the saved model.")
    if case.row["dataset"] is None:
        notes.append(
            "The model was imported without its training images, so heat maps may mislead."
        )
    if model.temperature is None:
        notes.append("The probabilities are uncalibrated: no images were held out for that.")
    if model.balance is not None:
        notes.append(
            "Classes count equally: an image gets the class whose probability is the largest "
            "multiple of its share of the training images, which need not be the likeliest."
        )
    if (point := model.operating_point) is not None:
        notes.append(
            f"{model.classes[point.label]} is called at a probability of {point.threshold:.3f} or "
            f"more, chosen on held-out training images for a sensitivity of {point.target:.0%}."
        )
    return notes


def _commands(job: Job, case: Case, others: list[str]) -> list[str]:
    """Commands with no path in them."""
    row, protocol, commands = case.row, case.model.protocol, []
    run = job.store[schemas.RUNS].row(run_id=row["run_id"])
    if row["dataset"] is not None:
        train = ["train", "--dataset", row["dataset"], "--recipe", row["recipe"]]
        overrides = json.loads(run["arguments"] or "{}").get("set", {}) if run else {}
        for key, value in overrides.items():
            if "weights" not in key and not isinstance(value, dict):
                train += ["--set", f"{key}={'none' if value is None else json.dumps(value)}"]
        for name, value in asdict(protocol).items():
            if value != getattr(Protocol(), name):
                flag = f"--{name.replace('_', '-')}"
                values = value if isinstance(value, tuple) else [value]
                train += [flag] if value is True else [w for v in values for w in (flag, str(v))]
        commands.append([*train, "--name", row["name"]])
    if (point := case.model.operating_point) is not None:
        label = case.model.classes[point.label]
        commands.append(
            ["threshold", row["name"], "--class", label, "--sensitivity", str(point.target)]
        )
    evaluate = ["evaluate", row["model"], *others, *(["--dataset", case.dataset] * case.outside)]
    evaluate += [w for pair in case.reporting.map.items() for w in ("--map", "=".join(pair))]
    evaluate += [w for column in case.reporting.by for w in ("--by", column)]
    commands.append(evaluate + ["--same-patients"] * case.reporting.same_patients)
    return [shlex.join(["cxrflow", *words]) for words in commands]
