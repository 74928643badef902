"""Smoothing values over a graph of nearest neighbours."""

from collections.abc import Callable

import torch
from torch import Tensor

from sfda._utils.counting import Counting

# A link that only one of its ends asks for keeps this share of its weight.
ONE_WAY = 0.25
# A point of the graph, attached again, lies exactly at the reach of some. Rounding must not count.
SLACK = 1e-5


class NeighbourGraph(Counting):
    """Links each point to its 3 to 10 nearest, with the weight cosine³.

    Smoothing gives the values Q that stay near their inputs Y and vary little along the links W:

        (diag(W·1) − W + λI)·Q = λ·Y

    Example:
        >>> points = torch.eye(2).repeat_interleave(4, dim=0)  # Two clusters of four.
        >>> smooth = NeighbourGraph(8).build(points @ points.T, anchoring=0.001)
        >>> smooth(torch.arange(8.0)[:, None])[:, 0].round(decimals=1).tolist()
        [1.5, 1.5, 1.5, 1.5, 5.5, 5.5, 5.5, 5.5]
    """

    counters = ("size",)

    reach: Tensor  # (capacity,): the similarity of each point's last neighbour
    anchor: Tensor  # (): λ

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.size = 0
        self.register_buffer("reach", torch.zeros(capacity))
        self.register_buffer("anchor", torch.zeros(()))

    def build(self, cosines: Tensor, anchoring: float) -> Callable[[Tensor], Tensor]:
        """Link points, and give the map from Y to Q. λ is ``anchoring`` mean degrees.

        The square ``cosines`` is overwritten: first by the system, and then by its factor.
        """
        self.size = len(cosines)
        nearest, others = cosines.fill_diagonal_(-1).topk(self._neighbours)
        self.reach[: self.size] = nearest[:, -1] - SLACK
        points = torch.arange(self.size, device=others.device)
        mutual = (others[others] == points[:, None, None]).any(dim=2)
        shares = _weight(nearest) * torch.where(mutual, 1 / 2, ONE_WAY)  # Of each end that asks.
        system = cosines.zero_().scatter_(1, others, -shares).T.scatter_add_(1, others, -shares)

        degrees = -system.sum(dim=0)
        self.anchor.copy_(anchoring * degrees.mean())
        system.diagonal().add_(degrees + self.anchor)
        # Transposed, it lies as LAPACK wants it. `cholesky_solve` would copy it for each call.
        factor, _ = torch.linalg.cholesky_ex(
            system, out=(system, points.new_empty((), dtype=torch.int))
        )
        solve = torch.linalg.solve_triangular
        return lambda y: self.anchor * solve(factor.T, solve(factor, y, upper=False), upper=True)

    def attach(self, cosines: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Give the map from outside points' Y, and the graph's Q, to their Q. No state changes."""
        nearest, others = cosines.topk(self._neighbours)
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
