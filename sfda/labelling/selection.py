"""Choosing the images that are most worth labelling."""

import math

import torch
from torch import Tensor

POINTS_PER_CLUSTER = 256  # k-means is fitted on a sample of this many points for each cluster,
MOST_POINTS = 50_000  # and of this many at most.
_BLOCK = 8192


def choose(embeddings: Tensor, count: int, already_labelled: Tensor | None = None) -> Tensor:
    """Pick the images nearest to the centres of k-means clusters, the largest cluster's first.

    Labelled images are centres that stay where they are, so a later round covers what is left.

    Args:
        embeddings: (images, width). A row of zeros is never chosen.
        count: How many to pick. Fewer come back only if too few distinct images are left.
        already_labelled: The rows that have a label, as indices or as a mask.

    Returns:
        The chosen rows, (count,).

    Example:
        >>> points = torch.tensor([[1.0, 0], [1, 0.1], [1, 0.2], [0, 1]])
        >>> choose(points, 2).tolist(), choose(points, 1, torch.tensor([0])).tolist()
        ([1, 3], [3])
    """
    embeddings = embeddings.cpu()
    labelled = torch.zeros(len(embeddings), dtype=torch.bool)
    if already_labelled is not None and len(already_labelled):
        labelled[torch.as_tensor(already_labelled).cpu()] = True
    rows = (embeddings.ne(0).any(dim=1) & ~labelled).nonzero()[:, 0]
    if not len(rows) or count < 1:
        return rows[:0]
    points, fixed = embeddings[rows], embeddings[labelled].float()
    centres, _ = kmeans(points, count, fixed)
    distances, clusters = _nearest(points, torch.cat([centres, fixed]))
    by_distance = distances.argsort(stable=True)
    places = torch.arange(len(points))
    closest = torch.full((len(centres) + len(fixed),), len(points))
    closest = closest.scatter_reduce(0, clusters[by_distance], places, "amin")[: len(centres)]
    sizes = clusters.bincount(minlength=len(centres))[: len(centres)]
    order = sizes.argsort(descending=True, stable=True)
    chosen = by_distance[closest[order[sizes[order] > 0]]]
    if 0 < len(chosen) < len(centres):  # A cluster ended up empty.
        taken = torch.cat([labelled.nonzero()[:, 0], rows[chosen]])
        return torch.cat([rows[chosen], choose(embeddings, count - len(chosen), taken)])
    return rows[chosen]


def kmeans(
    points: Tensor, count: int, fixed: Tensor | None = None, iterations: int = 20
) -> tuple[Tensor, Tensor]:
    """Cluster (n, width) by Lloyd's algorithm from a seeded greedy k-means++ start.

    Args:
        points: On the host.
        count: The number of clusters. There are fewer if there are fewer distinct points.
        fixed: Further centres, which attract points but do not move.
        iterations: The most updates.

    Returns:
        The centres that were fitted, and each point's cluster. Those of ``fixed`` come last.
    """
    generator = torch.Generator().manual_seed(0)
    fixed = points[:0].float() if fixed is None else fixed
    size = max(min(POINTS_PER_CLUSTER * (count + len(fixed)), MOST_POINTS), count)
    sample = points[torch.randperm(len(points), generator=generator)[:size]].float()
    centres = _spread_out(sample, count, fixed, generator)
    for _ in range(iterations if len(centres) else 0):
        all_centres = torch.cat([centres, fixed])
        _, clusters = _nearest(sample, all_centres)
        sums = torch.zeros_like(all_centres).index_add_(0, clusters, sample)
        sizes = clusters.bincount(minlength=len(all_centres))[:, None]
        moved = torch.where(sizes > 0, sums / sizes, all_centres)[: len(centres)]
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres, _nearest(points, torch.cat([centres, fixed]))[1]


def _spread_out(points: Tensor, count: int, fixed: Tensor, generator: torch.Generator) -> Tensor:
    """Draw each centre a few times, far from the earlier ones, and keep the draw that fits best."""
    lengths = points.square().sum(dim=1)
    same = 1e-5 * float(lengths.max())  # Closer than this is a copy, but for rounding.
    gaps = _nearest(points, fixed)[0] if len(fixed) else 4 * lengths.max().expand(len(points)) + 1
    chosen: list[int] = []
    while len(chosen) < count and (weights := gaps * (gaps > same)).any():
        draws = weights.multinomial(2 + int(math.log(count)), True, generator=generator)
        distances = lengths[draws, None] + lengths - 2 * points[draws] @ points.T
        after = torch.minimum(gaps, distances.clamp(min=0))
        best = int(after.sum(dim=1).argmin())
        chosen.append(int(draws[best]))
        gaps = after[best]
    return points[chosen]


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to the nearest centre, and that centre."""
    found = [torch.cdist(block.float(), centres).min(dim=1) for block in points.split(_BLOCK)]
    return torch.cat([f.values for f in found]).square(), torch.cat([f.indices for f in found])
