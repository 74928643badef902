"""What a file's numbers mean: which of them is white, and whether a fourth band is transparency."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from PIL import Image

from sfda._utils.errors import InputError, check_choice

log = logging.getLogger(__name__)

Alpha = Literal["white", "ignore"]
WHITE_16_BITS = 2**16 - 1


class Levels(NamedTuple):
    """The range of the values in an image of more than 8 bits."""

    lowest: float
    bright: float  # The highest but for stray pixels.
    highest: float


@dataclass(frozen=True)
class PixelFormat:
    """How to bring an image to 8-bit RGB. What is left out is told from the images, or refused.

    Args:
        pixel_range: The values for black and white in images of more than 8 bits.
        alpha: Lay transparent pixels on ``white``, or ``ignore`` a band that is tagged as alpha.
        white: The value for white that ``settle`` found.
    """

    pixel_range: tuple[float, float] | None = None
    alpha: Alpha | None = None
    white: int | None = None

    def __post_init__(self) -> None:
        if self.alpha is not None:
            check_choice("alpha", self.alpha, Alpha)
        if self.pixel_range is not None:
            ends = tuple(self.pixel_range)
            if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
                raise InputError(f"pixel_range is black and then a higher white, got {ends}.")
            object.__setattr__(self, "pixel_range", ends)

    def settle(self, probes: Iterable[tuple[str, np.ndarray | None]]) -> Self:
        """Decide for a whole set from some of its images, since one alone may simply be dark.

        Args:
            probes: Paths with their samples, or with None for plain 8-bit images.
        """
        deep, banded, count = {}, [], 0
        for path, samples in probes:
            count += 1
            if samples is None:
                continue
            if not (self.pixel_range or self.white) and (levels := _levels(samples)):
                deep[path] = levels
            if self.alpha is None and _has_data_band(samples):
                banded.append(path)
        white = self.white
        if deep:
            lowest, bright, highest = zip(*deep.values(), strict=True)
            levels = Levels(min(lowest), max(bright), max(highest))
            white = _white_level(levels)
            if white is None and 4 * len(deep) >= count:
                raise InputError(f"In images such as {next(iter(deep))}, {_ask_range(levels)}")
            if white not in (None, WHITE_16_BITS):
                log.warning("Reading %s as white. --data.pixel_range sets another value.", white)
        if banded and 4 * len(banded) >= count:
            raise InputError(f"In images such as {banded[0]}, {_ASK_ALPHA}")
        return replace(self, alpha=self.alpha or "white", white=white)

    def to_rgb(self, samples: np.ndarray) -> np.ndarray:
        """Turn (H, W, bands), being grey or RGB and perhaps alpha, into (H, W, 3) in uint8."""
        if self.alpha is None and _has_data_band(samples):
            raise InputError(_ASK_ALPHA)
        if self.alpha == "ignore":
            samples = _colours(samples)
        if samples.dtype != np.uint8:
            black, white = self.pixel_range or (0, self._white_of(samples))
            shares = (np.nan_to_num(samples.astype(np.float32), nan=black) - black) / (
                white - black
            )
            samples = (shares.clip(0, 1) * 255).round().astype(np.uint8)
        if samples.shape[2] == 3:
            return samples
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return np.array(image.convert("RGB"))

    def _white_of(self, samples: np.ndarray) -> int:
        if (levels := _levels(samples)) is None:
            return 1 if samples.dtype.kind in "fb" else WHITE_16_BITS
        white = self.white or _white_level(levels)
        if white is None or not 0 <= levels.lowest <= levels.highest <= white:
            raise InputError(_ask_range(levels))
        return white


_ASK_ALPHA = (
    "the band that is tagged as alpha looks like data, such as infrared, and not like transparency."
    " Give --data.alpha ignore to drop it, or --data.alpha white to lay the image on white."
)


def _ask_range(levels: Levels) -> str:
    return (
        f"the values run from {levels.lowest:g} to {levels.highest:g}, so it is unclear which is "
        "white. Give black and white as --data.pixel_range, such as '[0,4095]' for 12 bits."
    )


def _colours(samples: np.ndarray) -> np.ndarray:
    return samples[..., : 3 if samples.shape[2] > 2 else 1]


def _levels(samples: np.ndarray) -> Levels | None:
    """None if the range is not in question: for 8 bits, floats in [0, 1], and a black image."""
    if samples.dtype in (np.uint8, bool):
        return None
    values = np.nan_to_num(_colours(samples)).ravel()
    lowest, highest = float(values.min()), float(values.max())
    if lowest >= 0 and highest <= (samples.dtype.kind == "f"):
        return None
    some = values[:: len(values) // 100_000 + 1]
    return Levels(lowest, float(np.quantile(some, 0.999)), highest)


def _white_level(levels: Levels) -> int | None:
    """The top of a camera's usual depth if the values end just there, or of 16 bits if in use."""
    if levels.lowest < 0:
        return None
    for white in (2**bits - 1 for bits in (8, 10, 12, 14)):
        if 0.99 * white <= levels.highest <= white:
            return white
    return WHITE_16_BITS if 2**14 <= levels.bright <= levels.highest <= WHITE_16_BITS else None


def _has_data_band(samples: np.ndarray) -> bool:
    """Whether alpha would fade a picture. True transparency is mostly clear or opaque."""
    if samples.shape[2] not in (2, 4):
        return False
    full = {"uint8": 255, "uint16": WHITE_16_BITS}.get(samples.dtype.name, 1)
    alpha, colours = samples[..., -1], _colours(samples)
    opaque, clear = alpha >= 0.98 * full, alpha <= 0.02 * full
    if opaque.any() and (opaque | clear).mean() >= 0.5:
        return False
    return bool((colours != colours[0, 0]).any())  # In one colour, alpha alone draws the picture.
