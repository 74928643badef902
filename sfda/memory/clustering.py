"""Clustering that gives the same answer on every rank, and in a resumed run."""

import torch
from torch import Tensor


def k_means(
    points: Tensor, count: int, iterations: int = 100, starts: Tensor | None = None
) -> Tensor:
    """Lloyd's algorithm, from ``starts`` or the first ``count`` points. Empty clusters stay put.

    >>> k_means(torch.tensor([[0.0], [1.0], [9.0], [11.0]]), 2).tolist()
    [[0.5], [10.0]]
    """
    centres = (points if starts is None else starts)[:count].clone()
    closeness = points.new_empty(len(points), len(centres))
    moving = torch.arange(len(centres), device=points.device)
    owners = moving.new_full((len(points),), -1)
    # After a few rounds most clusters have settled, so a round works only on those that have not.
    for _ in range(iterations):
        moved = centres[moving]
        closeness[:, moving] = points @ moved.T - moved.square().sum(dim=1) / 2
        before, owners = owners, closeness.max(dim=1).indices
        changed = torch.stack([before, owners])[:, before != owners].unique()
        if not len(moving := changed[changed >= 0]):
            break
        rows = torch.isin(owners, moving)
        # A product, since scattered sums have no fixed order on a GPU.
        members = (owners[rows] == moving[:, None]).to(points.dtype)
        sizes = members.sum(dim=1, keepdim=True)
        centres[moving] = torch.where(sizes > 0, members @ points[rows] / sizes, centres[moving])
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
