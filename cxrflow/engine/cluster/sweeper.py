"""A small program that cleans up after the embedded Ray, however its driver ends.

It takes a folder as its argument and reads process ids, one a line. At a blank line, or when the
driver's end of the pipe closes, it kills those processes and removes the folder.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def sweep(folder: Path) -> None:
    # A handle, unlike an id, never comes to mean another process. Off Linux, Ray's reaper kills.
    handles = []
    while line := sys.stdin.readline().strip():
        if sys.platform == "linux":
            with suppress(OSError):
                handles.append(os.pidfd_open(int(line)))
    if sys.platform == "linux":
        for handle in handles:
            with suppress(OSError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        time.sleep(2)  # Dying workers were still writing their logs.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sweep(Path(sys.argv[1]))
