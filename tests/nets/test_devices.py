import pytest
import torch

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import resolve, torch_threads


def test_an_explicit_choice_stands_and_auto_becomes_one():
    assert resolve("cpu", "fp32") == ("cpu", "fp32")
    assert resolve(*resolve("auto", "auto")) == resolve("auto", "auto")
    assert "auto" not in resolve("auto", "auto")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_an_absent_gpu_is_refused():
    with pytest.raises(CxrflowError, match="--device cpu"):
        resolve("cuda", "auto")


@pytest.mark.parametrize("choice", [("tpu", "auto"), ("cpu", "fp16")])
def test_an_unknown_choice_is_refused(choice):
    with pytest.raises(CxrflowError, match="Unknown"):
        resolve(*choice)


def test_the_thread_count_is_restored():
    before = torch.get_num_threads()
    with torch_threads(before + 1):
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before
