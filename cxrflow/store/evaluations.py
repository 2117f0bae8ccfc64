"""What models predicted on their test parts, and stored evaluations with their reports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow import locations
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.runs import now
from cxrflow.store.tables.table import matching

_KEYS = ["repeat", "fold", "image_id"]


def save_test_predictions(
    store: Store,
    key: Mapping[str, Any],
    ids: Sequence[str],
    labels: pa.Array,
    probabilities: np.ndarray,
) -> None:
    """``key`` has the fitting, repeat and fold."""
    columns = {name: pa.repeat(value, len(ids)) for name, value in key.items()}
    columns |= {"image_id": ids, "label": labels, "probabilities": probabilities.tolist()}
    store[schemas.TESTED].insert(store[schemas.TESTED].completed(pa.table(columns)))
    store[schemas.TESTED].tidy()


def test_predictions(store: Store, fitting: str, split: str, **fit: int) -> pa.Table | None:
    """With each image's truth and group_id, in order of fit and id. None unless all are here."""
    predicted = store[schemas.TESTED].read(matching(fitting=fitting, **fit))
    truth = store[schemas.SPLITS].read(matching(split=split, part="test", **fit))
    predicted, truth = (
        t.sort_by([(key, "ascending") for key in _KEYS]) for t in (predicted, truth)
    )
    if not len(truth) or predicted.select(_KEYS) != truth.select(_KEYS):
        return None
    return predicted.append_column("truth", truth["label"]).append_column(
        "group_id", truth["group_id"]
    )


def find_evaluation(store: Store, key: str) -> dict[str, Any] | None:
    """Its row, if its report is there too."""
    row = store[schemas.EVALUATIONS].row(evaluation=key)
    return row if row and locations.is_file(f"{store.root}/{row['report']}") else None


def save_evaluation(store: Store, row: Mapping[str, Any], page: str) -> None:
    # The row goes first: a report with no row would be out of `forget`'s sight.
    store[schemas.EVALUATIONS].upsert([{**row, "created": now()}])
    locations.write_bytes(f"{store.root}/{row['report']}", page.encode())
    store[schemas.EVALUATIONS].tidy()


def reports_showing(store: Store, ids: set[str]) -> list[str]:
    rows = store.rows(schemas.EVALUATIONS)
    return [f"{store.root}/{row['report']}" for row in rows if ids.intersection(row["shown"])]


def drop_evaluations(store: Store, chosen: Callable[[dict[str, Any]], object]) -> None:
    rows = list(filter(chosen, store.rows(schemas.EVALUATIONS)))
    for row in rows:
        locations.remove(f"{store.root}/{row['report']}")
    store[schemas.EVALUATIONS].delete_among("evaluation", [row["evaluation"] for row in rows])
