"""The stored images that are nearest to one image in a feature set."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cxrflow.data.sources.lookup import stored_paths
from cxrflow.errors import CxrflowError
from cxrflow.explain.handle import ImageHandle
from cxrflow.graph.step import Step
from cxrflow.graph.user.records import named_record
from cxrflow.locations import Location
from cxrflow.models.extract import extracted_steps
from cxrflow.models.model import find_model, stored_models
from cxrflow.options import Execution
from cxrflow.store.catalogue import feature_sets
from cxrflow.store.directory import Store
from cxrflow.store.neighbours import ensure_vector_index, nearest
from cxrflow.store.sql.query import query

MOST_NEIGHBOURS = 1_000

_LABELS = """
    select image_id, string_agg(distinct label, ', ' order by label) as label
    from labels where image_id in (select unnest(?::text[])) group by 1"""


@dataclass(frozen=True)
class Neighbour:
    image_id: str
    distance: float
    """1 less the cosine of the angle between the two images' features."""
    path: str | None
    label: str | None


def similar(
    store: Store,
    image: Location,
    *,
    features: str | None = None,
    k: int = 10,
    where: str | None = None,
    execution: Execution,
) -> list[Neighbour]:
    """The ``k`` nearest other images, nearest first, of those that meet the SQL ``where``."""
    if not isinstance(k, int | np.integer) or not 1 <= k <= MOST_NEIGHBOURS:
        raise CxrflowError(f"k is a whole number from 1 to {MOST_NEIGHBOURS:,}, not {k!r}.")
    handle = ImageHandle.find(store, image)
    chosen = _feature_set(store, features)
    among = None if where is None else _meeting(store, where)
    vector = _vector(handle, chosen, execution)
    if among is None:
        ensure_vector_index(store, chosen.table_name)
    found = nearest(store, chosen.table_name, vector, int(k), without=handle.image_id, among=among)

    ids = [image_id for image_id, _ in found]
    paths = {image_id: listed[0] for image_id, listed in stored_paths(store, ids).items()}
    labels = {row["image_id"]: row["label"] for row in query(store, _LABELS, [ids]).to_pylist()}
    return [
        Neighbour(image_id, distance, paths.get(image_id), labels.get(image_id))
        for image_id, distance in found
    ]


@dataclass(frozen=True)
class _FeatureSet:
    name: str
    table_name: str


def _feature_set(store: Store, name: str | None) -> _FeatureSet:
    rows = feature_sets(store).select(["name", "table_name"]).to_pylist()
    known = {row["name"]: _FeatureSet(**row) for row in rows}
    if not known:
        raise CxrflowError(
            "The store has no features to search. "
            "Make some with `cxrflow extract FOLDER --backbone NAME` or `cxrflow run FOLDER`."
        )
    if name is None:
        name = next(iter(known)) if len(known) == 1 else _of_newest_model(store)
    if name not in known:
        cause = "The store has several feature sets" if name is None else f"{name!r} is not stored"
        raise CxrflowError(f"{cause}. Give --features one of {', '.join(sorted(known))}.")
    return known[name]


def _of_newest_model(store: Store) -> str | None:
    models = stored_models(store)
    return f"{models[-1].name}/{models[-1].manifest.lead}" if models else None


def _meeting(store: Store, where: str) -> pa.ChunkedArray:
    # The line break ends any comment that the condition ends with.
    sql = f"""select distinct image_id from images left join labels using (image_id)
              where ({where}\n)"""
    return query(store, sql)["image_id"]


def _vector(handle: ImageHandle, chosen: _FeatureSet, execution: Execution) -> np.ndarray:
    table = handle.store.stored_table(chosen.table_name)
    if table is not None and not handle.is_stale and (row := table.row(image_id=handle.image_id)):
        return np.array(row["vector"], np.float32)
    step = _step(handle.store, chosen)
    if step.name != chosen.table_name:
        raise CxrflowError(
            f"{chosen.name} was made from pixels of another preprocessing version, so only its "
            "own images can be compared in it. Extract or train it again."
        )
    return step.values(handle.rows([step], execution)[step])[0]


def _step(store: Store, chosen: _FeatureSet) -> Step:
    if (record := named_record(store, chosen.name)) is not None:
        return record.vectors()
    model, _, member = chosen.name.rpartition("/")
    extracted = extracted_steps(store).get(chosen.name)
    return extracted or find_model(store, model).manifest.vectors(member)
