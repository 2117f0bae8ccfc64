import io
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from cxrflow.data.copies import find_copies
from cxrflow.errors import CxrflowError
from cxrflow.imaging.decoding import decode, read_image
from cxrflow.imaging.formats import SIGNATURE_BYTES
from cxrflow.imaging.resizing import resize
from cxrflow.imaging.signature import signature


def signatures_of(pictures):
    return np.array([np.frombuffer(signature(resize(p, 224)), np.uint8) for p in pictures])


def look_alike(seed):
    """The same two dark fields and the same marker, under a faint texture of its own."""
    down, across = np.mgrid[-1:1:320j, -1:1:320j]
    lungs = np.exp(-(((abs(across) - 0.45) / 0.3) ** 2) - (down / 0.6) ** 2)
    texture = resize(np.random.default_rng(seed).integers(0, 24, (40, 40), np.uint8), 320)
    pixels = (190 - 150 * lungs + texture).astype(np.uint8)
    pixels[20:45, 270:290] = 255
    return pixels


def recompressed(pixels, side, quality):
    stream = io.BytesIO()
    Image.fromarray(pixels).resize((side, side), Image.Resampling.LANCZOS).save(
        stream, "JPEG", quality=quality
    )
    return decode(stream.getvalue()).pixels


def noisy(signatures, random, amount):
    noise = random.integers(-amount, amount + 1, signatures.shape, np.int16)
    return (signatures + noise).clip(0, 255).astype(np.uint8)


def test_copies_are_joined_and_look_alikes_are_not():
    pictures = [look_alike(seed) for seed in range(20)]
    pictures += [
        pictures[3],
        recompressed(pictures[3], 500, 40),
        recompressed(pictures[7], 150, 75),
    ]
    assert find_copies(signatures_of(pictures)).tolist() == [[3, 20], [3, 21], [7, 22]]


@pytest.mark.parametrize("frame", [0, 255])
def test_a_shared_frame_does_not_make_copies(frame):
    pictures = [np.pad(look_alike(seed), 70, constant_values=frame) for seed in range(10)]
    assert len(find_copies(signatures_of(pictures))) == 0


def test_identical_signatures_are_joined_even_without_any_detail():
    ramp = np.arange(SIGNATURE_BYTES).astype(np.uint8) % 32
    assert find_copies(np.stack([ramp, ramp[::-1], ramp])).tolist() == [[0, 2]]


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_images_give_no_pairs(count):
    assert find_copies(np.zeros((count, SIGNATURE_BYTES), np.uint8)).shape == (0, 2)


def test_signatures_of_another_length_are_an_error():
    with pytest.raises(CxrflowError, match=str(SIGNATURE_BYTES)):
        find_copies(np.zeros((3, 64), np.uint8))


@pytest.mark.slow
def test_planted_copies_are_found_among_thousands_in_any_order():
    random = np.random.default_rng(0)
    originals = noisy(np.tile(signatures_of([look_alike(0)]) // 2 + 60, (5000, 1)), random, 16)
    signatures = np.vstack([originals, noisy(originals[:300], random, 1)])
    planted = [[row, 5000 + row] for row in range(300)]
    assert find_copies(signatures).tolist() == planted
    order = random.permutation(len(signatures))
    assert sorted(np.sort(order[find_copies(signatures[order])]).tolist()) == planted


@pytest.mark.parametrize("amount", [0, 1])
@pytest.mark.slow
def test_thousands_of_copies_of_one_image_give_one_pair_each(amount):
    same = np.tile(signatures_of([look_alike(0)]), (5000, 1))
    pairs = find_copies(noisy(same, np.random.default_rng(0), amount))
    assert pairs.tolist() == [[0, row] for row in range(1, 5000)]


def test_the_real_copies_in_covid3_are_found(real_data):
    paths = sorted((real_data / "covid3").rglob("*.jpg"))
    pairs = find_copies(signatures_of(map(read_image, paths)))
    group = np.arange(len(paths))
    group[pairs[:, 1]] = pairs[:, 0]
    by_content = defaultdict(list)
    for row, path in enumerate(paths):
        by_content[path.read_bytes()].append(row)
    known = [rows for rows in by_content.values() if len(rows) > 1]
    assert len(known) == 10
    assert all(group[a] == group[b] for a, b in known)
    # Six more files show one of the other radiographs again, most with another contrast.
    assert len(pairs) == 16


@pytest.mark.slow
def test_real_copies_are_found_and_no_two_nih_patients_are_joined(real_data):
    paths = sorted((real_data / "cd1").glob("[NP]*/*.jpg"))
    copied = [recompressed(read_image(path), 256, 60) for path in paths[::10]]
    signatures = np.vstack([signatures_of(map(read_image, paths)), signatures_of(copied)])
    patients = [path.name[:8] for path in paths + paths[::10]]
    pairs = find_copies(signatures)
    assert all(patients[a] == patients[b] for a, b in pairs)
    assert set(pairs[:, 1]) >= set(range(len(paths), len(signatures)))
