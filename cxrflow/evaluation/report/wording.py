"""How figures are written, and the plain names of metrics, checks and studies."""

from dataclasses import dataclass

UNDEFINED = "\N{EN DASH}"


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str
    is_share: bool = True


METRICS = {
    "balanced_accuracy": Term(
        "Balanced accuracy", "Accuracy when every class counts the same, however rare it is."
    ),
    "roc_auc": Term(
        "ROC AUC", "How well a class is ranked above the rest: 0.5 is chance, 1 is perfect.", False
    ),
    "accuracy": Term("Accuracy", "The share of images given the right class."),
    "sensitivity": Term("Sensitivity", "Of the images in a class, the share that was found."),
    "specificity": Term(
        "Specificity", "Of the images outside a class, the share that was kept out of it."
    ),
    "precision": Term(
        "Precision",
        "Of the images given a class, the share that has it (positive predictive value).",
    ),
    "f1": Term("F1", "Sensitivity and precision in one figure."),
    "macro_f1": Term("Macro F1", "Sensitivity and precision in one figure, averaged over classes."),
    "false_positive_rate": Term(
        "False-positive rate", "Of the images outside a class, the share wrongly given it."
    ),
    "one_vs_rest_accuracy": Term(
        "One-against-rest accuracy",
        "Accuracy on the question \u201cthis class or not?\u201d It rises as classes are added.",
    ),
    "pr_auc": Term(
        "Precision-recall area", "Precision averaged over all sensitivities: 1 is perfect.", False
    ),
    "calibration_error": Term(
        "Calibration error",
        "The mean gap between the predicted class's probability and how often it is right. "
        "Lower is better.",
    ),
    "log_loss": Term(
        "Log loss", "A penalty that grows with confident errors. Lower is better.", False
    ),
}

CHECKS = {
    "patient_overlap": "Are any test patients also in training?",
    "duplicate_overlap": "Are any test images copies of training images?",
    "border_only": "Does the border alone give the class away?",
    "metadata_only": "Do file details alone give the class away?",
}

STATUSES = {"fail": "Fail", "warn": "Warning", "not_checked": "Not checked", "pass": "Pass"}

STUDIES = {
    "member": "Each classifier alone",
    "network": "Each network with all its classifiers",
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


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
