import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def benchmarks(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )


def test_small_studies_run_and_agree_with_their_peers():
    done = benchmarks("svm", "gpu-omp", "--scale", "0.02")
    assert done.returncode == 0, done.stderr
    assert "x as fast; 100.0% equal labels" in done.stdout


@pytest.mark.parametrize("module", ["benchmarks.gpu", "cxrflow.imaging.decoding"])
def test_gpu_studies_need_no_store_cluster_or_codec_library(module):
    absent = "lance duckdb ray faiss pydantic pydicom boto3 typer cv2 openvino spams"
    absent += " imagecodecs kornia_rs"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); import {module}"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
