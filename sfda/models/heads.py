"""The two ways in which a classifier is split into a backbone and a head, and put back together.

A head that is linear in effect becomes one ``nn.Linear``. Any other stays inside its network.
"""

import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.parametrize import is_parametrized

from sfda._utils.errors import InputError
from sfda.models.copying import original_state
from sfda.models.probing import agree, tensors_in

# Carries features out of a running network, whose forward knows nothing of them.
_captured = threading.local()


@dataclass(frozen=True)
class LinearSplit:
    """The logits are a weighted sum of linear layers or 1×1 convolutions, averaged over positions.

    Args:
        outputs: The network's number of outputs. One logit z stands for two classes, (−z/2, z/2).
        layers: The layers' names, in the order in which they run.
        scales: The weight of each in the sum.
        is_last: Whether the network returns the one layer's output untouched.
    """

    outputs: int
    layers: Sequence[str]
    scales: Sequence[float]
    is_last: bool = False

    def apply(self, network: nn.Module) -> tuple[nn.Module, nn.Linear]:
        """Take the head out of ``network``, which is changed."""
        layers: list[Any] = [network.get_submodule(name) for name in self.layers]
        for index, layer in enumerate(layers):
            slot = _Slot(layer, index, len(layers), passes_on=self.is_last)
            for name, module in list(network.named_modules(remove_duplicate=False)):
                if module is layer:
                    network.set_submodule(name, slot)
        backbone = network if self.is_last else _UpToHead(network)
        if self._is_plain(layers):
            return backbone, layers[0]
        scaled = list(zip(self.scales, layers, strict=True))
        weight = torch.cat([scale * layer.weight.flatten(1) for scale, layer in scaled], dim=1)
        biases = [scale * layer.bias for scale, layer in scaled if layer.bias is not None]
        bias = torch.stack(biases).sum(0) if biases else None
        if self.outputs == 1:
            weight, bias = two_logits(weight.T).T, None if bias is None else two_logits(bias)
        return backbone, linear_of(weight, bias)

    def network_state(self, backbone: nn.Module, head: nn.Linear) -> dict[str, Tensor]:
        """The state dict of the network as it was before ``apply``, with today's weights."""
        network = unwrapped(backbone)
        named = network.named_modules(remove_duplicate=False)
        slots = {name: slot for name, slot in named if isinstance(slot, _Slot)}
        layers = [deepcopy(slots[name].layer) for name in self.layers]
        if self._is_plain(layers):
            layers = [head]
        else:
            self._spread(head, layers)
        state = original_state(network)
        for name, slot in slots.items():
            state |= original_state(layers[slot.index], f"{name}.")
        return state

    def _spread(self, head: nn.Linear, layers: list[Any]) -> None:
        weight, bias = head.weight.cpu(), None if head.bias is None else head.bias.cpu()
        if self.outputs == 1:
            weight, bias = weight.diff(dim=0), None if bias is None else bias.diff()
        parts = weight.split([layer.weight.shape[1] for layer in layers], dim=1)
        biased = sum(layer.bias is not None for layer in layers)
        for layer, scale, part in zip(layers, self.scales, parts, strict=True):
            write_weights(layer, part / scale, None if bias is None else bias / (scale * biased))

    def _is_plain(self, layers: list[Any]) -> bool:
        return list(self.scales) == [1] and self.outputs > 1 and isinstance(layers[0], nn.Linear)


