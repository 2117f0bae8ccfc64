"""`mbodvw` with eager VGG-16 and scikit-learn. It prints the test accuracy of each split.

The argument is a JSON list of images, each with its path, label and part in each split.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.peers.eager import Radiographs, normalised, pretrained

_WORDS, _SAMPLE = 400, 100_000  # The recipe's, so that both sides cluster as many descriptors.


@torch.inference_mode()
def feature_maps(paths: list[Path]) -> Tensor:
    model = pretrained("vgg16")
    loader = DataLoader(Radiographs(paths, [224]), batch_size=2, num_workers=1)
    return torch.cat([model.features[:24](normalised(pixels[224], model)) for pixels in loader])


def histograms(maps: Tensor, scale: int, train: np.ndarray) -> np.ndarray:
    descriptors = F.normalize(F.max_pool2d(maps, scale, 1).flatten(2).mT, dim=2).numpy()
    known = descriptors[train].reshape(-1, maps.shape[1])
    sample = known[np.random.default_rng(0).permutation(len(known))[:_SAMPLE]]
    kmeans = KMeans(_WORDS, random_state=0).fit(sample)
    words = kmeans.predict(descriptors.reshape(-1, maps.shape[1])).reshape(len(maps), -1)
    return normalize([np.bincount(image, minlength=_WORDS) for image in words])


def accuracy(maps: Tensor, labels: np.ndarray, parts: np.ndarray) -> float:
    train, test = parts == "train", parts == "test"
    vectors = np.hstack([histograms(maps, scale, train) for scale in (1, 2, 3)])
    vectors = StandardScaler().fit(vectors[train]).transform(vectors)
    search = GridSearchCV(SVC(gamma=1e-5), {"C": [1, *range(10, 101, 10)]}, cv=5, n_jobs=-1)
    return search.fit(vectors[train], labels[train]).score(vectors[test], labels[test])


if __name__ == "__main__":
    images = json.loads(Path(sys.argv[1]).read_text())
    maps = feature_maps([Path(image["path"]) for image in images])
    labels, splits = (np.array([image[key] for image in images]) for key in ("label", "parts"))
    print(*(accuracy(maps, labels, parts) for parts in splits.T))
