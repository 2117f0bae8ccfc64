"""What the commands that only read print."""

from typing import TYPE_CHECKING, Any

from cxrflow.cli.printing import Output, metric, percent
from cxrflow.evaluation.emphasis import CLASSES, emphasis

if TYPE_CHECKING:
    import pyarrow as pa

    from cxrflow.evaluation.ablate import Ablation
    from cxrflow.explain.explanation import Explanation
    from cxrflow.explain.similar import Neighbour

_MAX_ROWS = 1_000
_HEADLINE = ("balanced_accuracy", "roc_auc", "accuracy")
_METRICS = (*_HEADLINE, "specificity", "sensitivity", "macro_f1", "one_vs_rest_accuracy")


def rows(out: Output, table: "pa.Table") -> None:
    if "out" in out.options:
        out.line(f"Wrote {len(table):,} rows to {out.options['out']}.")
        return
    shown = table.slice(0, _MAX_ROWS)
    out.table(table.column_names, zip(*(c.to_pylist() for c in shown.columns), strict=True))
    if len(table) > len(shown):
        out.line(f"... {len(table):,} rows in all; --out FILE or --json gives every one.")


def image(out: Output, found: dict[str, Any]) -> None:
    out.line(f"Image {found['image_id']}")
    if found["image"] is not None:
        out.line(", ".join(f"{k} {v}" for k, v in found["image"].items() if v is not None))
    if found["features"]:
        out.line(f"Features: {', '.join(found['features'])}")
    for title, section in found.items():
        if title != "features" and isinstance(section, list):
            _section(out, title.replace("_", " ").capitalize(), section)


def status(out: Output, found: dict[str, Any]) -> None:
    names = {model: name for name, model in found["names"].items()}
    out.line(f"Store {found['store']}")
    _section(out, "Datasets", found["datasets"])
    _section(out, "Features", found["feature_sets"])
    _section(out, "Steps", found["steps"])
    _section(
        out, "Models", [_model_row(model, names.get(model["model"])) for model in found["models"]]
    )
    _section(out, "Latest runs", [_run_row(run) for run in found["runs"]])
    if not found["runs"]:
        out.line("It is empty.")
        out.next("demo")


def ablations(out: Output, studies: list["Ablation"]) -> None:
    leading = emphasis(studies[0].metrics)
    columns = _METRICS if leading is CLASSES else leading.ablated
    out.table(
        ["study", "parts", *columns, "error_reduction", "gain"],
        [
            [row.study, " + ".join(row.parts)]
            + [metric(name, row.metrics[name]) for name in columns]
            + [percent(row.error_reduction), metric(leading.gain, row.gain)]
            for row in studies
        ],
    )
    out.line(f"On the {studies[0].metrics['images']:,} test images of the saved fit.")


def explanation(out: Output, result: "Explanation") -> None:
    out.line(
        f"{result.model} predicts {result.label or 'no finding'} ({percent(result.confidence)})."
    )
    _section(
        out,
        "Supporting training images",
        [vars(e) | {"image_id": e.image_id[:12]} for e in result.evidence],
    )
    chance = "" if result.explained == result.label else f" ({percent(result.probability)})"
    out.line(f"\nWrote the heat map for {result.explained}{chance} to {result.out}.")


def neighbours(out: Output, found: list["Neighbour"]) -> None:
    out.table(
        ["image_id", "distance", "label", "path"],
        [(n.image_id[:12], n.distance, n.label, n.path) for n in found],
    )


def recipes(out: Output, found: list[dict[str, str]]) -> None:
    if "name" in out.options:
        out.line(found[0]["toml"].rstrip())
    else:
        out.table(["recipe", "description"], [(r["name"], r["description"]) for r in found])
        out.next("recipes", "default")


def _section(out: Output, title: str, records: list[dict[str, Any]]) -> None:
    if records:
        columns = [key for key in records[0] if any(r[key] is not None for r in records)]
        out.line(f"\n{title}")
        out.table(columns, [[record[key] for key in columns] for record in records])


def _model_row(model: dict[str, Any], name: str | None) -> dict[str, Any]:
    points = [
        f"{point['label']} at {point['threshold']:.3f}, for sensitivity {point['target']:g}"
        for point in model["operating_points"]
    ]
    notes = {
        f"trained on old labels ({model['changed_labels']:,} changed)": model["changed_labels"],
        "to be retrained: it learned from forgotten images": model["needs_retraining"],
        "predates the current preprocessing": model["old_preprocessing"],
        "uncalibrated": not model["calibrated"],
    }
    return {
        "model": model["model"],
        "name": name,
        **{key: model[key] for key in ("dataset", "recipe")},
        **{key: metric(key, model[key]) for key in _HEADLINE},
        "operating point": "; ".join(points) or None,
        "created (UTC)": f"{model['created']:%Y-%m-%d %H:%M}",
        "notes": "; ".join(note for note, applies in notes.items() if applies) or None,
    }


def _run_row(run: dict[str, Any]) -> dict[str, Any]:
    return {
        "started (UTC)": f"{run['started']:%Y-%m-%d %H:%M:%S}",
        **{key: run[key] for key in ("command", "status", "engine")},
        "seconds": run["ended"] and round((run["ended"] - run["started"]).total_seconds(), 1),
        "outcome": run["error"][:80] if run["error"] else run["result"],
    }
