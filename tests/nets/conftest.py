import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from cxrflow.hardware import keep_freed_memory
from cxrflow.nets.devices import resolve, torch_threads
from cxrflow.nets.weights import fetch_weights

FAMILIES = [
    "resnet10t",
    "densenet121",
    "tf_efficientnet_lite0",  # pads according to the input's size
    "mobilenetv3_small_050",  # has layers after the pooling
    "convnext_atto",  # layer norms between permutations
    "test_nfnet",  # standardises its weights at every pass
    "skresnet18",  # asserts on shapes, and stacks its branches
    "resnetblur18",  # has a buffer that is not in the state dict
    "rexnet_100",  # adds its shortcut to a slice
    "efficientnet_cc_b0_4e",  # computes its kernels from the image
    "dla46_c",  # passes lists between its blocks
]


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def least_cosine():
    def measure(first, second):
        first, second = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (first, second))
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return ((first * second).sum(1) / lengths).min()

    return measure


@pytest.fixture(autouse=True)
def one_thread():
    keep_freed_memory()
    with torch_threads(1):
        yield


@pytest.fixture(params=["fp32", "bf16"])
def precision(request):
    if request.param == "bf16" and resolve("cpu", "auto")[1] != "bf16":
        pytest.skip("this CPU has no bf16")
    return request.param


@pytest.fixture(scope="session")
def resnet18(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18"
    path.write_bytes(fetch_weights("resnet18.a1_in1k"))
    return path


@pytest.fixture
def random_network(tmp_path):
    """Makes a timm model with random weights, and its weights file by way of a local checkpoint."""

    def make(name):
        torch.manual_seed(0)
        model = timm.create_model(name, num_classes=0)
        # Fresh norms are the identity or zero, which would hide a wrong fold or a lost branch.
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim <= 1:
                    parameter.add_(torch.empty_like(parameter).uniform_(0.05, 0.2))
            for key, buffer in model.named_buffers():
                if "running" in key:
                    buffer.add_(torch.empty_like(buffer).uniform_(0, 0.3))
        checkpoint, weights = tmp_path / "checkpoint.safetensors", tmp_path / "weights"
        safetensors.torch.save_file(model.state_dict(), checkpoint)
        weights.write_bytes(fetch_weights(name, checkpoint))
        return model.eval(), weights

    return make


@pytest.fixture(scope="session")
def noise():
    return lambda count, size: np.random.default_rng(0).integers(
        0, 256, (count, size, size), dtype=np.uint8
    )


@pytest.fixture(scope="session")
def radiographs(real_data):
    def read(count, size):
        files = sorted((real_data / "cd1").glob("*/*"))
        images = (Image.open(file).convert("L") for file in files[:: len(files) // count][:count])
        return np.stack([image.resize((size, size), Image.Resampling.BICUBIC) for image in images])

    return read
