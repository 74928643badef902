"""Cutting any classifier into a backbone and its linear head."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.weight_norm import WeightNorm

from sfda._utils.errors import InputError

USUAL_SIZES = (32, 64, 224, 28, 96, 128, 256, 299, 384, 448, 512)


class Cut(NamedTuple):
    backbone: nn.Module
    head: nn.Linear
    inputs: Tensor  # (2, channels, size, size): something that the network runs on
    features: Tensor  # What the head read for those inputs, before the cut


def private_copy(network: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, in eval mode, which can itself be copied."""
    # DataParallel and torch.compile each hold the network as their one child.
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        network, "_orig_mod"
    ):
        network = next(network.children())
    # The old weight norm leaves a computed tensor on its layer, and deepcopy refuses those.
    values = (value for layer in network.modules() for value in vars(layer).values())
    computed = {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and v.grad_fn}
    network = deepcopy(network, computed).cpu().float().eval()
    for layer in list(network.modules()):
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, WeightNorm):
                length, direction = (getattr(layer, f"{hook.name}_{part}") for part in "gv")
                nn.utils.remove_weight_norm(layer, hook.name)
                parts = weight_norm(layer, hook.name, hook.dim).get_submodule("parametrizations")
                parts.get_submodule(hook.name).load_state_dict(
                    {"original0": length, "original1": direction}
                )
    return network


@torch.no_grad()
def split_head(network: nn.Module, image_size: int | None, channels: int | None = None) -> Cut:
    """Take the head out of ``network``, which is changed.

    The head is the linear layer whose output the network returns: as it is or through a softmax,
    alone or among other things.
    """
    inputs = _find_inputs(network, image_size, channels)
    calls: list[tuple[nn.Linear, Tensor, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda m, args, y: calls.append((m, args[0], y.clone())))
        for layer in network.modules()
        if isinstance(layer, nn.Linear)
    ]
    returned = network(inputs.clone())
    for hook in hooks:
        hook.remove()
    for head, features, logits in reversed(calls):
        forms = (logits, logits.softmax(-1), logits.log_softmax(-1)) if logits.ndim == 2 else ()
        if any(agree(*pair) for pair in product(_tensors(returned), forms)):
            if isinstance(returned, Tensor) and agree(returned, logits):
                return Cut(_replaced(network, head, nn.Identity()), head, inputs, features)
            return Cut(UpToHead(_replaced(network, head, _Exit())), head, inputs, features)
    raise InputError(
        f"{type(network).__name__} has no linear head: it must return the output of one nn.Linear, "
        "as it is or through a softmax, and that must be finite."
    )


def only_size(parts: Cut) -> int | None:
    """The size that the network ran on, if it takes neither one pixel more nor one less."""
    network, (_, channels, _, size) = nn.Sequential(parts.backbone, parts.head), parts.inputs.shape
    errors = (_error_on(network, _noise(channels, size + step)) for step in (1, -1))
    return size if all(errors) else None


def agree(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding, whatever their scale."""
    tolerance = 1e-4 * expected.abs().max()
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance)


class UpToHead(nn.Module):
    """Runs a network that goes on after its head, and leaves it at the head's input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        try:
            self.network(inputs)
        except _Reached as reached:  # Unlike a hook that stores them, this is safe in threads.
            return reached.args[0]
        raise InputError("The network did not reach its head for these images.")


class _Reached(Exception):
    """Carries the features out of the network."""


class _Exit(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        raise _Reached(features)


def _replaced(network: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module is old:
            parent, _, child = name.rpartition(".")
            setattr(network.get_submodule(parent), child, new)
    return network


def _find_inputs(network: nn.Module, image_size: int | None, channels: int | None) -> Tensor:
    sizes: Iterable[int] = [image_size] if image_size else (*USUAL_SIZES, *range(8, 129))
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    # A grey network is tried with one channel first, so that it fails fast on a wrong size.
    depths = [channels] if channels else (1, 3) if first and first.in_channels == 1 else (3, 1)
    errors = []
    for depth, size in product(depths, sizes):
        if not (error := _error_on(network, inputs := _noise(depth, size))):
            return inputs
        errors.append(error)
    tried = f"{image_size}×{image_size} images" if image_size else "any square image that was tried"
    raise InputError(
        f"{type(network).__name__} does not run on {tried}. Give its image_size. ({errors[0]})"
    )


@torch.no_grad()
def _error_on(network: nn.Module, inputs: Tensor) -> str | None:
    try:
        returned = network(inputs.clone())
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    # On a wrong size, x.view(-1, 784) does not fail: it makes more rows.
    has_rows = any(output.shape[:1] == inputs.shape[:1] for output in _tensors(returned))
    return None if has_rows else "It does not return one row for each image."


def _noise(channels: int, size: int) -> Tensor:
    return torch.rand(2, channels, size, size, generator=torch.Generator().manual_seed(0))


def _tensors(returned: Any) -> Iterator[Tensor]:
    if isinstance(returned, Tensor):
        yield returned
    elif isinstance(returned, Mapping | tuple | list):
        for part in returned.values() if isinstance(returned, Mapping) else returned:
            yield from _tensors(part)
