"""The softmax, and the weighted sum of members' scores."""

from collections.abc import Sequence

import numpy as np

from cxrflow.heads.checks import InputError, check_indices, check_matrix


def softmax(scores: np.ndarray) -> np.ndarray:
    """Rows that sum to 1, float32 (n, classes)."""
    scores = check_scores(scores)
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return (powers / powers.sum(axis=1, keepdims=True)).astype(np.float32)


def log_odds_gradients(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The gradient (n, classes), at each row of logits, of the log odds of its class in `targets`.

    It points the same way as the probability's, and does not vanish when the model is sure.
    """
    logits = check_scores(logits)
    own = np.eye(logits.shape[1])[check_indices("targets", targets, *logits.shape)]
    return own - softmax(np.where(own > 0, np.finfo(np.float32).min, logits))


def fuse(member_scores: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """The weighted sum of the members' scores, each (n, classes), as float32 (n, classes)."""
    members = [check_scores(scores) for scores in member_scores]
    if not members or len(weights) != len(members) or not np.isfinite(weights).all():
        raise InputError(
            "Fusion needs one member or more and a finite weight for each, "
            f"but got {len(members)} members and the weights {list(weights)}."
        )
    if len({scores.shape for scores in members}) > 1:
        raise InputError(
            "Members must score the same rows and classes, "
            f"but their shapes are {[scores.shape for scores in members]}."
        )
    weighted = [weight * scores for weight, scores in zip(weights, members, strict=True)]
    return np.sum(weighted, axis=0).astype(np.float32)


def check_scores(scores: np.ndarray) -> np.ndarray:
    """Finite scores as float64 (n, classes)."""
    return check_matrix("Scores", scores, np.float64)
