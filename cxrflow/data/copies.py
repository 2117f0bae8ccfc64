"""Find the images that are one radiograph: the same pixels, or resized or recompressed.

All chests share their coarse shape, so signatures are compared on their detail alone.
"""

from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from cxrflow.errors import CxrflowError
from cxrflow.imaging.formats import SIGNATURE_BYTES, SIGNATURE_SIDE

MIN_SIMILARITY = 0.75

_SIDE = SIGNATURE_SIDE - 1
_SATURATION = 8  # grey levels
_EXHAUSTIVE_ROWS = 4096
_LEAF_ROWS = 128
_TREES = 12
_BATCH_ROWS = 1024


def find_copies(signatures: np.ndarray) -> np.ndarray:
    """Row pairs, int64 (pairs, 2), that connect each group of copies in uint8 (n, SIGNATURE_BYTES).

    A group of k rows gives k - 1 pairs: its first row with each of the others, in their order.
    """
    if signatures.dtype != np.uint8 or signatures.shape[1:] != (SIGNATURE_BYTES,):
        raise CxrflowError(
            f"Signatures must be uint8 (n, {SIGNATURE_BYTES}), "
            f"not {signatures.dtype} {signatures.shape}."
        )
    seen: dict[bytes, int] = {}
    parents = np.array(
        [seen.setdefault(signature.tobytes(), row) for row, signature in enumerate(signatures)],
        np.int64,
    )
    # In order of content, so that the groups do not depend on the order of the rows.
    distinct = np.array([seen.pop(key) for key in sorted(seen)], np.int64)

    details = _details(signatures, distinct)
    # The trees' products are small, and on a busy host BLAS threads mostly wait for each other.
    with threadpool_limits(1 if len(details) > _EXHAUSTIVE_ROWS else None, "blas"):
        for near in _neighbourhoods(details):
            _join_alike(parents, distinct[near], _unit(details[near]))

    roots = _roots(parents, parents)
    copies = np.flatnonzero(roots != np.arange(len(roots)))
    return np.column_stack([roots[copies], copies])


def _details(signatures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """int8 (rows, 31 * 31): how far each 2 x 2 patch of a signature is from a plane.

    A difference taken both down and across is blind to shading and to straight borders.
    Saturating it keeps a few strong marks, such as burnt-in letters, from outvoting the ribs.
    """
    reach = 2 * 255
    saturated = np.rint(127 * np.tanh(np.arange(-reach, reach + 1) / _SATURATION)).astype(np.int8)
    details = np.empty((len(rows), _SIDE**2), np.int8)
    for batch in _batches(len(rows)):
        squares = signatures[rows[batch]].reshape(-1, SIGNATURE_SIDE, SIGNATURE_SIDE)
        twists = np.diff(np.diff(squares.astype(np.int16), axis=1), axis=2)
        details[batch] = saturated.take(twists + reach).reshape(-1, _SIDE**2)
    return details


def _neighbourhoods(details: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows to compare in full: all of a small input, or else the leaves of random trees.

    A tree halves its rows at the median along one direction after another, so a leaf stays small
    however alike the images are.
    """
    count = len(details)
    if count <= _EXHAUSTIVE_ROWS:
        yield np.arange(count)
        return
    depth = int(np.ceil(np.log2(count / _LEAF_ROWS)))
    directions = _smooth_directions(_TREES * depth)
    heights = np.hstack([directions @ _unit(details[batch]).T for batch in _batches(count)])
    for tree in heights.reshape(_TREES, depth, count):
        leaves = [np.arange(count)]
        for height in tree:
            ordered = (rows[np.argsort(height[rows], kind="stable")] for rows in leaves)
            leaves = [half for rows in ordered for half in np.array_split(rows, 2)]
        yield from leaves


def _smooth_directions(count: int) -> np.ndarray:
    """float32 (count, 31 * 31) blurred noise. Copies differ least in their coarser detail."""
    places = np.arange(_SIDE)
    blur = np.exp(-0.5 * (places[:, None] - places) ** 2)
    noise = np.random.default_rng(0).standard_normal((count, _SIDE, _SIDE))
    return (blur @ noise @ blur).reshape(count, -1).astype(np.float32)


def _join_alike(parents: np.ndarray, rows: np.ndarray, vectors: np.ndarray) -> None:
    """Merge, in the forest `parents`, the groups of those `rows` whose `vectors` are alike."""
    roots = _roots(parents, rows)
    alike = (vectors @ vectors.T >= MIN_SIMILARITY) & (roots[:, None] != roots)
    for index in np.flatnonzero(alike.any(axis=1)):
        members = np.append(rows[alike[index]], rows[index])
        merged = _roots(parents, members)
        parents[merged] = parents[members] = merged.min()


def _roots(parents: np.ndarray, rows: np.ndarray) -> np.ndarray:
    while not np.array_equal(above := parents[rows], rows):
        rows = above
    return rows


def _unit(details: np.ndarray) -> np.ndarray:
    vectors = details.astype(np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(min=1)[:, None]
    return vectors


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH_ROWS) for start in range(0, count, _BATCH_ROWS))
