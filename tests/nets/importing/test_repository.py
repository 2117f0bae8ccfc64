"""Models from the hub and from folders."""

import json
import sys

import numpy as np
import pytest
import timm
import torch

from cxrflow import CxrflowError
from cxrflow.nets.runtime.inference import Extractor, feature_shape
from cxrflow.nets.specs import Tap, read_config
from cxrflow.nets.weights import fetch_weights, folder_weights

DINOV2 = "vit_small_patch14_dinov2.lvd142m"


def timms(name, pixels, **options):
    model = timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return model((torch.from_numpy(pixels)[:, None] / 255 - mean) / std)


def transformers_own(name, pixels):
    from transformers import AutoImageProcessor, AutoModel

    repository, rgb = name.removeprefix("hf:"), list(np.stack([pixels] * 3, -1))
    processor = AutoImageProcessor.from_pretrained(repository)
    inputs = processor(rgb, do_resize=False, do_center_crop=False, return_tensors="pt")
    return AutoModel.from_pretrained(repository)(**inputs).pooler_output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"),
    [
        (DINOV2, lambda name, pixels: timms(name, pixels, img_size=224)),
        ("hf:facebook/dinov2-small", transformers_own),
        ("convnext_tiny.fb_in22k", timms),
        ("hf-hub:timm/resnet18.a1_in1k", timms),
    ],
    ids=["timm-dinov2", "transformers-dinov2", "convnext", "hf-hub"],
)
@torch.no_grad()
def test_published_models_give_their_own_librarys_features(
    name, own, radiographs, least_cosine, precision, tmp_path
):
    (weights := tmp_path / "weights").write_bytes(fetch_weights(name))
    pixels, extractor = radiographs(2, 224), Extractor(weights, Tap(), 224, "cpu", precision, True)
    cosine = least_cosine(extractor(pixels), own(name, pixels))
    print(f"{name}: cosine {cosine:.8f}")
    assert cosine >= 0.999 and extractor.optimised
    weights.unlink()


def test_a_size_that_would_drop_pixels_gets_the_valid_ones(random_network):
    _, weights = random_network("test_vit")
    assert feature_shape(weights, Tap("map"), 48) == (3, 3, 64)
    with pytest.raises(CxrflowError, match="multiple of 16, such as 96 or 112"):
        feature_shape(weights, Tap(), 100)


@pytest.fixture
def saved(tmp_path):
    """Saves a tiny transformers model, with changes to its config.json."""
    import transformers

    def save(family="Dinov2", shape=None, **changes):
        tiny = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = getattr(transformers, f"{family}Config")(**shape or tiny | {"image_size": 32})
        model = transformers.AutoModel.from_config(config).eval()
        model.save_pretrained(tmp_path)
        transformers.ViTImageProcessor(size=64, do_normalize=False).save_pretrained(tmp_path)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        (tmp_path / "weights").write_bytes(folder_weights("saved", tmp_path))
        return model, tmp_path / "weights"

    return save


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 2}
_SWIN = {"embed_dim": 8, "depths": [1, 1, 1], "num_heads": [1, 1, 1], "window_size": 4}


@pytest.mark.parametrize(
    ("family", "shape", "strides"),
    [
        ("ConvNext", {"hidden_sizes": [4, 6, 10, 12], "depths": [1] * 4}, [4, 8, 16, 32]),
        ("Swin", _SWIN | {"image_size": 64}, [4, 8, 16]),
        ("CLIP", {"vision_config": _TOWER, "text_config": _TOWER}, [32, 32]),
        ("ViTMAE", _TOWER, [16, 16]),
    ],
)
@torch.no_grad()
def test_the_stages_of_other_families_are_found(saved, family, shape, strides, noise):
    model, weights = saved(family, shape)
    assert [s["reduction"] for s in read_config(weights).architecture["stages"]] == strides

    images = (torch.from_numpy(noise(1, 64))[:, None] / 255).expand(-1, 3, -1, -1)
    model.config.mask_ratio = 0.0
    options = {} if family == "ConvNext" else {"interpolate_pos_encoding": True}
    output = getattr(model, "vision_model", model)(images, **options)
    expected = output.get("pooler_output", output.last_hidden_state[:, 0])
    found = Extractor(weights, Tap(), 64, "cpu", "fp32")(noise(1, 64))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "modeling.Mine"}}, "its own code"),
        ({"model_type": "timm_wrapper"}, "no transformers model of type 'timm_wrapper'"),
        ({"num_hidden_layers": 3}, "lack encoder.layer.2"),
        ({"architecture": "resnet18", "model_args": {"checkpoint_path": "x"}}, "checkpoint_path"),
        ({"architecture": "hf-hub:timm/resnet18.a1_in1k"}, "Unknown backbone"),
    ],
)
def test_a_config_chooses_no_code_and_no_file(saved, changes, message):
    with pytest.raises(CxrflowError, match=message):
        saved(**changes)


def test_settings_that_are_not_the_architectures_own_are_dropped(saved):
    others = ["attn_implementation", "_attn_implementation_internal", "transformers_weights"]
    _, weights = saved(**dict.fromkeys(others, "elsewhere"))
    settings = read_config(weights).architecture["settings"]
    assert settings["hidden_size"] == 16 and "elsewhere" not in settings.values()


def test_a_missing_extra_is_named(saved, monkeypatch):
    _, weights = saved()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CxrflowError, match=r"pip install 'cxrflow\[transformers\]'"):
        feature_shape(weights, Tap(), 56)
