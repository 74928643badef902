"""How an image of any size becomes a network's input."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, resize

from sfda.errors import InputError, within
from sfda.randomness import SampleRng


@dataclass(frozen=True)
class Preprocessing:
    """Resize to a square, crop, and normalise last.

    Args:
        image_size: The side of the network's input. Images of this size are taken as they are.
        mean: Subtracted from each channel of a [0, 1] image.
        std: Divides each channel.
        margin: How many pixels larger than ``image_size`` the square is before the crop.
        keep_aspect: Scale the shorter side and cut the longer, instead of squeezing the image.
        interpolation: How to resample.
        flips: Whether a mirrored image keeps its class. Digits and text do not.
    """

    image_size: int
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    margin: int = 0
    keep_aspect: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    flips: bool = True

    def __post_init__(self) -> None:
        within("image_size", self.image_size, 8, 4096)
        within("margin", self.margin, 0, 4096)
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise InputError("mean and std each need three numbers, and std must be above 0.")

    @property
    def side(self) -> int:
        """The side of the square that crops are taken from."""
        return self.image_size + self.margin

    def resize(self, images: Tensor) -> Tensor:
        """Bring (batch, 3, H, W) to (batch, 3, side, side)."""
        if images.shape[2:] == (self.image_size, self.image_size):
            before = self._centre
            return F.pad(images, (before, self.margin - before) * 2, mode="replicate")
        if images.is_floating_point():
            # Files are resampled in 8 bits, and a tensor must give the same pixels as its file.
            images = (images * 255).round().to(torch.uint8)
        size = [self.side] if self.keep_aspect else [self.side, self.side]
        resized = resize(images, size, InterpolationMode(self.interpolation))
        return center_crop(resized, [self.side, self.side]) if self.keep_aspect else resized

    def crop(self, images: Tensor, rng: SampleRng | None = None) -> Tensor:
        """Take the centre of resized images or, given ``rng``, a random crop and flip of each."""
        size = self.image_size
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
