"""Clustering that gives the same answer on every rank, and in a resumed run."""

import torch
from torch import Tensor


def k_means(points: Tensor, count: int, iterations: int = 100) -> Tensor:
    """Lloyd's algorithm, started from the first ``count`` points. An empty cluster stays put.

    >>> k_means(torch.tensor([[0.0], [1.0], [9.0], [11.0]]), 2).tolist()
    [[0.5], [10.0]]
    """
    centres = points[:count]
    clusters = torch.arange(len(centres), device=points.device)[:, None]
    for _ in range(iterations):
        closeness = torch.addmm(centres.square().sum(dim=1), points, centres.T, beta=-1, alpha=2)
        # A product, since scattered sums have no fixed order on a GPU.
        members = (closeness.argmax(dim=1) == clusters).to(points.dtype)
        sizes = members.sum(dim=1, keepdim=True)
        before, centres = centres, torch.where(sizes > 0, members @ points / sizes, centres)
        if torch.equal(centres, before):
            break
    return centres


def two_means_boundary(values: Tensor) -> Tensor:
    """The midpoint of the two centres of 1-D 2-means, found exactly by trying every cut.

    >>> two_means_boundary(torch.tensor([0.0, 2.0, 9.0, 1.0])).item()
    5.0
    """
    if len(values) == 1:
        return values[0]
    ordered = values.cpu().double().sort().values
    below = torch.arange(1, len(ordered))
    above, sums = len(ordered) - below, ordered.cumsum(dim=0)
    low, high = sums[:-1] / below, (sums[-1] - sums[:-1]) / above
    best = (below * above * (high - low) ** 2).argmax()  # The variance between the clusters.
    return ((low[best] + high[best]) / 2).to(values)


def likeliest_members(probs: Tensor, count: int) -> Tensor:
    """For each class, weights (K, rows) that average the ``count`` rows which favour it most.

    >>> likeliest_members(torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]), 2).tolist()
    [[0.5, 0.5, 0.0], [0.0, 0.5, 0.5]]
    """
    count = max(1, count)
    best = probs.T.topk(count, dim=1).indices
    return probs.new_zeros(probs.T.shape).scatter_(1, best, 1 / count)
