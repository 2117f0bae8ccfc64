"""Names in SQL that stand for per-image tables: one alone, or those of every model, stacked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cxrflow.store import schemas, step_tables
from cxrflow.store.catalogue import RESERVED, extracted_sets
from cxrflow.store.directory import Store
from cxrflow.store.tables.spec import TableSpec

_PREDICTIONS = step_tables.predictions("")
_SCORES, _CODES = step_tables.scores(""), step_tables.codes("")


@dataclass(frozen=True)
class UnionView:
    layout: TableSpec
    constants: tuple[str, ...]
    """Text columns that have one value for each table."""
    columns: Mapping[str, str | None]
    """The stored name of each other column. `part` has none: it comes from the model's split."""
    tables: Sequence[tuple[Mapping[str, str], str]]
    """Each table's constants and name."""


def predictions(store: Store) -> UnionView:
    tables = [(model, model["predictions_table"]) for model in store.rows(schemas.MODELS)]
    stored = _as_stored("image_id", "label", "confidence", "probabilities")
    columns = stored | {"part": None} | _as_stored("unfamiliar", "precision")
    return UnionView(_PREDICTIONS, ("model",), columns, tables)


def member_scores(store: Store) -> UnionView:
    return UnionView(
        _SCORES, ("model", "member"), _as_stored("image_id", "scores"), _members(store)
    )


def codes(store: Store) -> UnionView:
    columns = _as_stored("image_id", "atom_ids", "coefficients") | {"class_sums": "scores"}
    tables = [table for table in _members(store) if table[1].startswith(_CODES.name)]
    return UnionView(_CODES, ("model", "member"), columns, tables)


def union_view(store: Store, name: str) -> UnionView | None:
    for view in (predictions, member_scores, codes):
        if name == view.__name__:
            return view(store)
    if name.lower() not in RESERVED and not step_tables.STEP_TABLE.fullmatch(name):
        name = extracted_sets(store).get(name, {}).get("table_name", name)
    is_features = name.startswith("features_") and step_tables.STEP_TABLE.fullmatch(name)
    table = store.stored_table(name) if is_features else None
    if table is None:
        return None
    return UnionView(table.spec, (), _as_stored(*table.spec.schema.names), [({}, name)])


def _members(store: Store) -> list[tuple[Mapping[str, str], str]]:
    return [
        ({"model": model["model"], "member": member["member"]}, member["scores_table"])
        for model in store.rows(schemas.MODELS)
        for member in model["members"]
    ]


def _as_stored(*names: str) -> dict[str, str | None]:
    return {name: name for name in names}
