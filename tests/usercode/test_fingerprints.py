import pickle
import sys

import pytest

from cxrflow.errors import CxrflowError
from cxrflow.usercode.files import load_named
from cxrflow.usercode.fingerprints import fingerprint_code
from cxrflow.usercode.snapshots import snapshot

SOURCE = '''
import functools
import math

import shared_scale

GAIN = {"bright": 2, "kinds": {"a", "b"}}
UNUSED = 1


@functools.cache
def offset(by=3):
    return by


class Base:
    @property
    def sign(self):
        return 1


class Model(Base):
    def __init__(self, power):
        self.finish = lambda x: x**power

    def __call__(self, x):
        """Scale it."""
        scaled = x * GAIN["bright"] * shared_scale.factor()  # The usual gain.
        return self.finish(math.floor(scaled) + offset()) * self.sign


model = Model(power=2)
'''
HELPER = "def factor():\n    return 5\n\n\ndef other():\n    return 7\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edited(old="", new="", name="model"):
        sys.modules.pop("shared_scale", None)
        (tmp_path / "shared_scale.py").write_text(HELPER.replace(old, new))
        (tmp_path / f"{name}.py").write_text(SOURCE.replace(old, new))
        return load_named(f"{tmp_path / name}.py:model")

    yield edited
    sys.modules.pop("shared_scale", None)


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("x * GAIN", "x / GAIN", True),
        ('"bright": 2', '"bright": 4', True),
        ("by=3", "by=4", True),
        ("return 1", "return -1", True),
        ("power=2", "power=3", True),
        ("math.floor", "math.ceil", True),
        ("return 5", "return 6", True),
        ("return 7", "return 8", False),
        ("UNUSED = 1", "\n\nUNUSED = 2", False),
        ("The usual gain", "A gain", False),
        ("Scale it", "Scales it", False),
    ],
)
def test_only_an_edit_to_what_is_used_changes_the_fingerprint(load, old, new, changes):
    before, _ = fingerprint_code(load())
    after, _ = fingerprint_code(load(old, new, "renamed"))
    assert (before != after) == changes


def test_code_that_is_running_counts_and_not_its_edited_file(load):
    running = load("return 1", "return +1")
    edited = load("return 1", "return -1")
    assert fingerprint_code(running)[0] != fingerprint_code(edited)[0]


def test_code_with_no_source_has_a_fingerprint_too():
    first, same, other = (eval(f"lambda x: x + {n}") for n in (1, 1, 2))
    assert fingerprint_code(first)[0] == fingerprint_code(same)[0] != fingerprint_code(other)[0]


def test_a_snapshot_needs_no_files_and_stays_apart_from_the_original(load):
    model = load()
    saved = snapshot(model, fingerprint_code(model)[1])
    scope = sys.modules.pop(type(model).__module__)
    del sys.modules["shared_scale"]

    copy = pickle.loads(saved)
    scope.GAIN["bright"] = 0

    assert (copy(1), model(1)) == (13**2, 3**2)
    assert "shared_scale" not in sys.modules


def test_a_file_that_fails_shows_the_users_own_line(load):
    with pytest.raises(CxrflowError, match=r"(?s)model\.py.*UNUSED = 1 / 0.*ZeroDivisionError"):
        load("UNUSED = 1", "UNUSED = 1 / 0")
