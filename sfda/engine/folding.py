"""Folding frozen batch norm into the convolution before it, which halves a graph's memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sfda.models import SourceModel
from sfda.models.norm import BatchNorm

Pair = tuple[nn.Conv2d, BatchNorm]

_PAIRS: WeakKeyDictionary[SourceModel, list[Pair]] = WeakKeyDictionary()


@contextmanager
def folded(model: SourceModel, example: Tensor) -> Iterator[None]:
    """Cover passes on stored statistics. Gradients still reach the weights of both layers."""
    if model not in _PAIRS:
        compiled = model.backbone._compiled_call_impl is not None
        _PAIRS[model] = [] if compiled else foldable_pairs(model, example)
    try:
        for convolution, norm in _PAIRS[model]:
            if norm.own_share is None:
                vars(convolution)["forward"] = _merged(convolution, norm)
                norm.policy = lambda _, x: x
        yield
    finally:
        for convolution, norm in _PAIRS[model]:
            vars(convolution).pop("forward", None)
            norm.policy = None


def foldable_pairs(model: SourceModel, example: Tensor) -> list[Pair]:
    """Trace ``example``, and find each convolution whose output only a norm layer reads."""
    makers: dict[Any, nn.Conv2d] = {}
    readers: dict[Any, BatchNorm] = {}
    calls: Counter[nn.Module] = Counter()

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            makers[output.grad_fn] = layer
        elif isinstance(layer, BatchNorm) and layer.weight is not None:
            readers[inputs[0].grad_fn] = layer

    # Exact types: a subclass may pad its input or standardise its weights.
    layers = [layer for layer in model.modules() if type(layer) in (nn.Conv2d, BatchNorm)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.enable_grad():
        logits = model(torch.zeros_like(example, dtype=torch.float, requires_grad=True)).logits
    for hook in hooks:
        hook.remove()
    uses = _count_uses(logits.grad_fn)
    pairs = [
        (makers[node], norm) for node, norm in readers.items() if node in makers and uses[node] == 1
    ]
    return [pair for pair in pairs if all(calls[layer] == 1 for layer in pair)]


def _merged(convolution: nn.Conv2d, norm: BatchNorm) -> Callable[[Tensor], Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = (0 if convolution.bias is None else convolution.bias) - norm.running_mean
    weight = convolution.weight * scale[:, None, None, None]
    return partial(convolution._conv_forward, weight=weight, bias=norm.bias + scale * shift)


def _count_uses(root: Any) -> Counter[Any]:
    """How many operations of an autograd graph read each node."""
    uses: Counter[Any] = Counter()
    waiting = [root]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            uses[node] += 1
            if node is not None and uses[node] == 1:
                waiting.append(node)
    return uses
