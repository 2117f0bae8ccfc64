"""Steps: the cached functions of an image id, each with its own table.

A step's fingerprint hashes its settings and its inputs' fingerprints, so equal work lands in one
table whichever job or model asks for it. Building a step is cheap and imports no numeric library
beyond NumPy; ``load`` does the rest, once, on the worker that will compute its rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cxrflow.hashing import fingerprint
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.nets.specs import Tap
from cxrflow.store import schemas
from cxrflow.store.arrays import Column, StoredRows
from cxrflow.store.directory import Store
from cxrflow.store.schemas import TableSpec

if TYPE_CHECKING:
    from cxrflow.heads import DictionaryClassifier

KEPT_SIZE = 224

Compute = Callable[[list[str], list[np.ndarray]], dict[str, np.ndarray | pa.Array]]
"""From image ids and an array for each input, to the step's columns."""


@dataclass(frozen=True)
class Worker:
    store: Store
    device: str
    precision: str
    interactive: bool = False
    """Its results go to a caller who is waiting, and not into the store."""


@dataclass(frozen=True)
class Step:
    name: str
    table: TableSpec = field(compare=False)
    column: Column = field(compare=False)
    """The array that later steps read."""
    inputs: tuple["Step", ...] = field(default=(), compare=False)
    load: Callable[[Worker], Compute] | None = field(default=None, compare=False)
    """None for a step that comes from decoding the file."""
    uses_torch: bool = field(default=False, compare=False)
    is_network: bool = field(default=False, compare=False)

    def rows(self, store: Store, ids: Sequence[str]) -> StoredRows:
        return StoredRows(store[self.table], self.column, ids)


def make_step(table: TableSpec, column: Column, *details: Any, **traits: Any) -> Step:
    return Step(table.name, table, column, *details, **traits)


IMAGES = make_step(schemas.IMAGES, Column("signature", (schemas.SIGNATURE_BYTES,), "uint8"))


def pixels(size: int = KEPT_SIZE) -> Step:
    table = schemas.pixels_table(fingerprint("pixels", size, PREPROCESSING_VERSION), size)
    return make_step(table, Column("pixels", (size, size), "uint8"))


def border(size: int) -> Step:
    """The picture with its centre blanked. It is cheap, so it is never stored."""
    table = schemas.pixels_table(fingerprint("border", pixels().name, size), size)
    return make_step(
        table, Column("pixels", (size, size), "uint8"), (pixels(),), partial(_load_border, size)
    )


def _load_border(size: int, worker: Worker) -> Compute:
    from cxrflow.evaluation.audit.probes import blank_centre
    from cxrflow.imaging.resizing import resize

    return lambda ids, arrays: {
        "pixels": np.stack([resize(p, size) for p in blank_centre(arrays[0])])
    }


def features_key(weights: str, tap: Tap, source: Step) -> str:
    where = {"pooled": None, "statistics": tap.stages, "map": tap.stride}[tap.kind]
    return fingerprint("features", source.name, weights, tap.kind, where)


def features(
    weights: str, tap: Tap, size: int, shape: tuple[int, ...], source: Step | None = None
) -> Step:
    source = source or pixels(size)
    key = features_key(weights, tap, source)
    if tap.kind == "map":
        table, column = schemas.maps_table(key, shape), Column("map", shape, "float16")
    else:
        table, column = schemas.vectors_table(key, shape[0]), Column("vector", shape)
    load = partial(_load_network, weights, tap, size, column.name)
    return make_step(table, column, (source,), load, uses_torch=True, is_network=True)


def extracted(store: Store, feature_set: Mapping[str, Any]) -> Step:
    """The step behind a row of ``feature_sets``, whose table exists."""
    table = store.stored_table(feature_set["table_name"])
    assert table is not None
    length = table.spec.schema.field("vector").type.list_size
    return features(feature_set["weights"], Tap(), feature_set["size"], (length,))


def _load_network(weights: str, tap: Tap, size: int, column: str, worker: Worker) -> Compute:
    from cxrflow.nets.runtime.inference import Extractor

    path = worker.store.artifacts.path(weights)
    extractor = Extractor(path, tap, size, worker.device, worker.precision, worker.interactive)
    return lambda ids, arrays: {column: extractor(arrays[0])}


def histograms(maps: Step, settings: dict[str, Any], codebook: str) -> Step:
    length = len(settings["scales"]) * settings["words"]
    key = fingerprint("histograms", maps.name, settings["scales"], codebook)
    load = partial(_load_codebook, settings, codebook)
    return make_step(schemas.vectors_table(key, length), Column("vector", (length,)), (maps,), load)


