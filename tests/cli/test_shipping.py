"""What `submit` puts in a job's folder for a user's code."""

from pathlib import Path

import pytest

import cxrflow
from cxrflow.commands import submit

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def sent(monkeypatch, tmp_path):
    """The words and the user's files of a job, as its server gets them."""
    jobs = []

    class Server:
        def __init__(self, address): ...

        def start(self, folder, words):
            files = {str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()}
            jobs.append((words, {file for file in files if not file.startswith("cxrflow/")}))

        directions = status = str

    def send(*arguments):
        submit.submit("", arguments=arguments, wait=False, store="/store", log=str)
        return jobs.pop()

    monkeypatch.setattr(submit, "JobServer", Server)
    monkeypatch.chdir(tmp_path)
    return send


def test_a_step_goes_with_the_modules_that_it_imports(sent, tmp_path):
    (tmp_path / "tools").mkdir()
    texts = {"mine.py": "import absent, near", "near.py": "from tools.deep import x"}
    for name, text in (texts | {"tools/deep.py": "x = 1", "private.py": ""}).items():
        (tmp_path / name).write_text(text)
    words, files = sent("compute", "mine.py:level", "/images")
    assert words[-2:] == ["code0/mine.py:level", "/images"]
    assert files == {"code0/mine.py", "code0/near.py", "code0/tools/deep.py"}
    with pytest.raises(cxrflow.CxrflowError, match="no file"):
        sent("score", "/images", "--model", "m", "--code", "gone.py:level")


def test_a_recipe_goes_with_its_steps(sent):
    _, files = sent("train", "--dataset", "d", "--recipe", EXAMPLES / "lungs.toml")
    assert files == {"recipe/lungs.toml", "recipe/lungs.py"}
