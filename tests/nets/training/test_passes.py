from dataclasses import replace

import pytest
import torch

from cxrflow.nets.network import Network, load_network
from cxrflow.nets.training.passes import TrainingForward, set_mode


@pytest.mark.parametrize("trains", ["head", "all"])
@pytest.mark.parametrize("name", ["resnet10t", "densenet121", "test_nfnet", "convnext_atto"])
def test_the_compiled_pass_has_the_gradients_of_the_plain_one(
    name, trains, precision, random_network, noise
):
    base = load_network(random_network(name)[1])
    network = Network(replace(base.config, stem_kernel=3, classes=3), base.backbone)
    set_mode(network, trains)
    pixels = torch.from_numpy(noise(3, 64))
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    logits = TrainingForward(network, "cpu", precision)
    logits(pixels)
    with torch.no_grad():  # a step later, nothing trained may be stale
        for parameter in trained:
            parameter.mul_(0.9)

    plain = network.output(network.backbone(network.prepare(pixels)))
    expected = torch.autograd.grad(plain.square().sum(), trained)
    found = torch.autograd.grad(logits(pixels).square().sum(), trained)

    assert logits.compiles
    pairs = zip(found, expected, strict=True)
    errors = torch.stack([(a - b).norm() / (b.norm() + 1e-20) for a, b in pairs])
    assert errors.max() < 1e-2 if precision == "fp32" else errors.median() < 0.15
