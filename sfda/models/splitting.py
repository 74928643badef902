"""Finding the head of any classifier, from what the network does and not from its names."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.models.heads import (
    LinearSplit,
    NonlinearHead,
    NonlinearSplit,
    Split,
    channel_axis,
    class_vectors,
    pooled,
)
from sfda.models.probing import agree, tensors_in


class Activation(NamedTuple):
    """What may follow the logits. ``inverse`` finds them up to a constant in each row."""

    forward: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], Tensor]


ACTIVATIONS = (
    Activation(torch.clone, torch.clone),
    Activation(partial(torch.log_softmax, dim=1), torch.clone),
    Activation(partial(torch.softmax, dim=1), torch.log),
    Activation(torch.sigmoid, torch.logit),
)
RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias")


class Parts(NamedTuple):
    split: Split
    backbone: nn.Module
    head: nn.Linear | NonlinearHead
    logits: Tensor  # For the inputs that the head was found with
    features: Tensor


def run_parts(backbone: nn.Module, head: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the features."""
    found = backbone(inputs.clone())
    return found if isinstance(head, NonlinearHead) else (head(found), found)


@torch.no_grad()
def split_head(network: nn.Module, inputs: Tensor, num_classes: int) -> Parts:
    """Split a copy of ``network``, in the first way that gives its outputs on ``inputs``."""
    kind = type(network).__name__
    returned = list(tensors_in(network(inputs.clone())))
    position = _position_of_scores(returned, len(inputs), num_classes, kind)
    scores = returned[position].reshape(len(inputs), -1)
    if not scores.isfinite().all():
        raise InputError(f"{kind} gives outputs that are not finite. Its weights may be damaged.")
    for find in (_linear_split, _nonlinear_split):
        if split := find(network, inputs, position, scores.shape[1]):
            backbone, head = split.apply(deepcopy(network))
            # The network may use its head's layers in ways that a split breaks.
            with suppress(RuntimeError, AttributeError, InputError):
                logits, features = run_parts(backbone, head, inputs)
                own = logits.diff() if split.outputs == 1 else logits
                if any(agree(activation.forward(own), scores) for activation in ACTIVATIONS):
                    return Parts(split, backbone, head, logits, features)
    if split:
        raise InputError(f"{kind} gives other logits each time: it is random even in eval mode.")
    raise InputError(
        f"Found no head in {kind}: no weight with a vector for each of its {num_classes} classes "
        "reads the output of one of its modules."
    )


def _position_of_scores(returned: list[Tensor], count: int, num_classes: int, kind: str) -> int:
    widths = [part[0].numel() if part.shape[:1] == (count,) else 0 for part in returned]
    for width in [num_classes, 1] if num_classes == 2 else [num_classes]:
        if width in widths:
            return widths.index(width)
    outputs = " or ".join(str(width) for width in widths if width)
    raise InputError(f"{kind} has {outputs} outputs, but {num_classes} classes are named.")


def _linear_split(
    network: nn.Module, inputs: Tensor, position: int, outputs: int
) -> LinearSplit | None:
    """Put noise in place of the outputs of class-sized layers, and regress the scores on it.

    So the answer does not depend on the weights, which are zero in many a fresh head.
    """
    layers = {name: layer for name, layer in network.named_modules() if _is_linear(layer, outputs)}
    probe = partial(_with_noise, network, inputs, position, layers)
    names, noise, scores, is_last = probe(amplitude=0.3)  # No softmax saturates here.
    for activation in ACTIVATIONS if names else ():
        columns, target = noise, activation.inverse(scores)
        if outputs > 1:
            columns, target = (x - x.mean(1, keepdim=True) for x in (columns, target))
        if not target.isfinite().all():
            continue
        fit = torch.linalg.pinv(columns.flatten(0, 1).double()) @ target.flatten().double()
        scales = torch.where((fit - fit.round(decimals=2)).abs() < 2e-5, fit.round(decimals=2), fit)
        if not (scales.any() and agree(activation.forward(noise @ scales.float()), scores)):
            continue
        # Large values show a clamp or a tanh.
        _, loud, loud_scores, _ = probe(amplitude=10 / float(scales.abs().max()))
        if agree(activation.forward(loud @ scales.float()), loud_scores):
            used = {name: s for name, s in zip(names, scales.tolist(), strict=True) if s}
            return LinearSplit(outputs, list(used), list(used.values()), is_last)
    return None


def _is_linear(layer: nn.Module, outputs: int) -> bool:
    """A subclass with a forward of its own may compute anything."""
    if not isinstance(layer, nn.Linear | nn.Conv2d) or len(layer.weight) != outputs:
        return False
    if isinstance(layer, nn.Conv2d):
        form = (layer.kernel_size, layer.stride, layer.padding, layer.groups)
        return form == ((1, 1), (1, 1), (0, 0), 1) and type(layer).forward is nn.Conv2d.forward
    return type(layer).forward is nn.Linear.forward or type(layer).__module__.startswith("timm.")


