"""Merge the rows that tables have for each file. They may repeat or add, and not contradict."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import STATEMENTS, mapped
from cxrflow.data.labels.records import VALUES, LabelTable
from cxrflow.data.labels.values import BLANK, POSITIVE, VALUE_NAMES, value_of
from cxrflow.data.spelling import class_spellings, fold, is_no_finding
from cxrflow.errors import CxrflowError


@dataclass(frozen=True)
class Matched:
    """A table, and each of its rows beside a file that it speaks of, in order of row."""

    labels: LabelTable
    files: np.ndarray
    rows: np.ndarray


class Merger:
    """Gives columns with a value for each of ``count`` files. A pair is a file with one row."""

    def __init__(self, matched: Sequence[Matched], count: int) -> None:
        self._matched, self._count = matched, count
        none = [np.zeros(0, np.int64)]
        self._files = np.concatenate([m.files for m in matched] + none)
        self._rows = np.concatenate([m.rows for m in matched] + none)
        self._tables = np.repeat(np.arange(len(matched)), [len(m.rows) for m in matched])

    def has_row(self) -> np.ndarray:
        return np.bincount(self._files, minlength=self._count) > 0

    def fact(self, name: str) -> pa.Array:
        values = self._of_pairs([m.labels.facts.get(name) for m in self._matched])
        first = self._first(np.asarray(values.is_valid()))
        merged = values.take(pa.array(first, mask=first < 0))
        differs = pc.not_equal(values, merged.take(self._files)).fill_null(False)
        if (pair := pc.index(differs, True).as_py()) >= 0:
            other = first[self._files[pair]]
            said = (f"the {name} {values[at].as_py()!r}" for at in (pair, other))
            raise self._contradiction(pair, other, *said)
        return merged

    def other_columns(self) -> tuple[list[str], pa.Array]:
        """Their names, and as JSON each file's first filled cell in each."""
        names = list(dict.fromkeys(name for m in self._matched for name in m.labels.others))
        if not names or not len(self._files):
            return [], pa.nulls(self._count, pa.string())
        pieces: list[str | pa.Array] = []
        for name in names:
            values = self._of_pairs([m.labels.others.get(name) for m in self._matched])
            first = self._first(np.asarray(values.is_valid()))
            cells = mapped(values.take(pa.array(first, mask=first < 0)), json.dumps)
            pieces += [", " if pieces else "{", f"{json.dumps(name)}: ", cells.fill_null("null")]
        return names, pc.if_else(
            self.has_row(), pc.binary_join_element_wise(*pieces, "}", ""), None
        )

    def statements(self) -> dict[str, pa.Array]:
        """The four lists of findings."""
        names, pair, finding, value, apart = self._statements()
        file = self._files[pair]
        # Sorted by value too, so that an empty cell gives way to a filled one.
        keys = (file * len(names) + finding) * VALUES + value
        order = np.argsort(keys, kind="stable")
        pair, file, finding, value = pair[order], file[order], finding[order], value[order]
        again = np.diff(keys[order] // VALUES, prepend=-1) == 0
        for at in np.flatnonzero(again & (value != np.roll(value, 1)) & (value != BLANK))[:1]:
            said = (f"{names[finding[i]]!r} as {VALUE_NAMES[value[i]]}" for i in (at, at - 1))
            raise self._contradiction(pair[at], pair[at - 1], *said)
        listed = ~apart[pair]
        self._check_listed(names, pair[listed], finding[listed])

        texts, lists = pa.array(names, pa.string()), {}
        unstated = np.bincount(self._files[apart], minlength=self._count) == 0
        for kind, column in enumerate(STATEMENTS):
            chosen = ~again & (value == kind)
            offsets = np.searchsorted(file[chosen], np.arange(self._count + 1)).astype(np.int32)
            mask = None if kind == POSITIVE else pa.array(unstated)
            lists[column] = pa.ListArray.from_arrays(
                offsets, texts.take(finding[chosen]), mask=mask
            )
        return lists

    def _statements(self) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The names; each statement's pair, finding and value; the pairs that state them apart."""
        stating = {
            n: m.labels.statements for n, m in enumerate(self._matched) if m.labels.statements
        }
        spelling = class_spellings(name for said in stating.values() for name in said.names)
        names = sorted(set(spelling.values()), key=fold)
        places = {name: at for at, name in enumerate(names)}
        found, apart = [], np.zeros(len(self._files), bool)
        for number, said in stating.items():
            pairs = np.flatnonzero(self._tables == number)
            apart[pairs] = said.apart
            codes = said.codes.take(self._rows[pairs])
            own, value = np.divmod(codes.flatten().to_numpy(), VALUES)
            place = np.array([places[spelling[name]] for name in said.names], np.int32)
            found.append((pairs[pc.list_parent_indices(codes)], place[own], value))
        pair, finding, value = map(np.concatenate, zip(*found, strict=True))
        return names, pair, finding, value, apart

    def _check_listed(self, names: list[str], pair: np.ndarray, finding: np.ndarray) -> None:
        """A table's rows add up, unless one says `normal` or `0`. Two tables must agree."""
        file, table = self._files[pair], self._tables[pair]
        lone = np.array([is_no_finding(n) or value_of(n) is not None for n in names], bool)
        spread = np.zeros(self._count, bool)
        spread[file[1:][(np.diff(file) == 0) & (np.diff(pair) != 0)]] = True
        doubtful = np.zeros(self._count, bool)
        doubtful[file[lone[finding]]] = True
        doubtful[file[1:][(np.diff(file) == 0) & (np.diff(table) != 0)]] = True
        varied = np.zeros(self._count, bool)
        varied[file[1:][(np.diff(file) == 0) & (np.diff(finding) != 0)]] = True
        for one in np.flatnonzero(spread & doubtful & varied):
            own = slice(*np.searchsorted(file, [one, one + 1]))
            by = pair[own] if lone[finding[own]].any() else table[own]
            said = {
                int(pair[own][by == source].min()): "|".join(
                    dict.fromkeys(names[at] for at in finding[own][by == source])
                )
                for source in np.unique(by)
            }
            first = min(said)
            for other in (other for other in said if said[other] != said[first]):
                texts = (f"the findings {said[at]!r}" for at in (other, first))
                raise self._contradiction(other, first, *texts)

    def _of_pairs(self, columns: Sequence[pa.Array | None]) -> pa.Array:
        taken = [
            pa.nulls(len(m.rows), pa.string()) if column is None else column.take(m.rows)
            for m, column in zip(self._matched, columns, strict=True)
        ]
        return pa.chunked_array(taken, pa.string()).combine_chunks()

    def _first(self, chosen: np.ndarray) -> np.ndarray:
        """Each file's first pair among the chosen ones, or -1."""
        first, pairs = np.full(self._count, -1), np.flatnonzero(chosen)[::-1]
        first[self._files[pairs]] = pairs
        return first

    def _contradiction(self, pair: int, other: int, said: str, other_said: str) -> CxrflowError:
        labels, theirs = (self._matched[self._tables[at]].labels for at in (pair, other))
        row, line = self._rows[pair], f"line {theirs.table.lines[self._rows[other]]}"
        place = line if labels is theirs else f"{theirs.table.path}, {line},"
        return CxrflowError(
            f"{labels.table.path}, line {labels.table.lines[row]}: {labels.name(row)!r} has "
            f"{said}, but {place} gives that image {other_said}. Correct or remove one of the rows."
        )
