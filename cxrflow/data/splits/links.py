"""What ties images together, so that they stay on one side: copies, patients, studies."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cxrflow.data.members import Member, owners_of
from cxrflow.options import SplitConfig


@dataclass(frozen=True)
class Links:
    """The ties among a dataset's n distinct images, each known by its row in `ids`.

    `pictures` (n,) gives copies one number. `owners` (m, 2) holds (row, owner number) pairs. An
    owner is a patient or a study, which stands for its patient, and an image may have several.
    """

    ids: list[str]
    pictures: np.ndarray
    owners: np.ndarray

    def under(self, protocol: SplitConfig) -> "Links":
        """The ties that a protocol keeps: a split by image keeps only those of copies."""
        return self if protocol.split_by == "patient" else replace(self, owners=self.owners[:0])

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

    def ties_to(self, images: Collection[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Masks (n,), each within the next: these images, with their copies, with their groups."""
        same, groups = np.array([image in images for image in self.ids], bool), self.groups()
        return same, np.isin(self.pictures, self.pictures[same]), np.isin(groups, groups[same])


def link_images(members: Sequence[Member], copies: Sequence[tuple[str, str]]) -> Links:
    """Link files. Every numbering follows sorted ids, not input order."""
    ids = sorted({member.image_id for member in members})
    row = {image: number for number, image in enumerate(ids)}
    owned = list(owners_of(members))
    number = {owner: n for n, owner in enumerate(sorted({owner for _, owner in owned}))}
    owners = sorted({(row[image], number[owner]) for image, owner in owned})
    return Links(ids, number_pictures(ids, copies), _pairs(owners))


def number_pictures(ids: list[str], copies: Sequence[tuple[str, str]]) -> np.ndarray:
    """A number (n,) for each of these distinct images, which its copies share."""
    # An image outside the dataset still shows that two inside it are one picture.
    outside = sorted({image for pair in copies for image in pair}.difference(ids))
    row = {image: number for number, image in enumerate(ids + outside)}
    return _connect(len(row), _pairs([(row[a], row[b]) for a, b in copies]))[: len(ids)]


def _pairs(pairs: list[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(-1, 2)


def _connect(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The component of each node (nodes,), given edges (e, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(nodes, nodes))
    return connected_components(graph, directed=False)[1].astype(np.int64)
