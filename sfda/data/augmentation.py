"""Augmented views: a different draw for each image, computed on whole batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from sfda._utils.errors import check_range
from sfda._utils.randomness import SampleRng
from sfda.data import image_ops

Operation = Callable[[Tensor, Tensor], Tensor]


class Augmentation(ABC):
    """Makes a view of images in [0, 1]. Two with equal settings make the same view."""

    @abstractmethod
    def __call__(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        """Map (batch, 3, H, W) floats to a new tensor; mirror only if ``flips`` allows it."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


class JitterAndWarp(Augmentation):
    """COMET's view: colour jitter, an affine warp, a mirror, a slight blur and noise.

    Brightness (0.6–1.4), contrast (0.7–1.3), saturation (0.5–1.5), hue (±0.06) and gamma (0.7–1.3)
    come in a random order. Rotation (±15°), scale (0.9–1.1), shift and mirror are one resampling.

    Args:
        shift: The largest shift, as a share of the side.
        blur: The largest deviation of the 5×5 Gaussian blur, in pixels.
        noise: The deviation of the Gaussian noise.
        padding: Whether to repeat or to reflect the edges.
    """

    def __init__(
        self,
        shift: float = 0.125,
        blur: float = 0.5,
        noise: float = 0.005,
        padding: Literal["border", "reflection"] = "border",
    ) -> None:
        self.shift = check_range("shift", shift, 0, 1)
        self.blur, self.noise, self.padding = (
            check_range("blur", blur),
            check_range("noise", noise),
            padding,
        )

    def __call__(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        images = self._warp(self._jitter(images, rng), rng, flips)
        sigma, start = rng.uniform("blur and noise", 2).to(images.device, non_blocking=True).T
        if self.blur:
            images = image_ops.gaussian_blur(images, (sigma * self.blur).clamp(min=1e-3))
        if self.noise:
            size = images[0].numel()
            windows = _noise_pool(size, images.device).unfold(0, size, 1)
            images.add_(windows[(start * size).long()].view(images.shape), alpha=self.noise)
        return images.clamp_(0, 1)

    def _jitter(self, images: Tensor, rng: SampleRng) -> Tensor:
        operations, middles, spans = zip(*_JITTER, strict=True)
        spread = 2 * rng.uniform("jitter", len(_JITTER)) - 1
        amounts = torch.tensor(middles) + spread * torch.tensor(spans)
        images = images.clone(memory_format=torch.contiguous_format)
        apply_in_random_order(images, operations, amounts, rng)
        return images

    def _warp(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        turn, zoom, right, down, side = (2 * rng.uniform("warp", 5) - 1).T
        angle, scale = turn * math.radians(15), 1 + 0.1 * zoom
        cos, sin = angle.cos() / scale, angle.sin() / scale
        linear = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)
        offset = -linear @ (2 * self.shift * torch.stack([right, down], dim=1))[:, :, None]
        if flips:
            linear[:, :, 0] *= torch.where(side < 0, -1, 1)[:, None]
        return image_ops.warp(images, torch.cat([linear, offset], dim=2), self.padding)


_JITTER: list[tuple[Operation, float, float]] = [
    (image_ops.brightness, 1, 0.4),
    (image_ops.contrast, 1, 0.3),
    (image_ops.saturation, 1, 0.5),
    (image_ops.hue, 0, 0.06),
    (image_ops.gamma, 1, 0.3),
]


def apply_in_random_order(
    images: Tensor, operations: Sequence[Operation], amounts: Tensor, rng: SampleRng
) -> None:
    """Give each image every operation, in place. ``amounts`` (batch, operations) is on the host."""
    for choices in rng.uniform("jitter order", len(operations)).argsort(dim=1).T:
        apply_chosen(images, operations, choices, amounts.gather(1, choices[:, None])[:, 0])


def apply_chosen(
    images: Tensor, operations: Sequence[Operation], choices: Tensor, amounts: Tensor
) -> None:
    """Give each image the operation it chose, in place. ``choices`` is on the host."""
    order = choices.argsort(stable=True)
    sizes = choices.bincount(minlength=len(operations)).tolist()
    rows, amounts = (item.to(images.device, non_blocking=True) for item in (order, amounts[order]))
    groups = zip(operations, rows.split(sizes), amounts.view(-1, 1, 1, 1).split(sizes), strict=True)
    for operation, group, amount in groups:
        if len(group):
            images.index_copy_(0, group, operation(images.index_select(0, group), amount))


@lru_cache(maxsize=4)
def _noise_pool(size: int, device: torch.device) -> Tensor:
    """Each image takes its noise from a random window of this: far cheaper than fresh draws."""
    return torch.randn(2 * size, generator=torch.Generator().manual_seed(0)).to(device)
