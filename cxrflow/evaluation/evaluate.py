"""Metrics with intervals, the audit and the report, for one model or several side by side."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from cxrflow import locations
from cxrflow.data import datasets
from cxrflow.data.metadata import ImageMetadata
from cxrflow.data.splits.seen import unseen_images
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit.checks import Check
from cxrflow.evaluation.audit.run import audit
from cxrflow.evaluation.inputs import EvaluationInput
from cxrflow.evaluation.statistics.summary import by_value, difference, summarise
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.models import held_out
from cxrflow.models.held_out import Tested
from cxrflow.models.manifest import Manifest
from cxrflow.options import Reporting
from cxrflow.store import schemas
from cxrflow.store.runs import now

_Models = Sequence[tuple[dict[str, Any], Manifest]]
# Raise this when a figure or the report changes, so that stored results are not served for it.
_METHOD = 2


@dataclass(frozen=True)
class Evaluation:
    model: str
    dataset: str
    scope: str
    metrics: dict[str, Any]
    audit: list[Check]
    by_column: dict[str, dict[str, Any]]
    left_out: dict[str, int]
    differences: dict[str, dict[str, Any]]
    """For each other model, this one's metrics less that one's, with intervals."""
    report: str = ""


def evaluate(
    job: Job, rows: Sequence[dict[str, Any]], dataset: str | None, reporting: Reporting
) -> list[Evaluation]:
    """One model alone is tested on its own test part, unless a dataset is named."""
    models = [(row, Manifest.load(job.store, row["manifest"])) for row in rows]
    outside = dataset is not None or len(models) > 1
    if not outside and (reporting.map or reporting.same_patients):
        raise CxrflowError("--map and --same-patients are for outside data. Give --dataset too.")
    dataset = dataset or _own_dataset(rows)
    facts = ImageMetadata.of(job.store, dataset)
    if outside:
        tested = _on_dataset(job, models, dataset, facts, reporting)
    else:
        tested = [held_out.own_test(job.store, rows[0]["model"], models[0][1])]

    # Labels, patients and columns can be corrected later, and then the audit must be redone.
    asserted = facts.asserted()
    names = [row["model"] for row in rows]
    inputs = fingerprint(
        _METHOD, names, dataset, outside, asdict(reporting), asserted, tested[0].ids
    )
    results = []
    for (row, model), own in zip(models, tested, strict=True):
        key = fingerprint(row["model"], inputs, content_hash(own.outcomes.probabilities.tobytes()))
        stored = job.store[schemas.EVALUATIONS].row(evaluation=key)
        if stored is None or not locations.is_file(f"{job.store.root}/{stored['report']}"):
            others = {n: t for n, t in zip(names, tested, strict=True) if n != row["model"]}
            case = EvaluationInput(row, model, dataset, outside, own, facts, reporting)
            stored = _publish(job, key, case, _measure(job, case, others))
        fields = json.loads(stored["result"])
        fields["audit"] = [Check(**check) for check in fields["audit"]]
        results.append(replace(Evaluation(**fields), report=f"{job.store.root}/{stored['report']}"))
    return results


def _own_dataset(rows: Sequence[dict[str, Any]]) -> str:
    names = {row["dataset"] for row in rows}
    if len(names) > 1 or None in names:
        raise CxrflowError(
            "Give --dataset: there is no one dataset here that trained these models."
        )
    return str(names.pop())


def _on_dataset(
    job: Job, models: _Models, dataset: str, facts: ImageMetadata, reporting: Reporting
) -> list[Tested]:
    datasets.require_dataset(job.store, dataset)
    if len({model.classes for _, model in models}) > 1:
        listing = "; ".join(f"{row['model']} has {', '.join(m.classes)}" for row, m in models)
        raise CxrflowError(f"Only models with the same classes can be compared: {listing}.")
    seen = [(row["dataset"], held_out.saved_fit(job.store, m).seen().ids) for row, m in models]
    unseen = unseen_images(
        job.store, dataset, seen, models[0][1].task, reporting.map, reporting.same_patients
    )
    facts.columns(reporting.by, unseen.ids)
    wanted = [step for _, model in models for step in model.stored_steps()]
    compute_all(job, facts.paths(unseen.ids), wanted, "Scoring")
    return [held_out.predicted_on(job.store, model, unseen, dataset) for _, model in models]


def _measure(job: Job, case: EvaluationInput, others: Mapping[str, Tested]) -> Evaluation:
    tested, facts, reporting = case.tested, case.facts, case.reporting
    outcomes, seed = tested.outcomes, case.model.protocol.seed
    columns = facts.columns(reporting.by, tested.ids)
    return Evaluation(
        model=case.row["model"],
        dataset=case.dataset,
        scope=tested.scope,
        metrics=summarise(outcomes, seed),
        by_column={name: by_value(outcomes, cells, seed) for name, cells in columns.items()},
        audit=audit(job, case) if reporting.audit else [],
        left_out=tested.left_out,
        differences={name: difference(outcomes, t.outcomes, seed) for name, t in others.items()},
    )


def _publish(job: Job, key: str, case: EvaluationInput, result: Evaluation) -> dict[str, Any]:
    from cxrflow.evaluation.report.gather import write_report

    page, shown = write_report(job, case, result)
    name = re.sub(r"[^\w.@-]", "_", result.model)
    stored = {
        "evaluation": key,
        "model": result.model,
        "dataset": result.dataset,
        "result": json.dumps(asdict(result)),
        "report": f"reports/{name}-{key[:8]}.html",
        "shown": shown,
        "created": now(),
    }
    # The row goes first: a report with no row would be out of `forget`'s sight.
    job.store[schemas.EVALUATIONS].upsert([stored])
    locations.write_bytes(f"{job.store.root}/{stored['report']}", page.encode())
    job.store[schemas.EVALUATIONS].tidy()
    return stored
