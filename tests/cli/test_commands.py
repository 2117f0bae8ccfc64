import csv
import os
import pty
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from cxrflow.data.phantoms import draw_phantom

pytestmark = pytest.mark.slow

TINY = ["--set", "networks.*.backbone=resnet18.a1_in1k", "--set", "networks.*.size=64"]


@pytest.fixture
def store(trained):
    return ["--store", trained.store.root]


def imported(cli, *args):
    lines = cli(*args, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_demo_needs_no_data_and_its_next_command_runs(cli):
    done = cli("demo", *TINY, "--store", "my store")
    assert "synthetic" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    [hint] = [line for line in done.stdout.splitlines() if line.startswith("Next: ")]
    assert "effusion" in cli(*shlex.split(hint)[2:]).stdout


def test_run_json_has_the_promised_fields(cli, store, phantoms):
    result = cli.json("run", phantoms, "--name", "m", *TINY, *store)
    assert (result["model"], result["ingest"]["new"]) == ("m@1", 0)
    assert 0 < result["metrics"]["macro_f1"] <= 1 and Path(result["report"]).is_file()
    assert all({"check", "status", "detail"} <= check.keys() for check in result["audit"])
    assert len(result["audit"]) == 4


def test_scoring_again_computes_only_what_was_added(cli, store, phantoms, tmp_path):
    folder = shutil.copytree(phantoms, tmp_path / "batch")
    for number in range(10):
        Image.fromarray(draw_phantom(100 + number)).save(folder / f"={number}, 'ü'.png")
    (folder / "bad.png").write_text("oops")
    result = cli.json("score", folder, "--model", "m", "--out", "scores.csv", *store)
    assert (result["computed"], result["refused"]) == (10, 1)
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert list(rows[0]) == [
        *("path", "image_id", "model", "label", "confidence"),
        *("p_effusion", "p_normal", "p_opacity", "part", "error", "unfamiliar"),
    ]
    assert {row["path"] for row in rows} == {str(file) for file in folder.rglob("*.png")}
    assert [bool(row["label"]) for row in rows] == [not row["error"] for row in rows]
    assert sum(row["part"] == "new" for row in rows) == 10
    assert not {"torch", "ray"} & imported(
        cli, "score", folder, "--model", "m", "--engine", "ray", *store
    )


def test_commands_with_nothing_to_compute_import_neither_torch_nor_ray(cli, store, phantoms):
    assert not {"torch", "ray", "lance"} & imported(cli, "--help")
    for command in (["query", "from predictions"], ["run", phantoms, "--name", "m", *TINY]):
        modules = imported(cli, *command, *store)
        assert "lance" in modules
        assert not {"torch", "ray"} & modules


def test_the_reading_commands_print_text_and_json(cli, store, phantoms):
    image = min(phantoms.rglob("*.png"))
    shown = cli.json("show", image, *store)
    assert shown["predictions"][0]["model"] == "m@1"
    assert str(image) in cli("show", shown["image_id"][:8], *store).stdout
    assert "m@1" in cli("status", *store).stdout
    assert "no problems" in cli("verify", *store).stdout
    assert "accuracy" in cli("evaluate", "m", *store).stdout
    assert "svm" in cli("ablate", "m", *store).stdout
    assert len(cli("similar", image, "-k", 3, *store).stdout.splitlines()) == 4
    assert "explanation.png" in cli("explain", image, "--model", "m", *store).stdout
    assert "[members.words]" in cli("recipes", "mbodvw").stdout
    assert cli.json("query", "select sum(1) n, 'nan'::float x", *store) == [{"n": 1, "x": None}]
    assert "\x1b" not in cli("query", "select chr(27) || '[2J'", *store).stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run empty", "no images"),
        ("run absent", "Check the path"),
        ("run {source}/normal {tiny}", "one folder per class"),
        ("run single {tiny}", "only one class"),
        ("run {source} --folds 20 {tiny}", "effusion"),
        ("run {source} --recipe nope", "mbodvw"),
        ("run {source} --set members.svm.heed=1", "head"),
        ("run {source} --name m@2", "cannot name a model"),
        ("extract {source} --backbone resnet5", "resnet50"),
        ("score {source} --model n", "m@1"),
        ("score {source} --model m --out x.xlsx", ".csv or .parquet"),
        ("train --dataset nope", "phantoms"),
        ("query 'selec 1'", "syntax error"),
        ("query 'from nope'", "The views are"),
        ("forget --patient 2", "--yes"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix_and_changes_no_model(
    cli, trained, store, phantoms, command, cause
):
    (cli.folder / "empty").mkdir()
    shutil.copytree(phantoms / "normal", cli.folder / "single" / "normal")
    words = shlex.split(command.format(source=phantoms, tiny=shlex.join(TINY)))
    done = cli(*words, *store, expect=1)
    message = done.stderr[done.stderr.index("Error: ") :]
    assert cause in message
    assert len(message.splitlines()) <= 2
    assert done.stdout == "" and "Decoding" not in done.stderr
    assert trained.query("select model from models")[0].to_pylist() == ["m@1"]


def test_wrong_usage_exits_with_2(cli):
    assert "--engine" in cli("demo", "--engine", "spark", expect=2).stderr


def test_a_terminal_gets_a_bar_with_the_rate(phantoms, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "cxrflow", "ingest", phantoms, "--store", tmp_path / "s"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), os.fdopen(ours, "rb", 0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
            raise OSError  # macOS signals the end with no bytes, Linux with an error.
    assert all(text in shown.decode() for text in ("Decoding", "━", "/s"))