@dataclass(frozen=True)
class NonlinearSplit:
    """The network runs whole, and its features are read on the way.

    Args:
        outputs: As in ``LinearSplit``.
        position: Which of the returned tensors holds the classes' scores.
        activation: What turned the logits into those scores.
        module: The module at which the features are read.
        reads_input: Whether they are its input, or else its output.
        axis: Their channel axis. The others are averaged.
        weight: The name of the tensor with a vector for each class.
        parameters: The names of the parameters that come after the features.
    """

    outputs: int
    position: int
    activation: Literal["none", "softmax", "sigmoid"]
    module: str
    reads_input: bool
    axis: int
    weight: str
    parameters: Sequence[str]

    def apply(self, network: nn.Module) -> tuple[nn.Module, NonlinearHead]:
        """Make ``network``, which is changed, give its features too."""
        module = network.get_submodule(self.module)
        if self.reads_input:
            module.register_forward_pre_hook(self._capture_input)
        else:
            module.register_forward_hook(self._capture_output)
        return _Whole(network, self), NonlinearHead(network, self)

    def network_state(self, backbone: nn.Module, head: nn.Module) -> dict[str, Tensor]:
        return original_state(unwrapped(backbone))

    def _capture_input(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        _captured.features = pooled(args[0], self.axis).clone()

    def _capture_output(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        self._capture_input(module, (output,))


Split = LinearSplit | NonlinearSplit


def split_from(stored: Mapping[str, Any]) -> Split:
    return LinearSplit(**stored) if "layers" in stored else NonlinearSplit(**stored)


class NonlinearHead(nn.Module):
    """Describes a head that stays in its network, such as a cosine classifier. It is not called."""

    bias = None

    def __init__(self, network: nn.Module, split: NonlinearSplit) -> None:
        super().__init__()
        vars(self)["network"] = network  # Not a child: a state dict names each weight once.
        self.split, self.rows = split, list(range(max(2, split.outputs)))
        self.in_features = self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return len(self.rows)

    @property
    def weight(self) -> Tensor:
        """A copy of each class's vector, (classes, in_features)."""
        owner, _, name = self.split.weight.rpartition(".")
        stored = getattr(vars(self)["network"].get_submodule(owner), name)
        vectors = class_vectors(stored, self.split.outputs)
        return (two_logits(vectors.T).T if len(vectors) == 1 else vectors)[self.rows]

    def weights(self) -> list[nn.Parameter]:
        return [vars(self)["network"].get_parameter(name) for name in self.split.parameters]


def class_vectors(weight: Tensor, outputs: int) -> Tensor:
    """Bring a matrix either way round, or a convolution's kernel, to (outputs, features)."""
    return pooled(weight, 1) if len(weight) == outputs else weight.T


def pooled(x: Tensor, axis: int) -> Tensor:
    """Average all axes but the first and ``axis``."""
    return x if x.ndim == 2 else x.movedim(axis, 1).flatten(2).mean(2)


def channel_axis(layer: nn.Module) -> int:
    return 1 if isinstance(layer, nn.Conv2d) else -1


def two_logits(logit: Tensor) -> Tensor:
    """Along the last axis, the pair whose softmax is (1 − sigmoid, sigmoid)."""
    return torch.cat([-logit, logit], dim=-1) / 2


def unwrapped(backbone: nn.Module) -> nn.Module:
    return backbone.network if isinstance(backbone, _UpToHead | _Whole) else backbone


def linear_of(weight: Tensor, bias: Tensor | None, normalised: bool = False) -> nn.Linear:
    rows, columns = weight.shape
    layer = nn.utils.skip_init(nn.Linear, columns, rows, bias is not None, device=weight.device)
    write_weights(layer, weight, bias)
    return weight_norm(layer) if normalised else layer


@torch.no_grad()
def widened(head: Any, count: int) -> nn.Linear:
    """A linear head with ``count`` more classes, each with the mean of the others' logits."""
    if not computes(head, head.weight, head.bias):
        raise InputError("A class can be added only to a model whose head is linear.")

    def extended(rows: Tensor) -> Tensor:
        return torch.cat([rows, *[rows.mean(dim=0, keepdim=True)] * count])

    bias = None if head.bias is None else extended(head.bias)
    return linear_of(extended(head.weight), bias, is_parametrized(head))


@torch.no_grad()
def write_weights(layer: Any, weight: Tensor, bias: Tensor | None) -> None:
    """Change a layer's parameters in place. A layer without a bias gains none."""
    weight = weight.to(layer.weight).reshape(layer.weight.shape)
    if is_parametrized(layer, "weight"):
        # Weight norm divides by the length of each row.
        layer.weight = weight.masked_fill(weight == 0, 1e-12)
    else:
        layer.weight.copy_(weight)
    if layer.bias is not None and bias is not None:
        layer.bias.copy_(bias)


@torch.no_grad()
def computes(head: nn.Module, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether ``head`` is this linear map. A subclass or a parametrisation can make it another."""
    if not isinstance(head, nn.Linear):
        return False
    features = torch.randn(4, head.in_features, generator=torch.Generator().manual_seed(0))
    features = features.to(head.weight)
    bias = None if bias is None or head.bias is None else bias.to(features)
    return agree(head(features), F.linear(features, weight.to(features), bias))


class _Slot(nn.Module):
    """Stands where one of the head's ``count`` layers stood."""

    def __init__(self, layer: nn.Module, index: int, count: int, passes_on: bool) -> None:
        super().__init__()
        self.layer: Any
        vars(self)["layer"] = layer  # Not a child: only its form is needed, for the way back.
        self.index, self.count, self.passes_on = index, count, passes_on

    def forward(self, x: Tensor) -> Tensor:
        axis = channel_axis(self.layer)
        if self.passes_on:
            return x
        features = [*(_captured.features if self.index else []), pooled(x, axis)]
        if self.index == self.count - 1:
            _captured.features = None
            raise _Reached(torch.cat(features, dim=1))
        _captured.features = features
        shape = list(x.shape)
        shape[axis] = len(self.layer.weight)
        return x.new_zeros(shape)


class _Reached(Exception):
    """Ends a pass at the head's input, and carries the features out."""


class _UpToHead(nn.Module):
    """Runs a network that goes on after its head, and leaves it at the head's input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        try:
            self.network(inputs)
        except _Reached as reached:
            return reached.args[0]
        raise InputError("The network did not reach its head for these images.")


class _Whole(nn.Module):
    """Runs a whole network, and gives its logits and features."""

    def __init__(self, network: nn.Module, split: NonlinearSplit) -> None:
        super().__init__()
        self.network, self.split = network, split

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        scores = list(tensors_in(self.network(inputs)))[self.split.position]
        features, _captured.features = _captured.features, None
        logits = scores.reshape(inputs.shape[0], self.split.outputs).float()
        if self.split.activation == "softmax":
            logits = logits.clamp(min=torch.finfo().tiny).log()
        elif self.split.activation == "sigmoid":
            logits = logits.logit(eps=1e-7)
        return two_logits(logits) if self.split.outputs == 1 else logits, features.float()
