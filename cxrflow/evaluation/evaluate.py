"""Metrics with intervals, the audit and the report, for one model or several side by side."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from cxrflow.data.datasets import require_dataset
from cxrflow.data.metadata import ImageMetadata
from cxrflow.data.splits.seen import unseen_images
from cxrflow.errors import CxrflowError
from cxrflow.evaluation import scope
from cxrflow.evaluation.audit.run import audit
from cxrflow.evaluation.records import Check, Evaluation, EvaluationInput
from cxrflow.evaluation.statistics.summary import by_value, difference, summarise
from cxrflow.graph.compute import compute, compute_all
from cxrflow.graph.job import Job
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.models.model import Model
from cxrflow.models.tested import Tested, own_test, predicted_on
from cxrflow.options import Reporting
from cxrflow.store.evaluations import find_evaluation, save_evaluation
from cxrflow.tasks.outcomes import Outcomes

# Raise this when a figure or the report changes, so that stored results are not served for it.
_METHOD = 3


def evaluate(
    job: Job, models: Sequence[Model], dataset: str | None, reporting: Reporting
) -> list[Evaluation]:
    """One model alone is tested on its own test part, unless a dataset is named."""
    outside = dataset is not None or len(models) > 1
    if not outside and (reporting.map or reporting.same_patients):
        raise CxrflowError("--map and --same-patients are for outside data. Give --dataset too.")
    dataset = dataset or _own_dataset(models)
    metadata = ImageMetadata.of(job.store, dataset)
    if outside:
        tested = _on_dataset(job, models, dataset, metadata, reporting)
    else:
        tested = [scope.tested_where(own_test(models[0]), metadata, reporting.where)]

    # Labels, patients and columns can be corrected later, and then the audit must be redone.
    names = [model.name for model in models]
    asked = fingerprint(
        _METHOD, names, dataset, outside, asdict(reporting), metadata.asserted(), tested[0].ids
    )
    everyone = [
        EvaluationInput(model, dataset, outside, own, metadata, reporting)
        for model, own in zip(models, tested, strict=True)
    ]
    results = []
    for inputs in everyone:
        model, own = inputs.model, inputs.tested
        arrays = own.outcomes.probabilities, own.outcomes.truth
        key = fingerprint(model.name, asked, [content_hash(array.tobytes()) for array in arrays])
        if (stored := find_evaluation(job.store, key)) is None:
            if not outside:  # The report reads stored rows, which a repair may have dropped.
                compute(job, metadata.files.paths(), model.manifest.stored_steps(), "Predicting")
            others = [other for other in everyone if other.model.name != model.name]
            stored = _save(job, key, *_measure(job, inputs, others))
        fields = json.loads(stored["result"])
        fields["audit"] = [Check(**check) for check in fields["audit"]]
        results.append(replace(Evaluation(**fields), report=f"{job.store.root}/{stored['report']}"))
    return results


def _own_dataset(models: Sequence[Model]) -> str:
    names = {model.dataset for model in models}
    if len(names) > 1 or None in names:
        raise CxrflowError(
            "Give --dataset: there is no one dataset here that trained these models."
        )
    return str(names.pop())


def _on_dataset(
    job: Job, models: Sequence[Model], dataset: str, metadata: ImageMetadata, reporting: Reporting
) -> list[Tested]:
    require_dataset(job.store, dataset)
    if len({model.manifest.task for model in models}) > 1:
        listing = "; ".join(
            f"{model.name} is {model.manifest.task.name} with {', '.join(model.classes)}"
            for model in models
        )
        raise CxrflowError(
            f"Only models with the same classes and task can be compared: {listing}."
        )
    seen = [(model.dataset, model.saved_fit.seen().ids) for model in models]
    unseen = unseen_images(
        job.store,
        dataset,
        seen,
        models[0].manifest.task,
        reporting.map,
        reporting.same_patients,
        models[0].manifest.protocol,
    )
    unseen = scope.unseen_where(unseen, metadata, reporting.where)
    # An unknown column or unit is refused before any image is scored.
    metadata.columns(reporting.by, unseen.ids)
    scope.numbers_of(metadata, unseen.ids, reporting.per)
    wanted = [step for model in models for step in model.manifest.stored_steps()]
    compute_all(job, metadata.paths(unseen.ids), wanted, "Scoring")
    return [predicted_on(model, unseen, dataset) for model in models]


def _measure(
    job: Job, inputs: EvaluationInput, others: Sequence[EvaluationInput]
) -> tuple[EvaluationInput, Outcomes, Evaluation]:
    """The images that were measured, their pooled outcomes, and the result."""
    inputs, units, mixed = scope.with_units(inputs)
    tested, reporting = inputs.tested, inputs.reporting
    outcomes, seed = units.pool(tested.outcomes), inputs.model.manifest.protocol.seed
    columns = inputs.metadata.columns(reporting.by, tested.ids)
    rivals = {
        other.model.name: theirs.pool(other.tested.outcomes)
        for other, theirs, _ in map(scope.with_units, others)
    }
    result = Evaluation(
        model=inputs.model.name,
        dataset=inputs.dataset,
        scope=scope.describe(inputs),
        metrics=summarise(outcomes, seed),
        by_column={
            n: by_value(tested.outcomes, cells, seed, units) for n, cells in columns.items()
        },
        audit=audit(job, inputs) if reporting.audit else [],
        left_out=tested.left_out | mixed,
        differences={name: difference(outcomes, theirs, seed) for name, theirs in rivals.items()},
        per=reporting.per,
    )
    return inputs, outcomes, result


def _save(
    job: Job, key: str, inputs: EvaluationInput, outcomes: Outcomes, result: Evaluation
) -> dict[str, Any]:
    from cxrflow.evaluation.report.gather import write_report

    page, shown = write_report(job, inputs, outcomes, result)
    name = re.sub(r"[^\w.@-]", "_", result.model)
    row = {
        "evaluation": key,
        "model": result.model,
        "dataset": result.dataset,
        "result": json.dumps(asdict(result)),
        "report": f"reports/{name}-{key[:8]}.html",
        "shown": shown,
    }
    save_evaluation(job.store, row, page)
    return row
