"""The points behind the figures: curves, confidence bins and the flat map of the features."""

from dataclasses import dataclass

import numpy as np

# Dropping a point moves a curve by less than this share of an axis, under a pixel on the page.
_RESOLUTION = 1 / 400


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    images: int


def roc_curve(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(false-positive rate, sensitivity) rows. `positive`, bool (n,), must hold both values."""
    hits, called = _thresholds(positive, scores)
    alarms = called - hits
    return _thin(np.vstack([[0, 0], np.column_stack([alarms / alarms[-1], hits / hits[-1]])]))


def precision_recall_curve(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(sensitivity, precision) rows, as the steps whose area is the average precision."""
    hits, called = _thresholds(positive, scores)
    recall = np.concatenate([[0], hits / hits[-1]])
    return _thin(np.column_stack([recall.repeat(2)[1:-1], (hits / called).repeat(2)]))


def confidence_bins(confidence: np.ndarray, right: np.ndarray, bins: int) -> list[Bin]:
    """The occupied ones of `bins` equal spans of confidence (n,), against `right`, bool (n,)."""
    places = np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], confidence)
    members = (places == place for place in np.unique(places))
    return [Bin(confidence[m].mean(), right[m].mean(), int(m.sum())) for m in members]


def principal_plane(features: np.ndarray) -> tuple[np.ndarray, float]:
    """Standardised `features` (m, d) on their two main axes, (m, 2), and the variance kept."""
    centred = features - features.mean(axis=0, dtype=np.float64)
    spread = centred.std(axis=0)
    scaled = (centred / np.where(spread > 0, spread, 1)).astype(np.float32)
    # There are far fewer images than features, so the m x m problem is the small one.
    variances, axes = np.linalg.eigh(scaled @ scaled.T)
    kept, total = variances[:-3:-1].clip(min=0), variances.sum()
    return axes[:, :-3:-1] * np.sqrt(kept), float(kept.sum() / total) if total > 0 else 0.0


def _thresholds(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positives found and images called at each distinct score, from the highest down."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    return np.cumsum(positive[order])[ends], ends + 1


def _thin(points: np.ndarray) -> np.ndarray:
    """Keep both ends of each narrow column of a curve that runs left to right."""
    edges = np.diff(np.floor(points[:, 0] / _RESOLUTION)) > 0
    return points[np.append(True, edges) | np.append(edges, True)]
