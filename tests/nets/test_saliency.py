import numpy as np
import pytest

from cxrflow.nets.network import load_network
from cxrflow.nets.runtime.inference import Extractor
from cxrflow.nets.saliency import activations
from cxrflow.nets.specs import Tap


@pytest.fixture(scope="module")
def network(resnet18):
    return load_network(resnet18)


@pytest.mark.parametrize("kind", ["pooled", "statistics", "map"])
def test_features_are_those_that_the_model_scores(resnet18, network, noise, kind):
    pixels = noise(1, 64)
    [expected] = Extractor(resnet18, Tap(kind), 64, "cpu", "fp32")(pixels)
    found = activations(network, Tap(kind), pixels[0], "cpu").features
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(("kind", "sides"), [("pooled", [2]), ("statistics", [8, 4, 2])])
def test_the_parts_of_all_places_add_up_to_the_weighted_features(network, noise, kind, sides):
    found = activations(network, Tap(kind), noise(1, 64)[0], "cpu")
    assert (found.features == 0).any()  # level channels, whose deviation has no gradient
    gradient = np.random.default_rng(0).standard_normal(found.features.shape)

    parts = found.contributions(gradient)

    assert [part.shape for part in parts] == [(side, side) for side in sides]
    assert sum(part.sum() for part in parts) == pytest.approx(gradient @ found.features, abs=1e-2)


def test_pooled_features_give_plain_grad_cam(network, noise):
    found = activations(network, Tap(), noise(1, 96)[0], "cpu")
    gradient = np.random.default_rng(0).standard_normal(512)
    expected = np.einsum("c,chw->hw", gradient / 9, found.maps[0][0].detach().numpy())
    np.testing.assert_allclose(found.contributions(gradient)[0], expected, atol=1e-4)


@pytest.mark.parametrize("backbone", ["mobilenetv3_small_050", "convnext_atto"])
def test_gradients_pass_through_layers_after_the_last_map(random_network, noise, backbone):
    network = load_network(random_network(backbone)[1])
    found = activations(network, Tap(), noise(1, 96)[0], "cpu")

    [part] = found.contributions(np.random.default_rng(0).standard_normal(found.features.shape))

    assert part.shape == (3, 3) and np.isfinite(part).all() and np.ptp(part) > 0
