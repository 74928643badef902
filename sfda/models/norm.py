"""One batch-norm layer for every mode, on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfda._utils.counting import Counting
from sfda._utils.ranks import Ranks

NormMode = Literal["frozen", "batch", "running", "tapered"]
"""Normalise with the stored statistics, with the batch's, with the stored ones after the batch has
moved them, or with the stream's near the input and more and more the source's with depth."""

Moments = tuple[Tensor, Tensor]
Measured = dict["BatchNorm", Moments]
Policy = Callable[["BatchNorm", Tensor], Tensor]

# Stored statistics are the plain mean over the images seen, between these two counts. The first
# keeps a few images from replacing them; the second gives torch's momentum of 0.1 at batch 64.
FEWEST_IMAGES = 32
MOST_IMAGES = 640


class BatchNorm(nn.Module):
    """Stands in for torch's or timm's layer under the same keys; frozen until given a policy."""

    running_mean: Tensor
    running_var: Tensor
    own_share: Tensor | None
    """How far each image's own moments replace the stored ones. Only tapering sets it."""

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = layer.weight, layer.bias, layer.eps
        for name, buffer in layer.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self.register_buffer("own_share", None)
        self.spatial = not isinstance(layer, nn.BatchNorm1d)
        self.act: nn.Module | None = getattr(layer, "act", None)  # timm fuses its activation.
        self.policy: Policy | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.policy is None:
            x = self.normalize(x, self.running_mean, self.running_var, self.own_share)
        else:
            x = self.policy(self, x)
        return x if self.act is None else self.act(x)

    def normalize(
        self, x: Tensor, mean: Tensor, var: Tensor, own_share: Tensor | None = None
    ) -> Tensor:
        if own_share is None:
            return F.batch_norm(x, mean, var, self.weight, self.bias, False, 0.0, self.eps)
        own_mean, own_var = _image_moments(x)
        return self.affine(x, mean.lerp(own_mean, own_share), var.lerp(own_var, own_share))

    def affine(self, x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        """Batch norm for moments that torch's kernel does not take: per image, or with gradient."""
        scale = (var + self.eps).rsqrt()
        offset = -mean * scale
        if self.weight is not None:
            scale, offset = scale * self.weight, offset * self.weight + self.bias
        each_place = (..., *[None] * (x.ndim - 2))
        return torch.addcmul(offset[each_place], x, scale[each_place]).to(x.dtype)


def replace_batch_norms(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, _BatchNorm) and child.running_mean is not None:
                setattr(parent, name, BatchNorm(child))


def needs_batch(network: nn.Module) -> bool:
    """Whether a layer stores no statistics, and so takes the batch's in every norm mode."""
    return any(isinstance(m, _BatchNorm) and m.running_mean is None for m in network.modules())


def is_norm_layer(module: nn.Module) -> bool:
    # By name, since several of timm's norm layers share no base class with torch's.
    return any("Norm" in kind.__name__ for kind in type(module).__mro__) and not hasattr(
        module, "parametrizations"
    )


class Normalization(Counting):
    """Applies a norm mode, and moves the stored statistics towards the target's.

    A pass only measures statistics. They are stored by ``commit``, once its outputs have proved
    finite. A batch of one has no statistics of its own, so it is normalised as in "running".
    """

    counters = ("seen",)
    most_images = MOST_IMAGES

    def __init__(self, mode: NormMode) -> None:
        super().__init__()
        self.mode = mode
        self.seen = 0

    @contextmanager
    def applied(self, network: nn.Module, own: int, total: int, ranks: Ranks) -> Iterator[Measured]:
        """Cover a pass over ``own`` of the batch's ``total`` rows, and yield what it measures."""
        measured: Measured = {}
        layers = self._layers(network)
        policy = self._policy(layers, measured, own / total, total, ranks)
        for layer in layers:
            layer.policy = policy
        try:
            yield measured
        finally:
            for layer in layers:
                layer.policy = None

    @torch.no_grad()
    def commit(self, measured: Measured, count: int) -> None:
        """Store what a pass over ``count`` images measured."""
        if measured:
            stored = [(layer.running_mean, layer.running_var) for layer in measured]
            # Joined, all layers take a handful of kernels instead of a handful each.
            old, new = (joined(moments) for moments in (stored, list(measured.values())))
            sizes = [len(mean) for mean, _ in stored]
            for part, blended in enumerate(blend(old, new, self._rate(count))):
                torch._foreach_copy_([pair[part] for pair in stored], blended.split(sizes))
        self.seen += count

    def _layers(self, network: nn.Module) -> list[BatchNorm]:
        return [] if self.mode == "frozen" else batch_norms(network)

    def _policy(
        self, layers: list[BatchNorm], measured: Measured, share: float, total: int, ranks: Ranks
    ) -> Policy:
        return partial(self._normalize, measured, share, total, ranks)

    def _normalize(
        self,
        measured: Measured,
        share: float,
        total: int,
        ranks: Ranks,
        layer: BatchNorm,
        x: Tensor,
    ) -> Tensor:
        if self.mode == "running" or total == 1:
            measured[layer] = batch_moments(x.detach(), share, ranks)
            stored = layer.running_mean, layer.running_var
            return layer.normalize(x, *blend(stored, measured[layer], self._rate(total)))
        if ranks.size == 1:
            # With a momentum of 1, torch's kernel hands back the batch's statistics for free.
            mean, var = (torch.zeros_like(layer.running_mean) for _ in range(2))
            y = F.batch_norm(x, mean, var, layer.weight, layer.bias, True, 1.0, layer.eps)
            measured[layer] = mean, var * (1 - x.shape[1] / x.numel())
            return y
        mean, var = batch_moments(x, share, ranks)
        measured[layer] = mean.detach(), var.detach()
        return layer.affine(x, mean, var)

    def _rate(self, count: int) -> float:
        return min(1.0, count / min(max(self.seen + count, FEWEST_IMAGES), self.most_images))


def batch_norms(network: nn.Module) -> list[BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, BatchNorm)]


def batch_moments(x: Tensor, share: float, ranks: Ranks) -> Moments:
    """Each channel's mean and variance over all ranks. A rank's padding has a share of 0."""
    if x.requires_grad or x.is_mps:  # MPS lacks the other kernel.
        var, mean = torch.var_mean(x.float(), dim=[0, *range(2, x.ndim)], correction=0)
    else:  # On a CPU, this kernel is over ten times as fast.
        mean, var = torch.batch_norm_update_stats(x.float(), None, None, 0.0)
    if ranks.size == 1:
        return mean, var
    mean, var = mean.double(), var.double()
    mean, square = ranks.sum(torch.stack([mean, var + mean**2]) * share)
    return mean.float(), (square - mean**2).clamp(min=0).float()


def _image_moments(x: Tensor) -> Moments:
    """Each image's mean and variance per channel."""
    axes = list(range(2, x.ndim))
    mean = x.mean(dim=axes, dtype=torch.float32)
    return mean, (x.float().square().mean(dim=axes) - mean**2).clamp(min=0)


def blend(old: Moments, new: Moments, rate: float) -> Moments:
    """The moments of a mixture: the gap between the two means is variance too."""
    gap = new[0] - old[0]
    return old[0] + rate * gap, old[1].lerp(new[1], rate) + rate * (1 - rate) * gap**2


def joined(moments: list[Moments]) -> Moments:
    return torch.cat([mean for mean, _ in moments]), torch.cat([var for _, var in moments])
