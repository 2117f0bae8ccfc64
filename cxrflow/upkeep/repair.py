"""Drop what is damaged and can be made again, so that the next job rebuilds it."""

from contextlib import suppress
from dataclasses import replace

import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.models.model import stored_models
from cxrflow.store import models, outdated, weights
from cxrflow.store.catalogue import artifact_users
from cxrflow.store.directory import Store
from cxrflow.store.evaluations import drop_evaluations
from cxrflow.store.tables.integrity import add_checksums, drop_damage, find_damage
from cxrflow.store.tables.versions import DamagedTable
from cxrflow.upkeep.cleanup import purge_store
from cxrflow.upkeep.forget import finish_erasure
from cxrflow.upkeep.verify import Verdict, dangling, verify


def repair(job: Job) -> Verdict:
    """Needs the store alone. ``problems`` are what is left, and cannot be rebuilt."""
    store, before = job.store, verify(job.store)
    kinds = {problem.kind for problem in before.problems}
    for name in store.table_names():
        if before.unchecked or any(problem.where == name for problem in before.problems):
            _repair_table(store, name)
    # Each of these reads tables that may be beyond repair, which the second check will name.
    for mend in (_mend_references, _mend_artifacts) if kinds else ():
        with suppress(DamagedTable):
            mend(job)
    with suppress(DamagedTable):
        if finish_erasure(store) is None and "forgotten rows" in kinds:
            purge_store(store)

    after = verify(store) if kinds or before.unchecked else before
    left = {(problem.kind, problem.where) for problem in after.problems}
    advice = "it cannot be rebuilt, so restore it from a backup"
    dropped = ("unreadable table", "altered rows")
    return replace(
        after,
        problems=[replace(p, detail=f"{p.detail}; {advice}") for p in after.problems],
        repaired=[
            replace(p, detail=f"{p.detail}; {store.if_dropped(p.where)}")
            if p.kind in dropped
            else p
            for p in before.problems
            if (p.kind, p.where) not in left
        ],
    )


def _repair_table(store: Store, name: str) -> None:
    try:
        table, dataset = store.stored_table(name), store.dataset(name)
    except DamagedTable:
        if store.if_dropped(name):
            outdated.before_dropping(store, name)
            store.drop_table(name)
        return
    if table is None or dataset is None:
        return
    damage = find_damage(table, dataset)
    if damage.fragments or damage.rows:
        if not store.if_dropped(name):
            return
        outdated.before_dropping(store, name)
    if damage.fragments or damage.rows or damage.indices:
        drop_damage(table, dataset, damage)
    if table.spec.of_step:
        counts = table.read(columns=["image_id"])["image_id"].value_counts()
        repeated = counts.filter(pc.greater(counts.field("counts"), 1)).field("values")
        table.delete_among("image_id", repeated.to_pylist())
    if damage.unchecked and (dataset := store.dataset(name)) is not None:
        add_checksums(table, dataset)


def _mend_references(job: Job) -> None:
    """Other tables point to ``images``, so its lost rows cannot wait for the next job."""
    store = job.store
    compute(job, outdated.never_decoded(store), [], "Decoding")
    for table in store.tables():
        for column, target in table.spec.references if table.spec.of_step else ():
            table.delete_among(column, dangling(store, table, column, target))
    known = {row["model"] for row in models.rows(store)}
    drop_evaluations(store, lambda row: row["model"] not in known)


def _mend_artifacts(job: Job) -> None:
    """Pretrained weights come from the hub again, and count only if they have the same hash."""
    store = job.store
    pretrained = {digest: backbone for backbone, digest in weights.pretrained(store).items()}
    for model in stored_models(store):  # An imported model brings its weights with it.
        recipe = model.manifest.recipe
        for name, member in recipe.members.items():
            if member.network and (network := recipe.networks[member.network]).schedule is None:
                pretrained.setdefault(model.manifest.fitted[name].weights, str(network.backbone))
    for digest, backbone in pretrained.items():
        if store.artifacts.fault(digest):
            from cxrflow.nets.weights import fetch_weights

            job.progress.note(f"Loading the weights of {backbone}")
            with suppress(CxrflowError):
                store.artifacts.restore(digest, fetch_weights(backbone))

    # Weights that no model has are trained again by the job that wants them.
    lost = [
        key for key, digest in weights.fine_tuned(store).items() if store.artifacts.fault(digest)
    ]
    weights.drop_trainings(store, lost)
    for digest in store.artifacts.digests() - artifact_users(store).keys():
        if store.artifacts.fault(digest):
            locations.remove(store.artifacts.location(digest))
