"""Networks that a graph would get wrong run eagerly, whichever images come first."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.models.resnet import ResNet

from cxrflow.nets.network import Network, load_network
from cxrflow.nets.runtime import compiler
from cxrflow.nets.runtime.inference import Extractor, feature_shape
from cxrflow.nets.runtime.parity import agrees
from cxrflow.nets.runtime.tracing import Untraceable, record
from cxrflow.nets.specs import Tap
from cxrflow.nets.taps import read_tap
from cxrflow.nets.training import passes
from cxrflow.tasks.task import MultiClass


def swallows_errors(x):
    try:
        return x * x.max().item()
    except Exception:
        return x


def fills_a_constant(x):
    total = torch.full(x.shape, 1.0)
    total[:1] = x[:1]
    return total * x


STEERED = {
    "if": lambda x: x * 2 if x.mean() > 1e9 else x,
    "item": lambda x: x / (x.max().item() + 1),
    "float": lambda x: x + float(x.sum()),
    "tolist": lambda x: x + max(x.flatten().tolist()),
    "numpy": lambda x: x + torch.from_numpy(x.numpy().copy()),
    "equal": lambda x: x if torch.equal(x, -x) else x * 2,
    "mask": lambda x: x * len(x[x > 0]),
    "nonzero": lambda x: x * x.nonzero().shape[0],
    "unique": lambda x: x * len(x.unique()),
    "slice": lambda x: x * x[: x.argmax()].shape[0],
    "chance": lambda x: x if torch.rand(()) < 0.5 else -x,
    "try": swallows_errors,
    "setitem": fills_a_constant,
    "in place": lambda x: torch.full(x.shape, 1.0).add_(x),
    "named padding": lambda x: F.conv2d(x, torch.ones(1, 1, 2, 2), padding="valid"),
}


@pytest.mark.parametrize("forward", STEERED.values(), ids=STEERED)
def test_a_pass_that_no_graph_stands_for_is_not_traced(forward):
    with pytest.raises(Untraceable):
        record(forward, torch.zeros(2, 1, 3, 3), torch.float32)


def test_a_pass_with_its_own_gradients_is_traced_only_without_them():
    def forward(x):
        with torch.no_grad():
            scale = x.abs().mean()
        return x * scale

    record(forward, torch.zeros(2), torch.float32)
    with pytest.raises(Untraceable):
        record(forward, torch.zeros(2), torch.float32, gradients=True)


@pytest.fixture
def branching(monkeypatch):
    """ResNets invert bright images, such as none of `pictures` but the last."""
    plain = ResNet.forward
    monkeypatch.setattr(ResNet, "forward", lambda net, x: plain(net, -x if x.mean() > 1 else x))


@pytest.fixture
def miscompiled(monkeypatch):
    """A fault in compiling, which no look at the network itself could find."""
    scale = compiler._scale
    monkeypatch.setattr(compiler, "_scale", lambda *arguments: scale(*arguments) * 1.2)


@pytest.fixture
def pictures(noise):
    pixels = noise(4, 32)
    pixels[0], pixels[-1] = 0, pixels[-1] // 4 + 192
    return pixels


@pytest.mark.parametrize("fault", ["branching", "miscompiled", None])
@pytest.mark.parametrize("tap", [Tap(), Tap("statistics"), Tap("map")], ids=lambda tap: tap.kind)
def test_features_are_eager_torchs_whichever_image_comes_first(
    fault, tap, random_network, pictures, request
):
    _, weights = random_network("test_resnet")
    if fault:
        request.getfixturevalue(fault)
    network = load_network(weights)
    images = network.prepare(torch.from_numpy(pictures))
    expected = torch.cat([read_tap(network.backbone, tap, image) for image in images.split(1)])
    assert feature_shape(weights, tap, 32) == expected.shape[1:]
    results = []
    for first in (0, 1, 3):
        extractor = Extractor(weights, tap, 32, "cpu", "fp32")
        early = extractor(pictures[first, None])
        with ThreadPoolExecutor(3) as pool:
            results += pool.map(extractor, [pictures] * 3)
        assert extractor.optimised == (fault is None)
        np.testing.assert_array_equal(early[0], results[-1][first])
    assert all(np.array_equal(result, results[0]) for result in results)
    np.testing.assert_allclose(results[0], expected, rtol=1e-3, atol=1e-4 * expected.abs().max())


def test_bf16_may_lose_what_eager_bf16_loses_and_no_more():
    eager = {"fp32": torch.ones(4), "bf16": torch.full((4,), 1.1)}.__getitem__
    assert agrees(torch.full((4,), 0.85), eager, "bf16")
    assert not agrees(torch.full((4,), 0.5), eager, "bf16")
    assert not agrees(torch.full((4,), 0.99), eager, "fp32")
    assert not agrees(torch.full((4,), torch.nan), eager, "bf16")


@pytest.fixture
def trainable(random_network):
    base = load_network(random_network("test_resnet")[1])
    return Network(replace(base.config, classes=2), base.backbone)


@pytest.mark.parametrize("fault", ["branching", "miscompiled"])
@pytest.mark.parametrize("trains", ["nothing", "head", "all"])
def test_fine_tuning_has_eager_torchs_logits(fault, trains, trainable, pictures, request):
    request.getfixturevalue(fault)
    passes.set_mode(trainable, trains)
    logits = passes.TrainingForward(trainable, "cpu", "fp32")
    for pixels in torch.from_numpy(pictures)[[[0, 1], [3, 3]], :]:
        expected = trainable.output(trainable.backbone(trainable.prepare(pixels)))
        assert torch.equal(logits(pixels), expected)


@pytest.mark.parametrize("fault", ["branching", "stale", None])
def test_a_replayed_step_is_checked_and_the_check_leaves_no_mark(
    fault, trainable, pictures, monkeypatch, request
):
    """The choice alone, on a CPU: a plain call stands for the CUDA graph of `test_gpu.py`."""

    def capture(step, stream):
        state = copy.deepcopy(trainable.state_dict())
        result = step()
        trainable.load_state_dict(state)  # Capturing runs nothing.
        return lambda: result * 2 if fault == "stale" else result

    if fault == "branching":
        request.getfixturevalue(fault)
    monkeypatch.setattr(passes, "capture", capture)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    passes.set_mode(trainable, "all", freeze_batch_norm=False)
    before = copy.deepcopy(trainable.state_dict())
    step = passes.Pass(trainable, MultiClass(("a", "b")), torch.ones(2), "cpu", "fp32")
    chosen = step._captured(torch.from_numpy(pictures), torch.tensor([0, 1, 0, 1]))
    assert (chosen == step._eager) == (fault is not None)
    assert all(parameter.grad is None for parameter in trainable.parameters())
    torch.testing.assert_close(trainable.state_dict(), before)
