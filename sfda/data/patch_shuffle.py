"""A view that keeps an image's textures and destroys its shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda._utils.randomness import SampleRng
from sfda.data.augmentation import Augmentation


class PatchShuffle(Augmentation):
    """DeYO's view: a grid of patches in a random order.

    An image whose sides the grid does not divide is resized to fit, and back.

    Args:
        grid: The number of patches along each side.
    """

    def __init__(self, grid: int = 4) -> None:
        self.grid = int(check_range("grid", grid, 2, 64))

    def __call__(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        grid, shape = self.grid, tuple(images.shape[2:])
        height, width = (max(1, side // grid) for side in shape)
        fitted = _resize(images, (grid * height, grid * width))
        patches = fitted.reshape(-1, 3, grid, height, grid, width)
        order = rng.uniform("patch order", grid**2).argsort(dim=1).view(-1, grid, grid)
        order = order.to(images.device, non_blocking=True)
        rows = torch.arange(len(images), device=images.device)[:, None, None]
        moved = patches[rows, :, order // grid, :, order % grid]  # (batch, grid, grid, 3, h, w)
        return _resize(moved.permute(0, 3, 1, 4, 2, 5).reshape(fitted.shape), shape)


def _resize(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    if images.shape[2:] == shape:
        return images
    return F.interpolate(images, shape, mode="bilinear", antialias=True).clamp_(0, 1)
