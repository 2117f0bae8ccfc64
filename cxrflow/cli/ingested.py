"""The summary of an ingest (its files, labels, patients and copies), and the list of layouts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cxrflow.cli.printing import Output, plural

if TYPE_CHECKING:
    from cxrflow.data.ingest import IngestResult
    from cxrflow.data.layouts.spec import LayoutInfo

_EXAMPLES = 5


def ingest(out: Output, result: "IngestResult") -> None:
    dataset(out, result)
    if len(result.classes) > 1 or result.findings:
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
    if result.masks:
        folders = ", ".join(list(result.masks)[:_EXAMPLES]) + ", ..." * (
            len(result.masks) > _EXAMPLES
        )
        out.line(f"Skipped as masks: {plural(sum(result.masks.values()), 'file')} in {folders}.")
    layout = f"the layout {result.layout}" if result.layout else None
    if result.label_tables:
        tables = ", ".join(result.label_tables)
        out.line(f"Labels come from {tables}{f', read by {layout}' if layout else ''}.")
    elif layout:
        out.line(f"The files are read by {layout}.")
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
    if result.findings:
        _findings(out, result)
    elif result.classes:
        rows = [
            (name, n.images, f"{n.with_patient * 100 // n.images}%")
            for name, n in result.classes.items()
        ]
        out.table(["class", "images", "known patient"], rows)
    if result.without_patient:
        out.line("Leakage between training and test is unchecked for images with no known patient.")
    if result.unlabelled:
        ways = " Labels can come from --labels, --label-pattern or --label."
        has_none = not (result.classes or result.findings or result.label_tables)
        out.line(f"Unlabelled: {plural(result.unlabelled, 'image')}.{ways * has_none}")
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


def _findings(out: Output, result: "IngestResult") -> None:
    counts = {name: vars(count) for name, count in result.findings.items()}
    values = [v for v in next(iter(counts.values())) if any(own[v] for own in counts.values())]
    out.table(["finding", *values], [(n, *map(own.get, values)) for n, own in counts.items()])
    if result.several_findings:
        out.line(f"Images with several findings: {result.several_findings:,}.")
    if result.without_patient:
        out.line(f"Images with no known patient: {result.without_patient:,}.")


def layouts(out: Output, listed: Sequence["LayoutInfo"]) -> None:
    for layout in listed:
        out.line(f"{layout.name}: {layout.description}")
        for columns in layout.tables.values():
            out.line(f"  a table with {', '.join(columns)}")
        if layout.files:
            out.line(f"  files named {layout.files}")
    folder = listed[0].path.rpartition("/")[0]
    out.line(f"\nTo write your own, copy a file from {folder} and give it as --layout FILE.")


def _examples(out: Output, lines: Sequence[str], rest: str = "--json lists all") -> None:
    for line in lines[:_EXAMPLES]:
        out.line(f"  {line}")
    if len(lines) > _EXAMPLES:
        out.line(f"  and {len(lines) - _EXAMPLES:,} more: {rest}")


def refusals(out: Output, refused: list[dict[str, str]]) -> None:
    listing = out.command("query", "select path, error from files where status = 'refused'")
    _examples(out, [f"{file['path']}: {file['error']}" for file in refused], listing)
