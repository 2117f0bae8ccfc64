"""How numbers are formatted, and the display names of metrics, checks and studies."""

import re
from dataclasses import dataclass

UNDEFINED = "\N{EN DASH}"
NO_FINDING = "None of the findings"


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str
    is_share: bool = True


METRICS = {
    "balanced_accuracy": Term("Balanced accuracy", "The mean sensitivity over classes."),
    "roc_auc": Term("ROC AUC", "Area under the ROC curve: 0.5 is chance, 1 is perfect.", False),
    "accuracy": Term("Accuracy", "The share of correct predictions."),
    "sensitivity": Term("Sensitivity", "Recall, or true-positive rate: TP / (TP + FN)."),
    "specificity": Term("Specificity", "True-negative rate: TN / (TN + FP)."),
    "precision": Term("Precision", "Positive predictive value: TP / (TP + FP)."),
    "f1": Term("F1", "The harmonic mean of precision and sensitivity."),
    "macro_f1": Term("Macro F1", "The mean F1 over classes."),
    "false_positive_rate": Term("False-positive rate", "FP / (TN + FP), or 1 - specificity."),
    "one_vs_rest_accuracy": Term("One-vs-rest accuracy", "It rises as classes are added."),
    "pr_auc": Term("Average precision", "Area under the precision-recall curve.", False),
    "calibration_error": Term("Calibration error", "Top-label ECE over 10 bins. Lower is better."),
    "log_loss": Term("Log loss", "Mean cross-entropy. Lower is better.", False),
}

FINDING_MEANINGS = {
    "balanced_accuracy": "The mean of sensitivity and specificity.",
    "accuracy": "Exact match: every known finding is right.",
    "macro_f1": "The mean F1 over findings.",
    "one_vs_rest_accuracy": "(TP + TN) / all. It is high for any rare finding.",
    "calibration_error": "ECE over 10 bins of equal width. Lower is better.",
    "log_loss": "Mean binary cross-entropy. Lower is better.",
}

CHECKS = {
    "patient_overlap": "Are any test patients also in training?",
    "duplicate_overlap": "Are any test images copies of training images?",
    "border_only": "Does the border alone predict the label?",
    "metadata_only": "Does the metadata alone predict the label?",
}

PROBES = {"border_only": "Border alone", "metadata_only": "Metadata alone"}

STATUSES = {"fail": "Fail", "warn": "Warning", "not_checked": "Not checked", "pass": "Pass"}

STUDIES = {
    "member": "Each head alone",
    "network": "Each network with all its heads",
    "added": "As networks are added",
    "scales": "Pooling scales",
}


def term(metric: str) -> Term:
    return METRICS.get(metric, Term(metric, "", is_share=False))


def percent(share: float | None) -> str:
    """One decimal, which never rounds a flawed score to 100% or a few errors to 0%."""
    if share is None:
        return UNDEFINED
    if 0.9995 <= share < 1 - 1e-9:
        return ">99.9%"
    return "<0.1%" if 1e-9 < share < 0.0005 else f"{share:.1%}"


def figure(metric: str, value: float | None) -> str:
    return percent(value) if value is None or term(metric).is_share else f"{value:.3f}"


def change(metric: str, value: float | None) -> str:
    """A signed difference; between two shares it is in percentage points."""
    if value is None:
        return UNDEFINED
    text = f"{100 * value:+z.1f}" if term(metric).is_share else f"{value:+z.3f}"
    return text.replace("-", "\N{MINUS SIGN}")


def plural(noun: str) -> str:
    return noun + "es" if noun.endswith("s") else re.sub("y$", "ie", noun) + "s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"
