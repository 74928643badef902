"""The strong view of contrastive learning."""

import torch
from torch import Tensor

from sfda._utils.errors import check_range
from sfda._utils.randomness import SampleRng
from sfda.data import image_ops
from sfda.data.augmentation import Augmentation, Operation, apply_in_random_order

# Each operation, with the middle and half the span of its amounts.
_JITTER: list[tuple[Operation, float, float]] = [
    (image_ops.brightness, 1, 0.4),
    (image_ops.contrast, 1, 0.4),
    (image_ops.saturation, 1, 0.4),
    (image_ops.hue, 0, 0.1),
]


class CropAndJitter(Augmentation):
    """MoCo v2's view: a resized crop and a mirror, then colour jitter, grey and blur by chance.

    The crop's sides are in a ratio of 3/4 to 4/3. Four images in five are jittered, in a random
    order; one in five turns grey; half get a 5×5 Gaussian blur with a deviation of 0.1 to 2 pixels.

    Args:
        min_area: The crop's smallest share of the image. At 1 nothing is cropped.
    """

    def __init__(self, min_area: float = 0.2) -> None:
        self.min_area = check_range("min_area", min_area, 0.01, 1)

    def __call__(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        images = self._crop(images, rng, flips).contiguous()
        jitter, grey, blur, width = rng.uniform("chances", 4).T
        operations, middles, spans = zip(*_JITTER, strict=True)
        spread = (2 * rng.uniform("jitter", len(_JITTER)) - 1) * (jitter < 0.8)[:, None]
        amounts = torch.tensor(middles) + spread * torch.tensor(spans)
        apply_in_random_order(images, operations, amounts, rng)
        colour = (grey >= 0.2).float().to(images.device, non_blocking=True)
        sigma = torch.where(blur < 0.5, 0.1 + 1.9 * width, 1e-3).to(colour, non_blocking=True)
        images = image_ops.saturation(images, colour.view(-1, 1, 1, 1))
        return image_ops.gaussian_blur(images, sigma).clamp_(0, 1)

    def _crop(self, images: Tensor, rng: SampleRng, flips: bool) -> Tensor:
        size, ratio, side = rng.uniform("crop shape", 3).T
        area = self.min_area + (1 - self.min_area) * size
        ratio = ((4 / 3) ** (2 * ratio - 1)).clamp(area, 1 / area)  # So that the crop fits.
        sides = torch.stack([area * ratio, area / ratio], dim=1).sqrt()
        centre = (2 * rng.uniform("crop centre", 2) - 1) * (1 - sides)
        if flips:
            sides[:, 0] *= torch.where(side < 0.5, -1, 1)
        matrices = torch.cat([sides.diag_embed(), centre[:, :, None]], dim=2)
        return image_ops.warp(images, matrices, "border")
