"""The evidence that an image is of a known class at all."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def above_chance(probs: Tensor, num_present: int) -> Tensor:
    """Rescale probabilities so that 0 is chance among ``num_present`` classes, and 1 is certain."""
    return ((num_present * probs - 1) / (num_present - 1)).clamp(min=1e-3)


def seed_support(
    margins: Tensor, classes: Tensor, smooth: Callable[[Tensor], Tensor], sharpness: float
) -> Tensor:
    """Propagate again, from each class's surest members alone: (n, C).

    A cluster that merely resembles a class holds no such seed, and so gets little support.
    """
    own = margins * F.one_hot(classes, margins.shape[1])
    seeds = own * (own / own.amax(dim=0).clamp(min=1e-3)) ** sharpness
    return smooth(seeds).relu().sqrt()


def unknown_score(support: Tensor, margin: Tensor, confidence: Tensor, best: Tensor) -> Tensor:
    """1 − (3·s/S + 3·m/√M + c) / 7, with each ratio at most 1.

    ``best`` holds S and M, the support and the margin of the stream's best images. A model that is
    unsure of the whole domain thus keeps these, and yet rejects more than a sure one.

    >>> import torch
    >>> unknown_score(*torch.tensor([0.4, 0.25, 0.5]), best=torch.tensor([0.8, 0.25]))
    tensor(0.5000)
    """
    relative = (support / best[0]).clamp(max=1) + (margin / best[1].sqrt()).clamp(max=1)
    return 1 - (3 * relative + confidence) / 7
