"""Running a user's code on a worker, so that an image for which it raises costs one row."""

import pickle
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.graph.step import Compute, Worker
from cxrflow.graph.user.definition import defined, takes_device
from cxrflow.graph.user.outputs import Outputs, WrongOutput
from cxrflow.usercode.files import user_traceback

Reader = Callable[[Any], Any]
"""From an input's values to the argument that the user's code gets, and may change."""

Result = TypeVar("Result")


class Program:
    """The code with a fingerprint, found among the steps that the user defined in the driver.

    It runs as a copy, so that what it writes to its globals cannot change its fingerprint.
    """

    def __init__(self, name: str, code: str, gpu: bool, snapshot: bytes | None = None) -> None:
        self.name, self._code, self._gpu, self._snapshot = name, code, gpu, snapshot
        self._loaded: dict[str, Callable[..., Any]] = {}
        self._turn: AbstractContextManager[Any] = nullcontext()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Program, (self.name, self._code, self._gpu, self._find())

    def load(self, worker: Worker) -> Callable[..., Any]:
        device = worker.device if self._gpu else "cpu"
        if device not in self._loaded:
            self._loaded[device] = self._start(device)
        return self._loaded[device]

    def run(
        self,
        call: Callable[..., Any],
        readers: Sequence[Reader],
        inputs: Sequence[Any],
        convert: Callable[[str, Any, int], Result],
    ) -> Iterator[Result | Exception]:
        """The batch's converted result or, if that fails, each image's result or exception."""

        def attempt(values: Sequence[Any]) -> Result | Exception:
            arguments = [read(value) for read, value in zip(readers, values, strict=True)]
            try:
                with self._turn:
                    return convert(self.name, call(*arguments), len(values[0]))
            except Exception as error:
                return error

        whole, count = attempt(inputs), len(inputs[0])
        if count == 1 or not isinstance(whole, Exception):
            yield whole
        else:
            yield from (attempt([value[i : i + 1] for value in inputs]) for i in range(count))

    def _find(self) -> bytes | None:
        if self._snapshot is None:
            same = (found for found in defined(self.name) if found.code() == self._code)
            self._snapshot = next((found.snapshot() for found in same), None)
        return self._snapshot

    def _start(self, device: str) -> Callable[..., Any]:
        if (snapshot := self._find()) is None:
            raise CxrflowError(
                f"This needs the step {self.name}, with the code that it had when it was used. A "
                f"store holds no code: give --code FILE.py:{self.name}, or in Python define or "
                "import the step first."
            )
        try:
            target = pickle.loads(snapshot)
            keywords = {"device": device} if takes_device(target) else {}
            if not isinstance(target, type):
                return partial(target, **keywords)
            self._turn = threading.Lock()  # An object has state, which threads must not share.
            return target(**keywords)
        except Exception as error:
            raise CxrflowError(
                f"The step {self.name} could not be loaded.\n{user_traceback(error)}"
            ) from error


def load_rows(
    program: Program, readers: Sequence[Reader], outputs: Outputs, worker: Worker
) -> Compute:
    call = program.load(worker)

    def compute(ids: list[str], inputs: list[Any]) -> dict[str, Any]:
        parts = [
            pa.table({"error": [summary(program.name, r)], "traceback": [details(r)]})
            if isinstance(r, Exception)
            else r
            for r in program.run(call, readers, inputs, outputs.to_arrow)
        ]
        empty = pa.schema(outputs.types()).empty_table()
        rows = pa.concat_tables([empty, *parts], promote_options="default").combine_chunks()
        return dict(zip(rows.column_names, rows.columns, strict=True))

    return compute


def summary(step: str, error: Exception) -> str:
    if isinstance(error, WrongOutput):
        return f"{step}: {error}"
    return _storable(f"{step} raised {''.join(traceback.format_exception_only(error)).strip()}")


def details(error: Exception) -> str:
    return str(error) if isinstance(error, WrongOutput) else _storable(user_traceback(error))


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
