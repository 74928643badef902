"""From an image file to the RGB pixels that a viewer would show."""

import os
import warnings
from functools import cache, lru_cache

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from sfda._utils.errors import InputError

# Pillow reads HEIC and JPEG XL only with a plug-in. They are listed so as to be reported.
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
            ".ppm", ".pgm", ".jp2", ".heic", ".heif", ".jxl")  # fmt: skip
MAX_PIXELS = 160_000_000
ROW_MARK = "#"  # In "fog.npy#7".


def decode(path: str, side: int = 0) -> Tensor:
    """Give (3, H, W) in uint8: upright, 16 bits scaled to 8, and transparency laid on white.

    If it will be resized to ``side``, a large JPEG file is decoded at a half, a quarter or an
    eighth of its size, as long as that leaves twice the side.
    """
    file, _, row = path.rpartition(ROW_MARK)
    try:
        is_row = file.endswith(".npy") and row.isdigit()
        pixels = np.array(open_array(file)[int(row)]) if is_row else _read_pixels(path, side)
    except MemoryError:
        raise
    except Exception as error:  # On damaged files, decoders raise errors of every kind.
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or in no format that Pillow reads"
        raise InputError(f"Cannot read the image {path}: {reason}") from error
    return torch.from_numpy(pixels).permute(2, 0, 1)


def open_array(file: str) -> np.ndarray:
    """Map a .npy file into memory, once for as long as it stays the same."""
    status = os.stat(file)
    return _mapped(file, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=32)
def _mapped(file: str, version: tuple[int, ...]) -> np.ndarray:
    return np.load(file, mmap_mode="r", allow_pickle=False)


def _read_pixels(path: str, side: int) -> np.ndarray:
    # Pillow warns from a lower limit than ours.
    quietly = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with quietly, Image.open(path, formats=_formats()) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}×{image.height} is over {MAX_PIXELS:,} pixels")
        if side:
            image.draft(None, (2 * side, 2 * side))
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(_to_rgb(image))


@cache
def _formats() -> list[str]:
    """Those of our suffixes alone: for some others, Pillow would start an outside program."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its values are neither 16-bit integers nor floats in [0, 1]")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
