"""Which metrics lead a summary, a comparison or an ablation, for classes and for findings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Emphasis:
    noun: str
    headline: tuple[str, ...]
    """The foremost first."""
    per_class: tuple[str, ...]
    ablated: tuple[str, ...]
    gain: str
    """What an added network should raise."""
    error: str
    """What an added network's error is the complement of."""


CLASSES = Emphasis(
    noun="class",
    headline=("balanced_accuracy", "roc_auc", "accuracy", "macro_f1"),
    per_class=(
        "sensitivity",
        "specificity",
        "precision",
        "f1",
        "false_positive_rate",
        "one_vs_rest_accuracy",
    ),
    ablated=("accuracy", "sensitivity", "specificity", "macro_f1", "one_vs_rest_accuracy"),
    gain="accuracy",
    error="one_vs_rest_accuracy",
)
FINDINGS = Emphasis(
    noun="finding",
    headline=("roc_auc", "pr_auc", "balanced_accuracy", "macro_f1"),
    per_class=("roc_auc", "pr_auc", "sensitivity", "specificity", "precision", "f1"),
    ablated=("roc_auc", "balanced_accuracy", "sensitivity", "specificity", "macro_f1"),
    gain="roc_auc",
    error="roc_auc",
)


def emphasis(metrics: Mapping[str, Any]) -> Emphasis:
    """Only classes that rule each other out have a confusion matrix."""
    return CLASSES if "confusion" in metrics else FINDINGS
