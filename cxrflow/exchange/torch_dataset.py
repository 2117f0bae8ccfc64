"""Stored rows as a PyTorch dataset.

A DataLoader forks its workers, and Lance is not safe in a forked process. So each column is copied
once to a temporary file, which all workers map: they never open the store.
"""

import math
import mmap
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.reduction import DupFd
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import Dataset

from cxrflow.exchange.selection import Selection
from cxrflow.rows import Rows

_VALUES_AT_ONCE = 32 << 20

Item = dict[str, Any]


class TorchDataset(Dataset[Any]):
    """An item is a dict of ``image_id`` and a tensor for each column."""

    def __init__(self, selection: Selection, transform: Callable[[Item], Any] | None) -> None:
        self.findings, self.classes = selection.findings, selection.classes
        self._ids, self._transform = selection.ids, transform
        self._columns = {name: _Mapped.of(rows) for name, rows in selection.columns.items()}
        warnings.filterwarnings("ignore", "lance is not fork-safe")

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows = np.asarray(indices, np.int64)
        batch: dict[str, Any] = {
            name: torch.from_numpy(column.array[rows]).unbind()
            for name, column in self._columns.items()
        }
        batch["image_id"] = self._ids.take(np.where(rows < 0, rows + len(self), rows)).to_pylist()
        items = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        return items if self._transform is None else list(map(self._transform, items))


class _Mapped:
    """An array in a file with no name, so that no copy of an image outlives the processes."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file = file
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.array = np.frombuffer(pages, dtype).reshape(shape)

    @classmethod
    def of(cls, rows: Rows) -> "_Mapped":
        file = tempfile.TemporaryFile()  # noqa: SIM115
        count, step = rows.shape[0], max(1, _VALUES_AT_ONCE // math.prod(rows.shape[1:]))
        for start in range(0, count, step):
            part = rows[np.arange(start, min(start + step, count))]
            file.write(part.data)
        file.flush()
        return cls(file, rows.shape, part.dtype)

    def __reduce__(self) -> tuple[Callable[..., "_Mapped"], tuple[Any, ...]]:
        return _received, (DupFd(self._file.fileno()), self.array.shape, self.array.dtype)

    def __del__(self) -> None:
        self._file.close()


def _received(descriptor: Any, shape: tuple[int, ...], dtype: np.dtype) -> _Mapped:
    return _Mapped(os.fdopen(descriptor.detach(), "rb"), shape, dtype)
