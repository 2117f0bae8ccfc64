"""The summary that each job or upkeep command prints when it ends."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cxrflow.cli import ingested
from cxrflow.cli.printing import Output, metric, percent, plural
from cxrflow.evaluation.emphasis import CLASSES, emphasis

if TYPE_CHECKING:
    from cxrflow.evaluation.records import Check, Evaluation, TrainResult
    from cxrflow.models.bundle import Moved
    from cxrflow.models.extract import Counts, ExtractResult
    from cxrflow.models.publishing import ThresholdResult
    from cxrflow.models.score import ScoreResult
    from cxrflow.upkeep.cleanup import Cleaned
    from cxrflow.upkeep.forget import Erasure
    from cxrflow.upkeep.verify import Verdict

_CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "roc_auc")
_TITLES = {
    "balanced_accuracy": "balanced accuracy",
    "roc_auc": "ROC AUC",
    "pr_auc": "average precision",
    "accuracy": "accuracy",
}
_UNITS = {"image": "files", "study": "studies", "patient": "patients"}


def demo(out: Output, result: "TrainResult") -> None:
    out.line("These images are synthetic phantoms: the scores say nothing about real patients.\n")
    _model(out, result)
    out.next("query", "select part, label, count(*) from predictions group by all order by all")
    out.line(f"Then: {out.command('run', 'YOUR_FOLDER', '--name', 'NAME')}")


def train(out: Output, result: "TrainResult") -> None:
    _model(out, result)
    out.next("score", "NEW_FOLDER", "--model", result.model, "--out", "scores.csv")


def extract(out: Output, result: "ExtractResult") -> None:
    counts(out, f"Features {', '.join(result.feature_sets)}", result)
    out.next("query", f'from "{next(iter(result.feature_sets))}" limit 5')


def score(out: Output, result: "ScoreResult") -> None:
    counts(out, f"Scored with {result.model}", result)
    if result.per != "image":
        out.line(f"Pooled by {result.per}: {plural(result.units, 'prediction')}.")
    out.table(["label", _UNITS[result.per]], result.labels.items())
    if result.seen:
        out.line(f"The model was trained on {result.seen:,} of these files; see the part column.")
    if result.unfamiliar:
        out.line(f"Out of distribution: {result.unfamiliar:,}; see the unfamiliar column.")
    if result.out is not None:
        out.line(f"Wrote {result.out}.")
    model = f"model = '{result.model}'"
    sql = (
        f"select path, label, confidence from predictions join files using (image_id) where {model}"
    )
    out.next("query", f"{sql} order by confidence limit 10")


def evaluate(out: Output, results: "Evaluation | list[Evaluation]") -> None:
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        metrics = result.metrics
        out.line("\n" * bool(number) + f"{result.model}. {result.scope}: {_headline(metrics)}.")
        _per_class(out, metrics)
        if result.left_out:
            out.line(f"Left out: {_reasons(result.left_out)}.")
        for column, strata in result.by_column.items():
            out.line()
            out.table(
                [column, "tested", "patients", "result"],
                [(value, m["images"], _patients(m), _headline(m)) for value, m in strata.items()],
            )
        for other, paired in result.differences.items():
            out.line(f"\nDifference from {other}:")
            out.table(["metric", "difference"], [(k, _gap(k, d)) for k, d in paired.items()])
            if findings := paired["roc_auc"].get("per_class"):
                out.line()
                rows = [(name, _gap("roc_auc", gap)) for name, gap in findings.items()]
                out.table(["finding", "difference in roc_auc"], rows)
        _audit(out, result.audit, result.report)


def threshold(out: Output, result: "ThresholdResult") -> None:
    if result.label is None:
        name = result.model.partition("@")[0]
        out.line(f"{name} now means {result.model}, which has no operating point.")
    else:
        _operating_point(out, result.model, vars(result))
    out.next("evaluate", result.model)


def verdict(out: Output, result: "Verdict") -> None:
    found = plural(len(result.problems), "problem") if result.problems else "no problems"
    out.line(
        f"Checked {plural(result.tables, 'table')}, {plural(result.rows, 'row')} "
        f"and {plural(result.artifacts, 'artifact')}: {found}."
    )
    for title, problems in (("repaired", result.repaired), ("problem", result.problems)):
        if problems:
            out.table([title, "where", "detail"], [(p.kind, p.where, p.detail) for p in problems])
    if result.unchecked:
        out.line(f"{plural(result.unchecked, 'row')} of format 1 have no checksum to check.")
    if result.unchecked or (result.problems and not out.options["repair"]):
        out.next("verify", "--repair")


def cleaned(out: Output, result: "Cleaned") -> None:
    for name in result.removed:
        out.line(f"Removed {name}")
    out.line(
        f"The store went from {result.bytes_before / 1e6:,.1f} MB "
        f"to {result.bytes_after / 1e6:,.1f} MB."
    )


def erasure(out: Output, result: "Erasure") -> None:
    verb = "Erased" if result.erased else "This erases"
    out.line(f"{verb} {plural(len(result.images), 'image')}, and all that derives from them:")
    for item in [*result.paths, *result.reports]:
        out.line(f"  {item}")
    if result.models_to_retrain:
        names = ", ".join(result.models_to_retrain)
        out.line(f"These models learned from them, and are to be retrained and removed: {names}.")
    out.line("Your own image files, label tables and exports are not touched.")


def exported(out: Output, moved: "Moved") -> None:
    out.line(f"Wrote {moved.model} to {moved.file}. Load it elsewhere with `cxrflow import FILE`.")


def imported(out: Output, moved: "Moved") -> None:
    out.line(f"Imported {moved.model}.")
    if moved.threshold_error:
        out.line(moved.threshold_error)
    out.next("score", "FOLDER", "--model", moved.model)


def _operating_point(out: Output, model: str, point: dict[str, Any]) -> None:
    out.line(
        f"{model} calls {point['label']} at a probability of {point['threshold']:.3f} or more."
    )
    out.line(
        f"On held-out training images: sensitivity {percent(point['sensitivity'])}, "
        f"specificity {percent(point['specificity'])}."
    )


def _reasons(left_out: dict[str, int]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())


def counts(out: Output, title: str, found: "Counts") -> None:
    out.line(
        f"{title}: {found.computed:,} computed, {found.cached:,} cached, "
        f"{found.refused:,} refused, {found.skipped:,} skipped."
    )
    ingested.refusals(out, found.refusals)


def _model(out: Output, result: "TrainResult") -> None:
    if result.ingest is not None:
        ingested.dataset(out, result.ingest)
        out.line()
    metrics, first = result.metrics, result.fits[0]
    sizes = ", ".join(f"{count:,} {part}" for part, count in first["images"].items() if count)
    reused = ", already trained" if result.reused else ""
    out.line(f"Model {result.model} ({result.recipe} recipe{reused}): {sizes} images.")
    if points := result.operating_points:
        for point in points:
            _operating_point(out, result.model, point)
        which = f" (the first of {len(result.fits)} fits)" if len(result.fits) > 1 else ""
        those = "those thresholds" if len(points) > 1 else "that threshold"
        out.line(f"Test at {those}{which}: {_headline(metrics)}.")
    elif len(result.fits) > 1:
        out.line(f"Mean of {len(result.fits)} fits: {_headline(metrics)}.")
        key = emphasis(metrics).headline[0]
        saved = metric(key, first["metrics"][key])
        out.line(f"The saved model is the first fit: {_TITLES[key]} {saved}.")
    else:
        out.line(f"Test {_headline(metrics)}.")
    _per_class(out, metrics)
    for name, reason in result.findings_left_out.items():
        out.line(f"Not learned: {name} ({reason}).")
    if result.protocol.where is not None:
        out.line(f"Trained and tested where {result.protocol.where}.")
    if result.protocol.split_by == "image":
        out.line("The split is by image, so a patient can be on both sides and raise the score.")
    elif result.without_patient and result.ingest is None:
        unknown = ", ".join(f"{count:,} {name}" for name, count in result.without_patient.items())
        out.line(f"Leakage is unchecked for images with no known patient: {unknown}.")
    if result.left_out:
        reasons = _reasons(result.left_out)
        out.line(f"Left out: {reasons}. To list them: {out.command('query', 'from left_out')}")
    if not result.calibrated:
        out.line("Probabilities are uncalibrated: set validation_size to hold out images for that.")
    _audit(out, result.audit, result.report)
    if result.threshold_error is not None:
        out.line(f"\n{result.threshold_error}")
        command = out.command("threshold", result.model, "--clear")
        out.line(f"To move the name there without its operating point: {command}")


def _estimate(name: str, value: float | None, interval: Sequence[float] | None) -> str:
    """A metric with its confidence interval, where it has one."""
    if interval is None:
        return metric(name, value)
    return f"{metric(name, value)} ({metric(name, interval[0])} to {metric(name, interval[1])})"


def _gap(name: str, found: dict[str, Any]) -> str:
    return _estimate(name, found["difference"], found["interval"])


def _measured(name: str, metrics: dict[str, Any]) -> str:
    return _estimate(name, metrics[name], metrics["intervals"][name])


def _patients(metrics: dict[str, Any]) -> str:
    patients, rest = metrics["patients"], metrics["without_patient"]
    if not patients:
        return "unknown"
    return f"{patients:,}" + (f", and {plural(rest, 'image')} of none" if rest else "")


def _headline(metrics: dict[str, Any]) -> str:
    leading = emphasis(metrics)
    mean = "mean " * (leading is not CLASSES and len(metrics["per_class"]) > 1)
    return mean + ", ".join(f"{_TITLES[k]} {_measured(k, metrics)}" for k in leading.headline[:3])


def _per_class(out: Output, metrics: dict[str, Any]) -> None:
    rows, leading = metrics["per_class"].items(), emphasis(metrics)
    if leading is CLASSES:
        out.table(
            ["class", "tested", *_CLASS_METRICS],
            [(n, r["images"], *(metric(k, r[k]) for k in _CLASS_METRICS)) for n, r in rows],
        )
        return
    first, *rest = leading.per_class[:5]
    out.table(
        ["finding", "positive", "unknown", first, *rest],
        [
            (n, r["images"], r["unknown"], _measured(first, r), *(metric(k, r[k]) for k in rest))
            for n, r in rows
        ],
    )


def _audit(out: Output, checks: Sequence["Check"], report: str) -> None:
    if checks:
        out.line("\nAudit")
    for check in checks:
        out.line(f"  {check.status:<12}{check.check}: {check.detail}")
        if check.status in ("warn", "fail"):
            out.line(f"  {'':<12}{check.advice}")
    out.line(f"\nReport: {report}")
