"""GLC's pseudo-labels."""

import torch
import torch.nn.functional as F

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory import ClassCount
from sfda.memory.clustering import k_means, likeliest_members
from sfda.pseudo_labelers.whole_set import WholeSetLabeler
from sfda.types import Outputs, PseudoLabels

# k-means reads a sample of at most this many images per centre, as faiss does for GLC.
IMAGES_PER_CENTRE = 256


class OneVsAllLabeler(WholeSetLabeler):
    """Give an image its nearest class, unless a cluster of the other images is nearer.

    With the "class_count" memory's estimate Ĉ, the N/Ĉ images likeliest to be of class c give
    its prototype v_c, and their mean probability s_c. Ĉ k-means centres r_ck of all other images
    are its rivals. On unit vectors, z gets c = argmax_c z·v_c if::

        (ρ + (1 − ρ)·s_c) · z·v_c ≥ max_k z·r_ck

    and unknown otherwise.

    Paper: [GLC](https://arxiv.org/abs/2303.07110).

    Args:
        damping: ρ. Below 1, it holds back classes of which no image is sure.
        iterations: The most rounds of each k-means.

    Example:
        >>> from sfda.method import Method
        >>> memories = {"class_count": ClassCount(ratios=[1, 2])}
        >>> method = Method(OneVsAllLabeler(), memories=memories, offline=True)
    """

    def __init__(self, damping: float = 0.75, iterations: int = 100) -> None:
        super().__init__()
        self.damping = check_range("damping", damping, 0, 1)
        self.iterations = int(check_range("iterations", iterations, 1))

    def setup(self, task: Task) -> None:
        super().setup(task)
        self.class_count = task.memory("class_count", ClassCount)

    def label_all(self, outputs: Outputs) -> PseudoLabels:
        unit, probs = F.normalize(outputs.features, dim=1), outputs.probs
        clusters, estimate = self.class_count.clusters, self.class_count.estimate.item()
        members = likeliest_members(probs, int(len(unit) / max(2, estimate)))
        similarity, classes = (unit @ F.normalize(members @ unit, dim=1).T).max(dim=1)
        factors = self.damping + (1 - self.damping) * (members * probs.T).sum(dim=1)

        rivalry = torch.full_like(similarity, -1)
        for label in classes.unique().tolist():
            order = outputs.rng.uniform(f"rivals of {label}")[:, 0].argsort(stable=True)
            order = order.to(unit.device)
            others = order[members[label, order] == 0][: IMAGES_PER_CENTRE * clusters]
            if len(others):
                rivals = F.normalize(k_means(unit[others], clusters, self.iterations), dim=1)
                own = classes == label
                rivalry[own] = (unit[own] @ rivals.T).amax(dim=1)
        known = factors[classes] * similarity >= rivalry
        return PseudoLabels(classes.where(known, outputs.num_classes), torch.ones_like(similarity))
