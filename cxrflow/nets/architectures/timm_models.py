"""timm's architectures, by their name in its registry."""

from collections.abc import Callable, Mapping
from typing import Any

import timm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cxrflow.errors import CxrflowError

_RANDOM_FILLS = frozenset(
    {"uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "erfinv_"}
)
_FEWEST_CONVOLUTIONS = 6
_UNLISTED_STAGES = frozenset(
    "coat crossvit gemma4_vit hiera hrnet mvitv2 qwen3_vit selecsls tnt twins".split()
)
# Others can name a class, a file or a download.
_SHAPE_ARGUMENTS = frozenset(
    """act_layer class_token depth depths dims dynamic_img_pad dynamic_img_size embed_dim fc_norm
    global_pool img_size in_chans init_values mlp_ratio no_embed_class num_heads num_reg_tokens
    output_stride patch_size pre_norm qk_norm qkv_bias reg_tokens window_size""".split()
)


class NoRandomFill(TorchFunctionMode):
    """Skips random initialisation. Unlike the meta device, it still computes fixed buffers."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.normal_:  # torch's trunc_normal_ draws again until all is in range.
            return args[0].fill_(args[1] if len(args) > 1 else kwargs.get("mean", 0))
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def create(
    name: str, arguments: Mapping[str, Any] | None = None, side: int | None = None, **source: Any
) -> Any:
    """A model without its classifier, for images of `side` if its weights depend on that.

    Unless timm's `source` options load them, its weights are yet to be filled in.
    """
    if not timm.is_model(name) or ":" in name:  # A prefix would have timm fetch a config.
        raise RuntimeError("not in timm's registry")
    arguments = dict(arguments or {})
    if unknown := arguments.keys() - _SHAPE_ARGUMENTS:
        raise CxrflowError(
            f"cxrflow does not pass {min(unknown)!r} from a config to timm's {name}. "
            "If you trust the model, create it yourself and give it to cxrflow.Backbone."
        )
    published: Any = timm.models.get_pretrained_cfg(name)
    fixed = published is not None and published.fixed_input_size
    if side is not None:
        arguments.pop("img_size", None)
    if fixed and side not in (None, published.input_size[-1]):
        source["img_size"] = side
    with NoRandomFill():
        backbone: Any = timm.create_model(name, num_classes=0, **arguments, **source)
    backbone.made_by = name, arguments
    backbone.fixed_side = (side or published.input_size[-1]) if fixed else None
    return backbone.eval()


def at_side(backbone: Any, side: int) -> Any:
    """The backbone, with its position embeddings resampled by timm if `side` calls for that."""
    if getattr(backbone, "fixed_side", None) in (None, side):
        return backbone
    state = {name: tensor.cpu() for name, tensor in backbone.state_dict().items()}
    # With no classifier on either side, timm loads strictly.
    overlay = {"state_dict": state, "custom_load": False, "num_classes": 0, "classifier": None}
    name, arguments = backbone.made_by
    resized = create(name, arguments, side, pretrained=True, pretrained_cfg_overlay=overlay)
    weight = next(backbone.parameters())
    return resized.to(weight.device).requires_grad_(weight.requires_grad)


def is_convolutional(backbone: nn.Module) -> bool:
    """Transformers have a convolution or three, to cut and merge patches; a CNN has many."""
    return sum(isinstance(layer, nn.Conv2d) for layer in backbone.modules()) >= _FEWEST_CONVOLUTIONS


def lists_its_stages(backbone: nn.Module) -> bool:
    """Whether the layers that `feature_info` names each give one map, or its patches in order."""
    return type(backbone).__module__.removeprefix("timm.models.") not in _UNLISTED_STAGES
