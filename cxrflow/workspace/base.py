"""What every verb shares: the store, and starting a recorded job on it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from cxrflow.graph.job import Job, running
from cxrflow.graph.stage import WorkerCache
from cxrflow.graph.step import Step
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.locations import Location
from cxrflow.options import (
    Execution,
    given_for,
)
from cxrflow.progress import Progress
from cxrflow.store.directory import Store
from cxrflow.store.runs import recorded


class Base:
    def __init__(self, store: Location, *, progress: bool = True) -> None:
        self.store = Store(store)
        self._progress = Progress(progress)
        self._cache = WorkerCache()

    def __repr__(self) -> str:
        return f"cxrflow.open({self.store.root!r})"

    def _upkeep(
        self, command: str, given: Mapping[str, Any], exclusive: bool
    ) -> AbstractContextManager[dict[str, Any]]:
        self.store.require()
        if not exclusive:
            self._finish_erasure()
        return recorded(self.store, command, given, exclusive)

    def _job(
        self, command: str, options: Mapping[str, Any], given: Mapping[str, Any]
    ) -> AbstractContextManager[Job]:
        from cxrflow.models import steps

        arguments = {k: v for k, v in {**given, **options}.items() if v is not None}
        steps.load_code(options.get("code") or ())
        self._finish_erasure()
        return self._running(Execution(**given_for(Execution, options)), command, arguments)

    def _running(
        self, execution: Execution, command: str, given: Mapping[str, Any], exclusive: bool = False
    ) -> AbstractContextManager[Job]:
        shared = self._progress, self._cache, self._steps_in_use
        return running(self.store, execution, *shared, command, given, exclusive)

    def _steps_in_use(self) -> list[list[Step]]:
        from cxrflow.models import extract
        from cxrflow.models.model import stored_models

        models = [model.manifest for model in stored_models(self.store)]
        scoring = [m.stored_steps() for m in models if m.preprocessing == PREPROCESSING_VERSION]
        return scoring + [[step] for step in extract.extracted_steps(self.store).values()]

    def _finish_erasure(self) -> None:
        """No job may use images that an interrupted ``forget`` has yet to erase."""
        from cxrflow.upkeep.forget import finish_erasure

        if self.store.exists() and self.store.erasure.pending() is not None:
            with recorded(self.store, "forget", {}, exclusive=True) as run:
                run["error"] = None
                self._progress.note("Finishing an interrupted `forget`")
                finish_erasure(self.store)
