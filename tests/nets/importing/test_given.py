"""Modules and exported graphs, as `cxrflow.Backbone` takes them."""

import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import cxrflow
from cxrflow import CxrflowError
from cxrflow.nets.network import dump_network, load_network
from cxrflow.nets.runtime.inference import Extractor, feature_shape
from cxrflow.nets.specs import Tap, read_config

SCALE = 1.0


class Net(nn.Module):
    def __init__(self, finish=lambda x: x):
        super().__init__()
        self.convolution, self.drop, self.finish = nn.Conv2d(1, 4, 8, 8), nn.Dropout(), finish

    def forward(self, images):
        return self.finish(self.drop(self.convolution(images)).mean((2, 3)) * SCALE)


@pytest.fixture
def stored(tmp_path):
    def store(source, **options):
        backbone = cxrflow.Backbone(source, name="mine", **{"size": 32} | options)
        (tmp_path / "weights").write_bytes(backbone.capture()[1]())
        return tmp_path / "weights"

    return store


def features(weights, pixels, tap=None):
    return Extractor(weights, tap or Tap(), pixels.shape[1], "cpu", "fp32")(pixels)


def grey(pixels):
    return torch.from_numpy(pixels)[:, None] / 255


def test_weights_code_and_settings_each_change_the_fingerprint(monkeypatch):
    def key(**options):
        return cxrflow.Backbone(module, name="mine", **options).capture()[0]

    module = Net()
    keys = [key(), key(range=(-1, 1)), key(size=64)]
    assert module.training and keys[0] == key()
    with torch.no_grad():
        module.convolution.bias[0] += 1
    keys.append(key())
    module.convolution.stride = (4, 4)
    keys.append(key())
    module.convolution.register_forward_hook(lambda layer, inputs, output: output * 2)
    keys.append(key())
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert len({*keys, key()}) == 7


def test_stored_weights_keep_running_the_code_that_they_were_stored_with(
    stored, noise, monkeypatch
):
    weights = stored(Net())
    before = features(weights, noise(1, 32))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    np.testing.assert_array_equal(features(weights, noise(1, 32)), before)


@torch.no_grad()
def test_an_image_is_never_mixed_with_its_neighbours(stored, noise):
    module, pixels = Net(lambda x: x / x.abs().max()).eval(), noise(3, 32)
    pixels[1:] //= 8
    expected = torch.cat([module(image) for image in grey(pixels).split(1)])
    np.testing.assert_allclose(features(stored(module), pixels), expected, atol=1e-5)


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.kept = {}
        self.drop.register_forward_hook(lambda *call: self.kept.update(map=call[-1]))

    def forward(self, images):
        return self.kept.pop("map") if super().forward(images).isfinite().all() else None


@torch.no_grad()
def test_a_module_may_read_its_own_hooks(stored, noise):
    module, pixels = Hooked().eval(), noise(2, 32)
    expected = module(grey(pixels)).mean((2, 3))
    np.testing.assert_allclose(features(stored(module), pixels), expected, atol=1e-5)


def test_the_stages_of_a_resnet_are_found(stored):
    module = timm.create_model("resnet14t", num_classes=0, channels=(2, 4, 6, 8))
    stages = read_config(stored(module, size=64)).architecture["stages"]
    assert stages[1:3] == [{"module": f"model.layer{n}", "reduction": 2 << n} for n in (1, 2)]


