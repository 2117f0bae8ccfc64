"""The graph compiler: it merges recorded operators, to make fewer passes over the activations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from cxrflow.nets.runtime.convolution import Convolution
from cxrflow.nets.runtime.tracing import Untraceable, is_variable, to_function

_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")


def compile_graph(
    graph: fx.Graph, dtype: torch.dtype, *, gradients: bool
) -> Callable[[Tensor], Tensor]:
    """A faster function that computes what `graph` does, and its gradients if they are wanted."""
    try:
        return _compile(graph, dtype, gradients)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A user's module may call an operator in any of its forms.
        raise Untraceable(f"compiling it failed: {error}") from error


def _compile(graph: fx.Graph, dtype: torch.dtype, gradients: bool) -> Callable[[Tensor], Tensor]:
    convolutions = graph.find_nodes(op="call_function", target=F.conv2d)
    exact = [] if gradients else _sensitive(convolutions)
    for node in convolutions:
        _merge_convolution(node, torch.float32 if node in exact else dtype, gradients)
    if len(exact) == 2 and _sole_user(exact[0]) is exact[1]:
        del exact[0]  # its result goes on unrounded
    for node in exact:
        with graph.inserting_after(node):
            rounded = graph.call_function(_cast, (node, dtype))
        node.replace_all_uses_with(rounded, lambda user: user.target is not _cast)
    for node in graph.find_nodes(op="call_function", target=F.linear):
        with graph.inserting_before(node):
            node.update_arg(1, _apply(graph, _cast, node.args[1], dtype))
    _extend_concatenations(graph)
    for node in [] if gradients else graph.nodes:
        if node.target is F.relu and node.kwargs == {"inplace": True}:
            node.target, node.kwargs = _relu_in_place, {}
    return to_function(graph)


def _sensitive(convolutions: list[fx.Node]) -> list[fx.Node]:
    """The first convolution, and the second if its input is narrow: worth running in float32.

    A radiograph is smooth, so the first filters take small differences of large values, and most
    of bf16's error arises there: in Inception-V3, 0.004 of cosine.
    """
    return [node for node in convolutions[:2] if node.meta["geometry"].input_shape[1] <= 32]


def _merge_convolution(node: fx.Node, dtype: torch.dtype, gradients: bool) -> None:
    """Absorb the batch norm, shortcut and ReLU that follow a convolution, where they do."""
    graph = node.graph
    x, weight, bias = node.args
    with graph.inserting_before(node):
        norm = _sole_user(node)
        if norm is not None and norm.target is F.batch_norm and not norm.kwargs["training"]:
            weight, bias = _fold(graph, weight, bias, norm)
            _absorb(norm, node)
        weight = _apply(graph, _cast, weight, dtype)

    shortcut = _shortcut(node)
    if shortcut is not None:
        _absorb(node.next, node)
    activation = _sole_user(node)
    relu = activation is not None and activation.target in _RELUS
    if activation is not None and relu:
        _absorb(activation, node)

    spare = not gradients and shortcut is not None and _is_spent(shortcut, node)
    merged = Convolution(node.meta["geometry"], relu, dtype, in_place=spare)
    kernel, weight = merged.kernel(weight, pack=not gradients and not is_variable(weight))
    node.target, node.args = kernel, (x, weight, bias, shortcut)


def _fold(graph: fx.Graph, weight: Any, bias: Any, norm: fx.Node) -> tuple[Any, Any]:
    """The float32 weight and bias of a convolution that also does the batch norm `norm`."""
    mean, variance = norm.args[1:]
    scale = _apply(graph, _scale, norm.kwargs["weight"], variance, norm.kwargs["eps"])
    return (
        _apply(graph, _scaled_weight, weight, scale),
        _apply(graph, _shifted_bias, bias, mean, scale, norm.kwargs["bias"]),
    )


def _scale(gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).rsqrt() * (1 if gain is None else gain)


def _scaled_weight(weight: Tensor, scale: Tensor) -> Tensor:
    return weight * scale.view(-1, 1, 1, 1)


def _shifted_bias(bias: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    return ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype)


def _relu_in_place(x: Tensor) -> Tensor:
    """A float has the sign of the integer with its bits, and those need no widening to compare."""
    if x.dtype != torch.bfloat16:
        return x.relu_()
    x.view(torch.int16).clamp_min_(0)
    return x


def _apply(graph: fx.Graph, function: Callable[..., Tensor], *arguments: Any) -> Any:
    """Compute now what is fixed; what is being trained becomes a node and is computed each pass."""
    if any(map(is_variable, arguments)):
        return graph.call_function(function, arguments)
    return function(*arguments)


def _shortcut(node: fx.Node) -> fx.Node | None:
    """The map of the same shape that is added to `node` straight away, if there is one."""
    add = node.next
    if add is not _sole_user(node) or add.target not in ("add", "add_") or add.kwargs:
        return None
    other = add.args[1] if add.args[0] is node else add.args[0]
    if not isinstance(other, fx.Node) or other is node or other.meta["shape"] != node.meta["shape"]:
        return None
    # An addition in place changes its left operand, which a view of it might yet read.
    if add.target == "add_" and other is add.args[0] and not _is_private(other):
        return None
    return other


def _is_private(node: fx.Node) -> bool:
    return "geometry" in node.meta and len(node.users) == 1


def _is_spent(shortcut: fx.Node, node: fx.Node) -> bool:
    """Whether `shortcut` is a convolution's own result that nothing reads from `node` on."""
    readers = shortcut.users
    return "geometry" in shortcut.meta and all("geometry" in r.meta and r < node for r in readers)


def _sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _absorb(user: fx.Node, node: fx.Node) -> None:
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)


def _extend_concatenations(graph: fx.Graph) -> None:
    """Turn cat(a, b, c) into cat(cat(a, b), c) where the inner one exists, as in a DenseNet.

    Copying one wide map is several times faster than gathering dozens of narrow ones, and the
    backward pass then adds two gradients a layer instead of one for each earlier layer.
    """
    known: dict[tuple, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=torch.cat):
        parts: Any = node.args[0]
        if node.args[1:] != (1,):
            continue
        if all(user.target is F.batch_norm for user in node.users):  # so nothing overwrites it
            known[tuple(parts)] = node
        if earlier := known.get(tuple(parts[:-1])):
            node.update_arg(0, [earlier, parts[-1]])
