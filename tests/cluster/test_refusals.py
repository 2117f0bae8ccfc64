"""Jobs that are refused before any cluster is contacted."""

import pytest

from cxrflow.commands.submit import submit
from cxrflow.errors import CxrflowError

NOWHERE = "no-such-scheme://"
SCORE = ["score", "s3://b/new", "--model", "m"]


@pytest.mark.parametrize(
    ("arguments", "store", "message"),
    [
        (SCORE, None, "needs --store"),
        (SCORE, "store", "store 'store' is a relative path"),
        ([*SCORE, "--store=~/store"], None, "relative path"),
        ([*SCORE, "--store", "/a"], "/b", "Name only one"),
        ([*SCORE, "--out", "scores.csv"], "/s", "out 'scores.csv' is a relative path"),
        (["ingest", "xrays"], "/s", "source 'xrays' is a relative path"),
        (["ingest", "/x", "--labels", "l.csv"], "/s", "labels 'l.csv' is a relative path"),
        (["ingest", "/caf\udce9"], "/s", "not UTF-8"),
        (["extract", "/x", "--backbone", "resnet18=w.pt"], "/s", "weights 'w.pt' is a relative"),
        (["run", "/x", "--set", "networks.*.weights=w.pt"], "/s", "weights 'w.pt' is a relative"),
        (["run", "/x", "--recipe", "absent.toml"], "/s", "no recipe"),
        (["run", "/x", "--set", "colour=3"], "/s", "no key 'colour'"),
        (["forget", "--patient", "7"], "/s", "Add --yes"),
        (["score", "/x"], "/s", "Missing option '--model'"),
        (["submit", "job.toml"], "/s", "one of demo"),
        ([], "/s", "either a job file"),
    ],
)
def test_a_job_that_could_not_work_is_refused(arguments, store, message):
    with pytest.raises(CxrflowError, match=message):
        submit(NOWHERE, arguments=arguments, store=store)


@pytest.mark.parametrize("job", [["--", *SCORE, "--colour"], ["job.toml", "--", "status"], []])
def test_wrong_usage_exits_with_2(cli, job):
    assert cli("submit", "--address", NOWHERE, "--store", "/s", *job, expect=2).stdout == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command = ", "not valid TOML"),
        ('command = "score"\nmodel = "m"', "model: Extra inputs"),
        ('command = "verify"\n[options]\ncolour = 1', "No such option"),
    ],
)
def test_a_faulty_job_file_is_refused(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(CxrflowError, match=message):
        submit(NOWHERE, job_file=tmp_path / "job.toml", store="/s")


def test_a_job_files_recipe_is_looked_for_beside_it(ws, tmp_path):
    (tmp_path / "job.toml").write_text(
        'command = "run"\narguments = ["/x"]\noptions = { recipe = "mine.toml" }'
    )
    recipe = ws.recipes("default")[0]["toml"].replace("size = 224", 'weights = "near.pt"')
    (tmp_path / "mine.toml").write_text(recipe)
    with pytest.raises(CxrflowError, match=r"weights 'near\.pt' is a relative path"):
        submit(NOWHERE, job_file=tmp_path / "job.toml", store="/s")
