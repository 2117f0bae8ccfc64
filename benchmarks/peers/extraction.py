"""The command line that the extraction peers share."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np

SIZES = {"resnet50": 224, "densenet201": 224, "inception_v3": 299, "vgg16": 224}

Extract = Callable[[list[Path], argparse.Namespace], tuple[dict[str, np.ndarray], float]]
"""From files and settings to each backbone's features, and the seconds taken after start-up."""


def main(extract: Extract) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("backbones", nargs="+", choices=SIZES)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--converted", type=Path)
    parser.add_argument("--precision")
    options = parser.parse_args()
    features, seconds = extract(sorted(options.folder.glob("*.png")), options)
    np.savez(options.out, allow_pickle=False, **features)
    print(seconds)
