"""The verbs that check, tidy, erase and move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cxrflow.locations import Location, absolute, local_copy
from cxrflow.options import (
    Execution,
    listed,
)
from cxrflow.store.models import check_model_name
from cxrflow.workspace.base import Base

if TYPE_CHECKING:
    from cxrflow.models.bundle import Moved
    from cxrflow.upkeep.cleanup import Cleaned
    from cxrflow.upkeep.forget import Erasure
    from cxrflow.upkeep.verify import Verdict


class Upkeep(Base):
    def verify(self, *, repair: bool = False) -> Verdict:
        """Read the whole store for damage. ``repair`` drops what is damaged and can be rebuilt."""
        from cxrflow.upkeep.repair import repair as repair_store
        from cxrflow.upkeep.verify import verify

        if not repair:
            return verify(self.store)
        self.store.require()
        with self._running(Execution("inline"), "repair", {}, exclusive=True) as job:
            return repair_store(job)

    def compact(self, *, purge: bool = False) -> Cleaned:
        """Merge small files and refresh indexes. ``purge`` frees all old versions at once."""
        from cxrflow.upkeep import cleanup
        from cxrflow.upkeep.cleanup import Cleaned
        from cxrflow.upkeep.forget import finish_erasure

        with self._upkeep("compact", {"purge": purge}, exclusive=purge):
            before = self.store.size()
            if not purge or finish_erasure(self.store) is None:
                cleanup.compact(self.store, purge)
            return Cleaned(before, self.store.size(), [])

    def remove(
        self,
        *,
        model: str | Sequence[str] = (),
        features: str | Sequence[str] = (),
        step: str | Sequence[str] = (),
        pixels: bool = False,
        unused: bool = False,
    ) -> Cleaned:
        """Delete model versions, features, steps, cached pixels, or all that nothing uses."""
        from cxrflow.upkeep import cleanup
        from cxrflow.upkeep.cleanup import Cleaned
        from cxrflow.upkeep.forget import finish_erasure

        given = {"model": model, "features": features, "pixels": pixels, "unused": unused}
        with self._upkeep("remove", given | {"step": step}, exclusive=True):
            names: list[str] = listed(features)
            names += listed(step)
            before = self.store.size()
            removed = cleanup.remove(self.store, listed(model), names, pixels, unused)
            finish_erasure(self.store)
            return Cleaned(before, self.store.size(), removed)

    def forget(
        self,
        *images: Location,
        patient: str | None = None,
        dataset: str | None = None,
        issuer: str | None = None,
        yes: bool = False,
    ) -> Erasure:
        """Erase images or a patient for good. Without ``yes``, only say what would go."""
        from cxrflow.upkeep.forget import Whom, forget, plan_erasure

        whom = Whom([str(image) for image in images], patient, dataset, issuer)
        if not yes:
            return plan_erasure(self.store, whom)
        # The run's record must not name whom it erased, even in an error.
        with self._upkeep("forget", {}, exclusive=True) as run:
            run["error"] = None
            return forget(self.store, whom)

    def export(self, model: str, file: Location) -> Moved:
        """Write a model as one file, with no path or patient id in it."""
        from cxrflow.models import bundle
        from cxrflow.models.model import find_model

        return bundle.export_model(find_model(self.store, model), file)

    def import_(self, file: Location, *, name: str | None = None) -> Moved:
        """Add an exported model to this store."""
        from cxrflow.models import bundle
        from cxrflow.models.bundle import Moved

        if name is not None:
            check_model_name(name)
        with local_copy(absolute(file)) as path:
            index = bundle.read_index(path)
            with self._job("import", {}, {"file": file, "name": name}) as job:
                model, threshold_error = bundle.import_model(job, path, index, name)
                return Moved(model.name, str(file), threshold_error)
