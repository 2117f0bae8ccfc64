import pytest

from cxrflow.engine.choice import Engines
from cxrflow.errors import CxrflowError


@pytest.mark.parametrize(
    ("kind", "large", "address", "name"),
    [
        ("auto", False, "", "inline"),
        ("auto", True, "", "ray"),
        ("auto", False, "127.0.0.1:6379", "ray"),
        ("inline", True, "127.0.0.1:6379", "inline"),
        ("ray", False, "", "ray"),
    ],
)
def test_the_engine_follows_kind_size_and_address(monkeypatch, kind, large, address, name):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with Engines(kind, "auto") as engines:
        assert engines.pick(large).name == name
        assert engines.pick(large) is engines.pick(large)
    assert engines.used == {name}


def test_an_unknown_engine_is_refused():
    with pytest.raises(CxrflowError, match="auto, inline or ray"):
        Engines("spark", "auto")


def test_ray_is_not_imported_until_it_has_work(program):
    job = program("""
        import sys
        from cxrflow.engine.choice import Engines

        with Engines("auto", "auto") as engines:
            list(engines.pick(False).fan_out([lambda slot: iter([1])]))
            list(engines.pick(True).map(None, [], wants_gpu=True))
            list(engines.pick(True).fan_out([]))
        print("ray" in sys.modules)
    """)
    assert job.communicate() == ("False\n", "")
