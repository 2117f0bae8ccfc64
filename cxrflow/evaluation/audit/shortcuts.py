"""Checks for shortcuts: whether the border or the metadata alone predicts a class or a finding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit.checks import MORE_IMAGES, NOTHING
from cxrflow.evaluation.audit.fields import encode_field
from cxrflow.evaluation.audit.probes import (
    Probe,
    Sample,
    kernel_probe,
    run_probe,
    tree_probe,
)
from cxrflow.evaluation.records import Check, Status
from cxrflow.evaluation.statistics.columns import Cells
from cxrflow.evaluation.statistics.intervals import TAIL, Z
from cxrflow.evaluation.statistics.summary import summarise
from cxrflow.tasks.outcomes import Outcomes

ModelScore = float | Mapping[str, float | None]
"""The model's balanced accuracy over classes, or its ROC AUC for each finding."""

_FEWEST_GROUPS = 3  # of each class, on each side, for a probe's failure to mean anything
_TREES = 25
_NAMED = 5


@dataclass(frozen=True)
class _Shortcut:
    name: str
    subject: str
    advice: str
    probe: Probe
    parts: Callable[[Sample], dict[str, float]] = lambda sample: {}
    """The scores of its most predictive parts, each alone."""


@dataclass(frozen=True)
class _Verdict:
    status: Status
    score: float
    interval: list[float]
    chance: float
    doubt: str = ""


def border_only(features: np.ndarray, sample: Sample, model_score: ModelScore) -> Check:
    """Whether features (n, d) of images with their centres blanked predict the label."""
    if features.ndim != 2 or len(features) != len(sample.labels) or not np.isfinite(features).all():
        raise CxrflowError(
            f"The border probe needs finite features for each of its {len(sample.labels)} images."
        )
    advice = (
        "Do not read the score as diagnostic skill until it holds on data in which images with "
        "each label come from the same sources."
    )
    shortcut = _Shortcut("border_only", "The border alone", advice, kernel_probe(features))
    return _check(shortcut, sample, model_score)


def metadata_only(fields: Mapping[str, Cells], sample: Sample, model_score: ModelScore) -> Check:
    """Whether fields, each with one cell an image, predict the label.

    One probe on all fields decides, since the best of many probes would beat chance by luck.
    """
    name = "metadata_only"
    if any(len(column) != len(sample.labels) for column in fields.values()):
        raise CxrflowError(f"Each field needs a cell for each of the {len(sample.labels)} images.")
    encoded = {key: encode_field(key, column, sample.groups) for key, column in fields.items()}
    known = {key: table for key, table in encoded.items() if table is not None}
    if not known:
        detail = "Every metadata field is empty or an identifier."
        advice = "Add columns such as view and site to the label table, then evaluate again."
        return Check(name, "not_checked", None, detail, advice)
    varying = {key: table for key, table in known.items() if np.ptp(table, axis=0).any()}
    probe = tree_probe(np.hstack(list((varying or known).values())), _TREES if varying else 1)
    advice = (
        "Match the images on the named field, or test on data where it does not predict the label."
    )
    shortcut = _Shortcut(name, "Metadata alone", advice, probe, partial(_best_fields, varying))
    return _check(shortcut, sample, model_score)


def _check(shortcut: _Shortcut, sample: Sample, model_score: ModelScore) -> Check:
    if isinstance(model_score, Mapping):
        return _of_findings(shortcut, sample, model_score)
    if (found := _judge(shortcut.probe, sample, model_score)) is None:
        detail = "A probe needs images of two classes or more, both to learn from and to test on."
        return Check(shortcut.name, "not_checked", None, detail, MORE_IMAGES)
    low, high = found.interval
    detail = (
        f"{shortcut.subject} gives {found.score:.1%} balanced accuracy (95% CI {low:.1%} to "
        f"{high:.1%}); the model has {model_score:.1%} and chance is {found.chance:.1%}."
    )
    if found.status == "warn" and (parts := shortcut.parts(sample)):
        listed = ", ".join(f"{name} ({score:.1%})" for name, score in parts.items())
        detail += f" Most predictive on its own: {listed}."
    advice = _advice(shortcut, found.status)
    return Check(shortcut.name, found.status, found.score, detail + found.doubt, advice)


