"""LEAD's pseudo-labels."""

import warnings

import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from sfda._utils.errors import positive
from sfda.component import Task
from sfda.memory import ClassCount, Subspaces
from sfda.memory.clustering import likeliest_members
from sfda.pseudo_labelers.whole_set import WholeSetLabeler
from sfda.types import Outputs, PseudoLabels


class DecompositionLabeler(WholeSetLabeler):
    """Say unknown where much of a feature lies outside the span of the classifier's weights.

    u is the length of that part of the unit feature z, and μ the larger mean of a two-component
    Gaussian mixture over all u. With the "class_count" memory's estimate Ĉ, the N/Ĉ images
    likeliest to be of class c give its prototype v_c and their mean length m_c::

        g_c = √[(1 − exp(−max(0, z·v_c))) · exp(max(0, cos(z, W_c)) − 1)]
        c = argmax g,    τ = m_c + g_c · max(0, μ − m_c)
        weight = 1 − (1 + (u − τ)²/α)^(−(α + 1)/2)

    The label is unknown if u ≥ τ, and c otherwise.

    Paper: [LEAD](https://arxiv.org/abs/2403.03421).

    Args:
        alpha: α. The weight nears 1 once u is several √α from its boundary.

    Example:
        >>> from sfda.method import Method
        >>> memories = {"class_count": ClassCount(every=10)}
        >>> method = Method(DecompositionLabeler(), memories=memories, offline=True)
    """

    def __init__(self, alpha: float = 1e-4) -> None:
        super().__init__()
        self.alpha = positive("alpha", alpha)

    def setup(self, task: Task) -> None:
        super().setup(task)
        self.class_count = task.memory("class_count", ClassCount)
        self.subspaces = task.memory("subspaces", Subspaces)

    def label_all(self, outputs: Outputs) -> PseudoLabels:
        unit = F.normalize(outputs.features, dim=1)
        outside = self.subspaces.lengths(unit)[:, 1]
        members = likeliest_members(outputs.probs, len(unit) // self.class_count.clusters)
        to_target = (unit @ F.normalize(members @ unit, dim=1).T).clamp(min=0)
        to_source = (unit @ self.subspaces.directions.T).clamp(min=0)
        fit, classes = ((1 - (-to_target).exp()) * (to_source - 1).exp()).sqrt().max(dim=1)
        usual = (members @ outside)[classes]
        boundary = usual + fit * (_upper_mean(outside, outputs.rng.seed) - usual).clamp(min=0)
        weights = 1 - (1 + (outside - boundary) ** 2 / self.alpha) ** (-(self.alpha + 1) / 2)
        return PseudoLabels(torch.where(outside < boundary, classes, outputs.num_classes), weights)


def _upper_mean(values: Tensor, seed: int) -> float:
    from sklearn.mixture import GaussianMixture  # Slow to import.

    if len(values) == 1:
        return values.item()
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        mixture = GaussianMixture(2, random_state=seed).fit(values.cpu().double().numpy()[:, None])
    return float(mixture.means_.max())
