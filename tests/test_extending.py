"""The extension guide's code runs as it is printed."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[1] / "docs" / "extending.md"


@pytest.mark.slow
def test_the_guide_runs_from_top_to_bottom(phantoms, tmp_path, monkeypatch):
    count = len(list(shutil.copytree(phantoms, tmp_path / "xrays").rglob("*.png")))
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    (script := tmp_path / "guide.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    made = runpy.run_path(str(script), run_name="__main__")

    assert len(made["darkest"]) == len(made["vectors"]) == count
    assert not len(made["failed"])
    assert sum(made["called"]["images"].to_pylist()) == count
    assert made["result"].model == "small@1"
    assert len(made["neighbours"]) == 3
    assert made["nearest"]["_distance"][0].as_py() == pytest.approx(0, abs=1e-6)
