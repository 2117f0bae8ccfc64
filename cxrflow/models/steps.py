"""Binding a user's step to a store, and computing it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa
from pydantic import TypeAdapter

from cxrflow.data.sources.files import Source
from cxrflow.errors import CxrflowError
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step, in_order
from cxrflow.graph.user.definition import Input, UserStep, load_step
from cxrflow.graph.user.outputs import Outputs
from cxrflow.graph.user.probing import probe
from cxrflow.graph.user.records import Pooled, Programs, StepRecord, named_record
from cxrflow.hashing import fingerprint
from cxrflow.models.backbones import StoredBackbone, stored_backbone
from cxrflow.models.extract import ExtractResult, chosen_files, compute_files
from cxrflow.nets.backbone import Backbone, load_backbone, names_code
from cxrflow.options import listed
from cxrflow.store import catalogue
from cxrflow.store.directory import Store
from cxrflow.usercode.files import load_named

_OUTPUTS = TypeAdapter(Outputs)


@dataclass(frozen=True)
class ComputeResult(ExtractResult):
    step: str
    """The name of its view."""
    columns: list[str]


def given_step(given: UserStep | str) -> UserStep:
    """This runs the file of ``FILE.py:NAME``, so it must be the user's text, not a stored one."""
    if isinstance(given, str):
        return load_step(given)
    if not isinstance(given, UserStep):
        raise CxrflowError(f"{given!r} is not a step. Write @cxrflow.step(size=224) above it.")
    return given


def load_code(texts: str | Sequence[str]) -> None:
    """Make the step or backbone of each ``FILE.py:NAME`` known, for the models that need it."""
    given: list[str] = listed(texts)
    for text in given:
        if not isinstance(load_named(text), UserStep | Backbone):
            load_backbone(text)


def compute_step(
    job: Job, step: UserStep, images: Source | str | None, where: str | None
) -> ComputeResult:
    """For a source, a dataset, or else every image in the store."""
    catalogue.check_free(job.store, step.name, imported=False)
    files = chosen_files(job, images, where)
    binder = Binder(job, files.paths())
    record = binder.bind(step)
    _, counts = compute_files(job, files, binder.stored_steps([record]), "Computing")
    job.outcome.update(step=step.name)
    row = record.row()
    sets = {step.name: row["table_name"]} if row["length"] else {}
    return ComputeResult(**vars(counts), feature_sets=sets, step=step.name, columns=row["columns"])


def stored_record(store: Store, name: str) -> StepRecord:
    if (record := named_record(store, name)) is None:
        known = ", ".join(catalogue.named_steps(store))
        raise CxrflowError(
            f"The store has no step or imported feature set {name!r}. "
            f"Write FILE.py:NAME{f', or one of {known}' if known else ''}."
        )
    return record


@dataclass(frozen=True)
class Binder:
    """Gives steps their records, and their names in the store. A new one is tried on ``files``."""

    job: Job
    files: pa.Table
    _programs: Programs = field(default_factory=dict)
    _bound: dict[str, StepRecord] = field(default_factory=dict)

    def bind(self, step: UserStep) -> StepRecord:
        store, inputs = self.job.store, tuple(map(self._input, step.inputs))
        catalogue.check_free(store, step.name, imported=False)
        step.register()
        settings: dict[str, Any] = {
            "name": step.name,
            "code": step.code(),
            "size": step.size,
            "gpu": step.gpu,
        }
        draft = StepRecord(key="0", outputs=Outputs((), False), inputs=inputs, **settings)
        sources = [source.name for source in draft.sources({})[0]]
        key = fingerprint("step", step.name, draft.code, sources)
        draft = draft.model_copy(update={"key": key})
        if self._bound.get(step.name, draft).key != key:
            raise CxrflowError(f"Two steps are named {step.name}. Give each its own name=.")

        def learn() -> str:
            return _OUTPUTS.dump_json(probe(self.job, self.files, draft, self._programs)).decode()

        outputs = _OUTPUTS.validate_json(catalogue.step_outputs(store, key, learn))
        record = self._bound[step.name] = draft.model_copy(update={"outputs": outputs})
        catalogue.name_steps(store, [record.row()])
        return record

    def stored_steps(self, records: Sequence[StepRecord]) -> list[Step]:
        """These, and the steps and features that they derive from, but not pixels."""
        names = {source.step().name for record in records for source in record.lineage()}
        steps = in_order([record.step(None, self._programs) for record in records])
        return [step for step in steps if step.name in names]

    def _input(self, given: Input) -> StepRecord | Pooled | Literal["path"]:
        store = self.job.store
        if isinstance(given, str) and names_code(given):
            found = load_named(given)
            given = found if isinstance(found, UserStep | Backbone) else given
        if isinstance(given, UserStep):
            return self.bind(given)
        if given == "path":
            return "path"
        if isinstance(given, str) and (record := named_record(store, given)) is not None:
            return record
        if isinstance(given, str) and (row := catalogue.extracted_sets(store).get(given)):
            backbone = StoredBackbone(given, row["weights"], row["size"])
        else:
            backbone = self._backbone(given)
        features = backbone.pooled(store)
        assert features.column is not None
        catalogue.name_extracted(store, [vars(backbone) | {"table_name": features.name}])
        return Pooled(**vars(backbone), length=features.column.shape[0])

    def _backbone(self, given: str | Backbone) -> StoredBackbone:
        try:
            return stored_backbone(self.job, given)
        except CxrflowError as error:
            raise CxrflowError(
                f"The input {given!r} is no step or extracted or imported feature set of this "
                f"store, and it could not be loaded as a backbone. {error}"
            ) from error
