import pytest
import timm
import torch

from cxrflow.nets import torch_private
from cxrflow.nets.importing import pretrained


def test_torchs_private_names_exist():
    assert issubclass(torch.nn.BatchNorm2d, torch_private.BatchNorm)
    assert callable(torch.nn.Module._apply)
    assert isinstance(torch_private.cpu_has_bf16(), bool)
    for name in ("pack_weight", "convolve", "convolve_add", "convolve_add_in_place"):
        assert hasattr(torch_private, name) == torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("name", pretrained._RENAMERS)
def test_timms_private_names_exist(name):
    assert any(hasattr(module, name) for module in vars(timm.models).values())
