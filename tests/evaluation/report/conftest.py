import html
import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, logit

from cxrflow.data.phantoms import FINDINGS, draw_phantom
from cxrflow.evaluation.audit.probes import Sample
from cxrflow.evaluation.audit.shortcuts import metadata_only
from cxrflow.evaluation.records import Check
from cxrflow.evaluation.report.content import Comparison, Content, ImageSample, Mistake, Threshold
from cxrflow.evaluation.report.page import render
from cxrflow.evaluation.statistics.summary import by_value, difference, summarise
from cxrflow.tasks.metrics import classification_metrics
from cxrflow.tasks.multilabel import MultiLabel
from cxrflow.tasks.outcomes import Outcomes
from cxrflow.tasks.task import MultiClass

NETWORKS = ["densenet201", "resnet50", "vgg16", "inception_v3"]
FOURTEEN = [
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Effusion",
    "Emphysema",
    "Fibrosis",
    "Hernia",
    "Infiltration",
    "Interstitial lung disease with a usual interstitial pneumonia pattern",
    "No Finding",
    "Nodule",
    "Pleural_Thickening_or_calcified_plaque_of_the_diaphragm",
    "Pneumothorax",
]


def phantom(patient):
    picture = Image.fromarray(draw_phantom(patient, finding=FINDINGS[patient % 3]))
    return np.asarray(picture.resize((224, 224)))


def epochs(network, fold, rng):
    for epoch in range(1, 16):
        loss = 0.1 + np.exp(-epoch / 4) + rng.uniform(0, 0.04)
        held = loss + 0.012 * epoch + rng.uniform(0, 0.1)
        yield {
            "network": network,
            "repeat": 0,
            "fold": fold,
            "epoch": epoch,
            "phase": (epoch + 4) // 5,
            "loss": loss,
            "accuracy": 1 - 0.4 * loss,
            "validation_loss": held,
            "validation_accuracy": 1 - 0.4 * held,
        }


def evaluation(classes, images=300, fits=1, sampled=90, absent=None):
    """A simulated evaluation that fills every section. Class `absent` has no test image."""
    rng = np.random.default_rng(0)
    truth = rng.choice([index for index in range(len(classes)) if index != absent], images)
    scores = np.exp(
        1.5 * (rng.normal(size=(images, len(classes))) + 2.2 * np.eye(len(classes))[truth])
    )
    probabilities = scores / scores.sum(axis=1, keepdims=True)
    predicted = probabilities.argmax(axis=1)
    patients = np.arange(images) // 2
    groups = 7_654_000 + patients
    outcomes = Outcomes(
        MultiClass(tuple(classes)), truth, predicted, probabilities, groups, patients % fits
    )
    metrics = summarise(outcomes)
    plain = classification_metrics(truth[::2], predicted[::2], classes)
    pictures = np.array([phantom(patient) for patient in range(1, 18)])
    labels = truth[:sampled]
    features = rng.normal(size=(sampled, 512)) + 0.2 * rng.normal(size=(len(classes), 512))[labels]
    spot = np.exp(-(((np.indices((224, 224)) - [[[130]], [[70]]]) / 35) ** 2).sum(axis=0))[
        ..., None
    ]
    return Content(
        model="triage@3",
        dataset="phantoms",
        recipe="augmented-ensemble",
        created=datetime(2026, 3, 14, 9, 30, tzinfo=UTC),
        scope=f"Mean of {fits} patient-grouped folds",
        notes=["12 images were left out because the model was trained on them."],
        synthetic=True,
        metrics=metrics,
        outcomes=outcomes,
        audit=[
            Check("patient_overlap", "pass", 0, "No test patient is in training.", ""),
            Check("duplicate_overlap", "pass", 0, "No test image is a copy.", ""),
            Check(
                "border_only",
                "warn",
                0.79,
                "The border alone reaches 79.0% balanced accuracy; chance is 33.3%.",
                "Test on images from a site that supplied every class.",
            ),
            Check("metadata_only", "not_checked", None, "Too few images.", "Add images."),
        ],
        by_column={"view": {"AP": metrics, "PA": plain}},
        comparisons=[
            Comparison(
                "baseline@1",
                {
                    "accuracy": {"difference": 0.031, "interval": [0.004, 0.058]},
                    "roc_auc": {"difference": -0.002, "interval": [-0.011, 0.008]},
                    "macro_f1": {"difference": None, "interval": None},
                },
            )
        ],
        curves=[
            row for name in NETWORKS for fold in range(fits) for row in epochs(name, fold, rng)
        ],
        ablations=[
            {
                "study": study,
                "parts": parts,
                "metrics": plain,
                "error_reduction": less,
                "gain": gain,
            }
            for study, parts, less, gain in [
                ("network", NETWORKS[:1], None, None),
                ("network", NETWORKS[1:2], None, None),
                ("added", NETWORKS[:2], 0.25, 0.02),
                ("added", NETWORKS, -0.125, -0.01),
            ]
        ],
        sample=ImageSample(
            pictures[np.arange(sampled) % len(pictures)],
            outcomes.task.memberships(labels),
            features,
        ),
        mistakes=[
            Mistake(
                picture,
                (picture[..., None] * (1 - 0.6 * spot) + 0.6 * spot * [255, 170, 0]).astype(
                    np.uint8
                ),
                classes[truth[row]],
                classes[predicted[row]],
                probabilities[row].max(),
                None,
            )
            for picture, row in zip(pictures[:9], np.flatnonzero(truth != predicted), strict=False)
        ],
        commands=["cxrflow train --dataset phantoms --recipe augmented-ensemble --name triage"],
        recipe_json='{\n  "name": "augmented-ensemble"\n}',
        versions={"cxrflow": "0.1.0", "numpy": np.__version__},
    )


