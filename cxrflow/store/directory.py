"""A store: a LanceDB directory with a format version."""

import json
import os
from pathlib import Path

import lance

from cxrflow.atomic import replacing
from cxrflow.datasets.finding import STORE_MARKER
from cxrflow.errors import CxrflowError
from cxrflow.store.artifacts import Artifacts, Checkpoints
from cxrflow.store.schemas import FORMAT_VERSION, TableSpec
from cxrflow.store.table import Table, open_dataset

_CACHE_BYTES = 256 << 20


class Store:
    """Opening writes nothing; ``create`` does. It pickles as its path, for workers to reopen."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if "://" in str(location):
            raise CxrflowError(
                f"The store {location} is a URI, but a store must be a folder. "
                "Give a local or mounted path."
            )
        self.root = Path(location).expanduser().resolve()
        self.artifacts = Artifacts(self.root / "artifacts")
        self.checkpoints = Checkpoints(self.root / "checkpoints")
        self._session = lance.Session(_CACHE_BYTES, _CACHE_BYTES)
        if self.exists():
            self._check_format()

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.root,)

    def __getitem__(self, spec: TableSpec) -> Table:
        return Table(spec, self._table_path(spec.name), self._session)

    def exists(self) -> bool:
        return (self.root / STORE_MARKER).exists()

    def require(self) -> None:
        if not self.exists():
            raise CxrflowError(
                f"There is no store at {self.root}. Point --store or CXRFLOW_STORE at yours, "
                "or make one with `cxrflow run FOLDER` or `cxrflow demo`."
            )

    def create(self) -> None:
        if self.exists():
            return
        self.root.mkdir(parents=True, exist_ok=True)
        # A job starting beside this one writes the marker before anything else that is visible.
        occupied = any(entry.name != "lost+found" for entry in self.root.glob("[!.]*"))
        if occupied and not self.exists():
            raise CxrflowError(
                f"{self.root} holds other files and is not a store. "
                "Give --store a new or empty folder."
            )
        with replacing(self.root / STORE_MARKER) as file:
            file.write(json.dumps({"format": FORMAT_VERSION}).encode())

    def table_names(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("*.lance"))

    def dataset(self, name: str) -> lance.LanceDataset | None:
        return open_dataset(self._table_path(name), self._session)

    def stored_table(self, name: str) -> Table | None:
        """A per-image table whose layout is read from the store."""
        dataset = self.dataset(name)
        return None if dataset is None else self[TableSpec(name, dataset.schema, "image_id")]

    def _table_path(self, name: str) -> Path:
        return self.root / f"{name}.lance"

    def _check_format(self) -> None:
        marker = self.root / STORE_MARKER
        try:
            version = int(json.loads(marker.read_bytes())["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise CxrflowError(f"{marker} is damaged. Restore it from a backup.") from error
        if version > FORMAT_VERSION:
            raise CxrflowError(
                f"The store at {self.root} has format {version}, and this cxrflow reads up to "
                f"format {FORMAT_VERSION}. Upgrade cxrflow."
            )