def _with_noise(
    network: nn.Module,
    inputs: Tensor,
    position: int,
    layers: dict[str, nn.Module],
    amplitude: float,
) -> tuple[list[str], Tensor, Tensor, bool]:
    """Run with noise for the outputs of ``layers``.

    Returns:
        The names of those that ran once, their pooled noise (images, outputs, layers), the scores,
        and whether the network returned the last layer's output untouched.
    """
    calls: list[tuple[str, Tensor, Tensor]] = []
    generator = torch.Generator().manual_seed(0)

    def substitute(name: str, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        noise = amplitude * torch.randn(output.shape, generator=generator)
        if noise.ndim > 1 and len(noise) == len(inputs):
            calls.append((name, pooled(noise, channel_axis(layer)).clone(), noise))
        return noise

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(substitute, name)))
        returned = network(inputs.clone())
    scores = list(tensors_in(returned))[position].reshape(len(inputs), -1)
    counts = Counter(name for name, _, _ in calls)
    if not (calls := [call for call in calls if counts[call[0]] == 1]):
        return [], scores, scores, False
    names, noises, handed_on = zip(*calls, strict=True)
    is_last = returned is handed_on[-1] and returned.shape == scores.shape
    is_last = is_last and torch.equal(scores, noises[-1])  # Not changed in place either.
    return list(names), torch.stack(noises, dim=2), scores, is_last


class _Sighting(NamedTuple):
    shape: torch.Size
    node: Any


def _nonlinear_split(
    network: nn.Module, inputs: Tensor, position: int, outputs: int
) -> NonlinearSplit | None:
    """Follow the autograd graph back from the scores to the nearest class-sized weight.

    The features are the last tensor of that weight's width that does not depend on it.
    """
    network = deepcopy(network)
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    matrices = {name for name, t in tensors.items() if _has_class_vectors(t, outputs)}
    parameters = dict(network.named_parameters())
    for name in matrices | set(parameters):
        tensors[name].requires_grad_(tensors[name].is_floating_point())
    names = {id(tensor): name for name, tensor in tensors.items()}
    sightings: dict[tuple[str, bool], _Sighting] = {}  # Of each module's last call, in order.

    def note(name: str, is_input: bool, module: nn.Module, args: Any, output: Any = None) -> None:
        seen = next(iter(args), None) if is_input else output
        sightings.pop((name, is_input), None)
        if isinstance(seen, Tensor) and seen.ndim > 1 and len(seen) == len(inputs):
            sightings[name, is_input] = _Sighting(seen.shape, seen.grad_fn)

    def read_by(root: Any) -> list[str]:
        leaves = (id(node.variable) for node in _nodes(root) if hasattr(node, "variable"))
        return [names[leaf] for leaf in leaves if leaf in names]

    for name, module in network.named_modules():
        module.register_forward_pre_hook(partial(note, name, True))
        module.register_forward_hook(partial(note, name, False))
    with torch.enable_grad():
        scores = list(tensors_in(network(inputs.clone())))[position]
    read = read_by(scores.grad_fn)
    if (weight := next((name for name in read if name in matrices), None)) is None:
        return None
    width = class_vectors(tensors[weight], outputs).shape[1]
    for (module_name, is_input), (shape, node) in reversed(sightings.items()):
        if width in (shape[1], shape[-1]) and weight not in (earlier := set(read_by(node))):
            later = [name for name in read if name in parameters and name not in earlier]
            axis = 1 if shape[1] == width else -1
            place = module_name, is_input, axis
            return NonlinearSplit(outputs, position, _activation(scores), *place, weight, later)
    return None


def _has_class_vectors(tensor: Tensor, outputs: int) -> bool:
    has_rows = tensor.ndim > 1 and len(tensor) == outputs and tensor.shape[1] > 1
    has_columns = tensor.ndim == 2 and tensor.shape[1] == outputs and len(tensor) > 1
    return tensor.is_floating_point() and (has_rows or has_columns)


def _activation(scores: Tensor) -> Literal["none", "softmax", "sigmoid"]:
    operations = (node.name() for node in _nodes(scores.grad_fn))
    if next(name for name in operations if not name.startswith(RESHAPING)).startswith("Sigmoid"):
        return "sigmoid"
    sums = scores.reshape(len(scores), -1).sum(1)
    return "softmax" if scores.min() >= 0 and agree(sums, torch.ones_like(sums)) else "none"


def _nodes(root: Any) -> Iterator[Any]:
    """The nodes of an autograd graph, nearest first."""
    waiting, seen = deque([root]), {None}
    while waiting:
        if (node := waiting.popleft()) not in seen:
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)
            yield node
