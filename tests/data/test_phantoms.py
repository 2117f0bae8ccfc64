import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from cxrflow.data.phantoms import FINDINGS, draw_phantom, lung_mask, write_phantoms
from cxrflow.errors import CxrflowError


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantoms(folder, patients=18)
    return files(folder)


def test_patients_are_shared_evenly_among_class_folders_under_nih_names(written):
    assert all(re.fullmatch(r"\d{8}_00[012]\.png", path.name) for path in written)
    visits = Counter((path.parent.name, path.name[:8]) for path in written)
    assert Counter(finding for finding, _ in visits) == dict.fromkeys(FINDINGS, 6)
    assert len({patient for _, patient in visits}) == 18
    assert set(visits.values()) == {1, 2, 3}


def test_neither_file_size_nor_patient_number_gives_the_class_away(written):
    assert len({path.stat().st_size for path in written}) == 1
    assert len({(path.parent.name, int(path.name[:8]) % 3) for path in written}) > 6


def test_no_two_phantoms_look_like_copies(written):
    small = [np.asarray(Image.open(path).resize((64, 64))).ravel() for path in written]
    assert np.triu(np.corrcoef(small), 1).max() < 0.98


@pytest.mark.parametrize("finding", ["opacity", "effusion"])
@pytest.mark.parametrize("patient", range(6))
def test_a_finding_brightens_the_lungs_and_nothing_else(patient, finding):
    change = draw_phantom(patient, 1, finding).astype(int) - draw_phantom(patient, 1)
    lungs = lung_mask(patient, 1)
    assert change.shape == (256, 256)
    assert not change[~lungs].any() and change.min() == 0
    assert (change[lungs] > 50).mean() > 0.04
    assert not lungs[[0, -1]].any() and not lungs[:, [0, -1]].any()


def test_the_seed_decides_the_bytes(tmp_path):
    contents = []
    for number, seed in enumerate([0, 0, 1]):
        write_phantoms(tmp_path / str(number), 2, seed)
        contents.append([path.read_bytes() for path in files(tmp_path / str(number))])
    assert contents[0] == contents[1]
    assert not set(contents[0]) & set(contents[2])


def test_writing_again_adds_only_what_is_missing(tmp_path):
    write_phantoms(tmp_path, 3)
    lost, *kept = files(tmp_path)
    content, stamps = lost.read_bytes(), [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    write_phantoms(tmp_path, 3)
    assert files(tmp_path) == [lost, *kept] and lost.read_bytes() == content
    assert [path.stat().st_mtime_ns for path in kept] == stamps


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(CxrflowError, match="normal, opacity, effusion"):
        draw_phantom(1, finding="fracture")
    with pytest.raises(CxrflowError, match="1 patient or more"):
        write_phantoms(tmp_path, 0)
