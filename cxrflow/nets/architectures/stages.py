"""A backbone's stages: reading their outputs as maps, and finding them where no library says."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

MOST_PREFIX_TOKENS = 8
"""Class, distillation and register tokens, which stand for no place in the picture."""


@contextmanager
def hooked(backbone: nn.Module, layers: Sequence[str], hook: Callable) -> Iterator[None]:
    """Call `hook` on the output of each named layer. A result other than None replaces it."""
    with ExitStack() as hooks:
        for layer in map(backbone.get_submodule, layers):
            hooks.enter_context(layer.register_forward_hook(lambda *call: hook(call[-1])))
        yield


def main_tensor(output: Any) -> Any:
    """A layer that returns several things puts its activations first."""
    return output[0] if isinstance(output, tuple) and output else output


def prefix_tokens(count: int) -> int:
    """How many of `count` tokens come before a square grid of patches."""
    return count - math.isqrt(count) ** 2


def as_map(backbone: nn.Module, output: Any) -> Tensor | None:
    """A view (n, c, h, w) of a map in either layout, or of the patches among tokens (n, t, c)."""
    output = main_tensor(output)
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return None
    if output.ndim == 4:  # Images are square, so their maps are too.
        _, first, second, third = output.shape
        declared = getattr(backbone, "output_fmt", None) == "NHWC"
        channels_last = first == second and (second != third or declared)
        return output.permute(0, 3, 1, 2) if channels_last else output
    patches = output.shape[1] - getattr(backbone, "num_prefix_tokens", 0)
    side = math.isqrt(output.shape[1] if patches < 1 or prefix_tokens(patches) else patches)
    if output.shape[1] - side**2 > MOST_PREFIX_TOKENS:
        return None
    return output[:, -(side**2) :].unflatten(1, (side, side)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Layer:
    """One that gave a map of this `side`, from `tokens` or not."""

    name: str
    side: int
    tokens: bool

    def reduction(self, size: int) -> int:
        """Its stride in images of `size`. Unpadded convolutions leave a map a little short."""
        exact, rest = divmod(size, self.side)
        return 2 ** round(math.log2(size / self.side)) if rest else exact


def mapping_layers(backbone: nn.Module, probes: Sequence[Tensor]) -> list[Layer]:
    """The layers that give one map for every probe, in the order that they finish.

    A layer on one side of a branch, or one that runs twice, cannot be read for every image.
    """
    passes: list[list[Layer]] = []

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        found = as_map(backbone, output)
        if found is not None and len(found) == len(probes[0]) and found.shape[2] == found.shape[3]:
            passes[-1].append(Layer(name, found.shape[2], main_tensor(output).ndim == 3))

    with ExitStack() as hooks:
        for name, module in backbone.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        for images in probes:
            passes.append([])
            backbone(images)
    counts = [Counter(layers) for layers in passes]
    return [layer for layer in passes[0] if all(count[layer] == 1 for count in counts)]


def choose_stages(layers: Sequence[Layer], size: int) -> list[Layer]:
    """The last layer at each resolution, or the blocks of a transformer that has just one."""
    sides = {layer.name: layer.side for layer in layers if "." in layer.name}
    trunk: list[Layer] = []
    for layer in layers:
        # Attention weights look like a larger map, and pooled keys like a smaller one.
        inside = [side for name, side in sides.items() if layer.name.startswith(f"{name}.")]
        if max([2, *inside]) <= layer.side <= (trunk[-1].side if trunk else size):
            trunk.append(layer)
    siblings = defaultdict(list)
    for layer in trunk:
        parent, _, own = layer.name.rpartition(".")
        if layer.tokens and own.rpartition("_")[2].isdigit():
            siblings[parent].append(layer)
    if siblings and len({layer.side for layer in trunk if layer.tokens}) == 1:
        return max(siblings.values(), key=lambda blocks: (-blocks[0].name.count("."), len(blocks)))
    opening = {layer for stage in trunk for layer in _opening_layers(stage, trunk)}
    last = {layer.side: layer for layer in trunk}
    return list((last | {layer.side: layer for layer in trunk if layer not in opening}).values())


def _opening_layers(stage: Layer, trunk: Sequence[Layer]) -> list[Layer]:
    """Those at the start of a numbered stage that still have the resolution of the one before."""
    inside = [layer for layer in trunk if layer.name.startswith(f"{stage.name}.")]
    early = [layer for layer in inside if layer.side > stage.side]
    is_stage = stage.name[-1].isdigit() and len({layer.side for layer in early}) == 1
    return early if is_stage and 2 * len(early) <= len(inside) else []
