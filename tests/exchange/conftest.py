import shutil

import numpy as np
import pytest
from PIL import Image

import cxrflow

LABELS = "path,label\n0.png,Mass\n1.png,Mass|Nodule\n2.png,No Finding\n3.png,Nodule\n"


@pytest.fixture(scope="session")
def four_store(tmp_path_factory):
    """Images `N.png` of grey level N, as the dataset `four`."""
    (folder := tmp_path_factory.mktemp("exchange") / "four").mkdir()
    for level in range(4):
        pixels = np.full((30, 40), level, np.uint8)
        pixels[15, 20] += 1  # A flat image would be refused.
        Image.fromarray(pixels).save(folder / f"{level}.png")
    (table := folder.parent / "labels.csv").write_text(LABELS)
    cxrflow.open(folder.parent / "store", progress=False).ingest(folder, labels=table)
    return folder.parent / "store"


@pytest.fixture
def four(four_store, tmp_path):
    return cxrflow.open(shutil.copytree(four_store, tmp_path / "store"), progress=False)
