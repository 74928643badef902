"""Image operations with an amount per image.

Images are (batch, 3, H, W) in [0, 1] and amounts (batch, 1, 1, 1). An operation may overwrite
its input.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    """A factor of 1 keeps ``images``, 0 gives ``other``, and more than 1 moves away from it."""
    return images.mul_(factor).add_(other * (1 - factor)).clamp_(0, 1)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return images.mul_(factor).clamp_(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return blend(images, grey(images).mean(dim=(2, 3), keepdim=True), factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return blend(images, grey(images), factor)


def gamma(images: Tensor, exponent: Tensor) -> Tensor:
    # Several times as fast as pow on a CPU; the floor keeps log off its slow path for zeros.
    return images.clamp_(min=1e-12).log_().mul_(exponent).exp_()


def hue(images: Tensor, turn: Tensor) -> Tensor:
    """Rotate the HSV hue by a share of the full circle."""
    red, green, blue = images.split(1, dim=1)
    high = images.amax(dim=1, keepdim=True)
    chroma = high - images.amin(dim=1, keepdim=True)
    not_red = torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(high == red, green - blue, not_red).div_(chroma.clamp(min=1e-12))
    # A channel falls from `high` by `chroma` as the hue goes from 1 to 2 sixths away from its own.
    own = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    laps = (sixths + (6 * turn - own)).div_(6)
    distance = laps.sub_(laps.round()).abs_().mul_(6)
    return distance.sub_(1).clamp_(0, 1).mul_(chroma.neg_()).add_(high)


def warp(images: Tensor, matrices: Tensor, padding: str) -> Tensor:
    """Resample bilinearly. ``matrices`` (batch, 2, 3) map output to input points, in [-1, 1]."""
    matrices = matrices.to(images.device, non_blocking=True)[:, None, None]
    down, across = (
        (2 * torch.arange(size, device=images.device) + 1) / size - 1 for size in images.shape[2:]
    )
    # F.affine_grid gives the same, through a slow product with a three-wide matrix.
    rows = matrices[..., 1] * down[:, None, None] + matrices[..., 2]
    grid = rows + matrices[..., 0] * across[:, None]
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur with a 5×5 kernel and a deviation per image, shape (batch,)."""
    offsets = torch.arange(-2, 3, device=images.device)
    taps = (-0.5 * (offsets / sigma[:, None]) ** 2).softmax(dim=1)
    # Taps this small change no pixel, and their denormal products are very slow on a CPU.
    taps = taps.where(taps > 1e-8, 0).T[:, :, None, None, None]
    images = F.pad(images, (2, 2, 2, 2), mode="reflect")
    for axis in (2, 3):
        size = images.shape[axis] - 4
        blurred = images.narrow(axis, 0, size) * taps[0]
        for offset in range(1, 5):
            blurred.addcmul_(images.narrow(axis, offset, size), taps[offset])
        images = blurred
    return images
