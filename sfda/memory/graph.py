"""Smoothing values over a graph of nearest neighbours."""

from collections.abc import Callable

import torch
from torch import Tensor

from sfda.counting import Counting

# A link that only one of its ends asks for keeps this share of its weight.
ONE_WAY = 0.25


class NeighbourGraph(Counting):
    """Links each point to its 3 to 10 nearest, with the weight cosine³.

    Smoothing gives the values Q that stay near their inputs Y and vary little along the links W:

        (diag(W·1) − W + λI)·Q = λ·Y

    Example:
        >>> points = torch.eye(2).repeat_interleave(4, dim=0)  # Two clusters of four.
        >>> smooth = NeighbourGraph(8, 2).build(points, anchoring=0.001)
        >>> smooth(torch.arange(8.0)[:, None])[:, 0].round(decimals=1).tolist()
        [1.5, 1.5, 1.5, 1.5, 5.5, 5.5, 5.5, 5.5]
    """

    counters = ("size",)

    points: Tensor  # (capacity, width); the first `size` are in use
    reach: Tensor  # (capacity,): the similarity of each point's last neighbour
    anchor: Tensor  # (): λ

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.size = 0
        self.register_buffer("points", torch.zeros(capacity, width))
        self.register_buffer("reach", torch.zeros(capacity))
        self.register_buffer("anchor", torch.zeros(()))

    def build(self, points: Tensor, anchoring: float) -> Callable[[Tensor], Tensor]:
        """Link unit vectors, and give the map from Y to Q. λ is ``anchoring`` mean degrees."""
        self.size = len(points)
        self.points[: self.size] = points
        similarities = (points @ points.T).fill_diagonal_(-1)
        nearest, others = similarities.topk(self._neighbours)
        self.reach[: self.size] = nearest[:, -1]
        asked = similarities.zero_().scatter_(1, others, _weight(nearest))
        back = asked.T.contiguous()
        links = asked.minimum(back).lerp_(asked.maximum(back), ONE_WAY)

        degrees = links.sum(dim=1)
        self.anchor.copy_(anchoring * degrees.mean())
        system = links.neg_()
        system.diagonal().add_(degrees + self.anchor)
        factor = torch.linalg.cholesky_ex(system).L
        return lambda inputs: self.anchor * inputs.cholesky_solve(factor)

    def attach(self, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Give the map from outside points' Y, and the graph's Q, to their Q. No state changes."""
        nearest, others = (points @ self.points[: self.size].T).topk(self._neighbours)
        links = _weight(nearest) * torch.where(nearest >= self.reach[others], 1, ONE_WAY)

        def smooth(inputs: Tensor, smoothed: Tensor) -> Tensor:
            total = self.anchor * inputs + (links[:, :, None] * smoothed[others]).sum(dim=1)
            return total / (self.anchor + links.sum(dim=1, keepdim=True))

        return smooth

    @property
    def _neighbours(self) -> int:
        return min(max(3, round(0.3 * self.size**0.5)), 10, self.size)


def _weight(similarities: Tensor) -> Tensor:
    return similarities.clamp(min=0.01) ** 3
