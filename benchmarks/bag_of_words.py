"""`mbodvw` from files to metrics, each side as a whole process."""

import json

import cxrflow
from benchmarks.bench import Agreement, Bench, Comparison, Report
from benchmarks.peers.eager import pretrained
from benchmarks.timing import command, python

_SPLIT = "select path, s.label, s.part from splits s join labels using (image_id) order by path"


def compare(bench: Bench) -> Report:
    pretrained("vgg16")
    run = ["run", bench.data.resolve(), "--recipe", "mbodvw", "--test-size", 0.3, "--json"]
    run += ["--split-by", "image", "--device", "cpu", "--store"]
    whole = command(*run, bench.scratch / "whole")
    unaudited = command(*run, bench.scratch / "unaudited", "--no-audit")
    images = cxrflow.open(bench.scratch / "whole").query(_SPLIT).to_pylist()
    (bench.scratch / "split.json").write_text(json.dumps(images))
    peer = python("-m", "benchmarks.peers.bag_of_words", bench.scratch / "split.json")

    expected = float(peer.output)
    for title, ours in (("with its audit", whole), ("with --no-audit", unaudited)):
        found = json.loads(ours.output)["metrics"]["accuracy"]
        agreement = Agreement(f"accuracy {found:.2%} and {expected:.2%}", found >= expected - 0.005)
        work = f"{len(images):,} images, {title}"
        yield Comparison(work, "scikit-learn", ours.seconds, peer.seconds, agreement)
