"""What ties images together, so that a split keeps them on one side: copies and patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Links:
    """The ties among a dataset's n distinct images, each known by its row in `ids`.

    `pictures` (n,) gives copies one number. `owners` (m, 2) holds (row, patient number) pairs;
    an image has several when its files name several patients.
    """

    ids: list[str]
    pictures: np.ndarray
    owners: np.ndarray

    def without_patients(self) -> "Links":
        return replace(self, owners=self.owners[:0])

    def components(self, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The group of each image (n,) and of each pair's patient (m,).

        Only images in the mask `counted` (n,) tie their picture to their patient.
        """
        rows, patients = self.owners.T
        first_patient = self.pictures.max() + 1
        edges = np.column_stack([self.pictures[rows], first_patient + patients])
        group = _connect(first_patient + patients.max(initial=-1) + 1, edges[counted[rows]])
        return group[self.pictures], group[edges[:, 1]]

    def groups(self) -> np.ndarray:
        """The group of each image (n,), with every tie counted."""
        return self.components(np.ones(len(self.ids), bool))[0]


def link_images(
    files: Sequence[tuple[str, str | None]], copies: Sequence[tuple[str, str]]
) -> Links:
    """Link (image id, patient id) files. Every numbering follows sorted ids, not input order."""
    ids = sorted({image for image, _ in files})
    # An image outside the dataset still shows that two inside it are one picture.
    outside = sorted({image for pair in copies for image in pair}.difference(ids))
    row = {image: number for number, image in enumerate(ids + outside)}
    pictures = _connect(len(row), _pairs([(row[a], row[b]) for a, b in copies]))
    patients = sorted({patient for _, patient in files if patient})
    patient_number = {patient: number for number, patient in enumerate(patients)}
    owners = sorted({(row[image], patient_number[patient]) for image, patient in files if patient})
    return Links(ids, pictures[: len(ids)], _pairs(owners))


def _pairs(pairs: list[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(-1, 2)


def _connect(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The component of each node (nodes,), given edges (e, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(nodes, nodes))
    return connected_components(graph, directed=False)[1].astype(np.int64)
