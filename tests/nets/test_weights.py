import re

import numpy as np
import pytest
import timm
import torch
import torchvision

from cxrflow.errors import CxrflowError
from cxrflow.nets.network import load_network
from cxrflow.nets.runtime.inference import Extractor
from cxrflow.nets.specs import Tap
from cxrflow.nets.weights import fetch_weights, output_layer


def test_fetched_weights_are_the_published_ones_and_always_the_same_bytes(resnet18):
    published = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    loaded = load_network(resnet18).backbone
    torch.testing.assert_close(loaded.state_dict(), published.state_dict(), rtol=0, atol=0)
    assert fetch_weights("resnet18.a1_in1k") == resnet18.read_bytes()


def test_a_torchvision_densenet_checkpoint_with_its_old_names_loads(tmp_path):
    state = torchvision.models.densenet121(num_classes=14).state_dict()
    old = {re.sub(r"(layer\d+\.(?:norm|conv))(\d)", r"\1.\2", k): v for k, v in state.items()}
    torch.save({k: v for k, v in old.items() if "num_batches" not in k}, tmp_path / "old.pth")
    (tmp_path / "weights").write_bytes(fetch_weights("densenet121", tmp_path / "old.pth"))
    loaded = load_network(tmp_path / "weights").backbone.state_dict()
    assert all(torch.equal(value, state[name]) for name, value in loaded.items())


def test_a_torchvision_inception_checkpoint_loads_without_its_auxiliary_head(tmp_path):
    state = torchvision.models.inception_v3(init_weights=False).state_dict()
    torch.save(state, tmp_path / "inception.pth")
    (tmp_path / "weights").write_bytes(fetch_weights("inception_v3", tmp_path / "inception.pth"))
    loaded = load_network(tmp_path / "weights").backbone.state_dict()
    assert all(torch.equal(value, state[name]) for name, value in loaded.items())


@pytest.mark.slow
def test_vgg19_from_a_torchvision_checkpoint_gives_torchvisions_features(tmp_path, noise):
    torch.manual_seed(0)
    model = torchvision.models.vgg19(init_weights=False).eval()
    torch.save(model.state_dict(), tmp_path / "vgg19.pth")
    weights = tmp_path / "weights"
    weights.write_bytes(fetch_weights("vgg19", tmp_path / "vgg19.pth"))
    pixels = noise(1, 64)
    with torch.no_grad():
        images = load_network(weights).prepare(torch.from_numpy(pixels))
        pooled = model.classifier[:5](model.avgpool(model.features(images)).flatten(1))
        fourth_pool = model.features[:28](images).permute(0, 2, 3, 1)
    features = Extractor(weights, Tap(), 64, "cpu", "fp32")(pixels)
    np.testing.assert_allclose(features, pooled, atol=1e-6)
    feature_map = Extractor(weights, Tap("map"), 64, "cpu", "fp32")(pixels)
    np.testing.assert_allclose(feature_map, fourth_pool, rtol=1e-3, atol=1e-6)
    for file in tmp_path.iterdir():  # over a gigabyte, which pytest would keep
        file.unlink()


def test_a_deeper_network_is_not_cut_down_to_fit(tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "resnet34.pth")
    with pytest.raises(CxrflowError, match="does not fit resnet18"):
        fetch_weights("resnet18", tmp_path / "resnet34.pth")


def test_a_checkpoint_that_lacks_a_layer_is_refused(tmp_path):
    state = torchvision.models.resnet18().state_dict()
    del state["layer2.0.conv1.weight"]
    torch.save(state, tmp_path / "partial.pth")
    with pytest.raises(CxrflowError, match=r"layer2\.0\.conv1\.weight"):
        fetch_weights("resnet18", tmp_path / "partial.pth")


def test_a_checkpoint_of_a_diverged_network_is_refused(tmp_path):
    state = torchvision.models.resnet18().state_dict()
    state["conv1.weight"][0, 0, 0, 0] = torch.nan
    torch.save(state, tmp_path / "diverged.pth")
    with pytest.raises(CxrflowError, match="not finite"):
        fetch_weights("resnet18", tmp_path / "diverged.pth")


@pytest.mark.parametrize("name", ["absent.pth", "notes.pth", "notes.safetensors"])
def test_a_file_that_holds_no_weights_is_refused(tmp_path, name):
    for notes in ("notes.pth", "notes.safetensors"):
        (tmp_path / notes).write_text("no weights here")
    with pytest.raises(CxrflowError, match="Could not read weights"):
        fetch_weights("resnet18", tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O", "Did you mean .*resnet50"),
        ("resnet50.nonsense", "Unknown backbone"),
        ("local-dir:/tmp/resnet18", "Unknown backbone"),
        ("nets.py:mine", "Unknown backbone"),  # Repair passes on names that a store holds.
        ("resnet200", "--backbone resnet200=FILE"),  # timm has no weights for it
    ],
)
def test_a_backbone_that_cannot_be_had_is_refused_with_the_fix(name, message):
    with pytest.raises(CxrflowError, match=message):
        fetch_weights(name)


def test_a_pretrained_network_has_no_output_layer(resnet18):
    with pytest.raises(CxrflowError, match="not fine-tuned"):
        output_layer(resnet18)
