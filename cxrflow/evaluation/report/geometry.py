"""The points behind the figures: ROC and precision-recall curves, and the PCA of the features."""

import numpy as np

# Dropping a point moves a curve by less than this share of an axis, under a pixel on the page.
_RESOLUTION = 1 / 400


def roc_curve(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(false-positive rate, sensitivity) rows. `positive`, bool (n,), must hold both values."""
    true, predicted = _thresholds(positive, scores)
    counts = np.column_stack([predicted - true, true])
    return _thin(np.vstack([[0, 0], counts / counts[-1]]))


def precision_recall_curve(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(sensitivity, precision) rows, as the steps whose area is the average precision."""
    true, predicted = _thresholds(positive, scores)
    recall = np.concatenate([[0], true / true[-1]])
    return _thin(np.column_stack([recall.repeat(2)[1:-1], (true / predicted).repeat(2)]))


def principal_plane(features: np.ndarray) -> tuple[np.ndarray, float]:
    """Two principal components (m, 2) of standardised `features`, and the explained variance."""
    centred = features - features.mean(axis=0, dtype=np.float64)
    deviation = centred.std(axis=0)
    scaled = (centred / np.where(deviation > 0, deviation, 1)).astype(np.float32)
    # There are far fewer images than features, so the m x m problem is the small one.
    variances, axes = np.linalg.eigh(scaled @ scaled.T)
    kept, total = variances[:-3:-1].clip(min=0), variances.sum()
    return axes[:, :-3:-1] * np.sqrt(kept), float(kept.sum() / total) if total > 0 else 0.0


def _thresholds(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """True positives and predicted positives at each distinct score, from the highest down."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    return np.cumsum(positive[order])[ends], ends + 1


def _thin(points: np.ndarray) -> np.ndarray:
    """Keep both ends of each narrow column of a curve that runs left to right."""
    edges = np.diff(np.floor(points[:, 0] / _RESOLUTION)) > 0
    return points[np.append(True, edges) | np.append(edges, True)]
