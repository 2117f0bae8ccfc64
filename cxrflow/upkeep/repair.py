"""Drop what is damaged and can be made again, so that the next job rebuilds it."""

import contextlib
from dataclasses import replace

import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.models.manifest import Manifest
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.integrity import add_checksums, drop_damage, find_damage
from cxrflow.store.tables.versions import DamagedTable
from cxrflow.upkeep.cleanup import remove_reports
from cxrflow.upkeep.forget import finish_erasure, purge_forgotten
from cxrflow.upkeep.verify import Verdict, dangling, verify

# Jobs fill these again, as they do a step's table. The two logs cannot be made again, but every
# job writes to them, so their damaged rows must go too.
_REBUILT = {
    schemas.FILES.name: "the next job on its source reads the files again",
    schemas.IMAGES.name: "the images were decoded again",
    schemas.ENTRIES.name: "ingest each source again",
    schemas.UNMATCHED.name: "ingest each source again",
    schemas.COPIES.name: "the next job searches for copies again",
    schemas.SHAPES.name: "the next job measures them again",
    schemas.EVALUATIONS.name: "evaluate again",
    schemas.RUNS.name: "these records of jobs are lost",
    schemas.CURVES.name: "these records of epochs are lost",
}


def repair(job: Job) -> Verdict:
    """Needs the store alone. ``problems`` are what is left, and cannot be rebuilt."""
    store, before = job.store, verify(job.store)
    for name in store.table_names():
        damaged = any(problem.where == name for problem in before.problems)
        if damaged or before.unchecked:
            _repair_table(store, name)
    kinds = {problem.kind for problem in before.problems}
    # Each of these reads tables that may be beyond repair, which the second check will name.
    for mend in (_decode_again, _drop_dangling, _mend_artifacts) if kinds else ():
        with contextlib.suppress(DamagedTable):
            mend(job)
    with contextlib.suppress(DamagedTable):
        if finish_erasure(store) is None and "forgotten rows" in kinds:
            purge_forgotten(store)

    after = verify(store) if kinds or before.unchecked else before
    left = {(problem.kind, problem.where) for problem in after.problems}
    return replace(
        after,
        problems=[
            replace(p, detail=f"{p.detail}; it cannot be rebuilt, so restore it from a backup")
            for p in after.problems
        ],
        repaired=[
            replace(p, detail=f"{p.detail}; {_REBUILT[p.where]}") if p.where in _REBUILT else p
            for p in before.problems
            if (p.kind, p.where) not in left
        ],
    )


def _repair_table(store: Store, name: str) -> None:
    derived = name in _REBUILT or name not in {spec.name for spec in schemas.FIXED}
    if name == schemas.COPIES.name:
        datasets = store[schemas.DATASETS]
        datasets.upsert([row | {"copies_of": None} for row in datasets.read().to_pylist()])
    try:
        table, dataset = store.stored_table(name), store.dataset(name)
    except DamagedTable:
        if derived:
            store.drop_table(name)
        return
    if table is None or dataset is None:
        return
    damage = find_damage(table, dataset)
    if (damage.fragments or damage.rows) and not derived:
        return
    if damage.fragments or damage.rows or damage.indices:
        drop_damage(table, dataset, damage)
    if table.spec.of_step:
        counts = table.read(columns=["image_id"])["image_id"].value_counts()
        repeated = counts.filter(pc.greater(counts.field("counts"), 1)).field("values")
        table.delete_among("image_id", repeated.to_pylist())
    if damage.unchecked and (dataset := store.dataset(name)) is not None:
        add_checksums(table, dataset)


def _decode_again(job: Job) -> None:
    """Other tables point to ``images``, so its lost rows cannot wait for the next job."""
    files = job.store[schemas.FILES].read(pc.field("image_id").is_valid()).to_pylist()
    lost = set(dangling(job.store, schemas.FILES, "image_id", schemas.IMAGES, "image_id"))
    if paths := {file["image_id"]: file["path"] for file in files if file["image_id"] in lost}:
        compute(job, paths, [], "Decoding")


def _drop_dangling(job: Job) -> None:
    store = job.store
    for name in store.table_names():
        if (table := store.stored_table(name)) is not None and table.spec.of_step:
            unknown = dangling(store, table.spec, "image_id", schemas.IMAGES, "image_id")
            table.delete_among("image_id", unknown)
    lost = dangling(store, schemas.EVALUATIONS, "model", schemas.MODELS, "model")
    remove_reports(store, [e for e in store.rows(schemas.EVALUATIONS) if e["model"] in lost])


def _mend_artifacts(job: Job) -> None:
    """Pretrained weights come from the hub again, and count only if they have the same hash."""
    store = job.store
    pretrained = {row["weights"]: row["backbone"] for row in store.rows(schemas.BACKBONES)}
    needed = {digest for row in store.rows(schemas.MODELS) for digest in row["artifacts"]}
    for row in store.rows(schemas.MODELS):  # An imported model brings its weights with it.
        if not store.artifacts.fault(row["manifest"]):
            model = Manifest.load(store, row["manifest"])
            for name, member in model.recipe.members.items():
                if (network := model.recipe.networks[member.network]).schedule is None:
                    pretrained.setdefault(model.fitted[name].weights, network.backbone)
    for digest, backbone in pretrained.items():
        if store.artifacts.fault(digest):
            from cxrflow.nets.weights import fetch_weights

            job.progress.note(f"Loading the weights of {backbone}")
            with contextlib.suppress(CxrflowError):
                store.artifacts.restore(digest, fetch_weights(backbone))

    # Weights that no model uses are trained again by the job that wants them.
    tuned = {row["weights"] for row in store.rows(schemas.TRAININGS)}
    for digest in (store.artifacts.digests() | tuned) - needed - pretrained.keys():
        if store.artifacts.fault(digest):
            store[schemas.TRAININGS].delete_among("weights", [digest])
            locations.remove(store.artifacts.location(digest))
