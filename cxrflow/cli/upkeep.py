"""The commands that check, tidy, erase and move what is stored."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, confirm

import cxrflow
from cxrflow.cli.flags import STORE, ModelName, with_flags
from cxrflow.cli.printing import Output, plural
from cxrflow.errors import CxrflowError

if TYPE_CHECKING:
    from cxrflow.models.bundle import Moved
    from cxrflow.upkeep.cleanup import Cleaned
    from cxrflow.upkeep.forget import Erasure
    from cxrflow.upkeep.verify import Verdict


@with_flags(STORE)
def verify(
    repair: Annotated[
        bool,
        Option("--repair", help="Drop what is damaged and can be rebuilt. Runs beside no job."),
    ] = False,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """Read the whole store for damaged rows, indexes and artifacts."""
    verdict = cxrflow.open(store).verify(repair=repair)
    Output(store, as_json).show(verdict, partial(_verdict, repair=repair))
    if not verdict.ok:
        raise Exit(1)


@with_flags(STORE)
def compact(
    purge: Annotated[
        bool,
        Option("--purge", help="Also free the last hour's versions. Runs beside no other job."),
    ] = False,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """Merge small files, refresh indexes and drop old versions."""
    Output(store, as_json).show(cxrflow.open(store).compact(purge=purge), _cleaned)


@with_flags(STORE)
def remove(
    model: Annotated[list[str] | None, Option(help="A version, as NAME@N. Repeatable.")] = None,
    features: Annotated[list[str] | None, Option(help="A backbone's features. Repeatable.")] = None,
    pixels: Annotated[bool, Option("--pixels", help="Cached pixels and feature maps.")] = False,
    unused: Annotated[
        bool,
        Option("--unused", help="Tables, weights, checkpoints and images that nothing uses."),
    ] = False,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """Delete models, features or caches."""
    result = cxrflow.open(store).remove(
        model=model or (), features=features or (), pixels=pixels, unused=unused
    )
    Output(store, as_json).show(result, _cleaned)


@with_flags(STORE)
def forget(
    images: Annotated[list[str] | None, Argument(help="Image ids or paths.")] = None,
    patient: Annotated[str | None, Option(help="Every image of this patient.")] = None,
    dataset: Annotated[str | None, Option(help="The dataset whose patient is meant.")] = None,
    issuer: Annotated[str | None, Option(help="The issuer of that patient's id.")] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """Erase images or a patient for good, and keep them from coming back."""
    workspace, named = cxrflow.open(store), images or []
    if not yes:
        _erasure(
            Output(store, False, sys.stderr),
            workspace.forget(*named, patient=patient, dataset=dataset, issuer=issuer),
        )
        if not sys.stdin.isatty():
            raise CxrflowError("Nothing was erased. To erase this, repeat the command with --yes.")
        confirm("Erase this for good?", abort=True, err=True)
    result = workspace.forget(*named, patient=patient, dataset=dataset, issuer=issuer, yes=True)
    Output(store, as_json).show(result, _erasure)


@with_flags(STORE)
def export(
    model: ModelName,
    file: Annotated[str, Argument(help="The file to write.")],
    store: str | None,
    as_json: bool,
) -> None:
    """Write a model as one file, with no path or patient id in it."""
    Output(store, as_json).show(cxrflow.open(store).export(model, file), _exported)


@with_flags(STORE)
def import_(
    file: Annotated[str, Argument(help="A file that `export` wrote.")],
    name: Annotated[str | None, Option(help="By default, the name it was exported under.")] = None,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """Add an exported model to the store."""
    Output(store, as_json).show(cxrflow.open(store).import_(file, name=name), _imported)


def _verdict(out: Output, verdict: "Verdict", repair: bool) -> None:
    found = plural(len(verdict.problems), "problem") if verdict.problems else "no problems"
    out.line(
        f"Checked {plural(verdict.tables, 'table')}, {plural(verdict.rows, 'row')} "
        f"and {plural(verdict.artifacts, 'artifact')}: {found}."
    )
    for title, problems in (("repaired", verdict.repaired), ("problem", verdict.problems)):
        if problems:
            out.table([title, "where", "detail"], [(p.kind, p.where, p.detail) for p in problems])
    if verdict.unchecked:
        out.line(f"{plural(verdict.unchecked, 'row')} of format 1 have no checksum to check.")
    if verdict.unchecked or (verdict.problems and not repair):
        out.next("verify", "--repair")


def _cleaned(out: Output, result: "Cleaned") -> None:
    for name in result.removed:
        out.line(f"Removed {name}")
    out.line(
        f"The store went from {result.bytes_before / 1e6:,.1f} MB "
        f"to {result.bytes_after / 1e6:,.1f} MB."
    )


def _erasure(out: Output, erasure: "Erasure") -> None:
    verb = "Erased" if erasure.erased else "This erases"
    out.line(f"{verb} {plural(len(erasure.images), 'image')}, and all that derives from them:")
    for item in [*erasure.paths, *erasure.reports]:
        out.line(f"  {item}")
    if erasure.models_to_retrain:
        names = ", ".join(erasure.models_to_retrain)
        out.line(f"These models learned from them, and are to be retrained and removed: {names}.")
    out.line("Your own image files, label tables and exports are not touched.")


def _exported(out: Output, moved: "Moved") -> None:
    out.line(f"Wrote {moved.model} to {moved.file}. Load it elsewhere with `cxrflow import FILE`.")


def _imported(out: Output, moved: "Moved") -> None:
    out.line(f"Imported {moved.model}.")
    if moved.threshold_error:
        out.line(moved.threshold_error)
    out.next("score", "FOLDER", "--model", moved.model)
