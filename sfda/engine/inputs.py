"""Images as a program has them, turned into one resized batch."""

from collections.abc import Iterable, Sequence
from os import PathLike

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sfda._utils.errors import InputError, abbreviate
from sfda.data.decoding import decode
from sfda.data.names import match_classes
from sfda.models.preprocessing import Preprocessing, check_images, to_unit_range
from sfda.types import UNKNOWN

OneImage = Tensor | np.ndarray | Image.Image | str | PathLike[str]
Images = OneImage | Iterable[OneImage]
"""One image or several. Tensors are ([batch,] 3, H, W), and arrays ([batch,] H, W, channels)."""


def resized_batch(images: Images, preprocessing: Preprocessing) -> Tensor:
    """Decode and resize each image as the loader does a file."""
    parts = [preprocessing.resize(part) for part in _tensors(images, preprocessing.side)]
    if not parts:
        raise InputError("There are no images in this batch.")
    if len({part.shape[2:] for part in parts}) > 1:
        raise InputError("These images differ in size, so the model needs an `image_size`.")
    if any(part.is_floating_point() for part in parts):
        parts = [to_unit_range(part) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].device) for part in parts])


def _tensors(images: object, side: int) -> Iterable[Tensor]:
    if isinstance(images, Tensor):
        yield check_images(images[None] if images.ndim == 3 else images)
    elif isinstance(images, np.ndarray) and images.dtype.kind in "biuf":
        if not (images.ndim == 2 or (images.ndim in (3, 4) and images.shape[-1] <= 4)):
            raise InputError(
                f"An array must have the shape ([batch,] H, W, channels), got {images.shape}. "
                "For channels first, pass a tensor."
            )
        yield from (decode(one)[None] for one in (images if images.ndim == 4 else [images]))
    elif isinstance(images, Image.Image | str | PathLike):
        yield decode(images, side)[None]
    elif isinstance(images, Iterable) and not isinstance(images, bytes | dict):
        yield from (part for image in images for part in _tensors(image, side))
    else:
        kind = type(images).__name__
        raise InputError(f"Images must be tensors, arrays, PIL images or paths, got {kind}.")


def label_indices(names: Sequence[str], count: int, class_names: Sequence[str]) -> Tensor:
    """The labels in 0..K for the names of ``count`` images."""
    if isinstance(names, str) or len(names) != count:
        raise InputError(f"Give a list of {count} names, one for each image.")
    names = [str(name) for name in names]
    index = match_classes(names, [*class_names, UNKNOWN])
    if new := sorted(set(names) - index.keys()):
        raise InputError(
            f"The model has no class {abbreviate(new)}. To add it, build the Adapter on "
            f"model.with_new_classes({new})."
        )
    return torch.tensor([index[name] for name in names])
