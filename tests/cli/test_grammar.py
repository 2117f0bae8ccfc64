"""The commands and the Python verbs take the same keywords, with the same defaults."""

import inspect

import pytest

import cxrflow
from cxrflow.cli.printing import metric
from cxrflow.commands.grammar import PANELS
from cxrflow.commands.parsing import WrongUsage, parse

COMMANDS = {name: given for panel in PANELS.values() for name, (_, given) in panel.items()}


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"submit"}))
def test_each_flag_is_a_keyword_of_the_verb_with_the_same_default(command):
    verb = getattr(
        cxrflow.Workspace, "import_" if command == "import" else command.replace("-", "_")
    )
    keywords = {p.name: p.default for p in inspect.signature(verb).parameters.values()}
    flags = {p.name: p.default for p in COMMANDS[command]}
    variadic = {"evaluate": {"model", "others", "models"}, "forget": {"images"}}.get(command, set())
    python_only = {"self", "parameters"}
    assert (
        keywords.keys() - python_only - variadic == flags.keys() - {"store", "as_json"} - variadic
    )
    for name in keywords.keys() & flags.keys() - variadic:
        assert flags[name] is None or flags[name] == keywords[name], name


def test_text_flags_become_dicts_and_lists():
    given = parse(["demo", "--set", "a.b = 3", "--set", "c=x=y", "--classes", "p,q", "--no-audit"])
    assert given == {"set": {"a.b": 3, "c": "x=y"}, "classes": ["p", "q"], "audit": False}
    assert parse(["evaluate", "m", "--map", "a=b"])["map"] == {"a": "b"}
    with pytest.raises(WrongUsage, match="has no ="):
        parse(["demo", "--set", "a"])


def test_a_keyword_of_another_verb_is_refused_before_the_store_is_made(ws):
    with pytest.raises(TypeError, match=r"'folds'; the options are source, dataset, labels"):
        ws.ingest("absent", folds=3)
    assert not ws.store.exists()


def test_roc_auc_is_printed_as_a_decimal_and_a_proportion_as_a_percentage():
    assert [metric("roc_auc", 0.7554), metric("accuracy", 0.7554)] == ["0.755", "75.5%"]
    assert metric("roc_auc", None) == "-"
