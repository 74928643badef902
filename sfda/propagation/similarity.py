"""Cosine similarity about the stream's mean, in the embeddings of each view and of the guide."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sfda.propagation.samples import Samples

# An embedding this close to the mean has no direction but that of its rounding errors.
SHORTEST = 1e-3
MANY_DIMENSIONS = 16


def unit_embeddings(samples: Samples, width: int) -> list[Tensor]:
    """Those of each view, at most ``width`` wide, and then the guide's if there is one.

    A view's counts by its signed square root, so that no few channels decide.
    """
    views = samples.embeddings.unbind(dim=1)
    spaces = [*(hashed(x.abs().sqrt_().copysign_(x), width) for x in views), samples.guide_features]
    return [F.normalize(space) for space in spaces if space.shape[1]]


def hashed(embeddings: Tensor, width: int) -> Tensor:
    """Feature hashing: channels are summed with fixed random signs, which keeps their products.

    A cosine's error is about 1/√``width``.
    """
    if (channels := embeddings.shape[1]) <= width:
        return embeddings
    signs = 2 * torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0)) - 1
    padded = F.pad(embeddings * signs.to(embeddings), (0, -channels % width))
    return padded.unflatten(1, (-1, width)).sum(dim=1)


def directions(embeddings: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(embeddings - centre, eps=SHORTEST)


def duplicate_threshold(cosines: Tensor, lowest: float) -> Tensor:
    """The cosine above which two images are duplicates: ``lowest`` in a space of many dimensions.

    In few, distinct images come that close too, so the threshold rises towards 1. The dimensions
    are counted by the participation ratio of the embeddings.
    """
    dimensions = 1 / cosines.square().mean().clamp(min=1e-6)
    return 1 - ((1 - lowest) * (dimensions / MANY_DIMENSIONS).clamp(max=1) ** 2).clamp(min=1e-4)


def distinct(alike: Tensor, always: Tensor) -> Tensor:
    """Mask the rows in ``always``, and in turn each other one that is like none in the mask.

    >>> chain = torch.tensor([[1, 1, 0], [1, 1, 1], [0, 1, 1]], dtype=torch.bool)
    >>> distinct(chain, always=torch.tensor([False] * 3)).tolist()
    [True, False, True]
    """
    pairs, kept = alike.cpu().numpy(), always.cpu().numpy().copy()
    for row in np.flatnonzero(~kept):
        kept[row] = not (pairs[row] & kept).any()
    return torch.from_numpy(kept).to(always.device)
