import subprocess
import sys

import pytest

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import Augmentation, Phase, Schedule, Tap, canonical_name, read_config


def test_only_the_published_short_names_mean_torchvision_weights():
    assert canonical_name("resnet50") == "resnet50.tv_in1k"
    assert canonical_name("resnet50.a1_in1k") == "resnet50.a1_in1k"
    assert canonical_name("resnet18") == "resnet18"


@pytest.mark.parametrize(
    ("spec", "field", "value"),
    [
        (Tap, "kind", "logits"),
        (Tap, "stages", 0),
        (Augmentation, "crop", 0),
        (Augmentation, "flip_probability", 1.5),
        (Phase, "epochs", 0),
        (Phase, "rate", float("nan")),
        (Schedule, "phases", ()),
        (Schedule, "batch_size", 1),
        (Schedule, "patience", 0),
    ],
)
def test_a_bad_value_is_refused_by_the_name_of_its_field(spec, field, value):
    with pytest.raises(ValueError, match=f"^{field} must be"):
        spec(**{field: value})


def test_a_weights_file_describes_itself_without_torch(resnet18):
    code = (
        "import sys, cxrflow.nets.weights; from cxrflow.nets.specs import read_config;"
        "config = read_config(sys.argv[1]); print(config.backbone, config.size, config.classes,"
        "'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, resnet18], text=True)
    assert printed.split() == ["resnet18.a1_in1k", "224", "None", "False"]


def test_another_kind_of_file_is_not_taken_for_weights(tmp_path):
    (tmp_path / "notes").write_text("no weights here")
    with pytest.raises(CxrflowError, match="not a cxrflow weights file"):
        read_config(tmp_path / "notes")
