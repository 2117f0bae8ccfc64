"""The images and columns that a PyTorch dataset is to hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cxrflow.data.conditions import meeting
from cxrflow.data.datasets import read_dataset
from cxrflow.data.images import ImageSet, among, positions
from cxrflow.data.spelling import is_no_finding
from cxrflow.data.splits.cohort import usable_findings, usable_labels
from cxrflow.data.splits.findings import finding_names
from cxrflow.errors import CxrflowError
from cxrflow.graph import builtin
from cxrflow.graph.step import Step
from cxrflow.graph.user.records import named_record
from cxrflow.models.extract import extracted_steps
from cxrflow.models.model import find_model
from cxrflow.nets.specs import SIZES, is_size
from cxrflow.options import SplitConfig
from cxrflow.rows import Rows
from cxrflow.store import catalogue
from cxrflow.store.directory import Store
from cxrflow.tasks.multilabel import UNKNOWN


@dataclass(frozen=True)
class Selection:
    ids: pa.Array
    columns: dict[str, Rows]
    findings: tuple[str, ...]
    classes: tuple[str, ...]


def select(
    store: Store,
    dataset: str,
    columns: Sequence[str],
    size: int,
    protocol: SplitConfig,
    compute: Callable[[pa.Table, list[Step]], None],
) -> Selection:
    """``compute`` is called only if some rows are not stored."""
    steps = {name: _step(store, name, size) for name in columns if name not in _TARGETS}
    files = read_dataset(store, dataset)
    keep = np.ones(len(files.ids), bool)
    if protocol.where is not None:
        keep = among(files.ids, meeting(store, dataset, protocol.where))
    names: dict[str, tuple[str, ...]] = {}
    targets = {}
    for column in _TARGETS.keys() & set(columns):
        names[column], targets[column], known = _TARGETS[column](files, protocol)
        keep &= known
    if not len(ids := files.ids.filter(keep)):
        raise CxrflowError(
            f"No image of {dataset} has the labels that these columns need. Leave out "
            '"findings" and "label", or use "findings" where images have several.'
        )
    lacking = [s for s in steps.values() if store[s.table].find(ids, ["image_id"])[0].null_count]
    if lacking:
        compute(files.filter(among(files["image_id"], ids)).paths(), lacking)
    rows: dict[str, Rows] = {
        name: steps[name].rows(store, ids) if name in steps else targets[name][keep]
        for name in columns
    }
    return Selection(ids, rows, names.get("findings", ()), names.get("label", ()))


_Targets = tuple[tuple[str, ...], np.ndarray, np.ndarray]
"""Names, each image's target, and a mask of the images that have one."""


def _findings(files: ImageSet, protocol: SplitConfig) -> _Targets:
    stated = finding_names(files)
    names = protocol.findings or tuple(name for name in stated if not is_no_finding(name))
    if unknown := set(names) - set(stated):
        raise CxrflowError(f"There is no finding {min(unknown)!r}. Use {', '.join(stated)}.")
    targets, _ = usable_findings(files, np.arange(len(files.ids)), names, protocol)
    known = targets != UNKNOWN
    return names, np.where(known, targets, np.nan).astype(np.float32), known.any(axis=1)


def _label(files: ImageSet, protocol: SplitConfig) -> _Targets:
    labels, _ = usable_labels(files, np.arange(len(files.ids)))
    classes = labels.drop_null().unique().sort()
    numbers = positions(labels, classes)
    return tuple(classes.to_pylist()), numbers, numbers >= 0


_TARGETS = {"findings": _findings, "label": _label}


def _step(store: Store, name: str, size: int) -> Step:
    if name == "pixels":
        if not is_size(size):
            raise CxrflowError(f"size is {SIZES}, not {size!r}.")
        return builtin.pixels(size)
    if (extracted := extracted_steps(store).get(name)) is not None:
        return extracted
    offered = [*_TARGETS, *catalogue.feature_tables(store)]
    for step, row in catalogue.named_steps(store).items():
        own = {f"{step}.{column}": column for column in row["columns"]}
        if row["length"] or len(own) == 1:
            own[step] = "vector" if row["length"] else row["columns"][0]
        if name in own and (record := named_record(store, step)) is not None:
            column = record.outputs.column(own[name])
            if column is None or column.dtype == "string":
                raise CxrflowError(f"{name} holds text, which is no tensor. Read it with query.")
            return record.step(column)
        offered += own
    if name in offered:
        model, _, member = name.rpartition("/")
        return find_model(store, model).manifest.vectors(member)
    raise CxrflowError(
        f"There is no column {name!r}. Use pixels, {', '.join(dict.fromkeys(offered))}."
    )
