"""The k-nearest-neighbour graph, and smoothing values over it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

# A link that only one of its ends asks for keeps this share of its weight.
ONE_WAY = 0.25


class Graph(NamedTuple):
    """Links with the weight cosine³ (Iscen et al., 2019). W is their sum with their reverses."""

    neighbours: Tensor  # (n, k)
    weights: Tensor  # (n, k)

    @classmethod
    def of(cls, cosines: Tensor, most: int) -> Self:
        """Link each of n nodes to its 1 + 0.4·√n nearest, up to ``most``."""
        size = len(cosines)
        count = min(most, 1 + round(0.4 * size**0.5), max(1, size - 1))
        others = cosines.diagonal_scatter(cosines.new_full((size,), -2))
        nearest, neighbours = others.topk(count)
        nodes = torch.arange(size, device=cosines.device)
        is_mutual = (neighbours[neighbours] == nodes[:, None, None]).any(dim=2)
        return cls(neighbours, link_weight(nearest) * torch.where(is_mutual, 1 / 2, ONE_WAY))

    @property
    def mean_degree(self) -> Tensor:
        return 2 * self.weights.sum(dim=1).mean()

    def mean_over_links(self, values: Tensor) -> Tensor:
        """The weighted mean of (n, k) values, one for each link."""
        return (self.weights * values).sum() / self.weights.sum()

    def homophily(self, labels: Tensor) -> Tensor:
        """The share of links whose ends have the same label."""
        return self.mean_over_links(labels[self.neighbours] == labels[:, None])

    def agreement(self, labels: Tensor) -> Tensor:
        """The homophily above chance, like Cohen's κ.

        The denominator stays above 0, so labels that are all the same score 0.

        >>> pairs = Graph(torch.tensor([[1], [0], [3], [2]]), torch.ones(4, 1))
        >>> [round(pairs.agreement(torch.tensor(x)).item(), 2) for x in ([5, 5, 7, 7], [5] * 4)]
        [0.71, 0.0]
        """
        chance = (labels.unique(return_counts=True)[1] / len(labels)).square().sum()
        return (self.homophily(labels) - chance) / (1.2 - chance)

    def smoother(self, anchors: Tensor) -> Callable[[Tensor], Tensor]:
        """The map from Y to the Q that stays near it and varies little along the links.

        With Λ = diag(anchors), Q solves (diag(W·1) − W + Λ)·Q = Λ·Y (Zhu, Ghahramani and Lafferty,
        2003). Each row of Q is a weighted mean of the rows of Y.

        >>> pairs = Graph(torch.tensor([[1], [0], [3], [2]]), torch.ones(4, 1))
        >>> smooth = pairs.smoother(torch.full((4,), 0.01))
        >>> smooth(torch.tensor([[0.0], [2.0], [4.0], [8.0]]))[:, 0].round(decimals=1).tolist()
        [1.0, 1.0, 6.0, 6.0]
        """
        system = anchors.new_zeros(len(anchors), len(anchors))
        system.scatter_(1, self.neighbours, -self.weights)
        system.T.scatter_add_(1, self.neighbours, -self.weights)
        system.diagonal().add_(anchors - system.sum(dim=0))
        factor, solve = torch.linalg.cholesky_ex(system).L, torch.linalg.solve_triangular
        # `cholesky_solve` would copy the factor for each call.
        return lambda y: solve(
            factor.T, solve(factor, anchors[:, None] * y, upper=False), upper=True
        )


def link_weight(cosines: Tensor) -> Tensor:
    return cosines.clamp(min=0.01) ** 3
