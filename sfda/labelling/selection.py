"""Choosing the images that are most worth labelling."""

import torch
from torch import Tensor

from sfda.memory.sampled_clustering import fit_centres, nearest_centre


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
    centres = fit_centres(points, count, points[labelled].float())
    distances, clusters = nearest_centre(points, centres)
    sizes = clusters.bincount(minlength=len(centres)).index_fill(0, clusters[labelled], 0)
    largest = sizes.argsort(descending=True, stable=True)[:count]
    by_distance = distances.argsort(stable=True)
    closest = torch.zeros_like(sizes).scatter_reduce(
        0, clusters[by_distance], torch.arange(len(points)), "amin", include_self=False
    )
    return rows[by_distance[closest[largest[sizes[largest] > 0]]]]
