"""What each job says when it ends."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cxrflow.cli.printing import Output, percent, plural

if TYPE_CHECKING:
    from cxrflow.workflows.extract import Counts, ExtractResult
    from cxrflow.workflows.ingest import IngestResult
    from cxrflow.workflows.score import ScoreResult
    from cxrflow.workflows.train import TrainResult

_EXAMPLES = 5
_RATES = ("sensitivity", "specificity", "precision", "f1")


def ingest(out: Output, result: "IngestResult") -> None:
    _dataset(out, result)
    if len(result.classes) > 1:
        out.next("train", "--dataset", result.dataset)
    else:
        out.next("extract", "--dataset", result.dataset, "--backbone", "resnet50")


def demo(out: Output, result: "TrainResult") -> None:
    out.line("These images are synthetic phantoms: the scores say nothing about real patients.\n")
    _model(out, result)
    out.next("query", "select part, label, count(*) from predictions group by all order by all")
    out.line(f"Then: {out.command('run', 'YOUR_FOLDER', '--name', 'NAME')}")


def train(out: Output, result: "TrainResult") -> None:
    _model(out, result)
    out.next("score", "NEW_FOLDER", "--model", result.model, "--out", "scores.csv")


def extract(out: Output, result: "ExtractResult") -> None:
    _counts(out, f"Features {', '.join(result.feature_sets)}", result)
    out.next("query", f"from {next(iter(result.feature_sets.values()))} limit 5")


def score(out: Output, result: "ScoreResult") -> None:
    _counts(out, f"Scored with {result.model}", result)
    out.table(["label", "files"], result.labels.items())
    if result.seen:
        out.line(f"The model was trained on {result.seen:,} of these files; see the part column.")
    if result.out is not None:
        out.line(f"Wrote {result.out}.")
    model = f"model = '{result.model}'"
    sql = (
        f"select path, label, confidence from predictions join files using (image_id) where {model}"
    )
    out.next("query", f"{sql} order by confidence limit 10")


def _counts(out: Output, title: str, counts: "Counts") -> None:
    out.line(
        f"{title}: {counts.computed:,} computed, {counts.cached:,} cached, "
        f"{counts.refused:,} refused, {counts.skipped:,} skipped."
    )
    _refusals(out, counts.refusals)


def _examples(out: Output, lines: Sequence[str], rest: str = "--json lists all") -> None:
    for line in lines[:_EXAMPLES]:
        out.line(f"  {line}")
    if len(lines) > _EXAMPLES:
        out.line(f"  and {len(lines) - _EXAMPLES:,} more: {rest}")


def _refusals(out: Output, refusals: list[dict[str, str]]) -> None:
    listing = out.command("query", "select path, error from files where status = 'refused'")
    _examples(out, [f"{file['path']}: {file['error']}" for file in refusals], listing)


def _dataset(out: Output, result: "IngestResult") -> None:
    removed = f", {result.removed:,} removed" if result.removed else ""
    out.line(
        f"Dataset {result.dataset}: {result.new:,} new files, {result.known:,} known, "
        f"{result.refused:,} refused, {result.skipped:,} skipped{removed}."
    )
    _refusals(out, result.refusals)
    if result.label_table is not None:
        out.line(f"Labels come from {result.label_table}.")
    if result.rows_without_file or result.files_without_row:
        out.line(
            f"{plural(result.rows_without_file, 'row')} without a file, "
            f"{plural(result.files_without_row, 'file')} without a row: "
            + out.command("query", "from unmatched")
        )
    if result.changes:
        out.line(f"{plural(len(result.changes), 'change')} since the last ingest:")
        _examples(
            out,
            [
                f"{c.path}: {c.field} {c.before or '(none)'} -> {c.after or '(none)'}"
                for c in result.changes
            ],
        )
    if result.classes:
        rows = [
            (name, n.images, f"{n.with_patient * 100 // n.images}%")
            for name, n in result.classes.items()
        ]
        out.table(["class", "images", "known patient"], rows)
    if any(count.with_patient < count.images for count in result.classes.values()):
        out.line("Leakage between training and test is unchecked for images with no known patient.")
    if result.unlabelled:
        out.line(f"Unlabelled: {plural(result.unlabelled, 'image')}.")
    if result.several_findings:
        out.line(f"Images with several findings, so not trained on: {result.several_findings:,}.")
    if result.copies:
        out.line(f"Copies of another file, kept on its side of a split: {result.copies:,}.")
    if result.conflicting_copies:
        out.line("Copies with conflicting labels, so not trained on:")
        _examples(out, [" = ".join(paths) for paths in result.conflicting_copies])
    for other, count in result.patients_in_other_datasets.items():
        out.line(
            f"Dataset {other} shares {plural(count, 'patient id')}; "
            "they are not assumed to be the same people."
        )


def _model(out: Output, result: "TrainResult") -> None:
    if result.ingest is not None:
        _dataset(out, result.ingest)
        out.line()
    metrics, first = result.metrics, result.fits[0]
    sizes = ", ".join(f"{count:,} {part}" for part, count in first["images"].items() if count)
    reused = ", already trained" if result.reused else ""
    out.line(f"Model {result.model} ({result.recipe} recipe{reused}): {sizes} images.")
    headline = f"accuracy {percent(metrics['accuracy'])}, macro F1 {percent(metrics['macro_f1'])}"
    if len(result.fits) > 1:
        out.line(
            f"Mean of {len(result.fits)} fits: {headline} "
            f"(accuracy SD {percent(metrics['accuracy_sd'])})."
        )
        out.line(
            f"The saved model is the first fit: accuracy {percent(first['metrics']['accuracy'])}."
        )
    else:
        out.line(f"Test {headline}.")
    rows = [
        (name, r["images"], *(percent(r[rate]) for rate in _RATES))
        for name, r in metrics["per_class"].items()
    ]
    out.table(["class", "tested", *_RATES], rows)
    if result.protocol.split_by == "image":
        out.line("The split is by image, so a patient can be on both sides and raise the score.")
    elif result.without_patient and result.ingest is None:
        unknown = ", ".join(f"{count:,} {name}" for name, count in result.without_patient.items())
        out.line(f"Leakage is unchecked for images with no known patient: {unknown}.")
    if result.left_out:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in result.left_out.items())
        out.line(f"Left out: {reasons}. To list them: {out.command('query', 'from left_out')}")
    if not result.calibrated:
        out.line("Probabilities are uncalibrated: set validation_size to hold out images for that.")
