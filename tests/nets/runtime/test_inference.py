from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import resolve
from cxrflow.nets.network import dump_network, load_network
from cxrflow.nets.runtime.inference import Extractor, feature_shape
from cxrflow.nets.specs import Tap, canonical_name
from cxrflow.nets.weights import fetch_weights

TAPS = [Tap(), Tap("statistics"), Tap("map")]


def normalised(pixels, model):
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return (torch.from_numpy(pixels)[:, None] / 255 - mean) / std


def statistics(maps):
    return torch.cat([v for m in maps for v in (m.mean((2, 3)), m.std((2, 3), correction=0))], 1)


def stages_of(model, name):
    """timm's features_only model with the same weights: it renames layers but keeps their order."""
    stages = timm.create_model(name, features_only=True).eval()
    pairs = zip(stages.state_dict(), model.state_dict().values(), strict=False)
    stages.load_state_dict(dict(pairs))
    return stages


@pytest.mark.filterwarnings("error")
@torch.no_grad()
def test_every_family_gives_timms_features_at_every_tap(
    family, random_network, noise, least_cosine
):
    model, weights = random_network(family)
    pixels = noise(2, 64)
    images = normalised(pixels, model)
    maps = stages_of(model, family)(images)
    at_16 = [m for m in maps if m.shape[-1] == 4][-1].permute(0, 2, 3, 1)
    for tap, expected in zip(TAPS, (model(images), statistics(maps[-3:]), at_16), strict=True):
        extractor = Extractor(weights, tap, 64, "cpu", "fp32")
        features = extractor(pixels)
        assert extractor.optimised
        assert features.shape[1:] == feature_shape(weights, tap, 64)
        assert features.dtype == (np.float16 if tap.kind == "map" else np.float32)
        np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())
    quick = Extractor(weights, Tap(), 64, *resolve("cpu", "auto"))
    assert least_cosine(quick(pixels), model(images)) > 0.995
    assert quick.optimised


@pytest.mark.parametrize(
    "name", ["densenet121", "densenet201", "inception_v3", "resnet50", "vgg16"]
)
@torch.no_grad()
def test_bf16_keeps_a_cosine_of_0_999_on_radiographs(name, radiographs, tmp_path, least_cosine):
    if resolve("cpu", "auto")[1] != "bf16":
        pytest.skip("this CPU has no bf16")
    model = timm.create_model(canonical_name(name), pretrained=True, num_classes=0).eval()
    size = model.pretrained_cfg["input_size"][-1]
    pixels = radiographs(4, size)
    weights = tmp_path / "weights"
    weights.write_bytes(fetch_weights(name))
    images = normalised(pixels, model)
    assert (
        least_cosine(Extractor(weights, Tap(), size, "cpu", "bf16")(pixels), model(images)) > 0.999
    )
    if name == "vgg16":
        fourth_pool = model.features[:24](images).permute(0, 2, 3, 1)
        feature_map = Extractor(weights, Tap("map"), size, "cpu", "bf16")(pixels)
        assert feature_map.shape == (4, 14, 14, 512)
        assert least_cosine(feature_map, fourth_pool) > 0.999
    weights.unlink()


@pytest.mark.parametrize("tap", TAPS, ids=lambda tap: tap.kind)
def test_features_depend_on_neither_the_batch_nor_the_thread(resnet18, noise, tap, precision):
    extractor = Extractor(resnet18, tap, 48, "cpu", precision)
    pixels = noise(7, 48)
    together = extractor(pixels)
    with ThreadPoolExecutor(3) as pool:
        apart = list(pool.map(extractor, np.split(pixels[::-1], [1, 3, 3, 6])))
    np.testing.assert_array_equal(np.concatenate(apart)[::-1], together)


def test_one_image_at_a_time_gives_the_same_features(random_network, noise, precision):
    _, weights = random_network("resnet26")  # At 32 px, its last layers are matrix products.
    alone, batched = (Extractor(weights, Tap(), 32, "cpu", precision, s) for s in (True, False))
    np.testing.assert_array_equal(alone(noise(3, 32)), batched(noise(3, 32)))


def test_an_extractor_can_be_built_while_another_runs(resnet18, noise):
    def features(_):
        return Extractor(resnet18, Tap("statistics"), 48, "cpu", "fp32")(noise(4, 48))

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(features, range(6))
    assert all(np.array_equal(first, other) for other in others)


def shifted(weights, shift, path):
    network = load_network(weights)
    network.backbone.layer3[1].bn2.bias.add_(shift)
    path.write_bytes(dump_network(network.config, network.state_dict()))
    return path


def test_a_map_too_large_for_float16_stays_finite(resnet18, noise, tmp_path):
    weights = shifted(resnet18, 1e9, tmp_path / "huge")
    feature_map = Extractor(weights, Tap("map"), 32, "cpu", "fp32")(noise(1, 32))
    assert feature_map.max() == np.finfo(np.float16).max


def test_features_that_are_not_finite_are_refused(resnet18, noise, tmp_path, precision):
    weights = shifted(resnet18, np.inf, tmp_path / "damaged")
    with pytest.raises(CxrflowError, match="not finite"):
        Extractor(weights, Tap("statistics"), 32, "cpu", precision)(noise(1, 32))


@pytest.mark.parametrize(
    ("tap", "message"), [(Tap("map", stride=5), "2, 4, 8, 16, 32"), (Tap("statistics", 9), "has 5")]
)
def test_a_tap_that_the_network_lacks_is_refused(resnet18, tap, message):
    with pytest.raises(CxrflowError, match=message):
        feature_shape(resnet18, tap, 64)


@torch.no_grad()
def test_stages_that_give_several_maps_are_read_as_timm_reads_them(random_network, noise):
    model, weights = random_network("hrnet_w18_small")
    maps = model.forward_intermediates(normalised(noise(1, 64), model), 3, intermediates_only=True)
    expected = statistics(maps)
    features = Extractor(weights, Tap("statistics"), 64, "cpu", "fp32")(noise(1, 64))
    np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())


def test_a_size_too_small_for_the_network_is_refused(random_network):
    with pytest.raises(CxrflowError, match="cannot take images of 8 px"):
        feature_shape(random_network("densenet121")[1], Tap(), 8)


def test_pixels_of_another_size_or_type_are_refused(resnet18, noise):
    extractor = Extractor(resnet18, Tap(), 32, "cpu", "fp32")
    for pixels in (noise(1, 48), noise(1, 32) / 255, noise(1, 32)[0]):
        with pytest.raises(CxrflowError, match="Expected uint8 pixels"):
            extractor(pixels)
