"""From an image file to the RGB pixels that a viewer would show."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sfda.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
            ".ppm", ".pgm")  # fmt: skip


def decode(path: str) -> Tensor:
    """Give (3, H, W) in uint8: upright, 16 bits scaled to 8, and transparency laid on white."""
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return torch.from_numpy(np.array(_to_rgb(image))).permute(2, 0, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its values are neither 16-bit integers nor floats in [0, 1]")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
