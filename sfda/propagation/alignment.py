"""Whether a cluster differs from the rest of the stream in a way that the classifier knows.

A cluster of a known class leaves the stream's mean embedding along its class's direction, so its
logit grows with the distance. A cluster of an unknown class leaves it in some other direction.
"""

from collections.abc import Callable

from torch import Tensor

TINY = 1e-3


def alignment(
    logits: Tensor, embeddings: Tensor, smooth: Callable[[Tensor], Tensor], centring: float
) -> tuple[Tensor, Tensor]:
    """Each node's smoothed logits for each unit of its distance (n, C), and that distance (n,).

    Both are taken from ``centring`` times the stream's mean, and scaled to an average node's. For a
    linear head, the first is proportional to the cosine between the embedding and a class's weight.

    >>> import torch
    >>> points = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    >>> logits = points @ torch.tensor([[1.0, -1.0], [0.0, 0.0]])
    >>> alignment(logits, points, lambda x: x, centring=1)[0].amax(dim=1).round().tolist()
    [2.0, 2.0, 0.0, 0.0]
    """
    logits, embeddings = (x - centring * x.mean(dim=0) for x in (logits, embeddings))
    distances = smooth(embeddings).norm(dim=1) / (embeddings.norm(dim=1).mean() + TINY**2) + TINY
    scales = distances * (logits.amax(dim=1).mean().relu() + TINY)
    return smooth(logits) / scales[:, None], distances
