"""One batch-norm layer for every mode, on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfda.errors import InputError
from sfda.ranks import Ranks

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
# Tapered statistics are slower, so that a long run of one class does not become the norm.
MOST_TAPERED_IMAGES = 8192
# From this shift in the first layer on, every layer takes the stream's statistics.
FULL_SHIFT = 0.6


class BatchNorm(nn.Module):
    """Stands in for torch's or timm's layer under the same keys; frozen until given a policy."""

    running_mean: Tensor
    running_var: Tensor
    own_share: Tensor | None
    """How far each image's own moments replace the stored ones. Only tapering sets it."""

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__()
        if layer.running_mean is None:
            raise InputError("A BatchNorm layer has no stored statistics, so it cannot be frozen.")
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
        scale = (var.lerp(own_var, own_share) + self.eps).rsqrt()
        offset = -mean.lerp(own_mean, own_share) * scale
        if self.weight is not None:
            scale, offset = scale * self.weight, offset * self.weight + self.bias
        each_place = (..., *[None] * (x.ndim - 2))
        return torch.addcmul(offset[each_place], x, scale[each_place]).to(x.dtype)


def replace_batch_norms(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, _BatchNorm):
                setattr(parent, name, BatchNorm(child))


def restore_own_shares(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Make the buffers that only a tapered network's ``weights`` hold, ahead of loading them."""
    for name, layer in network.named_modules():
        if isinstance(layer, BatchNorm):
            layer.own_share = weights.get(f"{name}.own_share")


def is_norm_layer(module: nn.Module) -> bool:
    # By name, since several of timm's norm layers share no base class with torch's.
    return any("Norm" in kind.__name__ for kind in type(module).__mro__) and not hasattr(
        module, "parametrizations"
    )


class Normalization(nn.Module):
    """Applies a norm mode, and moves the stored statistics towards the target's.

    A pass only measures statistics. They are stored by ``commit``, once its outputs have proved
    finite. A batch of one has no statistics of its own, so it is normalised as in "running".
    """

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
            old, new = (_joined(moments) for moments in (stored, list(measured.values())))
            sizes = [len(mean) for mean, _ in stored]
            for part, blended in enumerate(_blend(old, new, self._rate(count))):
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
            measured[layer] = _moments(x.detach(), share, ranks)
            stored = layer.running_mean, layer.running_var
            return layer.normalize(x, *_blend(stored, measured[layer], self._rate(total)))
        if ranks.size == 1:
            # With a momentum of 1, torch's kernel hands back the batch's statistics for free.
            mean, var = (torch.zeros_like(layer.running_mean) for _ in range(2))
            y = F.batch_norm(x, mean, var, layer.weight, layer.bias, True, 1.0, layer.eps)
            measured[layer] = mean, var * (1 - x.shape[1] / x.numel())
            return y
        mean, var = _moments(x, share, ranks)
        measured[layer] = mean.detach(), var.detach()
        shape = (-1, *[1] * (x.ndim - 2))
        y = (x - mean.view(shape)) * (var + layer.eps).rsqrt().view(shape)
        if layer.weight is not None:
            y = y * layer.weight.view(shape) + layer.bias.view(shape)
        return y.to(x.dtype)

    def _rate(self, count: int) -> float:
        return min(1.0, count / min(max(self.seen + count, FEWEST_IMAGES), self.most_images))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.seen)

    def set_extra_state(self, state: Tensor) -> None:
        self.seen = int(state)


class TaperedNormalization(Normalization):
    """Corrects for the stream's style, and leaves its mix of classes alone.

    Deep statistics depend on which classes are present: on a stream of one class, normalising with
    them removes the class. Those of the first layer hardly do, so they measure the shift,

        s = Σ[(μ_stream − μ_source)² + (σ_stream − σ_source)²] / Σσ²_source,

    over its channels. A layer at depth d, from 0 to 1, moves the share min(1, s / 0.6)^(3d) of the
    way from the source's moments to the stream's. Style also differs between images, so the first
    layer goes on by the share min(1, s)² towards each image's own moments. Layers without spatial
    axes stay frozen.
    """

    most_images = MOST_TAPERED_IMAGES

    source: Tensor  # (2, channels of all layers): means and variances
    stream: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__("tapered")
        layers = self._layers(network)
        stored = [(layer.running_mean, layer.running_var) for layer in layers]
        if layers[0].own_share is None:
            layers[0].own_share = layers[0].running_mean.new_zeros(())
        self.sizes = [len(mean) for mean, _ in stored]
        self.register_buffer("source", torch.stack(_joined(stored)))
        self.register_buffer("stream", self.source.clone())
        self._pending: list[tuple[Tensor, Tensor]] = []  # The latest pass's (buffer, new values).

    @torch.no_grad()
    def commit(self, measured: Measured, count: int) -> None:
        if measured:
            buffers, values = zip(*self._pending, strict=True)
            torch._foreach_copy_(buffers, values)
        self.seen += count

    def _layers(self, network: nn.Module) -> list[BatchNorm]:
        return [layer for layer in batch_norms(network) if layer.spatial]

    def _policy(
        self, layers: list[BatchNorm], measured: Measured, share: float, total: int, ranks: Ranks
    ) -> Policy:
        sources, streams = (both.split(self.sizes, dim=1) for both in (self.source, self.stream))
        places = {layer: place for place, layer in enumerate(layers)}
        shift, self._pending = self.source.new_zeros(()), []

        def normalize(layer: BatchNorm, x: Tensor) -> Tensor:
            nonlocal shift
            source, old = sources[places[layer]], streams[places[layer]]
            depth = min(1.0, len(measured) / max(1, len(layers) - 1))
            measured[layer] = _moments(x.detach(), share, ranks)
            stream = torch.stack(_blend((old[0], old[1]), measured[layer], self._rate(total)))
            if depth == 0:
                gap = (stream[0] - source[0]) ** 2 + (stream[1].sqrt() - source[1].sqrt()) ** 2
                shift = (gap.sum() / (source[1] + layer.eps).sum()).clamp(max=1)
            mean, var = source.lerp(stream, (shift / FULL_SHIFT).clamp(max=1) ** (3 * depth))
            self._pending += [(old, stream), (layer.running_mean, mean), (layer.running_var, var)]
            if layer.own_share is None:
                return layer.normalize(x, mean, var)
            self._pending.append((layer.own_share, shift**2))
            return layer.normalize(x, mean, var, shift**2)

        return normalize


def normalization_for(mode: NormMode, network: nn.Module) -> Normalization:
    if mode in ("batch", "running"):  # Their statistics replace those of an earlier tapering.
        for layer in batch_norms(network):
            layer.own_share = None
    if mode != "tapered":
        return Normalization(mode)
    tapers = any(layer.spatial for layer in batch_norms(network))
    return TaperedNormalization(network) if tapers else Normalization("frozen")


def batch_norms(network: nn.Module) -> list[BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, BatchNorm)]


def _moments(x: Tensor, share: float, ranks: Ranks) -> Moments:
    """Each channel's mean and variance over all ranks. A rank's padding has a share of 0."""
    if x.requires_grad:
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


def _blend(old: Moments, new: Moments, rate: float) -> Moments:
    """The moments of a mixture: the gap between the two means is variance too."""
    gap = new[0] - old[0]
    return old[0] + rate * gap, old[1].lerp(new[1], rate) + rate * (1 - rate) * gap**2


def _joined(moments: list[Moments]) -> Moments:
    return torch.cat([mean for mean, _ in moments]), torch.cat([var for _, var in moments])
