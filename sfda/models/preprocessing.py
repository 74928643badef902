"""How an image of any size becomes a network's input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, resize, rgb_to_grayscale

from sfda._utils.errors import InputError, abbreviate, check_range
from sfda._utils.randomness import SampleRng

Size = int | tuple[int, int]
"""One number for both axes, or the height and the width."""

LONGEST_ASPECT = 8
INTERPOLATIONS = {
    "bilinear": InterpolationMode.BILINEAR,
    "bicubic": InterpolationMode.BICUBIC,
    "nearest": InterpolationMode.NEAREST_EXACT,  # Pillow's nearest.
}
RESIZING = ("margin", "keep_aspect", "interpolation", "floor_crop")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop, and normalise last.

    Args:
        image_size: The network's input: a side, or (height, width). Images of this size are taken
            as they are. With None, all are.
        mean: Subtracted from each channel of a [0, 1] image.
        std: Divides each channel.
        margin: How many pixels larger than ``image_size`` an image is before the crop.
        keep_aspect: Scale the shorter side and crop the longer, instead of squeezing the image.
        interpolation: How to resample.
        flips: Whether a mirrored image keeps its class. Digits and text do not.
        channels: 1 for a network that reads grey images.
        floor_crop: Round the centre crop's offset down, as transformers does. torchvision and
            timm round it to the nearest.
        bgr: The network reads blue first, as OpenCV does. ``mean`` and ``std`` are in that order.

    Example:
        >>> print(Preprocessing((64, 256), mean=0.5, std=0.25))
        resize to 64×256 (bilinear); RGB in [0, 1], mean 0.5, std 0.25
    """

    image_size: Size | None
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    margin: Size = 0
    keep_aspect: bool = False
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    flips: bool = True
    channels: int = 3
    floor_crop: bool = False
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.image_size is not None:
            object.__setattr__(self, "image_size", checked_size("image_size", self.image_size))
        most = 4096 if self.image_size else 0
        object.__setattr__(self, "margin", checked_size("margin", self.margin, 0, most))
        if self.channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, got {self.channels!r}.")
        if self.interpolation not in INTERPOLATIONS:
            raise InputError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}.")
        for name in ("mean", "std"):
            values = np.ravel(np.asarray(getattr(self, name), float)).tolist()
            values = values[:1] * self.channels if len(set(values)) == 1 else values
            if len(values) != self.channels or not all(map(math.isfinite, values)):
                raise InputError(f"{name} needs one number, or one for each channel: got {values}.")
            object.__setattr__(self, name, tuple(values))
        if min(self.std) <= 0:
            raise InputError(f"std must be above 0, got {self.std}.")

    def __str__(self) -> str:
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        mean, std = (
            f"{values[0]:g}" if len(set(values)) == 1 else f"[{','.join(f'{v:g}' for v in values)}]"
            for values in (self.mean, self.std)
        )
        return f"{self.describe_resizing()}; {colours} in [0, 1], mean {mean}, std {std}"

    def describe_resizing(self) -> str:
        if self.image_size is None:
            return "no resizing"
        size, resized = ("{}×{}".format(*shape) for shape in (self.shape, self.resized_shape))
        if self.keep_aspect:
            is_square = len(set(self.resized_shape)) == 1
            target = f"the shorter side to {self.side}" if is_square else f"to cover {resized}"
        else:
            target = f"to {resized}"
        crop = f", crop the central {size}" if self.keep_aspect or self.margin else ""
        return f"resize {target} ({self.interpolation}){crop}"

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the network's input; zeros without an ``image_size``."""
        return pair(self.image_size or 0)

    @property
    def resized_shape(self) -> tuple[int, int]:
        """The height and width that crops are taken from; zeros without an ``image_size``."""
        (height, width), margins = self.shape, pair(self.margin)
        return height + margins[0], width + margins[1]

    @property
    def side(self) -> int:
        """The longer side of ``resized_shape``."""
        return max(self.resized_shape)

    def resize(self, images: Tensor) -> Tensor:
        """Bring (batch, 3, H, W) to ``resized_shape``."""
        fits = images.shape[2:] == self.shape
        if self.image_size is None or (fits and not self.margin):
            return images
        if fits:
            (top, left), (rows, columns) = self._corner, pair(self.margin)
            return F.pad(images, (left, columns - left, top, rows - top), mode="replicate")
        if images.is_floating_point():
            # Files are resampled in 8 bits, and a tensor must give the same pixels as its file.
            images = (images * 255).round().to(torch.uint8)
        if self.keep_aspect:
            return self._cover(images)
        return resize(images, list(self.resized_shape), INTERPOLATIONS[self.interpolation])

    def crop(self, images: Tensor, rng: SampleRng | None = None) -> Tensor:
        """Take the centre of resized images or, given ``rng``, a random crop and flip of each."""
        height, width = self.shape if self.image_size else images.shape[2:]
        if rng is None or not len(images):
            top, left = self._corner
            return images[:, :, top : top + height, left : left + width]
        draws = rng.uniform("crop", 3)
        if self.margin:
            corners = (draws[:, :2] * (torch.tensor(pair(self.margin)) + 1)).long()
            corners = corners.to(images.device, non_blocking=True)
            windows = images.unfold(2, height, 1).unfold(3, width, 1)
            rows = torch.arange(len(images), device=images.device)
            images = windows[rows, :, corners[:, 0], corners[:, 1]]
        if self.flips:
            flipped = (draws[:, 2] < 0.5).to(images.device, non_blocking=True)
            images = torch.where(flipped[:, None, None, None], images.flip(3), images)
        return images

    def convert_colours(self, images: Tensor) -> Tensor:
        """Bring float RGB images to the channels that the network reads."""
        if self.channels == 1:
            return rgb_to_grayscale(images)
        return images.flip(1) if self.bgr else images

    def _cover(self, images: Tensor) -> Tensor:
        """Scale both axes alike until they reach ``resized_shape``, and crop the excess."""
        (height, width), (h, w) = self.resized_shape, images.shape[2:]
        # Scaled whole, a thin strip would fill the memory.
        h = min(h, math.ceil(LONGEST_ASPECT * w * height / width))
        w = min(w, math.ceil(LONGEST_ASPECT * h * width / height))
        scaled = [max(height, width * h // w), max(width, height * w // h)]
        images = resize(center_crop(images, [h, w]), scaled, INTERPOLATIONS[self.interpolation])
        # So that this crop and the later one together make one centre crop.
        top, left = (
            self._half(length - size) - start
            for length, size, start in zip(scaled, self.shape, self._corner, strict=True)
        )
        return images[:, :, top : top + height, left : left + width]

    @property
    def _corner(self) -> tuple[int, int]:
        rows, columns = pair(self.margin)
        return self._half(rows), self._half(columns)

    def _half(self, excess: int) -> int:
        return excess // 2 if self.floor_crop else round(excess / 2)


def with_given(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the fields that a user gave over a model's own.

    A given size stands for a plain resize to it, so the model's own way of resizing is dropped.

    >>> with_given({"image_size": 224, "margin": 32, "flips": False}, {"image_size": 96})
    {'image_size': 96, 'flips': False}
    """
    known = [field.name for field in fields(Preprocessing)]
    if odd := sorted(set(given) - set(known)):
        raise InputError(f"No option {abbreviate(odd)}: the options are {', '.join(known)}.")
    if np.min(given.get("mean", 0)) > 1:
        raise InputError("mean and std are for pixels in [0, 1]: divide both by 255.")
    dropped = RESIZING if "image_size" in given else ()
    return {name: value for name, value in own.items() if name not in dropped} | dict(given)


def checked_size(name: str, size: Any, low: int = 8, high: int = 4096) -> Size:
    """Bring a side, or a height and a width, into one form: a square is one number."""
    sides = np.ravel(size).tolist()
    if len(sides) not in (1, 2) or any(type(side) is not int for side in sides):
        raise InputError(f"{name} is a side, or a height and a width, in pixels: got {size!r}.")
    for side in sides:
        check_range(name, side, low, high)
    return sides[0] if len(set(sides)) == 1 else tuple(sides)


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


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
