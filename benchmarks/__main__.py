"""Time cxrflow beside each peer, check that their outputs agree, and print the ratios."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.bench import Bench, Comparison
from benchmarks.machine import describe_machine

# A study is imported when it runs, so that those for a GPU need none of the others' libraries.
PEERS = {
    "resnet50": "extraction.resnet50",
    "four-backbones": "extraction.four_backbones",
    "fine-tuning": "fine_tuning.compare",
    "mbodvw": "bag_of_words.compare",
    "omp": "heads.pursuit",
    "svm": "heads.svm",
    "rescoring": "store.rescoring",
    "large-store": "store.large_store",
}
ON_REQUEST = {
    "gpu-extraction": "gpu.extraction",
    "gpu-fine-tuning": "gpu.fine_tuning",
    "gpu-omp": "gpu.pursuit",
    "mbodvw-five-splits": "bag_of_words.five_splits",
    "breadth": "breadth.commands",
    "growth": "breadth.growth",
    "commits": "capacity.commits",
    "large-training": "capacity.training",
    "large-multilabel": "capacity.multilabel_training",
    "multilabel-cost": "multilabel.cost",
    "localisation": "localisation.pointing",
}
STUDIES = PEERS | ON_REQUEST


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "studies",
        nargs="*",
        metavar="STUDY",
        help=f"by default {', '.join(PEERS)}; on request {', '.join(ON_REQUEST)}",
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="class folders that hold PNGs of 1024 px; for localisation, the boxes' folder",
    )
    parser.add_argument("--work", type=Path, help="keeps inputs and peers' settings between runs")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each input")
    parser.add_argument(
        "--precision",
        choices=("auto", "fp32"),
        default="auto",
        help="of cxrflow and OpenVINO, in extraction and fine-tuning on a CPU",
    )
    options = parser.parse_args()
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"there is no study {min(unknown)}; choose from {', '.join(STUDIES)}")

    print(describe_machine(), flush=True)
    agreed = True
    for name in options.studies or PEERS:
        module, function = STUDIES[name].split(".")
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="cxrflow-benchmark-") as scratch:
            work = options.work or Path(scratch)
            bench = Bench(options.data, work, Path(scratch), options.scale, options.precision)
            for row in getattr(import_module(f"benchmarks.{module}"), function)(bench):
                print(f"  {row}", flush=True)
                agreed &= not isinstance(row, Comparison) or row.agreement.holds
    if not agreed:
        sys.exit("Some outputs do not agree.")


if __name__ == "__main__":
    main()
