"""Nearest-centroid refinement: the graph is local, and a centroid speaks for a whole class."""

from torch import Tensor


def centroid_cosines(cosines: Tensor, probs: Tensor, sharpness: float) -> Tensor:
    """Each node's cosine to each class's centroid, which is taken without that node: (n, K).

    A centroid is the mean of the nodes, weighted by ``probs`` to the power of ``sharpness``.

    >>> import torch
    >>> points = torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]])
    >>> centroid_cosines(points @ points.T, points, sharpness=2).round().tolist()
    [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]
    """
    shares = (sharpness * probs.clamp(min=1e-6).log()).softmax(dim=0)
    products = cosines @ shares
    squares = (shares * products).sum(dim=0) - 2 * shares * products + shares**2
    return ((products - shares) / squares.clamp(min=1e-3).sqrt()).clamp(-1, 1)
