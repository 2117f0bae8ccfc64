"""What ties images together, so that they stay on one side: copies, patients, studies."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.identity import owners_of
from cxrflow.data.images import ImageSet, Values, among, positions
from cxrflow.options import SplitConfig


@dataclass(frozen=True)
class Links:
    """The ties among a dataset's n distinct images, each known by its row in `ids`.

    `pictures` (n,) gives copies one number. `owners` (m, 2) holds (row, owner number) pairs. An
    owner is a patient or a study, which stands for its patient, and an image may have several.
    """

    ids: pa.Array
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

    def ties_to(self, images: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Masks (n,), each within the next: these images, with their copies, with their groups."""
        same, groups = among(self.ids, images), self.groups()
        return same, np.isin(self.pictures, self.pictures[same]), np.isin(groups, groups[same])


def link_images(files: ImageSet, copies: pa.Table) -> Links:
    """Link files. Every numbering follows sorted ids, not input order."""
    return Links(files.ids, number_pictures(files.ids, copies), owners_of(files)[0])


def number_pictures(ids: pa.Array, copies: pa.Table) -> np.ndarray:
    """A number (n,) for each of these distinct images, which its copies share."""
    if not len(copies):
        return np.arange(len(ids))
    # An image outside the dataset still shows that two inside it are one picture.
    nodes = pc.unique(pa.chunked_array([ids, *copies[0].chunks, *copies[1].chunks]))
    edges = np.column_stack([positions(column, nodes) for column in copies.columns])
    return _connect(len(nodes), edges)[: len(ids)]


def _connect(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The component of each node (nodes,), given edges (e, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(nodes, nodes))
    return connected_components(graph, directed=False)[1].astype(np.int64)
