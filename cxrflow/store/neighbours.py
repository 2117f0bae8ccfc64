"""Nearest rows of a feature table by cosine distance, and the index that speeds that up."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import update_index

INDEXED_FROM = 20_000
"""The rows at which a table gets a vector index."""

_INDEX = "vector"
_UNINDEXED_ROWS = 2_000
# A search reads a fixed share of the partitions, so its recall holds as the table grows.
_PARTITIONS, _PROBES = 256, 96
# The index is quantised to 8 bits, so this many candidates for each result are re-ranked exactly.
_CANDIDATES = 10


def nearest(
    store: Store,
    table_name: str,
    vector: np.ndarray,
    k: int,
    *,
    without: str | None = None,
    among: Sequence[str] | pa.ChunkedArray | None = None,
) -> list[tuple[str, float]]:
    """The ids and distances of the ``k`` nearest rows, nearest first, leaving out one id.

    A search ``among`` some ids is exact: they may all lie outside the partitions that the index
    would read.
    """
    if not vector.any():
        raise CxrflowError(
            "This image's features are all zero, so no image is nearer to it than another. "
            "Use other features."
        )
    dataset = store.dataset(table_name)
    if dataset is None or (among is not None and not len(among)):
        return []
    search = {"column": "vector", "q": vector, "k": k + 1, "metric": "cosine"}
    if among is None:
        search |= {"nprobes": _PROBES, "refine_factor": _CANDIDATES}
        where = None
    else:
        search |= {"use_index": False}
        where = pc.field("image_id").isin(among)
    found = dataset.to_table(
        columns=["image_id", "_distance"], nearest=search, filter=where, prefilter=True
    )
    ranked = sorted(
        (max(row["_distance"], 0.0), row["image_id"])
        for row in found.filter(pc.is_finite(found["_distance"])).to_pylist()
    )
    return [(image_id, distance) for distance, image_id in ranked if image_id != without][:k]


def ensure_vector_index(store: Store, table_name: str) -> None:
    """Index a table that is large enough, or add the rows that its index lacks if they are many.

    A search also scans rows that are not indexed, so it costs only time when this cannot write
    to the store or loses a race to another writer.
    """
    dataset = store.dataset(table_name)
    if dataset is None or dataset.count_rows() < INDEXED_FROM:
        return
    with contextlib.suppress(OSError, RuntimeError):
        if not update_index(dataset, _INDEX, _UNINDEXED_ROWS):
            dataset.create_index(
                "vector",
                "IVF_SQ",
                name=_INDEX,
                metric="cosine",
                num_partitions=_PARTITIONS,
                sample_rate=64,
                max_iters=10,
            )
