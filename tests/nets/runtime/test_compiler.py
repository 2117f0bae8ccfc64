import pytest
import torch
import torch.nn.functional as F

from cxrflow.nets.runtime.compiler import compile_graph
from cxrflow.nets.runtime.tracing import record

GENERATOR = torch.Generator().manual_seed(0)
KERNEL = torch.randn(4, 4, 3, 3, generator=GENERATOR)
WHOLE = torch.randn(5, 4, 6, 6, generator=GENERATOR)
MEAN, VARIANCE = torch.rand(2, 4, generator=GENERATOR) + 0.5


def convolve(x):
    return F.conv2d(x, KERNEL, padding=1)


def result_is_used_twice(x):
    y = convolve(x)
    return F.relu(F.batch_norm(y, MEAN, VARIANCE)) - y


def shortcut_is_broadcast(x):
    shortcut = x.mean((2, 3), keepdim=True)
    return (convolve(x) + shortcut).relu()


def shortcut_is_spent(x):
    y = convolve(x) / 9
    y = convolve(y).relu()
    return (convolve(convolve(y).tanh()) + y).relu()


def shortcut_is_read_again(x):
    y = convolve(x)
    view = y[:, :]
    return (convolve(convolve(y).tanh()) + y).relu() - view


def shortcut_is_the_input(x):
    y = convolve(x)
    return (convolve(y) + y).relu() + (convolve(x) + x)


def adds_into_a_view(x):
    y = x * 2
    view = y[:, :]
    view += convolve(x)
    return y


def writes_into_a_fresh_tensor(x):
    total = torch.zeros(x.shape)
    total[:, :2] += convolve(x)[:, 2:]
    return total


def overwrites_a_concatenation(x):
    y = convolve(x)
    return torch.cat([x, y], 1).relu_().sum() + torch.cat([x, y, x], 1)


def splits_and_transposes(x):
    left, right = convolve(x).chunk(2, 1)
    return left.mT * right


def kernel_covers_the_input(x):
    laid_out = WHOLE.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, WHOLE).relu() * F.conv2d(x, laid_out, torch.ones(5))


@pytest.mark.parametrize(
    "forward",
    [
        result_is_used_twice,
        shortcut_is_broadcast,
        shortcut_is_spent,
        shortcut_is_read_again,
        shortcut_is_the_input,
        adds_into_a_view,
        writes_into_a_fresh_tensor,
        overwrites_a_concatenation,
        splits_and_transposes,
        kernel_covers_the_input,
    ],
)
@pytest.mark.parametrize("onednn", [True, False], ids=["default", "as on a GPU"])
def test_fusing_keeps_the_meaning_of_awkward_code(forward, onednn):
    with torch.backends.mkldnn.flags(onednn, allow_tf32=None):
        graph = record(forward, torch.zeros(2, 4, 6, 6), torch.float32)
        fused = compile_graph(graph, torch.float32, gradients=False)
        for x in torch.randn(2, 2, 4, 6, 6, generator=GENERATOR):
            torch.testing.assert_close(fused(x), forward(x), rtol=1e-4, atol=1e-3)
