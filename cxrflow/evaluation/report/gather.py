"""Gather the pictures, curves and commands of an evaluation, and render its report."""

import json
import shlex
from dataclasses import asdict

import numpy as np

from cxrflow.data.phantoms import DEMO_DATASET
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.ablate import ablate
from cxrflow.evaluation.audit.run import fair_sample
from cxrflow.evaluation.records import Evaluation, EvaluationInput
from cxrflow.evaluation.report.content import Comparison, Content, ImageSample, Mistake, Threshold
from cxrflow.evaluation.report.mistakes import worst_mistakes
from cxrflow.evaluation.report.page import render
from cxrflow.evaluation.scope import shown
from cxrflow.explain.handle import ImageHandle
from cxrflow.explain.heat import heat_maps
from cxrflow.graph import builtin
from cxrflow.graph.builtin import KEPT_SIZE
from cxrflow.graph.job import Job
from cxrflow.imaging.drawing import overlay
from cxrflow.models.manifest import Manifest
from cxrflow.options import SplitConfig
from cxrflow.store.runs import now, run_arguments
from cxrflow.store.sql.query import query
from cxrflow.tasks.outcomes import Outcomes

_SAMPLE, _MISTAKES = 300, 6
_CURVES = "select * exclude (model) from curves where model = ? order by all"


def write_report(
    job: Job, inputs: EvaluationInput, outcomes: Outcomes, result: Evaluation
) -> tuple[str, list[str]]:
    """The page, and the ids of the images that it shows."""
    model, name = inputs.model.manifest, inputs.model.name
    sampled, sample = _sample(job, inputs)
    mistaken, mistakes = _mistakes(job, inputs)
    content = Content(
        model=name,
        dataset=inputs.dataset,
        recipe=inputs.model.recipe_name,
        created=now(),
        scope=result.scope,
        notes=_notes(inputs, result.left_out),
        synthetic=inputs.dataset == DEMO_DATASET,
        metrics=result.metrics,
        outcomes=outcomes,
        audit=result.audit,
        by_column=result.by_column,
        comparisons=[Comparison(*pair) for pair in result.differences.items()],
        curves=query(job.store, _CURVES, [name]).to_pylist() if model.recipe.fine_tuned else [],
        ablations=_ablations(inputs),
        sample=sample,
        mistakes=mistakes,
        commands=_commands(job, inputs, list(result.differences)),
        recipe_json=model.shareable().recipe.model_dump_json(indent=2, exclude_none=True),
        versions=model.versions,
        per=result.per,
        thresholds={} if model.task.exclusive else _thresholds(model),
    )
    return render(content), sorted({*sampled, *mistaken})


def _sample(job: Job, inputs: EvaluationInput) -> tuple[list[str], ImageSample]:
    tested = inputs.tested.of_saved_fit()
    task, truth = tested.outcomes.task, tested.outcomes.truth
    rows = fair_sample(task, truth, _SAMPLE)
    ids, pixels = [tested.ids[row] for row in rows], builtin.pixels()
    stored = job.store[pixels.table].find(ids, ["image_id"])["image_id"].is_valid().to_pylist()
    if all(stored):
        pictures = pixels.rows(job.store, ids).load()
    else:
        found = {i: p[KEPT_SIZE] for i in ids if (p := _pixels(job, i, {KEPT_SIZE}))}
        rows, ids = rows[[image in found for image in ids]], list(found)
        pictures = np.array(list(found.values()), np.uint8).reshape(-1, KEPT_SIZE, KEPT_SIZE)
    features = inputs.model.manifest.vectors(inputs.model.manifest.lead).rows(job.store, ids).load()
    return ids, ImageSample(pictures, task.memberships(truth[rows]), features)


def _mistakes(job: Job, inputs: EvaluationInput) -> tuple[list[str], list[Mistake]]:
    tested = inputs.tested.of_saved_fit()
    sizes = {KEPT_SIZE, *(fitted.size for fitted in inputs.model.manifest.fitted.values())}
    worst = worst_mistakes(tested.outcomes, _MISTAKES)
    found = {
        wrong: pixels for wrong in worst if (pixels := _pixels(job, tested.ids[wrong.row], sizes))
    }
    if not found:
        return [], []
    stacked = {size: np.stack([pixels[size] for pixels in found.values()]) for size in sizes}
    ids, labels = [tested.ids[wrong.row] for wrong in found], [wrong.explained for wrong in found]
    heat = heat_maps(inputs.model, stacked, labels, job.execution.here(), ids)
    mistakes = [
        Mistake(
            pixels=picture,
            overlay=overlay(picture, warmth),
            truth=wrong.truth,
            predicted=wrong.predicted,
            confidence=wrong.confidence,
            caption=_caption(inputs, image),
        )
        for wrong, image, picture, warmth in zip(found, ids, stacked[KEPT_SIZE], heat, strict=True)
    ]
    return ids, mistakes


