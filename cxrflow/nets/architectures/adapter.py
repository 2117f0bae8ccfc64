"""Any image model, behind the few attributes that cxrflow reads from a timm model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.stages import MOST_PREFIX_TOKENS, prefix_tokens
from cxrflow.nets.torch_private import KeepsLayout


class Adapter(KeepsLayout):
    """Images (n, c, side, side) -> pooled features (n, d).

    Models are written for torch's default layout, and `view` fails on any other, so the weights
    and the input are kept in it.
    """

    batch: int | None = None
    """The one number of images that the model takes, if it takes no other."""
    only_side: int | None = None
    """Likewise the side of its images."""
    patch: int | None = None
    """The side of the patches that it cuts an image into."""

    def __init__(
        self, model: nn.Module, architecture: Mapping[str, Any], method: str = "forward"
    ) -> None:
        super().__init__()
        self.model = model
        self.result = nn.Identity()  # So that a hook can read an output that is a map.
        self.feature_info = architecture.get("stages", [])
        self._mixes_images = architecture.get("mixes_images", False)
        self._method = method

    @property
    def most_images(self) -> int | None:
        """In one pass, if an image's features are to depend on that image alone."""
        return 1 if self._mixes_images else self.batch

    def run(self, images: Tensor) -> Any:
        call = self.model if self._method == "forward" else getattr(self.model, self._method)
        return call(images)

    def forward(self, images: Tensor) -> Tensor:
        count, batch = len(images), self.batch or len(images)
        if count > batch:
            return torch.cat([self.forward(part) for part in images.split(batch)])
        if count < batch:
            images = torch.cat([images, images[:1].expand(batch - count, -1, -1, -1)])
        output = self.run(images.clone(memory_format=torch.contiguous_format))
        return _pooled(self.result(_features(output)), batch)[:count]


def _features(output: Any) -> Tensor:
    found = output
    if isinstance(output, Mapping):
        named = [output.get("pooler_output"), output.get("last_hidden_state")]
        found = [value for value in (*named, *output.values()) if value is not None]
    if isinstance(found, tuple | list) and found:
        found = found[0]
    if not isinstance(found, Tensor) or found.ndim > 4:
        raise CxrflowError(
            f"The backbone returned {type(output).__name__}, not a tensor of vectors (n, d), "
            "tokens (n, t, d) or maps (n, d, h, w). Wrap it in a module that returns one."
        )
    return found


def _pooled(features: Tensor, count: int) -> Tensor:
    if features.ndim < 2:  # A bare squeeze() takes the batch axis of a single image.
        return features.reshape(count, -1)
    if len(features) != count:
        raise CxrflowError(
            f"The backbone returned shape {tuple(features.shape)} for {count} images. "
            "Its first axis must be the batch."
        )
    if features.ndim == 3:
        has_class_token = 0 < prefix_tokens(features.shape[1]) <= MOST_PREFIX_TOKENS
        return features[:, 0] if has_class_token else features.mean(1)
    if features.ndim == 4:
        channels_last = features.shape[1] == features.shape[2] != features.shape[3]
        return features.mean((1, 2) if channels_last else (2, 3))
    return features