def _load_codebook(settings: dict[str, Any], codebook: str, worker: Worker) -> Compute:
    from cxrflow.heads import BagOfWords

    words = BagOfWords(**settings).from_arrays(worker.store.artifacts.arrays(codebook))
    return lambda ids, arrays: {"vector": words.transform(arrays[0])}


def logits(pooled: Step, weights: str, classes: int) -> Step:
    table = schemas.vectors_table(fingerprint("logits", pooled.name), classes)
    return make_step(table, Column("vector", (classes,)), (pooled,), partial(_load_logits, weights))


def _load_logits(weights: str, worker: Worker) -> Compute:
    from cxrflow.heads.fusion import linear_scores
    from cxrflow.nets.weights import output_layer

    layer = output_layer(worker.store.artifacts.path(weights))
    return lambda ids, arrays: {"vector": linear_scores(arrays[0], *layer)}


def softmax_scores(pooled: Step, weights: str, classes: int) -> Step:
    table = schemas.scores_table(fingerprint("softmax", pooled.name))
    return make_step(
        table, Column("scores", (classes,)), (pooled,), partial(_load_softmax, weights)
    )


def _load_softmax(weights: str, worker: Worker) -> Compute:
    from cxrflow.heads.fusion import softmax

    logits = _load_logits(weights, worker)
    return lambda ids, arrays: {"scores": softmax(logits(ids, arrays)["vector"])}


def svm_scores(vectors: Step, settings: dict[str, Any], fitted: str, classes: int) -> Step:
    table = schemas.scores_table(fingerprint("svm", vectors.name, fitted))
    load = partial(_load_svm, settings, fitted)
    return make_step(table, Column("scores", (classes,)), (vectors,), load)


def _load_svm(settings: dict[str, Any], fitted: str, worker: Worker) -> Compute:
    from cxrflow.heads import KernelSVM

    svm = KernelSVM(**settings).from_arrays(worker.store.artifacts.arrays(fitted))
    return lambda ids, arrays: {"scores": svm.class_scores(arrays[0])}


def codes(vectors: Step, settings: dict[str, Any], fitted: str, atoms: str, classes: int) -> Step:
    table = schemas.codes_table(fingerprint("codes", vectors.name, settings, fitted, atoms))
    load = partial(_load_codes, settings, fitted, atoms)
    return make_step(table, Column("scores", (classes,)), (vectors,), load, uses_torch=True)


@dataclass(frozen=True)
class StoredDictionary:
    """A fitted dictionary with the image behind each atom."""

    classifier: "DictionaryClassifier"
    atom_ids: pa.Array
    position: dict[str, int]

    @classmethod
    def load(
        cls, settings: dict[str, Any], fitted: str, atoms: str, worker: Worker
    ) -> "StoredDictionary":
        from cxrflow.heads import DictionaryClassifier

        unfitted = DictionaryClassifier(**settings, device=worker.device)
        ids = worker.store.artifacts.json(atoms)
        position = {image_id: atom for atom, image_id in enumerate(ids)}
        return cls(
            unfitted.from_arrays(worker.store.artifacts.arrays(fitted)), pa.array(ids), position
        )

    def own_atoms(self, ids: Sequence[str]) -> np.ndarray:
        return np.array([self.position.get(image_id, -1) for image_id in ids])


def _load_codes(settings: dict[str, Any], fitted: str, atoms: str, worker: Worker) -> Compute:
    dictionary = StoredDictionary.load(settings, fitted, atoms, worker)

    def compute(ids: list[str], arrays: list[np.ndarray]) -> dict[str, np.ndarray | pa.Array]:
        coded = dictionary.classifier.encode(arrays[0], dictionary.own_atoms(ids))
        used = coded.indices >= 0
        offsets = np.concatenate([[0], used.sum(axis=1).cumsum()])
        atom_ids = dictionary.atom_ids.take(coded.indices[used])
        return {
            "scores": coded.class_sums,
            "atom_ids": pa.ListArray.from_arrays(offsets, atom_ids),
            "coefficients": pa.ListArray.from_arrays(offsets, coded.coefficients[used]),
        }

    return compute


def in_order(wanted: Sequence[Step]) -> list[Step]:
    """``wanted`` and all that they derive from, once each, inputs first."""
    ordered: dict[Step, None] = {}
    for step in wanted:
        ordered |= dict.fromkeys([*in_order(step.inputs), step])
    return list(ordered)
