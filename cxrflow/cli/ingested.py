"""The summary of an ingest: its files, labels, patients and copies."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cxrflow.cli.printing import Output, plural

if TYPE_CHECKING:
    from cxrflow.data.ingest import IngestResult

_EXAMPLES = 5


def ingest(out: Output, result: "IngestResult") -> None:
    dataset(out, result)
    if len(result.classes) > 1:
        out.next("train", "--dataset", result.dataset)
    else:
        out.next("extract", "--dataset", result.dataset, "--backbone", "resnet50")


def dataset(out: Output, result: "IngestResult") -> None:
    removed = f", {result.removed:,} removed" if result.removed else ""
    out.line(
        f"Dataset {result.dataset}: {result.new:,} new files, {result.known:,} known, "
        f"{result.refused:,} refused, {result.skipped:,} skipped{removed}."
    )
    refusals(out, result.refusals)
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


def _examples(out: Output, lines: Sequence[str], rest: str = "--json lists all") -> None:
    for line in lines[:_EXAMPLES]:
        out.line(f"  {line}")
    if len(lines) > _EXAMPLES:
        out.line(f"  and {len(lines) - _EXAMPLES:,} more: {rest}")


def refusals(out: Output, refused: list[dict[str, str]]) -> None:
    listing = out.command("query", "select path, error from files where status = 'refused'")
    _examples(out, [f"{file['path']}: {file['error']}" for file in refused], listing)
