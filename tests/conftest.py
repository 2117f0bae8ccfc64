import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("CXRFLOW_TEST_DATA")
    if not folder:
        pytest.skip("set CXRFLOW_TEST_DATA to the folder of real radiographs")
    return Path(folder).resolve()
