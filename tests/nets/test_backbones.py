"""One contract for a backbone of every kind, against the model's own library."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import cxrflow
from cxrflow.nets.network import load_network
from cxrflow.nets.runtime.inference import Extractor, feature_shape
from cxrflow.nets.saliency import activations
from cxrflow.nets.specs import Phase, Schedule, Tap
from cxrflow.nets.training.loop import Examples, FineTuning
from cxrflow.nets.weights import fetch_weights, folder_weights
from cxrflow.tasks.task import MultiClass

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZE = 64


@dataclass
class Kind:
    """A weights file, and what the model's own library makes of scaled images."""

    weights: Any
    scaling: tuple
    pooled: Any
    maps: Any
    """The last two stages."""
    stride: int
    """Of the last stage."""
    optimised: bool = True

    def images(self, pixels):
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in self.scaling)
        return (torch.from_numpy(pixels)[:, None] / 255 - mean) / std


def shaken(model):
    """Fresh norms and layer scales are the identity or nearly zero, which would hide a lot."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def patches(tokens):
    side = int(tokens.shape[1] ** 0.5)
    return tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


def of_timm(model, weights, stride):
    scaling = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]

    def maps(images):
        return model.forward_intermediates(images, indices=2, intermediates_only=True)

    return Kind(weights, scaling, model, maps, stride)


def timm_vit(folder):
    """At a size that is not its own."""
    state = shaken(timm.create_model("test_vit")).state_dict()
    safetensors.torch.save_file(state, file := folder / "vit.safetensors")
    model = timm.create_model(
        "test_vit", True, pretrained_cfg_overlay={"file": str(file)}, num_classes=0, img_size=SIZE
    )
    return of_timm(model.eval(), fetch_weights("test_vit", file), 16)


def timm_swin_folder(folder):
    name = "swin_tiny_patch4_window7_224"
    shape = {"embed_dim": 8, "depths": [1, 2, 1], "num_heads": [1, 2, 2], "window_size": 4}
    shape["img_size"] = SIZE
    model = shaken(timm.create_model(name, **shape))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "model_args": shape}))
    model.reset_classifier(0)
    return of_timm(model, folder_weights("swin", folder), 16)


def transformers_vit(folder):
    """A classifier's files, which have no pooler, at a size that is not their own."""
    import transformers

    shape = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(**shape, num_hidden_layers=3, image_size=32, patch_size=8)
    whole = shaken(transformers.ViTForImageClassification(config))
    whole.save_pretrained(folder)
    transformers.ViTImageProcessor(size=32, image_mean=0.4, image_std=0.3).save_pretrained(folder)

    def run(images):
        return whole.vit(images, interpolate_pos_encoding=True, output_hidden_states=True)

    return Kind(
        folder_weights("vit", folder),
        ((0.4,) * 3, (0.3,) * 3),
        lambda images: run(images).last_hidden_state[:, 0],
        lambda images: [patches(tokens) for tokens in run(images).hidden_states[-2:]],
        8,
    )


class Small(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(channels, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.GELU())
        self.mix = nn.Linear(6, 5)

    def maps(self, images):
        return [early := self.first(images), self.second(early)]

    def forward(self, images):
        return self.mix(self.maps(images)[1].mean((2, 3)))


class Branching(Small):
    def forward(self, images):
        last = self.maps(images)[1]
        if images.mean().item() > 0:
            last = last.flip(1) * 2
        return last.view(len(last), -1)[:, ::16]  # which takes torch's default layout


class Radiographic(Small):
    """As TorchXRayVision's: one channel from -1024 to 1024, and features by another method."""

    def features(self, images):
        return self.maps(images)[1]

    def maps(self, images):
        return super().maps(images / 1024)


def given(model, source=None, scaling=IMAGENET, pooled=None, optimised=True, **options):
    weights = cxrflow.Backbone(source or model, name="mine", size=SIZE, **options).capture()[1]()
    return Kind(weights, scaling, pooled or model, model.maps, 8, optimised)


def module_with_a_branch(folder):
    return given(shaken(Branching()), optimised=False)


def one_channel_module(folder):
    model = shaken(Radiographic(1))
    return given(
        model,
        scaling=((0.5,), (1 / 2048,)),
        pooled=lambda images: model.features(images).mean((2, 3)),
        range=(-1024, 1024),
        method="features",
    )


def exported_file(folder):
    """For batches of two and no other."""
    model, file = shaken(Small()), folder / "small.pt2"
    program = torch.export.export(model, (torch.zeros(2, 3, SIZE, SIZE),))
    torch.export.save(program, file, extra_files={"cxrflow.json": '{"mean": 0.5, "std": 0.25}'})
    return given(model, file, ((0.5,) * 3, (0.25,) * 3))


KINDS = [timm_vit, timm_swin_folder, transformers_vit]
KINDS += [module_with_a_branch, one_channel_module, exported_file]


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("kind")
    made = request.param(folder)
    (folder / "weights").write_bytes(made.weights)
    made.weights = folder / "weights"
    return made


@pytest.fixture
def pictures(noise):
    """A dark one, a bright one and one between."""
    pixels = noise(3, SIZE)
    pixels[0], pixels[1] = pixels[0] // 4, pixels[1] // 4 + 192
    return pixels


@pytest.mark.parametrize("name", ["pooled", "statistics", "map"])
@torch.no_grad()
def test_features_are_those_of_the_models_own_library(kind, name, pictures):
    def own(image):
        if name == "pooled":
            return kind.pooled(image)
        maps = kind.maps(image)
        parts = [part for m in maps for part in (m.mean((2, 3)), m.std((2, 3), correction=0))]
        return maps[-1].permute(0, 2, 3, 1) if name == "map" else torch.cat(parts, 1)

    expected = torch.cat([own(image) for image in kind.images(pictures).split(1)])
    tap = Tap(name, stages=2, stride=kind.stride)
    extractor = Extractor(kind.weights, tap, SIZE, "cpu", "fp32")

    features = extractor(pictures)

    np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())
    assert features.shape[1:] == feature_shape(kind.weights, tap, SIZE)
    assert extractor.optimised == (kind.optimised or name != "pooled")


