"""From an image file to the RGB pixels that a viewer would show."""

import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.data.pixels import PixelFormat

# Pillow reads HEIC and JPEG XL only with a plug-in. They are listed so as to be reported.
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
            ".ppm", ".pgm", ".jp2", ".heic", ".heif", ".jxl")  # fmt: skip
MAX_PIXELS = 160_000_000
ROW_MARK = "#"  # In "fog.npy#7".
PROBES = 32

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END_OF_JPEG = b"\xff\xd9"
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def decode(
    source: str | PathLike[str] | Image.Image | np.ndarray,
    side: int = 0,
    pixel_format: PixelFormat | None = None,
) -> Tensor:
    """Give (3, H, W) in uint8: upright, scaled to 8 bits, and with transparency laid on white.

    Args:
        source: A path, a PIL image, or an array (H, W) or (H, W, bands). It stays as it is.
        side: The side that it will be resized to. A large JPEG file is then decoded at a half, a
            quarter or an eighth of its size, as long as that leaves twice the side.
        pixel_format: What its numbers mean, where the image alone does not tell.
    """
    if _is_unread_file(source):
        source = source.filename  # type: ignore[union-attr]
    name = f" {os.fspath(source)}" if isinstance(source, str | PathLike) else ""
    try:
        pixels = (pixel_format or PixelFormat()).to_rgb(_samples(source, side))
    except MemoryError:
        raise
    except Exception as error:  # On damaged files, decoders raise errors of every kind.
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or in no format that Pillow reads"
        raise InputError(f"Cannot read the image{name}: {reason}") from error
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def probe(paths: Sequence[str]) -> Iterator[tuple[str, np.ndarray | None]]:
    """What ``PixelFormat.settle`` needs of some of the files. Plain ones are not decoded."""
    for path in paths[:: len(paths) // PROBES + 1]:
        with suppress(Exception), _open(path) as image:  # A run reports it when it gets there.
            is_plain = image.mode in ("1", "L", "P", "RGB", "CMYK") and not _is_deep_colour(image)
            yield path, None if is_plain else _samples(path, 0)


def file_of(path: str) -> str:
    """The file that holds an image: its path, without the row of an array."""
    file, _, row = path.rpartition(ROW_MARK)
    return file if file.endswith(".npy") and row.isdigit() else path


def open_array(file: str) -> np.ndarray:
    """Map a .npy file into memory, once for as long as it stays the same."""
    status = os.stat(file)
    return _mapped(file, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=32)
def _mapped(file: str, version: tuple[int, ...]) -> np.ndarray:
    return np.load(file, mmap_mode="r", allow_pickle=False)


def _is_unread_file(source: Any) -> bool:
    """Whether this is what ``Image.open`` gave for a path, and so is best read as that path is."""
    is_unread = getattr(source, "tile", None) and source.tell() == 0
    return bool(is_unread) and os.path.isfile(source.filename)


def _samples(source: str | PathLike[str] | Image.Image | np.ndarray, side: int) -> np.ndarray:
    """An image's numbers as (H, W, bands): grey or RGB, and perhaps alpha."""
    if isinstance(source, Image.Image):
        return _upright_samples(source)
    if isinstance(source, np.ndarray):
        samples = np.atleast_3d(np.array(source))
        if source.ndim not in (2, 3) or samples.shape[2] > 4 or not samples.size:
            raise ValueError(f"an array must be (H, W) or (H, W, 1 to 4), got {source.shape}")
        return samples
    path = os.fspath(source)
    if (file := file_of(path)) != path:
        return np.array(open_array(file)[int(path[len(file) + 1 :])])
    with _open(path, side) as image:
        if _is_deep_colour(image):
            return _upright_samples(image).astype(np.uint16) << 8 | _low_bytes(path)
        try:
            return _upright_samples(image)
        except OSError:
            if image.format in ("JPEG", "MPO") and (whole := _with_end(path, side)) is not None:
                return whole
            raise


@contextmanager
def _open(file: str | io.BytesIO, side: int = 0) -> Iterator[Image.Image]:
    # Pillow warns from a lower limit than ours.
    quietly = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with quietly, Image.open(file, formats=_formats()) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}×{image.height} is over {MAX_PIXELS:,} pixels")
        if side:
            image.draft(None, (2 * side, 2 * side))
        yield image


@cache
def _formats() -> list[str]:
    """Those of our suffixes alone: for some others, Pillow would start an outside program."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known))


def _upright_samples(image: Image.Image) -> np.ndarray:
    image.load()
    with suppress(Exception):  # A picture is readable whatever its EXIF data holds.
        if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return np.atleast_3d(np.array(image))


def _is_deep_colour(image: Any) -> bool:
    """Whether the file has 16 bits for each colour, of which Pillow keeps the high byte."""
    return image.format in ("PNG", "TIFF") and any(
        _DEEP_COLOUR.fullmatch(_raw_mode(tile.args)) for tile in image.tile
    )


def _low_bytes(path: str) -> np.ndarray:
    """Decode a file of 16-bit colours with its byte order swapped."""

    def swapped(args: Any) -> Any:
        mode = _raw_mode(args)
        mode = mode[:-1] + _OTHER_BYTE[mode[-1]]
        return mode if isinstance(args, str) else (mode, *args[1:])

    image: Any
    with _open(path) as image:
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
        return _upright_samples(image)


def _raw_mode(args: Any) -> str:
    return args if isinstance(args, str) else args[0]


def _with_end(path: str, side: int) -> np.ndarray | None:
    """Decode a JPEG file that lacks its end marker; None if it lacks pixels too.

    The decoder makes up missing pixels from whatever follows, so two fillers then differ.
    """
    content, pictures = Path(path).read_bytes().rstrip(b"\xff"), []
    for filler in (b"", b"\x55" * 256):
        with _open(io.BytesIO(content + filler + _END_OF_JPEG), side) as image:
            pictures.append(_upright_samples(image))
    return pictures[0] if np.array_equal(pictures[0], pictures[1]) else None
