"""A store: a LanceDB directory with a format version, on a file system or on S3."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lance

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.store.artifacts import Artifacts, Checkpoints, Intent
from cxrflow.store.schemas import FIXED, FORMAT_VERSION
from cxrflow.store.step_tables import is_imported, step_table
from cxrflow.store.tables.checksums import CHECKSUM
from cxrflow.store.tables.lance_private import VERSIONS_FOLDER
from cxrflow.store.tables.spec import TableSpec
from cxrflow.store.tables.table import Table
from cxrflow.store.tables.versions import open_dataset

if TYPE_CHECKING:
    import lancedb

_CACHE_BYTES = 256 << 20


class Store:
    """Opening writes nothing; ``create`` does. It travels to workers as its location."""

    def __init__(self, location: locations.Location) -> None:
        root = locations.absolute(location)
        self.root = root if locations.is_remote(root) else str(Path(root).resolve())
        self.artifacts = Artifacts(f"{self.root}/artifacts")
        self.checkpoints = Checkpoints(f"{self.root}/checkpoints")
        self.erasure = Intent(f"{self.root}/erasure.json")
        self._marker = f"{self.root}/{locations.STORE_MARKER}"
        self._session = _new_session()
        self._remembered: dict[str, tuple[object, list[dict[str, Any]]]] = {}
        self.exists()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _on_worker, (self.root,)

    def __getitem__(self, spec: TableSpec) -> Table:
        return Table(spec, self._table_location(spec.name), self._session)

    def exists(self) -> bool:
        return self.format() is not None

    def format(self) -> int | None:
        """The format of the store here, if there is one. A newer format is refused."""
        try:
            version = int(json.loads(locations.read_bytes(self._marker))["format"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise CxrflowError(f"{self._marker} is damaged. Restore it from a backup.") from error
        if version > FORMAT_VERSION:
            raise CxrflowError(
                f"The store at {self.root} has format {version}, and this cxrflow reads up to "
                f"format {FORMAT_VERSION}. Upgrade cxrflow."
            )
        return version

    def require(self) -> None:
        if not self.exists():
            raise CxrflowError(
                f"There is no store at {self.root}. Point --store or CXRFLOW_STORE at yours, "
                "or make one with `cxrflow run FOLDER` or `cxrflow demo`."
            )

    def create(self) -> None:
        """Make sure that the store exists, at the start of a job."""
        self.clear_cache()
        if self.exists():
            return
        # A job starting beside this one writes the marker before anything else that is visible.
        visible = [n for n in locations.names_in(self.root) if n[0] != "." and n != "lost+found"]
        if (visible or locations.is_file(self.root)) and not self.exists():
            raise CxrflowError(
                f"{self.root} holds other data and is not a store. "
                "Give --store a new or empty folder."
            )
        self.upgrade()

    def upgrade(self) -> None:
        """Mark the store with today's format. A table gains its new columns when next written."""
        if self.format() != FORMAT_VERSION:
            locations.write_bytes(self._marker, json.dumps({"format": FORMAT_VERSION}).encode())

    def table_names(self) -> list[str]:
        names = locations.names_in(self.root)
        return sorted(name.removesuffix(".lance") for name in names if name.endswith(".lance"))

    def dataset(self, name: str) -> lance.LanceDataset | None:
        return open_dataset(self._table_location(name), self._session)

    def rows(self, spec: TableSpec) -> list[dict[str, Any]]:
        """All of a small table, which is read again only if it has changed. Do not alter them."""
        if (dataset := self.dataset(spec.name)) is None:
            return []
        # A table that was dropped and made again repeats version numbers, but no file's name.
        files = [file.path for part in dataset.get_fragments()[:1] for file in part.data_files()]
        state, known = (dataset.version, files), self._remembered.get(spec.name)
        if known is None or known[0] != state:
            known = self._remembered[spec.name] = state, self[spec].read().to_pylist()
        return known[1]

    def stored_table(self, name: str) -> Table | None:
        """A table by name, with its layout read from the store."""
        if (dataset := self.dataset(name)) is None:
            return None
        columns = {
            f.name: f.type for f in dataset.schema if f.name not in ("image_id", CHECKSUM.name)
        }
        return self[FIXED.get(name) or step_table(name, **columns)]

    def step_table_names(self) -> list[str]:
        """Those that derive from the pixels, as imported features do not."""
        return [name for name in self.table_names() if name not in FIXED and not is_imported(name)]

    def in_lancedb(self, name: str) -> "lancedb.table.Table":
        import lancedb

        options = None
        if locations.is_remote(self.root):
            from cxrflow.s3 import lance_options

            options = lance_options()
        return lancedb.connect(self.root, storage_options=options).open_table(name)

    def if_dropped(self, name: str) -> str | None:
        """As a table's spec has it, even if the table cannot be opened."""
        return (FIXED.get(name) or step_table(name)).if_dropped

    def tables(self) -> list[Table]:
        return [table for name in self.table_names() if (table := self.stored_table(name))]

    def drop_table(self, name: str) -> None:
        # Versions go first, so that an interrupted drop leaves no table with missing data.
        locations.remove(f"{self._table_location(name)}/{VERSIONS_FOLDER}")
        locations.remove(self._table_location(name))
        self.clear_cache()

    def clear_cache(self) -> None:
        """A table may have been dropped and made again, or damaged, since it was last read."""
        self._session = _new_session()
        self._remembered.clear()

    def size(self) -> int:
        return sum(file.size for file in locations.files_under(self.root))

    def _table_location(self, name: str) -> str:
        return f"{self.root}/{name}.lance"


def _new_session() -> lance.Session:
    return lance.Session(_CACHE_BYTES, _CACHE_BYTES)


def _on_worker(root: str) -> Store:
    store = Store(root)
    if not store.exists():
        raise CxrflowError(
            f"A worker cannot see the store at {root}. Put the store on S3, or on a file system "
            "that every node mounts at that path."
        )
    return store
