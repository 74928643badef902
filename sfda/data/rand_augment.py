"""RandAugment, with its own operations for each image of a batch."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import autocontrast, equalize

from sfda._utils.errors import check_choice, check_range
from sfda._utils.randomness import SampleRng
from sfda.data import image_ops
from sfda.data.augmentation import Augmentation, Operation, apply_chosen

Padding = Literal["zeros", "border", "reflection"]

FULL_MAGNITUDE = 30


def _sharpness(images: Tensor, level: Tensor) -> Tensor:
    smooth, inner = images.clone(), (..., slice(1, -1), slice(1, -1))
    smooth[inner] = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * images[inner]) / 13
    return image_ops.blend(images, smooth, 1 + 0.9 * level)


def _posterize(images: Tensor, level: Tensor) -> Tensor:
    step = (4 * level.abs()).round().exp2()
    return images.mul_(255).round_().div_(step).floor_().mul_(step).div_(255)


# Each takes a level in [-1, 1]: the share of the full magnitude, with a random sign.
COLOUR: dict[str, Operation] = {
    "Identity": lambda images, _: images,
    "Brightness": lambda images, level: image_ops.brightness(images, 1 + 0.9 * level),
    "Color": lambda images, level: image_ops.saturation(images, 1 + 0.9 * level),
    "Contrast": lambda images, level: image_ops.contrast(images, 1 + 0.9 * level),
    "Sharpness": _sharpness,
    "Posterize": _posterize,
    "Solarize": lambda images, level: images.where(images < 1 - level.abs(), 1 - images),
    "AutoContrast": lambda images, _: autocontrast(images),
    "Equalize": lambda images, _: equalize(images),
    "Invert": lambda images, _: 1 - images,
}
# The full shear factors, shares of the side, and angle.
GEOMETRY = {
    "ShearX": 0.3,
    "ShearY": 0.3,
    "TranslateX": 150 / 331,
    "TranslateY": 150 / 331,
    "Rotate": math.radians(30),
}
OPERATIONS = [*COLOUR, *GEOMETRY]


class RandAugment(Augmentation):
    """Cubuk et al. (2020), with torchvision's 14 operations and ranges. It never mirrors.

    Unlike torchvision's, it draws for each image, and an image's geometric operations are one
    bilinear resampling after its colour operations.

    Args:
        num_ops: How many operations an image gets, drawn with replacement.
        magnitude: Their strength, from 0 to 30.
        vary: Draw each operation's strength uniformly from 0 to ``magnitude``.
        padding: What lies beyond the edges: black, the edge repeated, or the image reflected.
        invert: Add the negative of the image as a 15th operation, as timm's RandAugment does.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: float = 9,
        vary: bool = False,
        padding: Padding = "border",
        invert: bool = True,
    ) -> None:
        check_choice("padding", padding, Padding)
        self.num_ops = int(check_range("num_ops", num_ops, 1, 100))
        self.magnitude = check_range("magnitude", magnitude, 0, FULL_MAGNITUDE)
        self.vary, self.padding, self.invert = vary, padding, invert

    def __call__(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        pool = [index for index, name in enumerate(OPERATIONS) if self.invert or name != "Invert"]
        choices = torch.tensor(pool)[(rng.uniform("operations", self.num_ops) * len(pool)).long()]
        spread = 2 * rng.uniform("levels", self.num_ops) - 1
        levels = spread if self.vary else torch.ones(()).copysign(spread)
        return self.apply(images, choices, levels * self.magnitude / FULL_MAGNITUDE)

    def apply(self, images: Tensor, choices: Tensor, levels: Tensor) -> Tensor:
        """Run the ``OPERATIONS`` that ``choices`` (batch, steps) index, on square images."""
        images = images.clone(memory_format=torch.contiguous_format)
        geometric, matrices = choices >= len(COLOUR), torch.eye(3)
        for choice, skipped, level in zip(choices.T, geometric.T, levels.T, strict=True):
            apply_chosen(images, list(COLOUR.values()), choice.masked_fill(skipped, 0), level)
            matrices = matrices @ _matrices(choice, level, images.shape[3])
        moved = geometric.any(dim=1).nonzero()[:, 0]
        if len(moved):
            rows = moved.to(images.device, non_blocking=True)
            warped = image_ops.warp(images.index_select(0, rows), matrices[moved, :2], self.padding)
            images.index_copy_(0, rows, warped.clamp_(0, 1))
        return images


def _matrices(choice: Tensor, level: Tensor, side: int) -> Tensor:
    """Maps (batch, 3, 3) from output to input points. An image has at most one of the amounts."""
    chosen = F.one_hot(choice, len(OPERATIONS))[:, len(COLOUR) :]
    amounts = chosen * level[:, None] * torch.tensor(list(GEOMETRY.values()))
    shear_x, shear_y, _, _, angle = amounts.T
    right, down = (amounts[:, 2:4].T * side).trunc() * 2 / side  # By whole pixels.
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    # A shear holds the top left corner, (-1, -1), in place.
    across = [cos, shear_x - sin, shear_x - right]
    along = [shear_y + sin, cos, shear_y - down]
    return torch.stack([*across, *along, zero, zero, zero + 1], dim=1).view(-1, 3, 3)