@pytest.mark.parametrize("name", ["pooled", "statistics"])
def test_saliency_places_the_features_that_are_scored(kind, name, pictures):
    tap = Tap(name, stages=2)
    [expected] = Extractor(kind.weights, tap, SIZE, "cpu", "fp32")(pictures[:1])

    found = activations(load_network(kind.weights), tap, pictures[0], "cpu")
    parts = found.contributions(np.random.default_rng(0).standard_normal(len(expected)))

    np.testing.assert_allclose(found.features, expected, rtol=1e-3, atol=1e-4)
    assert parts[-1].shape == (SIZE // kind.stride,) * 2
    assert all(np.isfinite(part).all() and np.ptp(part) > 0 for part in parts)


@pytest.mark.parametrize("stem", [None, 3])
def test_fine_tuning_moves_the_backbone_and_its_file_loads(kind, stem, noise, tmp_path):
    size = SIZE * (2 if stem else 1)
    tuning = FineTuning(
        kind.weights,
        Schedule((Phase(1, 0.01, "head", False), Phase(1, 0.01, "all", False)), batch_size=3),
        Examples(noise(5, size), np.array([0, 1, 0, 1, 0])),
        None,
        task=MultiClass(("a", "b")),
        size=size,
        stem_kernel=stem,
        seed=0,
        device="cpu",
        precision="fp32",
    )
    assert len(list(tuning.epochs())) == 2
    (tmp_path / "tuned").write_bytes(tuning.weights())

    before, after = load_network(kind.weights).at(SIZE), load_network(tmp_path / "tuned")
    first = next(name for name, p in before.backbone.named_parameters() if p.ndim == 4)
    moved = after.backbone.get_parameter(first) - before.backbone.get_parameter(first)
    assert 0 < moved.abs().max() < 0.5
    features = Extractor(tmp_path / "tuned", Tap(), size, "cpu", "fp32")(noise(1, size))
    assert after.output(torch.from_numpy(features)).shape == (1, 2)


def test_a_resized_transformer_keeps_a_best_epoch_from_before_it_was_unfrozen(noise, tmp_path):
    torch.manual_seed(0)
    (tmp_path / "base").write_bytes(timm_vit(tmp_path).weights)
    pixels, targets = noise(2, SIZE), np.array([0, 1])
    phases = Phase(1, 1e-4, "head", False), Phase(1, 1e-3, "all", False)
    tuning = FineTuning(
        tmp_path / "base",
        Schedule(phases, keep_best=True),
        Examples(pixels, targets),
        Examples(pixels, 1 - targets),  # so that learning raises the validation loss
        task=MultiClass(("a", "b")),
        size=SIZE,
        stem_kernel=None,
        seed=0,
        device="cpu",
        precision="fp32",
    )
    first, second = tuning.epochs()
    assert first.validation_loss < second.validation_loss
    (tmp_path / "tuned").write_bytes(tuning.weights())
    tuned, base = (load_network(tmp_path / name).at(SIZE) for name in ("tuned", "base"))
    torch.testing.assert_close(tuned.backbone.state_dict(), base.backbone.state_dict())
