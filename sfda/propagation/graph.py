"""The k-nearest-neighbour graph, and smoothing values over it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sfda.propagation.settings import Settings


class Graph(NamedTuple):
    """The links that each node asks for. The matrix W is their sum with their reverses."""

    neighbours: Tensor  # (n, k)
    weights: Tensor  # (n, k)

    @classmethod
    def of(cls, cosines: Tensor, settings: Settings) -> Self:
        """Link each of n nodes to its 1 + 0.4·√n nearest, up to ``settings.neighbours``."""
        size = len(cosines)
        count = min(settings.neighbours, 1 + round(0.4 * size**0.5), max(1, size - 1))
        others = cosines.diagonal_scatter(cosines.new_full((size,), -2))
        nearest, neighbours = others.topk(count)
        return cls(neighbours, link_weights(nearest, settings))

    @property
    def mean_degree(self) -> Tensor:
        return 2 * self.weights.sum(dim=1).mean()

    def mean_over_links(self, values: Tensor) -> Tensor:
        """The weighted mean of (n, k) values, one for each link."""
        return (self.weights * values).sum() / self.weights.sum()

    def agreement(self, labels: Tensor, ceiling: float = 1.2) -> Tensor:
        """The share of links whose ends have the same label, above chance, like Cohen's κ.

        With a ``ceiling`` above 1 in its denominator, labels that are all the same score 0.

        >>> pairs = Graph(torch.tensor([[1], [0], [3], [2]]), torch.ones(4, 1))
        >>> [round(pairs.agreement(torch.tensor(x)).item(), 2) for x in ([5, 5, 7, 7], [5] * 4)]
        [0.71, 0.0]
        """
        observed = self.mean_over_links(labels[self.neighbours] == labels[:, None])
        chance = chance_agreement(labels, labels)
        return (observed - chance) / (ceiling - chance)

    def agreements(self, labels: Tensor) -> Tensor:
        """The agreement of each column of (n, V) labels."""
        return torch.stack([self.agreement(column) for column in labels.T])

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
        ).contiguous()


def link_weights(nearest: Tensor, settings: Settings) -> Tensor:
    """Cosine³ (Iscen et al., 2019), falling with the rank along each row of falling cosines."""
    ranks = torch.arange(1, nearest.shape[1] + 1, device=nearest.device)
    return nearest.clamp(min=0.01) ** 3 / ranks ** float(settings.rank_decay)


def chance_agreement(first: Tensor, second: Tensor) -> Tensor:
    """How often a label that is drawn at random from each is the same.

    >>> chance_agreement(torch.tensor([0, 0, 0, 1]), torch.tensor([0, 2])).item()
    0.375
    """
    return first.bincount(minlength=int(second.max()) + 1)[second].float().mean() / len(first)
