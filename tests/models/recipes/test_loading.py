import pytest

from cxrflow import CxrflowError
from cxrflow.models.recipes.loading import builtin_recipes, load_recipe, parse_value

DEFAULT = builtin_recipes()["default"].read_text()


def test_overrides_reach_fields_lists_and_every_entry():
    overrides = {"schedules.adam.phases.1.epochs": 2, "networks.*.size": 96, "start_from": "m"}
    recipe = load_recipe("augmented-ensemble", overrides)
    assert [phase.epochs for phase in recipe.schedules["adam"].phases] == [5, 2, 5]
    assert {network.size for network in recipe.networks.values()} == {96}
    assert recipe.start_from == "m"


def test_a_typed_value_is_toml_or_else_text():
    typed = ["3", "1e-3", "[1, 2]", "true", "resnet50", "m@2", '"3"', "none"]
    assert list(map(parse_value, typed)) == [3, 1e-3, [1, 2], True, "resnet50", "m@2", "3", None]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"members.svm.head.gama": 1}, "no key 'gama' there. Use one of gamma"),
        ({"members.svm.head.C": [-1]}, "greater than 0"),
        ({"members.svm.network": "other"}, r"needs a \[networks.other\]"),
        ({"members.svm.features.kind": "map"}, "codebook encoder"),
        ({"members.svm": {"network": "densenet121", "head": {"kind": "softmax"}}}, "a schedule"),
        ({"networks.*.stem_kernel": 3}, "needs a schedule"),
        ({"schedules.*.decay": 1}, "matches nothing"),
        ({"start_from": "m"}, "start_from needs"),
    ],
)
def test_a_bad_override_names_its_fault(overrides, message):
    with pytest.raises(CxrflowError, match=message):
        load_recipe("default", overrides)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "r.toml").write_text(DEFAULT, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "r.toml") == load_recipe("default")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DEFAULT.replace("size", "sise").encode(), r"unknown key .*sise \(did you mean size"),
        (DEFAULT.replace("stages", "stage").encode(), "did you mean stages"),
        (b"[networks", "not valid TOML"),
        (DEFAULT.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(CxrflowError, match=message):
        load_recipe(tmp_path / "r.toml")


def test_a_weights_file_is_found_beside_its_recipe(tmp_path):
    (tmp_path / "r.toml").write_text(DEFAULT.replace("size = 224", 'weights = "w.pt"'))
    assert load_recipe(tmp_path / "r.toml").networks["densenet121"].weights == str(
        tmp_path / "w.pt"
    )
