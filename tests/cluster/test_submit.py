"""What `cxrflow submit` sends and reports. None of these jobs needs a worker."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
import pytest

from cxrflow.commands.submit import submit as submit_job
from cxrflow.engine.cluster import jobs
from cxrflow.errors import CxrflowError

pytestmark = pytest.mark.slow

AWKWARD = "two  spaces 'single' \"double\" $HOME `id` $(id) \\ * ; & #\n{\n}\nछाती 胸部 🫁"


def test_arguments_arrive_exactly_and_the_jobs_result_comes_back(submit, cli, ws):
    ws.store.create()
    sql = f"select $text${AWKWARD}$text$ as echoed"
    done = cli(*submit, "--json", "--store", ws.store.root, "--", "query", sql)
    report = json.loads(done.stdout)
    assert report["result"] == [{"echoed": AWKWARD}]
    assert (report["status"], report["exit_code"]) == ("SUCCEEDED", 0)
    assert report["job_id"] in done.stderr
    assert '"echoed"' in done.stderr


def test_a_job_file_runs_and_its_failure_is_the_commands(submit, cli, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text('command = "verify"')
    done = cli(*submit, "--json", job, env={"CXRFLOW_STORE": str(tmp_path / "absent")}, expect=1)
    report = json.loads(done.stdout)
    assert (report["status"], report["exit_code"], report["result"]) == ("FAILED", 1, None)
    assert re.search("^Error: .*absent", done.stderr, re.M)


def test_only_the_package_and_the_recipe_travel(submit, cluster, ws, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-submitters-own")
    Path("scan.png").write_bytes(b"private")
    Path("my recipe.toml").write_text(ws.recipes("default")[0]["toml"])
    arguments = ["train", "--dataset", "absent", "--recipe", "my recipe.toml"]
    lines = []
    sent = submit_job(cluster.url, arguments=arguments, store=ws.store.root, log=lines.append)
    assert sent.exit_code == 1
    assert not any("no recipe" in line for line in lines)
    job = jobs.JobServer(cluster.url)._client.get_job_info(sent.job_id)
    assert "the-submitters-own" not in str(job)
    assert "--recipe 'recipe/my recipe.toml'" in job.entrypoint
    [copy] = Path(cluster.folder).glob("session_latest/runtime_resources/*/*/recipe/my recipe.toml")
    assert {entry.name for entry in copy.parents[1].iterdir()} == {"cxrflow", "recipe"}


def test_no_wait_prints_an_id_that_can_be_followed(submit, cluster, cli, ws):
    job_id = cli(*submit, "--no-wait", "--store", ws.store.root, "--", "recipes").stdout.strip()
    ending = jobs.JobServer(cluster.url).follow(job_id, lambda line: None)
    assert ending.status == "SUCCEEDED"
    assert "mbodvw" in ending.output


def test_ctrl_c_says_how_to_follow_or_stop_the_job(submit, cli, ws):
    process = cli.start(*submit, "--store", ws.store.root, "--", "recipes")
    job_id = re.fullmatch(r"Submitted (\S+)\.\n", process.stderr.readline())[1]
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1]
    assert process.returncode == 130
    assert re.search(f"ray job logs .*{job_id}\n.*ray job stop .*{job_id}", stderr)


def test_a_stopped_job_fails_the_command(submit, cluster, cli, ws):
    ws.store.create()
    endless = "select sum(hash(range)) from range(1e15::bigint)"
    process = cli.start(*submit, "--store", ws.store.root, "--", "query", endless)
    job_id = re.fullmatch(r"Submitted (\S+)\.\n", process.stderr.readline())[1]
    next(line for line in process.stderr if "Running entrypoint" in line)
    jobs.JobServer(cluster.url)._client.stop_job(job_id)
    assert process.communicate()[0] == f"Job {job_id} stopped.\n"
    assert process.returncode == 1


def test_rays_own_submit_works_too(submit, cluster):
    command = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", cluster.url]
    done = subprocess.run([*command, "--", "cxrflow", "recipes"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "mbodvw" in done.stdout


def test_the_cluster_listens_on_loopback_and_answers_401_without_a_token(cluster):
    with pytest.raises(HTTPError, match="401"):
        urlopen(f"{cluster.url}/api/jobs/")
    hosts = set()
    for process in psutil.Process(cluster.head.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            hosts |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


@pytest.mark.parametrize("token", [{}, {"RAY_AUTH_TOKEN": "wrong"}, {"RAY_AUTH_TOKEN_PATH": "no"}])
def test_a_missing_or_wrong_token_is_named(cluster, cli, tmp_path, monkeypatch, token):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    words = ["submit", "--address", cluster.url, "--store", tmp_path, "--", "status"]
    stderr = cli(*words, env=token | {"HOME": str(tmp_path)}, expect=1).stderr
    assert re.fullmatch("Error: The token .* is missing or wrong.*RAY_AUTH_TOKEN.*\n", stderr)


@pytest.mark.parametrize("listens", [False, True])
def test_a_dead_or_silent_address_is_an_error_whatever_ray_address_says(
    submit, cluster, monkeypatch, listens
):
    monkeypatch.setenv("RAY_ADDRESS", cluster.url)
    monkeypatch.setattr(jobs, "_FIRST_REPLY_S", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if listens:
            deaf.listen()
        with pytest.raises(CxrflowError, match="No Ray Jobs server answers"):
            jobs.JobServer(f"127.0.0.1:{deaf.getsockname()[1]}")
