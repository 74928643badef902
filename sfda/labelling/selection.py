"""Choosing the images that are most worth labelling."""

import math

import torch
from torch import Tensor

from sfda.memory.clustering import k_means

POINTS_PER_CLUSTER = 256  # k-means is fitted on a sample of this many points for each cluster,
MOST_DISTANCES = 2**25  # or of fewer, if points × clusters would pass this.
_BLOCK = 4096


def choose(embeddings: Tensor, count: int, already_labelled: Tensor | None = None) -> Tensor:
    """Pick the images nearest to the centres of k-means clusters, the largest cluster's first.

    Each labelled image adds a cluster, and clusters that hold one are passed over, so a later round
    covers what is left.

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
    rows = embeddings.ne(0).any(dim=1).nonzero()[:, 0]
    if not len(rows) or count < 1:
        return rows[:0]
    points, labelled = embeddings[rows], labelled[rows]
    centres = _fit(points, count, points[labelled].float())
    distances, clusters = _nearest(points, centres)
    sizes = clusters.bincount(minlength=len(centres)).index_fill(0, clusters[labelled], 0)
    largest = sizes.argsort(descending=True, stable=True)[:count]
    by_distance = distances.argsort(stable=True)
    closest = torch.zeros_like(sizes).scatter_reduce(
        0, clusters[by_distance], torch.arange(len(points)), "amin", include_self=False
    )
    return rows[by_distance[closest[largest[sizes[largest] > 0]]]]


def kmeans(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Cluster (n, width) on the host, in time linear in n. Give the centres and each row's cluster.

    There are fewer than ``count`` clusters if there are fewer distinct points.
    """
    centres = _fit(points, count, points[:0].float())
    return centres, _nearest(points, centres)[1]


def _fit(points: Tensor, count: int, starts: Tensor) -> Tensor:
    """k-means on a seeded sample, from ``starts`` and ``count`` more by greedy k-means++."""
    generator, clusters = torch.Generator().manual_seed(0), count + len(starts)
    size = max(min(POINTS_PER_CLUSTER * clusters, MOST_DISTANCES // clusters), 2 * count)
    sample = points[torch.randperm(len(points), generator=generator)[:size]].float()
    lengths = sample.square().sum(dim=1)
    longest = float(lengths.max())
    gaps = _nearest(sample, starts)[0] if len(starts) else torch.full_like(lengths, 4 * longest + 1)
    drawn: list[int] = []
    # What rounding alone parts from a centre is a copy of it.
    while len(drawn) < count and (weights := gaps * (gaps > 1e-5 * longest)).any():
        draws = weights.multinomial(2 + int(math.log(count)), True, generator=generator)
        distances = lengths[draws, None] + lengths - 2 * sample[draws] @ sample.T
        after = torch.minimum(gaps, distances.clamp(min=0))
        best = int(after.sum(dim=1).argmin())
        drawn.append(int(draws[best]))
        gaps = after[best]
    others = torch.ones(len(sample), dtype=torch.bool)
    others[drawn] = False
    ordered = torch.cat([starts, sample[drawn], sample[others]])
    return k_means(ordered, len(starts) + len(drawn), iterations=20)


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to the nearest centre, and that centre."""
    found = [torch.cdist(block.float(), centres).min(dim=1) for block in points.split(_BLOCK)]
    return torch.cat([f.values for f in found]).square(), torch.cat([f.indices for f in found])
