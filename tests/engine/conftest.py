import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pyarrow as pa
import pytest

import cxrflow


@pytest.fixture(scope="session")
def numbered():
    """Makes batches whose column `n` holds their position."""
    return lambda count: [pa.table({"n": [n]}) for n in range(count)]


@pytest.fixture(scope="session")
def until():
    """Waits for a condition. Workers use it too, to hold still until the test lets them go."""

    def until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("the awaited condition never held")
            time.sleep(0.02)

    return until


@pytest.fixture
def program(tmp_path):
    """Starts Python source as a user would: with no Ray settings and an empty home."""
    started = []
    home = tmp_path / "home"
    home.mkdir()

    def start(source, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": str(home), "PYTHONPATH": str(Path(cxrflow.__file__).parents[1])}
        process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(source)],
            env=env | variables,
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()
