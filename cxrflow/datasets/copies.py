"""Find the images that are one radiograph: the same pixels, or resized or recompressed.

All chests share their coarse shape, so signatures are compared on their detail: each spatial
frequency is weighted up in proportion to how weak it is in a radiograph.
"""

from collections.abc import Iterator

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.imaging.formats import SIGNATURE_BYTES, SIGNATURE_SIDE

MIN_SIMILARITY = 0.95

_FREQUENCIES = 24
_EXHAUSTIVE = 2048
_LEAF = 128
_TREES = 12
_BATCH = 4096


def find_copies(signatures: np.ndarray) -> np.ndarray:
    """Row pairs, int64 (pairs, 2), that connect each group of copies in uint8 (n, SIGNATURE_BYTES).

    A group of k rows gives k - 1 pairs, each its first row with one of the others, in sorted order.
    """
    if signatures.dtype != np.uint8 or signatures.shape[1:] != (SIGNATURE_BYTES,):
        raise CxrflowError(
            f"Signatures must be uint8 (n, {SIGNATURE_BYTES}), "
            f"not {signatures.dtype} {signatures.shape}."
        )
    details = _details(signatures)
    first = np.arange(len(details))
    for rows in _neighbourhoods(details):
        block = details[rows]
        alike = block @ block.T >= MIN_SIMILARITY
        np.fill_diagonal(alike, False)
        for row in np.flatnonzero(alike.any(axis=1)):
            _join(first, np.append(rows[alike[row]], rows[row]))
    first = _roots(first, first)
    copies = np.flatnonzero(first != np.arange(len(first)))
    copies = copies[np.argsort(first[copies], kind="stable")]
    return np.column_stack([first[copies], copies])


def _details(signatures: np.ndarray) -> np.ndarray:
    """float32 (n, d) unit rows of weighted cosine-transform coefficients."""
    frequencies = np.arange(_FREQUENCIES, dtype=np.float32)
    places = (np.arange(SIGNATURE_SIDE, dtype=np.float32) + 0.5) / SIGNATURE_SIDE
    cosines = np.cos(np.pi * np.outer(frequencies, places))
    weights = np.hypot.outer(frequencies, frequencies) ** 2
    details = np.empty((len(signatures), weights.size), np.float32)
    for start in range(0, len(signatures), _BATCH):
        rows = slice(start, start + _BATCH)
        thumbnails = signatures[rows].reshape(-1, SIGNATURE_SIDE, SIGNATURE_SIDE)
        batch = (cosines @ thumbnails @ cosines.T * weights).reshape(-1, weights.size)
        details[rows] = batch / np.linalg.norm(batch, axis=1, keepdims=True).clip(min=1e-6)
    return details


def _neighbourhoods(details: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows to compare in full: all of a small input, or the leaves of random trees."""
    if len(details) <= _EXHAUSTIVE:
        yield np.arange(len(details))
        return
    depth = int(np.ceil(np.log2(len(details) / _LEAF)))
    random = np.random.default_rng(0)
    for _ in range(_TREES):
        leaves = [np.arange(len(details))]
        for heights in random.standard_normal((depth, details.shape[1]), np.float32) @ details.T:
            ordered = (rows[np.argsort(heights[rows], kind="stable")] for rows in leaves)
            leaves = [half for rows in ordered for half in np.array_split(rows, 2)]
        yield from leaves


def _roots(first: np.ndarray, rows: np.ndarray) -> np.ndarray:
    while not np.array_equal(parents := first[rows], rows):
        rows = parents
    return rows


def _join(first: np.ndarray, rows: np.ndarray) -> None:
    roots = _roots(first, rows)
    first[roots] = first[rows] = roots.min()
