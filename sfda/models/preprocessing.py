"""How an image of any size becomes a network's input."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, resize

from sfda._utils.errors import InputError, check_range
from sfda._utils.randomness import SampleRng

LONGEST_ASPECT = 8


@dataclass(frozen=True)
class Preprocessing:
    """Resize to a square, crop, and normalise last.

    Args:
        image_size: The side of the network's input. Images of this size are taken as they are.
            With None, all are.
        mean: Subtracted from each channel of a [0, 1] image.
        std: Divides each channel.
        margin: How many pixels larger than ``image_size`` the square is before the crop.
        keep_aspect: Scale the shorter side and cut the longer, instead of squeezing the image.
        interpolation: How to resample.
        flips: Whether a mirrored image keeps its class. Digits and text do not.
        channels: 1 for a network that reads grey images.
    """

    image_size: int | None
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    margin: int = 0
    keep_aspect: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    flips: bool = True
    channels: int = 3

    def __post_init__(self) -> None:
        if self.image_size is not None:
            if not isinstance(self.image_size, int):
                raise InputError(f"image_size is the side of a square, got {self.image_size!r}.")
            check_range("image_size", self.image_size, 8, 4096)
        check_range("margin", self.margin, 0, 4096 if self.image_size else 0)
        if self.channels not in (1, 3) or self.interpolation not in ("bilinear", "bicubic"):
            raise InputError("channels must be 1 or 3, and interpolation bilinear or bicubic.")
        for name in ("mean", "std"):
            values = np.ravel(np.asarray(getattr(self, name), float)).tolist()
            values = values[:1] * self.channels if len(set(values)) == 1 else values
            if len(values) != self.channels or not all(map(math.isfinite, values)):
                raise InputError(f"{name} needs one number, or one for each channel: got {values}.")
            object.__setattr__(self, name, tuple(values))
        if min(self.std) <= 0:
            raise InputError(f"std must be above 0, got {self.std}.")

    @property
    def side(self) -> int:
        """The side of the square that crops are taken from; 0 without an ``image_size``."""
        return (self.image_size or 0) + self.margin

    @property
    def resized_shape(self) -> tuple[int, int]:
        """The height and width that ``resize`` gives; zeros without an ``image_size``."""
        return self.side, self.side

    def resize(self, images: Tensor) -> Tensor:
        """Bring (batch, 3, H, W) to (batch, 3, side, side)."""
        fits = images.shape[2:] == (self.image_size, self.image_size)
        if self.image_size is None or (fits and not self.margin):
            return images
        if fits:
            before = self._centre
            return F.pad(images, (before, self.margin - before) * 2, mode="replicate")
        if images.is_floating_point():
            # Files are resampled in 8 bits, and a tensor must give the same pixels as its file.
            images = (images * 255).round().to(torch.uint8)
        if self.keep_aspect:  # Scaled whole, a thin strip would fill the memory.
            longest = LONGEST_ASPECT * min(images.shape[2:])
            images = center_crop(images, [min(length, longest) for length in images.shape[2:]])
        size = [self.side] if self.keep_aspect else [self.side, self.side]
        resized = resize(images, size, InterpolationMode(self.interpolation))
        return center_crop(resized, [self.side, self.side]) if self.keep_aspect else resized

    def crop(self, images: Tensor, rng: SampleRng | None = None) -> Tensor:
        """Take the centre of resized images or, given ``rng``, a random crop and flip of each."""
        size = self.image_size or max(images.shape[2:])
        if rng is None or not len(images):
            start = self._centre
            return images[:, :, start : start + size, start : start + size]
        draws = rng.uniform("crop", 3)
        corners = (draws[:, :2] * (self.margin + 1)).long().to(images.device, non_blocking=True)
        if self.margin:
            windows = images.unfold(2, size, 1).unfold(3, size, 1)
            rows = torch.arange(len(images), device=images.device)
            images = windows[rows, :, corners[:, 0], corners[:, 1]]
        if self.flips:
            flipped = (draws[:, 2] < 0.5).to(images.device, non_blocking=True)
            images = torch.where(flipped[:, None, None, None], images.flip(3), images)
        return images

    @property
    def _centre(self) -> int:
        return round(self.margin / 2)


def to_unit_range(images: Tensor) -> Tensor:
    return images.float() if images.is_floating_point() else images.float().div_(255)


def check_images(images: object) -> Tensor:
    """Return images that came from outside as (batch, 3, H, W), or say what is wrong with them."""
    if not isinstance(images, Tensor):
        raise InputError(f"Images must be a tensor (batch, 3, H, W), got {type(images).__name__}.")
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.numel():
        raise InputError(f"Images must have the shape (batch, 3, H, W), got {tuple(images.shape)}.")
    if images.is_floating_point():
        low, high = torch.stack(images.aminmax()).tolist()
        # Resampling can overshoot a little; normalised images overshoot by far.
        if not -0.1 <= low <= high <= 1.1:
            raise InputError(
                f"Float images must lie in [0, 1], got {low:.3g} to {high:.3g}. "
                "Leave normalising to the model."
            )
        images = images.detach().float().clamp(0, 1)
    elif images.dtype != torch.uint8:
        raise InputError(f"Images must be uint8 or float, got {images.dtype}.")
    return images.expand(-1, 3, -1, -1)
