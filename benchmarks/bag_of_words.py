"""`mbodvw` from files to metrics, each side as a whole process."""

import json

import numpy as np

import cxrflow
from benchmarks.bench import Agreement, Bench, Comparison, Report
from benchmarks.peers.eager import pretrained
from benchmarks.timing import Finished, command, python

_SPLITS = """
select path, s.label, list(s.part order by s.repeat) as parts
from splits s join labels using (image_id) group by all order by path
"""


def compare(bench: Bench) -> Report:
    whole, unaudited = _ours(bench, "whole"), _ours(bench, "unaudited", "--no-audit")
    peer = _theirs(bench, "whole")
    for title, ours in (("with its audit", whole), ("with --no-audit", unaudited)):
        yield Comparison(title, "scikit-learn", ours.seconds, peer.seconds, _agree(ours, peer))


def five_splits(bench: Bench) -> Report:
    """The paper's protocol. The sides draw different codebooks, so one split is a noisy guide."""
    ours, peer = _ours(bench, "five", "--repeats", 5), _theirs(bench, "five")
    found = [fit["metrics"]["accuracy"] for fit in json.loads(ours.output)["fits"]]
    for pair in zip(found, map(float, peer.output.split()), strict=True):
        yield "accuracy {:.2%} and {:.2%}".format(*pair)
    yield Comparison("five splits", "scikit-learn", ours.seconds, peer.seconds, _agree(ours, peer))


def _ours(bench: Bench, store: str, *options: object) -> Finished:
    pretrained("vgg16")
    run = ["run", bench.data.resolve(), "--recipe", "mbodvw", "--test-size", 0.3, "--json"]
    run += ["--split-by", "image", "--device", "cpu", "--store", bench.scratch / store]
    return command(*run, *options)


def _theirs(bench: Bench, store: str) -> Finished:
    images = cxrflow.open(bench.scratch / store).query(_SPLITS).to_pylist()
    (bench.scratch / "splits.json").write_text(json.dumps(images))
    return python("-m", "benchmarks.peers.bag_of_words", bench.scratch / "splits.json")


def _agree(ours: Finished, peer: Finished) -> Agreement:
    found = json.loads(ours.output)["metrics"]["accuracy"]
    expected = np.mean([float(word) for word in peer.output.split()])
    return Agreement(f"accuracy {found:.2%} and {expected:.2%}", found >= expected - 0.005)
