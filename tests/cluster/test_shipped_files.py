"""The job files and the Kubernetes manifests say things that cxrflow understands."""

import shlex
import tomllib
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

from cxrflow.commands.job_file import JobFile, load_job_file
from cxrflow.commands.parsing import parse
from cxrflow.models.recipes.loading import builtin_recipes

ROOT = Path(__file__).parents[2]


def manifest(name):
    return next(yaml.safe_load_all((ROOT / "deploy" / "kubernetes" / name).read_text()))["spec"]


@pytest.mark.parametrize("name", ["fine-tune-ensemble", "extract-archive", "score-nightly"])
def test_a_job_file_fits_the_schema_and_its_arguments_parse(name):
    file = ROOT / "jobs" / f"{name}.toml"
    jsonschema.validate(tomllib.loads(file.read_text()), JobFile.model_json_schema())
    job = load_job_file(file)
    given = parse(job.words())
    assert given.pop("source") == job.arguments[0]
    assert {k: list(v) if isinstance(v, tuple) else v for k, v in given.items()} == job.options
    assert given.get("recipe", "default") in builtin_recipes()


def test_the_manifests_commands_parse_and_name_a_store():
    entrypoint = shlex.split(manifest("ray-job.yaml")["entrypoint"])
    assert parse(entrypoint[1:])["store"].startswith("s3://")
    [nightly] = manifest("score-nightly.yaml")["jobTemplate"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert parse(nightly["args"])["store"].startswith("s3://")


def test_the_kuberay_cluster_is_private_and_of_the_installed_ray():
    cluster = manifest("ray-cluster.yaml")
    assert cluster["authOptions"]["mode"] == "token"
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
