"""Narrow a test to a cohort, find its patients and units, and say what it is of."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cxrflow.data.conditions import meeting_among
from cxrflow.data.images import among, look_up, ranks
from cxrflow.data.metadata import ImageMetadata
from cxrflow.data.splits.planning import OUTSIDE
from cxrflow.data.splits.seen import Unseen
from cxrflow.data.units import unit_names, unit_numbers
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit.fields import identifies
from cxrflow.evaluation.records import EvaluationInput
from cxrflow.evaluation.statistics.units import NO_PATIENT, Units
from cxrflow.models.tested import Tested
from cxrflow.options import Unit

WITHHELD = "(withheld)"
# Text in single quotes, which is passed over, or a quoted name, a word or the start of a comment.
_NAMES = re.compile(r"""'(?:[^']|'')*'|"((?:[^"]|"")*)"|([^\W\d]\w*|--|/\*)""")
_KEYWORDS = "and or not in is null like ilike between true false"
_FUNCTIONS = "lower upper len contains list_contains starts_with"
_HARMLESS = frozenset(f"{_KEYWORDS} {_FUNCTIONS} label findings part".split())


def tested_where(tested: Tested, metadata: ImageMetadata, where: str | None) -> Tested:
    rows, left_out = _meeting(metadata, pa.array(tested.ids), where, tested.left_out)
    _require_saved_fit(
        tested, rows, f"--where {where} selects no test image of the saved fit. Widen it."
    )
    return replace(_take(tested, rows), left_out=left_out)


def unseen_where(unseen: Unseen, metadata: ImageMetadata, where: str | None) -> Unseen:
    rows, left_out = _meeting(metadata, unseen.ids, where, unseen.left_out)
    return Unseen(unseen.ids.filter(rows), unseen.targets[rows], unseen.groups[rows], left_out)


def numbers_of(metadata: ImageMetadata, ids: pa.Array, per: Unit) -> np.ndarray | None:
    return None if per == "image" else unit_numbers(metadata.store, metadata.files, ids, per)


def with_units(inputs: EvaluationInput) -> tuple[EvaluationInput, Units, dict[str, int]]:
    """The test without the units whose images disagree, its units, and how many were dropped."""
    tested, per = inputs.tested, inputs.reporting.per
    numbers = numbers_of(inputs.metadata, pa.array(tested.ids), per)
    units = Units(_patients(inputs), numbers, inputs.model.manifest.fusion().predicted)
    if numbers is None or not len(mixed := units.disagreeing(tested.outcomes)):
        return inputs, units, {}
    rows = ~np.isin(numbers, mixed)
    _require_saved_fit(
        tested,
        rows,
        f"--per {per}: every test {per} has images of several classes, so none has one true "
        "class. Leave out --per, or train with --task multilabel.",
    )
    reason = f"{'studies' if per == 'study' else 'patients'} whose images have different classes"
    return replace(inputs, tested=_take(tested, rows)), units.take(rows), {reason: len(mixed)}


def describe(inputs: EvaluationInput) -> str:
    reporting, trained = inputs.reporting, inputs.model.manifest.protocol.where
    scope = inputs.tested.scope
    if reporting.where is not None:
        scope += f", where {shown(inputs, reporting.where)}"
    if reporting.per != "image":
        scope += f", pooled by {reporting.per}"
    if trained is not None:
        scope += f"; the model's cohort is where {shown(inputs, trained)}"
    return scope


def shown(inputs: EvaluationInput, where: str) -> str:
    """A condition as typed, unless it may hold a path or an id, which only --identify shows.

    It may unless each name in it is plain SQL, or a column whose values patients share.
    """
    names = {(quoted.replace('""', '"') or word).lower() for quoted, word in _NAMES.findall(where)}
    if inputs.reporting.identify or not (names := names - _HARMLESS - {""}):
        return where
    patients = _patients(inputs)
    owners = np.where(patients == NO_PATIENT, -1 - inputs.tested.outcomes.groups, patients)
    plain = {
        name.lower()
        for name, cells in inputs.metadata.fields(inputs.tested.ids).items()
        if name.lower() in names and not identifies(name, cells, owners)
    }
    return where if plain == names else WITHHELD


def _meeting(
    metadata: ImageMetadata, ids: pa.Array, where: str | None, left_out: Mapping[str, int]
) -> tuple[np.ndarray, dict[str, int]]:
    """A mask over the test images, and ``left_out`` with the rest of them."""
    if where is None:
        return np.ones(len(ids), bool), dict(left_out)
    met = meeting_among(metadata.store, metadata.files, where)
    if not (rows := among(ids, met)).any():
        raise CxrflowError(
            f"--where {where} selects {len(met):,} of the dataset's images, but none of the "
            f"{len(ids.unique()):,} that can be tested on. Widen it, or give another --dataset."
        )
    outside = left_out.get(OUTSIDE, 0) + len(ids.filter(~rows).unique())
    return rows, {**left_out, **({OUTSIDE: outside} if outside else {})}


def _require_saved_fit(tested: Tested, rows: np.ndarray, message: str) -> None:
    """The audit and the pictures are of the saved fit, so some of its images must remain."""
    if not rows[tested.outcomes.fits == 0].any():
        raise CxrflowError(message)


def _take(tested: Tested, rows: np.ndarray) -> Tested:
    ids = pa.array(tested.ids).filter(rows).to_pylist()
    return replace(tested, ids=ids, outcomes=tested.outcomes.take(rows))


def _patients(inputs: EvaluationInput) -> np.ndarray:
    files, ids = inputs.metadata.files, pa.array(inputs.tested.ids)
    files = files.filter(among(files["image_id"], ids))
    try:
        names = unit_names(inputs.metadata.store, files, "patient")
    except CxrflowError:  # None is known.
        return np.full(len(ids), NO_PATIENT)
    named = pa.table({"image_id": files["image_id"], "patient": names})
    found = look_up(named.drop_null(), "image_id", ids)["patient"]
    return np.where(found.is_valid(), ranks(found), NO_PATIENT)