def test_tied_weights_stay_tied(stored):
    module = nn.Sequential(Net(), nn.Linear(4, 4), nn.Linear(4, 4))
    module[2].weight = module[1].weight
    loaded = load_network(stored(module.half())).backbone.model
    assert loaded[2].weight is loaded[1].weight
    assert torch.equal(loaded[1].weight, module[1].weight.float())


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net, {}, "instance of torch.nn.Module"),
        (Net(), {"channels": 3}, r"(?s)shape \(1, 3, 32, 32\).*in forward"),
        (Net(), {"mean": 0.5}, "std must be given with mean"),
        (Net(), {"mean": (0.5,) * 3, "std": 1}, "for 1 channel"),
        (Net(), {"range": (1, 1)}, "black and of white"),
        (Net(), {"method": "features"}, "no method 'features'"),
        (Net(), {"layers": ["conv"]}, "convolution, drop"),
        (Net(lambda x: x + torch.rand_like(x)), {}, "other features each time"),
        (Net(lambda x: "features"), {}, "returned str"),
    ],
)
def test_a_module_that_cannot_serve_is_refused_with_the_cause(stored, module, options, message):
    with pytest.raises(CxrflowError, match=message):
        stored(module, **options)


class Conditional(Net):
    def forward(self, images):
        found = super().forward(images)
        return torch.cond(images.mean() > 0.3, lambda x: x * 2, lambda x: x.cos(), (found,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext", "conditional"])
@torch.no_grad()
def test_an_exported_graph_gives_its_modules_features(name, stored, noise):
    options = {"in_chans": 1, "num_classes": 0} | ({"img_size": 64} if "vit" in name else {})
    module = (Conditional() if name == "conditional" else timm.create_model(name, **options)).eval()
    batch = {0: torch.export.Dim.AUTO}
    program = torch.export.export(module, (torch.zeros(2, 1, 64, 64),), dynamic_shapes=(batch,))
    weights, pixels = stored(program, size=None), noise(2, 64)
    pixels[1] //= 8

    expected = torch.cat([module(image) for image in grey(pixels).split(1)])
    np.testing.assert_allclose(features(weights, pixels), expected, atol=1e-5)
    if name != "conditional":
        maps = module.forward_intermediates(grey(pixels), indices=2, intermediates_only=True)
        found = features(weights, pixels, Tap("statistics", 2))
        np.testing.assert_allclose(found[:, : maps[0].shape[1]], maps[0].mean((2, 3)), atol=1e-5)
    with pytest.raises(CxrflowError, match="Use 64 px"):
        feature_shape(weights, Tap(), 96)


@pytest.fixture(scope="module")
def exported():
    file = io.BytesIO()
    torch.export.save(torch.export.export(Net().eval(), (torch.zeros(1, 1, 32, 32),)), file)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"aten.mean.dim", b"aten.from_file.default", "from_file.* is not among the operators"),
        (b"torch.ops.aten.mean.dim", b"torch.load", "torch.load, which is not among"),
        (b'"use_pickle": false', b'"use_pickle": true', "is pickled"),
        (b'"train", "arg": {"as_bool": false', b'"train", "arg": {"as_bool": true', "eval()"),
    ],
)
def test_a_file_with_more_than_arithmetic_is_refused(exported, stored, tmp_path, old, new, message):
    with zipfile.ZipFile(tmp_path / "changed.pt2", "w") as archive:
        for name, data in exported.items():
            archive.writestr(name, data.replace(old, new))
    with pytest.raises(CxrflowError, match=message):
        stored(tmp_path / "changed.pt2")


def test_a_stored_graph_is_held_to_the_same_operators(exported, stored, tmp_path, noise):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        for name, data in exported.items():  # Its sample inputs are a pickle, which is never read.
            archive.writestr(name, b"no pickle" if "sample_inputs" in name else data)
    weights = stored(tmp_path / "net.pt2")
    config, state = read_config(weights), safetensors.torch.load(weights.read_bytes())
    assert "aten.conv2d" in json.dumps(config.architecture)
    config.architecture["graph"]["nodes"][0]["target"] = "torch.ops.aten._print.default"
    weights.write_bytes(dump_network(config, state))
    with pytest.raises(CxrflowError, match="not among the operators"):
        features(weights, noise(1, 32))


def test_a_pickled_module_is_never_loaded(stored, tmp_path):
    torch.save(nn.Conv2d(1, 1, 1), tmp_path / "whole.pt")
    with pytest.raises(CxrflowError, match="never loaded"):
        stored(tmp_path / "whole.pt")
