"""k-means for whole data sets: fitted on a sample, and so linear in their size."""

import math

import torch
from torch import Tensor

from sfda.memory.clustering import k_means

POINTS_PER_CLUSTER = 256  # k-means is fitted on a sample of this many points for each cluster,
MOST_DISTANCES = 2**25  # or of fewer, if points × clusters would pass this.
_BLOCK = 4096


def cluster_points(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Cluster (n, width) on the host, in time linear in n. Give the centres and each row's cluster.

    There are fewer than ``count`` clusters if there are fewer distinct points.
    """
    centres = fit_centres(points, count, points[:0].float())
    return centres, nearest_centre(points, centres)[1]


def fit_centres(points: Tensor, count: int, starts: Tensor) -> Tensor:
    """k-means on a seeded sample, from ``starts`` and ``count`` more by greedy k-means++."""
    generator, clusters = torch.Generator().manual_seed(0), count + len(starts)
    size = max(min(POINTS_PER_CLUSTER * clusters, MOST_DISTANCES // clusters), 2 * count)
    sample = points[torch.randperm(len(points), generator=generator)[:size]].float()
    lengths = sample.square().sum(dim=1)
    longest = float(lengths.max())
    gaps = (
        nearest_centre(sample, starts)[0]
        if len(starts)
        else torch.full_like(lengths, 4 * longest + 1)
    )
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


def nearest_centre(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to the nearest centre, and that centre."""
    found = [torch.cdist(block.float(), centres).min(dim=1) for block in points.split(_BLOCK)]
    return torch.cat([f.values for f in found]).square(), torch.cat([f.indices for f in found])
