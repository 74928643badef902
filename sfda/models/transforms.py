"""Turning any library's evaluation transform into a ``Preprocessing``.

The transform is measured, not parsed. Black and white images give its mean and standard deviation,
ramps give its scale, and the remaining choices are tried until the pixels are the same.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from sfda._utils.errors import InputError
from sfda._utils.randomness import seeded
from sfda.models.preprocessing import INTERPOLATIONS, Preprocessing, to_unit_range

Measure = Callable[[Tensor], Tensor]
"""From a uint8 image (3, H, W) to the network's input (channels, H, W)."""

CHOICES: dict[str, tuple[Any, ...]] = {
    "bgr": (False, True),
    "keep_aspect": (False, True),
    "interpolation": tuple(INTERPOLATIONS),
    "floor_crop": (False, True),
}
RAMP = 256
# Upright and flat, and such that the offsets of their centre crops are rounded in different ways.
TEST_SHAPES = [(97, 131 + step) for step in range(6)] + [(331 + step, 301) for step in range(6)]
# Pillow and torch round differently, by this many grey levels on average at most.
TOLERANCE = 1.0


def measure_transform(transform: Callable[..., Any]) -> dict[str, Any]:
    """The fields of a ``Preprocessing`` that does what ``transform`` does.

    >>> from torchvision import transforms as T
    >>> found = measure_transform(T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor()]))
    >>> print(Preprocessing(**found))
    resize the shorter side to 40 (bilinear), crop the central 32×32; RGB in [0, 1], mean 0, std 1
    """
    with seeded(0):
        measure = _as_measure(transform)
        images = [torch.randint(256, (3, *shape), dtype=torch.uint8) for shape in TEST_SHAPES]
        tests = [(image, measure(image)) for image in images]
        try:
            rough = _normalisation(measure)
            if any(image.shape[1:] != result.shape[1:] for image, result in tests):
                rough = _with_scale(rough, measure)
        except InputError as error:
            raise _unsupported(str(error)) from error
    for values in product(*CHOICES.values()):
        candidate = replace(rough, **dict(zip(CHOICES, values, strict=True)))
        if all(_reproduces(candidate, *test) for test in tests):
            # An evaluation transform does not say whether a mirrored image keeps its class.
            return {name: value for name, value in asdict(candidate).items() if name != "flips"}
    raise _unsupported(f"The nearest is: {rough}.")


def _unsupported(detail: str) -> InputError:
    return InputError(
        "The transform is not an antialiased resize, a centre crop and a normalisation. "
        f"Give the one for evaluation, or image_size, mean and std instead. ({detail})"
    )


def _as_measure(transform: Callable[..., Any]) -> Measure:
    """Find whether the transform takes Pillow images, uint8 tensors or float tensors."""
    errors = []
    for convert in (to_pil_image, torch.clone, to_unit_range):
        measure = partial(_apply, transform, convert)
        try:
            measure(torch.zeros(3, RAMP, RAMP, dtype=torch.uint8))
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
        else:
            return measure
    raise InputError(f"The transform does not run on an image: {errors[0]!r}.") from errors[0]


def _apply(transform: Callable[..., Any], convert: Callable[..., Any], image: Tensor) -> Tensor:
    result = transform(convert(image))
    if isinstance(result, Mapping):  # A processor of transformers gives a batch.
        result = result["pixel_values"][0]
    result = torch.as_tensor(result) if hasattr(result, "shape") else pil_to_tensor(result)
    return to_unit_range(result).view(-1, *result.shape[-2:])


def _normalisation(measure: Measure) -> Preprocessing:
    black, white = (
        measure(torch.full((3, RAMP, RAMP), level, dtype=torch.uint8)).flatten(1).median(1).values
        for level in (0, 255)
    )
    span = (white - black).double()
    mean, std = ([float(f"{v:.6g}") + 0 for v in x.tolist()] for x in (-black / span, 1 / span))
    return Preprocessing(None, tuple(mean), tuple(std), channels=len(mean))


def _with_scale(rough: Preprocessing, measure: Measure) -> Preprocessing:
    """Along each axis, the slope of a ramp tells to which length the image was resized."""
    ramp = torch.arange(RAMP, dtype=torch.uint8).expand(3, RAMP, RAMP)
    profiles = measure(ramp.mT.contiguous())[0].mean(1), measure(ramp.contiguous())[0].mean(0)
    sizes, margins = [len(profile) for profile in profiles], []
    for profile, size in zip(profiles, sizes, strict=True):
        levels = profile.numpy()[size // 8 : size - size // 8] * rough.std[0] * 255
        slope = np.polyfit(np.arange(len(levels)), levels, 1)[0]
        margins.append(round(RAMP / max(slope, 1e-3)) - size)
    return replace(rough, image_size=(sizes[0], sizes[1]), margin=(margins[0], margins[1]))


def _reproduces(preprocessing: Preprocessing, image: Tensor, expected: Tensor) -> bool:
    pixels = preprocessing.crop(preprocessing.resize(image[None]))
    pixels = preprocessing.convert_colours(pixels.float())[0]
    mean, std = (torch.tensor(v).view(-1, 1, 1) for v in (preprocessing.mean, preprocessing.std))
    levels = (expected * std + mean) * 255
    return pixels.shape == levels.shape and bool((pixels - levels).abs().mean() <= TOLERANCE)