def _pixels(job: Job, image: str, sizes: set[int]) -> dict[int, np.ndarray] | None:
    """None for an image whose file is gone and whose pixels were not kept."""
    handle = ImageHandle(job.store, image)
    try:
        return {size: handle.pixels(size) for size in sizes}
    except CxrflowError:
        return None


def _caption(inputs: EvaluationInput, image: str) -> str | None:
    if not inputs.reporting.identify:
        return None
    patients = [f"patient {patient}" for patient in inputs.metadata.patients(image)]
    return ", ".join([inputs.metadata.paths([image])["path"][0].as_py(), *patients])


def _ablations(inputs: EvaluationInput) -> list[dict[str, object]]:
    """They are of all the model's own test images, so any other test has none."""
    if inputs.outside or inputs.reporting.where is not None or inputs.reporting.per != "image":
        return []
    rows = ablate(inputs.model)
    return [asdict(row) for row in rows] if len(rows) > 1 else []


def _thresholds(model: Manifest) -> dict[str, Threshold]:
    found = [Threshold(0.5, "even odds")] * len(model.classes)
    if model.balance is not None:
        found = [Threshold(share, "training prevalence") for share in model.balance.prevalence]
    for point in model.points:
        found[point.label] = Threshold(point.threshold, f"for sensitivity {point.target:.0%}")
    return dict(zip(model.classes, found, strict=True))


def _notes(inputs: EvaluationInput, left_out: dict[str, int]) -> list[str]:
    model, notes = inputs.model.manifest, []
    if left_out:
        counts = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        notes.append(f"Left out: {counts}.")
    if (per := inputs.reporting.per) != "image":
        notes.append(
            f"Each {per} is one prediction, from the mean of its images' probabilities. "
            "Calibration and thresholds were fitted on single images, and the audit and the "
            "pictures are of those."
        )
    if inputs.tested.outcomes.fits.any():
        notes.append("The audit and the pictures are of the first fit, which is the saved model.")
    if inputs.model.dataset is None:
        notes.append(
            "The model was imported without its training images, so heat maps may mislead."
        )
    if model.temperature is None:
        notes.append("The probabilities are uncalibrated: no images were held out for that.")
    if not model.task.exclusive:
        return notes  # Its rule has a table of its own.
    if model.balance is not None:
        notes.append(
            "Classes count equally: an image gets the class whose probability is the largest "
            "multiple of its share of the training images, which need not be the likeliest."
        )
    for point in model.points:
        notes.append(
            f"{model.classes[point.label]} is called at a probability of {point.threshold:.3f} or "
            f"more, chosen on held-out training images for a sensitivity of {point.target:.0%}."
        )
    return notes


def _commands(job: Job, inputs: EvaluationInput, others: list[str]) -> list[str]:
    """Commands with no path or patient id in them."""
    model, protocol, commands = inputs.model, inputs.model.manifest.protocol, []
    if model.dataset is not None:
        train = ["train", "--dataset", model.dataset, "--recipe", model.recipe_name]
        overrides = run_arguments(job.store, model.run_id).get("set", {})
        for key, value in overrides.items():
            if "weights" not in key and not isinstance(value, dict):
                train += ["--set", f"{key}={'none' if value is None else json.dumps(value)}"]
        for name, value in asdict(protocol).items():
            if value != getattr(SplitConfig(), name):
                flag = f"--{name.replace('_', '-')}"
                value = shown(inputs, value) if name == "where" else value
                values = value if isinstance(value, tuple) else [value]
                train += [flag] if value is True else [w for v in values for w in (flag, str(v))]
        commands.append([*train, "--name", model.base_name])
    for point in model.manifest.points:
        label = inputs.model.classes[point.label]
        commands.append(
            ["threshold", model.base_name, "--class", label, "--sensitivity", str(point.target)]
        )
    evaluate = ["evaluate", model.name, *others, *(["--dataset", inputs.dataset] * inputs.outside)]
    evaluate += [w for pair in inputs.reporting.map.items() for w in ("--map", "=".join(pair))]
    evaluate += [w for column in inputs.reporting.by for w in ("--by", column)]
    if inputs.reporting.where is not None:
        evaluate += ["--where", shown(inputs, inputs.reporting.where)]
    evaluate += ["--per", inputs.reporting.per] * (inputs.reporting.per != "image")
    commands.append(evaluate + ["--same-patients"] * inputs.reporting.same_patients)
    return [shlex.join(["cxrflow", *words]) for words in commands]
