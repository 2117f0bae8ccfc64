"""Find the files that each row of a table is about: by name, folder, patient or DICOM id."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import mapped, positions
from cxrflow.data.labels.columns import GROUP, PATIENT
from cxrflow.data.labels.matching import FileIndex, normalise
from cxrflow.data.labels.merging import Matched
from cxrflow.data.labels.records import LabelTable
from cxrflow.data.labels.values import whole
from cxrflow.data.sources.headers import dicom_ids
from cxrflow.data.spelling import fold, squeeze
from cxrflow.errors import CxrflowError

_UID = re.compile(r"\d+(\.\d+){2,}")
_PREFIXED = re.compile(r"([^\W\d_]+)[ _-]?(\d.*)")
_OF_FILES = re.compile(r"(image|img|file).*|id|name|column\d+")

_Way = Mapping[str, Sequence[int]]
"""The files that each key stands for."""


class Keys:
    """The images under a root, and the keys that a table could know them by."""

    def __init__(
        self, root: str, relative: Sequence[str], patients: Callable[[], Sequence[str | None]]
    ) -> None:
        self._root, self._relative, self._patients = root.rstrip("/"), relative, patients
        self._matched: list[Matched] = []

    @cached_property
    def index(self) -> FileIndex:
        return FileIndex(self._root, self._relative)

    def match(self, tables: Sequence[LabelTable]) -> list[Matched]:
        """Tables of files go first, since they may say which study or patient each file is of."""
        order = sorted(range(len(tables)), key=lambda at: bool(GROUP.fullmatch(_key(tables[at]))))
        self._matched = []
        for at in order:
            self._matched.append(self._match(tables[at]))
        return [self._matched[order.index(at)] for at in range(len(tables))]

    def _match(self, labels: LabelTable) -> Matched:
        """Take the keys for whatever most of them turn out to be."""
        table, cells = labels.table, labels.table.columns[labels.key]
        header, distinct = _key(labels), pc.unique(cells)
        lines = table.lines[positions(distinct, cells)]
        names = list(zip(lines.tolist(), distinct.to_pylist(), strict=True))
        refusal = None
        try:
            found = self.index.match(table.path, names)
            pairs = [(key, file) for file, keys in found.items() for key in keys]
        except CxrflowError as error:
            pairs, refusal = [], error
        if not pairs or GROUP.fullmatch(header):
            pairs = self._by_group(labels, header, names, pairs)
        if refusal and not pairs:
            raise refusal
        keyed = pa.table(list(np.array(pairs, np.int64).reshape(-1, 2).T.copy()), ["key", "file"])
        rows = pa.table({"key": positions(cells, distinct), "row": np.arange(len(cells))})
        joined = rows.join(keyed, "key", join_type="inner").sort_by("row")
        return Matched(labels, joined["file"].to_numpy(), joined["row"].to_numpy())

    def _by_group(
        self,
        labels: LabelTable,
        header: str,
        names: list[tuple[int, str]],
        by_name: list[tuple[int, int]],
    ) -> list[tuple[int, int]]:
        keys = [fold(normalise(whole(name))) for _, name in names]
        # A few file names can equal a class folder's by chance, as 0 and 1 do.
        least = len(keys) // 2 + 1 if _OF_FILES.fullmatch(header) else 1
        best, reach = by_name, (len({key for key, _ in by_name}), len(by_name))
        clashes: dict[str, list[str]] = {}
        for way, shared, sure in self._ways(header, keys, read_headers=not by_name):
            hits = [(at, way[key]) for at, key in enumerate(keys) if key in way]
            own = len(hits), sum(len(files) for _, files in hits)
            if len(hits) >= (1 if sure else least) and own > reach:
                best, reach = [(at, file) for at, files in hits for file in files], own
                clashes = shared
            if len({file for _, file in best}) == len(self._relative):
                break
        for at in sorted({at for at, _ in best if keys[at] in clashes})[:1]:
            line, name = names[at]
            raise CxrflowError(
                f"{labels.table.path}, line {line}: {name!r} is ambiguous: it fits "
                f"{len(clashes[keys[at]])} folders ({', '.join(clashes[keys[at]][:3])}). "
                f"Give its path below {self._root}."
            )
        return best

    def _ways(
        self, header: str, keys: list[str], read_headers: bool
    ) -> Iterator[tuple[_Way, dict[str, list[str]], bool]]:
        """Each with the keys that fit several folders, and whether no key fits it by chance."""
        of_patients = bool(PATIENT.fullmatch(header))
        has_uids = any(map(_UID.fullmatch, keys))
        for other in self._matched:
            given = {squeeze(name): cells for name, cells in other.labels.others.items()}
            cells = other.labels.facts.get("patient") if of_patients else given.get(header)
            if cells is not None and GROUP.fullmatch(header):
                ids = mapped(cells.take(other.rows), whole).to_pylist()
                yield _grouped(zip(other.files.tolist(), ids, strict=True)), {}, True
        for named in self._folder_names(set(keys)):
            way = {
                key: [f for one in found for f in self._folders[one]]
                for key, found in named.items()
            }
            # One patient or UID can lie under several classes or parts.
            shared = {key: found for key, found in named.items() if len(found) > 1}
            yield way, {} if of_patients or has_uids else shared, has_uids
        tags = ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"] * has_uids
        if of_patients:
            yield _grouped(enumerate(self._patients())), {}, True
            tags.append("PatientID")
        if header.startswith("accession"):
            tags.append("AccessionNumber")
        # Reading every header takes long, so it comes last, and never for names of files.
        for tag in tags if read_headers else []:
            yield _grouped(enumerate(ids.get(tag) for ids in self._headers)), {}, True

    @cached_property
    def _headers(self) -> list[dict[str, str]]:
        return dicom_ids([f"{self._root}/{path}" for path in self._relative])

    @cached_property
    def _folders(self) -> dict[str, list[int]]:
        """The files anywhere under each folder."""
        under = defaultdict(list)
        for file, path in enumerate(self._relative):
            while path := path.rpartition("/")[0]:
                under[path].append(file)
        return under

    def _folder_names(self, keys: set[str]) -> list[dict[str, list[str]]]:
        """The folders whose paths end in each key; then the same after each prefix, as in s123."""
        whole_paths = {fold(folder): folder for folder in self._folders}
        by_prefix: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, folder in whole_paths.items():
            ending = fold(f"{self._root}/") + path
            while "/" in ending:
                ending = ending.partition("/")[2]
                if ending in keys and whole_paths.get(ending, folder) == folder:
                    by_prefix[""][ending].append(folder)
            if (found := _PREFIXED.fullmatch(ending)) and found[2] in keys:
                by_prefix[found[1]][found[2]].append(folder)
        return [by_prefix[prefix] for prefix in sorted(by_prefix)]


def _key(labels: LabelTable) -> str:
    return squeeze(labels.table.header[labels.key])


def _grouped(ids: Iterable[tuple[int, str | None]]) -> _Way:
    files = defaultdict(list)
    for file, own in dict.fromkeys(ids):
        if own:
            files[fold(own)].append(file)
    return dict(files)