def _of_findings(shortcut: _Shortcut, sample: Sample, scores: Mapping[str, float | None]) -> Check:
    """A verdict for each finding, of which the worst is the check's."""
    rows: dict[str, dict[str, Any]] = {}
    for at, (name, score) in enumerate(scores.items()):
        own = sample.of_finding(at)
        found = None if score is None else _judge(shortcut.probe, own, score, len(scores))
        rows[name] = {
            "status": found.status if found else "not_checked",
            "figure": found and found.score,
            "interval": found and found.interval,
            "model": score,
            "fields": list(shortcut.parts(own)) if found and found.status == "warn" else [],
        }
    probed = [row for row in rows.values() if row["figure"] is not None]
    if not probed:
        detail = "A probe needs images with and without a finding, to learn from and to test on."
        return Check(shortcut.name, "not_checked", None, detail, MORE_IMAGES, rows)

    figure, model = (fmean(row[key] for row in probed) for key in ("figure", "model"))
    detail = (
        f"{shortcut.subject} gives a mean ROC AUC of {figure:.3f}; "
        f"on the same images the model has {model:.3f} and chance is 0.5."
    )
    warned, untold = (
        [name for name, row in rows.items() if row["status"] == status]
        for status in ("warn", "not_checked")
    )
    if warned:
        warned.sort(key=lambda name: -rows[name]["figure"])
        detail += f" It predicts {_listed([_described(name, rows[name]) for name in warned])}."
    if untold:
        detail += f" The sample is too small to tell for {_listed(untold)}."
    status: Status = "warn" if warned else "not_checked" if untold else "pass"
    return Check(shortcut.name, status, figure, detail, _advice(shortcut, status), rows)


def _described(finding: str, row: dict[str, Any]) -> str:
    by = f", by {row['fields'][0]}" if row["fields"] else ""
    return f"{finding} ({row['figure']:.3f}{by})"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _advice(shortcut: _Shortcut, status: Status) -> str:
    return {"warn": shortcut.advice, "pass": NOTHING}.get(status, MORE_IMAGES)


def _judge(probe: Probe, sample: Sample, model_score: float, among: int = 1) -> _Verdict | None:
    """Warn if the probe is clearly above chance and has half of the model's lead over it.

    One `among` many probes beats chance by luck, so the margin has Bonferroni's correction.
    """
    if not 0 <= model_score <= 1:
        raise CxrflowError(f"A model's score is from 0 to 1, not {model_score}.")
    if not sample.usable_splits():
        return None
    outcomes = run_probe(probe, sample)
    if not outcomes.rankable_classes():
        return None
    summary, chance = summarise(outcomes, sample.seed), _chance(outcomes)
    if (score := summary[sample.metric]) is None:
        return None
    low, high = interval = summary["intervals"][sample.metric]
    bar = (chance + model_score) / 2
    margin = (score - low) * NormalDist().inv_cdf(1 - TAIL / among) / Z
    if sample.ranked and len(sample.splits) > 1:
        # Folds learn from each other, so a chance likeness of two images counts twice.
        margin *= 2**0.5
    clear = score - margin > chance
    if clear and score >= bar:
        return _Verdict("warn", score, interval, chance)
    if _fewest_groups(sample) < _FEWEST_GROUPS:
        doubt = " A class has too few patients to rule a shortcut out."
    elif not clear and high >= bar:
        doubt = " That interval is too wide, beside the model's lead over chance, to tell."
    else:
        return _Verdict("pass", score, interval, chance)
    return _Verdict("not_checked", score, interval, chance, doubt)


def _chance(outcomes: Outcomes) -> float:
    return 1 / int(outcomes.masks()[0].any(axis=0).sum())


def _fewest_groups(sample: Sample) -> int:
    """The fewest groups that a tested class has, among all test rows or in one training part."""
    splits = sample.usable_splits()
    tested = np.concatenate([test for _, test in splits])
    return min(
        len(np.unique(sample.groups[rows][sample.labels[rows] == label]))
        for rows in (tested, *(train for train, _ in splits))
        for label in np.unique(sample.labels[tested])
    )


def _best_fields(tables: Mapping[str, np.ndarray], sample: Sample) -> dict[str, float]:
    """The best field, and up to two that have most of its lead."""
    if not tables:
        return {}
    scores = {}
    for name, table in tables.items():
        alone = run_probe(tree_probe(table, 1), sample)
        measured = alone.task.metrics(alone.truth, alone.predicted, alone.probabilities)
        scores[name] = measured[sample.metric]
    best, *others = sorted(scores, key=lambda name: -scores[name])
    bar = (scores[best] + _chance(alone)) / 2
    return {
        name: scores[name] for name in (best, *others[:2]) if name == best or scores[name] >= bar
    }
