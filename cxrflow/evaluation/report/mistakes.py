"""Choose the mistakes that a report shows."""

from dataclasses import dataclass

import numpy as np

from cxrflow.tasks.outcomes import Outcomes


@dataclass(frozen=True)
class Wrong:
    row: int
    explained: int
    """The class that the heat map is for."""
    truth: str
    predicted: str
    confidence: float


def worst_mistakes(outcomes: Outcomes, most: int) -> list[Wrong]:
    """The most confident. With findings, half are false calls and half are misses.

    A rare finding is absent with high probability from any image, so the misses that count as
    worst are those that rank lowest among the finding's images. No finding is shown twice before
    all have been shown once.
    """
    names, probabilities = outcomes.classes, outcomes.probabilities
    if outcomes.task.exclusive:
        truth, predicted = outcomes.truth, outcomes.predicted
        confidence = outcomes.task.confidence(probabilities, predicted)
        wrong = np.flatnonzero(predicted != truth)
        return [
            Wrong(r, int(predicted[r]), names[truth[r]], names[predicted[r]], float(confidence[r]))
            for r in wrong[np.argsort(-confidence[wrong], kind="stable")][:most].tolist()
        ]

    positive, called, known = outcomes.masks()
    ranks = probabilities.argsort(axis=0, kind="stable").argsort(axis=0)
    false = _highest(called & known & ~positive, probabilities, most)
    missed = _highest(positive & ~called, -ranks, most)
    missed = missed[: max(most // 2, most - len(false))]
    return [
        *(
            Wrong(r, c, f"no {names[c]}", names[c], float(probabilities[r, c]))
            for r, c in false[: most - len(missed)]
        ),
        *(
            Wrong(r, c, names[c], f"no {names[c]}", float(1 - probabilities[r, c]))
            for r, c in missed
        ),
    ]


def _highest(cells: np.ndarray, values: np.ndarray, most: int) -> list[tuple[int, int]]:
    """Row and column of the `cells` with the highest values, each column's best coming first."""
    best = np.argsort(np.where(cells, -values, np.inf), axis=0, kind="stable")[:most]
    found = sorted(
        (turn, -values[row, column], int(row), column)
        for (turn, column), row in np.ndenumerate(best)
        if cells[row, column]
    )
    return [(row, column) for _, _, row, column in found[:most]]
