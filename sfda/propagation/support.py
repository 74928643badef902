"""The evidence that an image is of a known class at all."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def above_chance(probs: Tensor, num_present: int) -> Tensor:
    """Rescale probabilities so that 0 is chance among ``num_present`` classes, and 1 is certain."""
    return ((num_present * probs - 1) / (num_present - 1)).clamp(min=1e-3)


def seed_support(
    probs: Tensor, classes: Tensor, smooth: Callable[[Tensor], Tensor], sharpness: float
) -> Tensor:
    """Propagate again, from each class's surest members alone: (n, K), from 0 to 1.

    A cluster that merely resembles a class has no such seed, and so gets little support. Only the
    better half of the classes sets the standard for 1, since the others may be absent.
    """
    members = F.one_hot(classes, probs.shape[1])
    confidence = members * above_chance(probs, probs.shape[1])
    seeds = confidence * (confidence / confidence.amax(dim=0).clamp(min=1e-3)) ** sharpness
    support = smooth(seeds)
    standard = support.amax(dim=0).topk(max(1, len(torch.unique(classes)) // 2)).values.mean()
    return (support / standard.clamp(min=1e-9)).clamp(0, 1).sqrt()
