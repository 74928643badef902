"""Estimating how many classes the target holds (GLC, LEAD)."""

import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from sfda._utils.errors import check_range, positive
from sfda.component import Memory, Task
from sfda.memory.clustering import k_means
from sfda.types import Outputs

# However small `max_samples` is, the largest candidate keeps this many images per cluster.
IMAGES_PER_CLUSTER = 10


class ClassCount(Memory):
    """Cluster a 2-D t-SNE map of the unit features, and keep the count with the best silhouette.

    ``estimate`` is the best ratio times K, or K if no silhouette is positive.

    Paper: [GLC](https://arxiv.org/abs/2303.07110).

    Args:
        ratios: The candidates, as multiples of the number of source classes K.
        every: The epochs between estimates; 0 makes one, ahead of the first.
        max_samples: A larger set is represented by a seeded sample, since t-SNE is slow.

    Example:
        >>> from sfda.method import Method
        >>> method = Method(memories={"class_count": ClassCount([1, 2], every=10)}, offline=True)
    """

    surveys = "every_epoch"

    estimate: Tensor

    def __init__(
        self,
        ratios: Sequence[float] = (0.25, 0.5, 1, 2, 3),
        every: int = 0,
        max_samples: int = 3000,
    ) -> None:
        super().__init__()
        positive("The smallest of the ratios", min(ratios, default=0))
        self.ratios, self.every = list(ratios), int(check_range("every", every))
        self.max_samples = int(check_range("max_samples", max_samples))

    def setup(self, task: Task) -> None:
        self.register_buffer("estimate", torch.tensor(task.num_classes, dtype=torch.float64))

    @property
    def clusters(self) -> int:
        return _clusters(self.estimate.item())

    def survey(self, outputs: Outputs) -> None:
        epoch = outputs.rng.epoch
        if epoch % self.every if self.every else epoch:
            return
        candidates = [ratio * outputs.num_classes for ratio in self.ratios]
        size = max(self.max_samples, IMAGES_PER_CLUSTER * _clusters(max(candidates)))
        rows = outputs.rng.uniform("class count")[:, 0].argsort(stable=True)[:size]
        unit = F.normalize(outputs.features.cpu()[rows], dim=1)
        scores = silhouettes(unit, [_clusters(count) for count in candidates], outputs.rng.seed)
        best = candidates[scores.index(max(scores))]
        self.estimate.fill_(best if max(scores) > 0 else outputs.num_classes)


def silhouettes(points: Tensor, counts: Sequence[int], seed: int) -> list[float]:
    """Score k-means on the points' t-SNE map for each count; 0 if they are too few for it."""
    # Slow to import, and few methods need them.
    from sklearn.cluster import kmeans_plusplus
    from sklearn.manifold import TSNE
    from sklearn.metrics import silhouette_score

    distinct = len(points.unique(dim=0))
    if distinct <= min(counts):
        return [0.0] * len(counts)

    def score(plane: Tensor, count: int) -> float:
        starts = torch.from_numpy(kmeans_plusplus(plane.numpy(), count, random_state=seed)[0])
        centres = k_means(plane, count, starts=starts)
        return silhouette_score(plane, torch.cdist(plane, centres).argmin(dim=1))

    # Threads would add up in no fixed order, and ranks could then disagree.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), random_state=seed)
        plane = torch.from_numpy(tsne.fit_transform(points.numpy())).double()
        return [score(plane, count) if count < distinct else 0.0 for count in counts]


def _clusters(estimate: float) -> int:
    return max(2, int(estimate))
