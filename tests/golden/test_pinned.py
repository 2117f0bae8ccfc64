"""What users and stored data rely on: fingerprints, manifests and the fields of `--json`.

All is seen through the public API. After a change that is meant, write the files beside this one
again with CXRFLOW_WRITE_GOLDEN=1, and read their diff: a new fingerprint recomputes users' rows.
"""

import json
import os
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from cxrflow.cli.commands import app
from cxrflow.hashing import content_hash

pytestmark = pytest.mark.slow

RECIPES = ["augmented-ensemble", "default", "mbodvw", "transfer"]
SHRUNK = {
    "augmented-ensemble": {"schedules.adam.phases": [{"epochs": 1, "trains": "head"}]},
    "mbodvw": {"members.words.encoder.words": 4},
    "transfer": {"schedules.sgd.phases.0.epochs": 1},
}


def assert_pinned(name, found):
    file = Path(__file__).with_name(f"{name}.json")
    if os.environ.get("CXRFLOW_WRITE_GOLDEN"):
        file.write_text(json.dumps(found, indent=1) + "\n")
    assert json.loads(json.dumps(found)) == json.loads(file.read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Images and weights whose bytes are the same on every machine."""
    folder, legacy = tmp_path_factory.mktemp("golden"), np.random.RandomState(0)
    for number in range(36):
        path = folder / "images" / "abc"[number % 3] / f"{number // 2:08}_{number % 2:03}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(legacy.randint(0, 100 + 50 * (number % 3), (48, 48), "uint8")).save(path)
    state = timm.create_model("test_resnet").state_dict()
    for name, value in state.items():
        if value.ndim > 1 or name.endswith(".weight"):
            value.copy_(torch.from_numpy(legacy.randint(-2, 3, value.shape) / 16))
    save_file({k: v for k, v in state.items() if not k.startswith("fc.")}, folder / "w.safetensors")
    network = {"backbone": "test_resnet", "weights": str(folder / "w.safetensors"), "size": 96}
    return folder, {f"networks.*.{key}": value for key, value in network.items()}


def test_each_recipe_keeps_its_training_key_split_and_fine_tuning_keys(ws, inputs):
    folder, small = inputs
    found = {}
    for recipe in RECIPES:
        options = {"recipe": recipe, "name": recipe, "set": small | SHRUNK.get(recipe, {})}
        ws.run(folder / "images", **options, audit=False, precision="fp32")
        [row] = ws.store.dataset("models").to_table(filter=f"name = '{recipe}'").to_pylist()
        found[recipe] = {key: row[key] for key in ("training_key", "split", "trainings")}
    tables = ws.store.table_names()
    found["tables"] = [name for name in tables if name.startswith(("pixels", "maps"))]
    found["extract"] = ws.extract(
        folder / "images", backbone=f"test_resnet={folder / 'w.safetensors'}"
    ).feature_sets
    assert_pinned("trainings", found)


def test_each_recipe_keeps_its_manifest_and_the_fingerprints_of_its_steps(ws, tmp_path):
    """A bundle with stand-in artifacts, since the last bits of fitted arrays differ by machine."""
    parts = {name: content_hash(name.encode()) for name in ("weights", "codebook", "head", "atoms")}
    found = {}
    for name in RECIPES:
        recipe = {"decision": "balanced"} | tomllib.loads(ws.recipes(name)[0]["toml"])
        balance = {"prevalence": [0.75, 0.25], "intercepts": [0.5, -0.5]}
        manifest = {
            "recipe": recipe,
            "classes": ["a", "b"],
            "fitted": {
                key: parts | {"size": 224, "shape": [14, 14, 8] if "encoder" in member else [8]}
                for key, member in recipe["members"].items()
            },
            "temperature": 1.5,
            "balance": balance if recipe["decision"] == "balanced" else None,
            **dict.fromkeys(["held_out", "familiarity"], parts["head"]),
            **{"fitting": "f", "split": "s", "protocol": {}, "metrics": {}, "fits": []},
            **{"preprocessing": 1, "versions": {}},
        }
        index = {"format": 2, "name": name, "recipe": name, "manifest": manifest, "parts": {}}
        text = json.dumps(index | {"needs_retraining": False})
        with zipfile.ZipFile(tmp_path / "m.cxr", "w") as archive:
            archive.writestr(f"{content_hash(text.encode())}.json", text)
            for content, digest in parts.items():
                archive.writestr(digest, content)
        ws.import_(tmp_path / "m.cxr")
        sql = "select manifest, predictions_table, members from models where name = ?"
        [found[name]] = ws.query(sql, [name]).to_pylist()
        found[name]["recipe"] = ws.store.artifacts.json(found[name]["manifest"])["recipe"]
    assert_pinned("manifests", found)


def fields(value, path=""):
    """The dotted name of each field, with * for a list's items."""
    if isinstance(value, dict) and value:
        return {name for key, item in value.items() for name in fields(item, f"{path}.{key}")}
    if isinstance(value, list) and value:
        return {name for item in value for name in fields(item, f"{path}.*")}
    return {path.lstrip(".")}


def test_each_command_keeps_its_json_fields(inputs, tmp_path, monkeypatch):
    folder, small = inputs
    monkeypatch.chdir(tmp_path)
    images, one = folder / "images", folder / "images" / "a" / "00000000_000.bmp"
    settings = [word for key, value in small.items() for word in ("--set", f"{key}={value}")]
    commands = [
        ["ingest", images],
        ["run", images, "--name", "m", *settings],
        ["train", "--dataset", "images", "--name", "n", "--no-audit", *settings],
        ["extract", images, "--backbone", f"test_resnet={folder / 'w.safetensors'}"],
        ["score", images, "--model", "m"],
        ["evaluate", "m", "--by", "format", "--no-audit"],
        ["threshold", "n", "--class", "a", "--sensitivity", "0.5"],
        ["query", "from predictions limit 1"],
        ["status"],
        ["show", one],
        ["similar", one],
        ["explain", one, "--model", "m"],
        ["ablate", "m"],
        ["recipes"],
        ["export", "m", "m.cxr"],
        ["import", "m.cxr", "--name", "o"],
        ["verify"],
        ["compact"],
        ["remove", "--pixels"],
        ["forget", one, "--yes"],
    ]
    found = {}
    for command in commands:
        result = CliRunner().invoke(app, [*map(str, command), "--json"], catch_exceptions=False)
        found[command[0]] = " ".join(sorted(fields(json.loads(result.stdout))))
    assert_pinned("json_fields", found)