def of_findings(content, names, images=900, absent=None):
    """The same sections for a multi-label model, with findings from common to rare."""
    rng, task = np.random.default_rng(0), MultiLabel(tuple(names))
    prior, skill = np.geomspace(0.3, 0.02, len(names)), rng.uniform(0.4, 1.8, len(names))
    present = (rng.random((images, len(names))) < prior) & (np.arange(len(names)) != absent)
    truth = np.where(rng.random(present.shape) < 0.1, -1, present).astype(np.int8)
    rows = np.arange(images)

    def model(skill):
        evidence = skill * (skill * (present - 0.5) + rng.normal(size=present.shape))
        chances = expit(evidence + logit(prior))
        called = task.decide(chances, (), prior.tolist())
        return Outcomes(task, truth, called, chances, rows // 2, 0 * rows)

    outcomes = model(skill)
    metrics = summarise(outcomes)
    views = np.where(present[:, 0] | (rows % 5 == 0), "AP", "PA").tolist()
    sample = Sample(truth, rows // 2, [np.split(rows, 2)])
    scores = {name: row["roc_auc"] for name, row in list(metrics["per_class"].items())[:4]}
    members = task.memberships(truth[: len(content.sample.pixels)])
    return replace(
        content,
        metrics=metrics,
        outcomes=outcomes,
        audit=[*content.audit[:2], metadata_only({"view": views}, sample, scores)],
        by_column={"view": by_value(outcomes, views)},
        comparisons=[Comparison("baseline@1", difference(outcomes, model(0.8)))],
        ablations=[row | {"metrics": metrics} for row in content.ablations],
        sample=replace(content.sample, members=members),
        thresholds={
            n: Threshold(p, "training prevalence") for n, p in zip(names, prior, strict=True)
        },
    )


def text_of(content):
    """The visible text of each section, in order."""
    found = re.findall(r'<section id="(.*?)".*?>(.*?)</section>', render(content), re.DOTALL)
    return {
        name: " ".join(html.unescape(re.sub("<.*?>", " ", body)).split()) for name, body in found
    }


@pytest.fixture
def sections():
    return text_of


@pytest.fixture(scope="session")
def findings(typical):
    return of_findings(typical, [name.replace("No Finding", "Mass") for name in FOURTEEN], absent=7)


@pytest.fixture(scope="session")
def one_finding(typical):
    return of_findings(typical, ["Effusion"], images=200)


@pytest.fixture(scope="session")
def many_findings(typical):
    return of_findings(typical, [f"sign {number}" for number in range(30)], images=200)


@pytest.fixture(scope="session")
def hostile_findings(hostile):
    return of_findings(hostile, hostile.outcomes.classes, images=200)


@pytest.fixture(scope="session")
def typical():
    return evaluation(list(FINDINGS))


@pytest.fixture(scope="session")
def crowded():
    return evaluation(FOURTEEN, images=2000, fits=5, sampled=400, absent=7)


@pytest.fixture(scope="session")
def bare():
    """Two classes, and nothing that is optional."""
    return replace(
        evaluation(["normal", "pneumonia"], images=40, sampled=0),
        synthetic=False,
        by_column={},
        versions={},
        **{name: [] for name in ("notes", "audit", "comparisons", "curves", "ablations")},
        mistakes=[],
        commands=[],
    )


@pytest.fixture(scope="session")
def hostile():
    """Markup in every text, each tagged with its field, around a word too long for any line."""

    def text(field):
        return (
            f"{field}\"'></style></title><img src=leak onerror=window.ran=1>{{{{7*7}}}}{'W' * 60}"
        )

    content = evaluation(["<script>", "<script>window.ran=1</script>", text("class")])
    return replace(
        content,
        **{name: text(name) for name in ("model", "dataset", "recipe", "scope", "recipe_json")},
        notes=[text("note")],
        audit=[Check(text("check"), "fail", 1, text("detail"), text("advice"))],
        by_column={text("column"): {text("value"): content.metrics}},
        comparisons=[
            Comparison(text("rival"), {text("metric"): {"difference": 0, "interval": None}})
        ],
        curves=[{**row, "network": text("network")} for row in content.curves[:15]],
        ablations=[{**content.ablations[0], "study": text("study"), "parts": [text("part")]}],
        mistakes=[replace(mistake, caption=text("caption")) for mistake in content.mistakes],
        commands=[text("command")],
        versions={text("library"): text("version")},
    )
