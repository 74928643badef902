"""The norm mode that corrects more deeply as the shift grows."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sfda._utils.ranks import Ranks
from sfda.models.norm import (
    BatchNorm,
    Measured,
    Normalization,
    NormMode,
    Policy,
    batch_moments,
    batch_norms,
    blend,
    joined,
)

# Tapered statistics are slower, so that a long run of one class does not become the norm.
MOST_TAPERED_IMAGES = 8192
# From this shift in the first layer on, every layer takes the stream's statistics.
FULL_SHIFT = 0.6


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
        self.register_buffer("source", torch.stack(joined(stored)))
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
            measured[layer] = batch_moments(x.detach(), share, ranks)
            stream = torch.stack(blend((old[0], old[1]), measured[layer], self._rate(total)))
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


def restore_own_shares(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Make the buffers that only a tapered network's ``weights`` hold, ahead of loading them."""
    for name, layer in network.named_modules():
        if isinstance(layer, BatchNorm):
            layer.own_share = weights.get(f"{name}.own_share")
