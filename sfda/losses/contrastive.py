"""COMET's contrastive loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfda._utils.errors import check_range, positive
from sfda.component import Task
from sfda.data.augmentation import Augmentation, JitterAndWarp
from sfda.losses.base import Loss, selected_mean
from sfda.memory import Prototypes, RunningMeanPrototypes
from sfda.types import Outputs, PseudoLabels


class ContrastiveLoss(Loss):
    """Pull each class together around its prototype, and push unknown samples away from all.

    A sample labelled known gives three anchors z: its feature, its augmented view's and its
    class's prototype. One labelled unknown gives two vectors u, one per view. All are projected
    and scaled to unit length::

        D_i = Σ_{a≠i} exp(z_i·z_a/τ) + Σ_k Σ_u exp(z_k·u/τ)
        L = −mean_i mean_{j≠i, same label} log(exp(z_i·z_j/τ) / D_i)

    The "prototypes" memory decides their kind; by default they are running means (COMET-F).

    Paper: [COMET](https://arxiv.org/abs/2401.17728).

    Args:
        temperature: τ.
        projection_dim: The width of the trained two-layer projector; 0 leaves it out.
        view: The augmentation; by default COMET's.

    Example:
        >>> from sfda.testing import prepared
        >>> loss = prepared(ContrastiveLoss(projection_dim=0))
        >>> outputs = Outputs.of(torch.tensor([[1.0, 0.0]]))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> loss.prototypes.observe_labels(outputs, pseudo)
        >>> loss(outputs.with_views(augmented=outputs), pseudo)  # Three equal anchors: log 2.
        tensor(0.6931)
    """

    rows = "selected"
    needs_known = True

    def __init__(
        self,
        weight: float = 1.0,
        temperature: float = 0.1,
        projection_dim: int = 128,
        view: Augmentation | None = None,
    ) -> None:
        super().__init__(weight)
        self.temperature = positive("temperature", temperature)
        self.projection_dim = int(check_range("projection_dim", projection_dim))
        self.view = view or JitterAndWarp()

    def setup(self, task: Task) -> None:
        self.prototypes = task.memory("prototypes", Prototypes, RunningMeanPrototypes)
        self.projector: nn.Module = nn.Identity()
        if width := self.projection_dim:
            self.projector = nn.Sequential(
                nn.Linear(task.feature_dim, width), nn.ReLU(), nn.Linear(width, width)
            )

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        assert outputs.augmented is not None
        num_classes = outputs.num_classes
        prototypes = self.prototypes.means[pseudo.labels.clamp(max=num_classes - 1)]
        vectors = torch.cat([outputs.features, outputs.augmented.features, prototypes])
        unknown = pseudo.unknown(num_classes)
        return supervised_contrastive(
            self.projector(vectors),
            pseudo.labels.repeat(3),
            (pseudo.weights * pseudo.known(num_classes)).repeat(3),
            self.temperature,
            repelled=torch.cat([unknown, unknown, torch.zeros_like(unknown)]),
        )


def supervised_contrastive(
    vectors: Tensor,
    labels: Tensor,
    weights: Tensor,
    temperature: float,
    repelled: Tensor | None = None,
) -> Tensor:
    """The loss above. Rows with a weight are anchors, and ``repelled`` masks the vectors u."""
    unit = F.normalize(vectors, dim=1)
    similarity = unit @ unit.T / temperature
    anchors = weights > 0
    others = anchors & ~torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    # Finite, because the gradient of a log-sum-exp over nothing but -inf is NaN.
    absent = -1 / temperature - 1e3
    log_denominator = similarity.where(others, absent).logsumexp(dim=1)
    if repelled is not None:
        repulsion = similarity.where(anchors[:, None] & repelled, absent).logsumexp(dim=(0, 1))
        log_denominator = torch.logaddexp(log_denominator, repulsion)
    positives = others & (labels[:, None] == labels)
    attraction = (similarity * positives).sum(dim=1) / positives.sum(dim=1).clamp(min=1)
    return selected_mean(log_denominator - attraction, weights)
