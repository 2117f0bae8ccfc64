"""Decoding in helper processes, so that a file which crashes or hangs a decoder costs only itself.

It also keeps decoding off the GIL of the process that feeds the networks.
"""

import json
import os
import queue
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.hashing import content_hash
from cxrflow.imaging.refusals import OUT_OF_MEMORY, RefusedImage

FULL_SIZE = 0
"""In place of a side: the image at its own height and width."""

_SECONDS_PER_FILE = 300
_SERVE = "import sys; from cxrflow.imaging.isolated import _serve; _serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Resized:
    metadata: dict[str, Any]
    """width, height, format, bit_depth and the DICOM tags that are present."""
    pixels: dict[int, np.ndarray]


class Decoders:
    """As many processes as there are threads calling at once. They end with this object."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()

    def warm(self, count: int) -> None:
        """Start processes now, so that their imports overlap the caller's own set-up."""
        for _ in range(count - self._idle.qsize()):
            self._idle.put(_Process())

    def decode(self, file: Path | bytes, image_id: str, sides: Sequence[int]) -> Resized:
        """A file's pixels at each size, or RefusedImage for a permanent error.

        OSError is for a transient one: the file is gone or changed, or its decoder failed to run.
        """
        # One crash may be transient, such as a kill for lack of memory.
        for attempt in range(2):
            # A helper reads a local file itself, but a stalled disk must not count as both.
            if attempt and isinstance(file, Path):
                file = file.read_bytes()
            process = _Process() if attempt else self._take()
            try:
                reply, pixels = process.request(file, image_id, sides)
            except (EOFError, OSError):
                process.end()
                continue
            self._idle.put(process)
            if "transient" in reply:
                raise OSError(reply["transient"])
            if "refused" in reply:
                raise RefusedImage(reply["refused"])
            if "import" in reply:
                raise CxrflowError(f"A decoder is missing ({reply['import']}). Reinstall cxrflow.")
            return Resized(reply, pixels)
        raise OSError("the decoder crashes or hangs on it; if that lasts, export the file again")

    def _take(self) -> "_Process":
        """An idle process, but never one that a fork inherited: two clients would mix replies."""
        with suppress(queue.Empty):
            if (process := self._idle.get_nowait()).owner == os.getpid():
                return process
            process.end.detach()
        return _Process()


class _Process:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        search = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno())],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(search), "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C must not look like a crash. It ends when the pipe does.
            )
        self.owner, self._ready = os.getpid(), False
        self.end = weakref.finalize(self, _end, child, self._pipe)

    def request(
        self, file: Path | bytes, image_id: str, sides: Sequence[int]
    ) -> tuple[dict[str, Any], dict[int, np.ndarray]]:
        if not self._ready:
            try:
                self._ready = self._pipe.recv_bytes() == b"ready"
            except EOFError:
                raise CxrflowError(
                    "The decoder process could not start. Repeat the command, or see why with "
                    "`python -c 'import cxrflow.imaging.decoding'`."
                ) from None
        path, data = (str(file), b"") if isinstance(file, Path) else (None, file)
        _send(self._pipe, {"path": path, "image_id": image_id, "sides": list(sides)}, data)
        if not self._pipe.poll(_SECONDS_PER_FILE):
            raise TimeoutError
        reply, pictures = _receive(self._pipe)
        pixels, start = {}, 0
        for side in sides if pictures else ():
            height, width = (reply["height"], reply["width"]) if side == FULL_SIZE else (side, side)
            pixels[side] = np.ndarray((height, width), np.uint8, pictures, start)
            start += height * width
        return reply, pixels


def _send(pipe: Connection, header: dict[str, Any], *payload: bytes) -> None:
    """One message for all, since each one wakes the other side."""
    pipe.send_bytes(b"".join([json.dumps(header).encode(), b"\n", *payload]))


def _receive(pipe: Connection) -> tuple[dict[str, Any], bytes]:
    header, _, payload = pipe.recv_bytes().partition(b"\n")
    return json.loads(header), payload


def _end(child: subprocess.Popen[bytes], pipe: Connection) -> None:
    child.kill()
    child.wait()
    pipe.close()


def _serve(descriptor: int) -> None:
    from cxrflow.hardware import keep_freed_memory
    from cxrflow.imaging.decoding import decode
    from cxrflow.imaging.resizing import resize

    keep_freed_memory()
    pipe = Connection(descriptor)
    pipe.send_bytes(b"ready")
    while True:
        request, data = _receive(pipe)
        try:
            data = Path(request["path"]).read_bytes() if request["path"] else data
            if content_hash(data) != request["image_id"]:
                raise OSError("the file has changed since it was listed")
            image = decode(data)
            resized = [
                (image.pixels if side == FULL_SIZE else resize(image.pixels, side)).tobytes()
                for side in request["sides"]
            ]
        except RefusedImage as error:
            _send(pipe, {"refused": str(error)})
        except ImportError as error:
            _send(pipe, {"import": str(error)})
        except MemoryError:
            _send(pipe, {"transient": OUT_OF_MEMORY})
        except OSError as error:
            _send(pipe, {"transient": error.strerror or str(error)})
        else:
            height, width = image.pixels.shape
            metadata = {"width": width, "height": height, "format": image.format}
            _send(pipe, metadata | {"bit_depth": image.bit_depth} | image.tags, *resized)
