"""GMM's two loss terms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import positive
from sfda.component import Task
from sfda.data.augmentation import Augmentation, JitterAndWarp
from sfda.losses.base import Loss, selected_mean
from sfda.losses.contrastive import supervised_contrastive
from sfda.memory import GaussianMixture
from sfda.types import Outputs, PseudoLabels


class GMMSeparationLoss(Loss):
    """Sharpen the probabilities of known samples and flatten those of unknown ones::

        L = (Σ_unknown − Σ_known) logsumexp(p_i / τ)

    This is the released code's term, and a sum: it grows with the batch. It reads no mixture.

    Paper: [GMM](https://arxiv.org/abs/2407.14208).

    Args:
        temperature: τ.

    Example:
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [0.0, 0.0]]))
        >>> GMMSeparationLoss()(outputs, PseudoLabels(torch.tensor([0, 2]), torch.ones(2)))
        tensor(-4.3069)
    """

    rows = "selected"

    def __init__(self, weight: float = 1e-3, temperature: float = 0.1) -> None:
        super().__init__(weight)
        self.temperature = positive("temperature", temperature)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        peaks = (outputs.probs / self.temperature).logsumexp(dim=1)
        signs = torch.where(pseudo.labels == outputs.num_classes, 1, -1)
        return (signs * pseudo.weights * peaks).sum()


class GMMContrastiveLoss(Loss):
    """Draw known samples to their class's mean, and to each other, in the mixture's space.

    Over both views of the samples labelled known, with r their reduced features::

        L = mean CE(softmax_c(cos(r, μ_c) / τ), label) + supervised contrastive loss on r

    The means μ carry no gradient; the mixture's map is trained. The term is our own: the released
    code computes its contrastive term without gradient, so that it trains nothing.

    Paper: [GMM](https://arxiv.org/abs/2407.14208).

    Args:
        temperature: τ.
        view: The augmentation; by default COMET's.

    Example:
        >>> from sfda.testing import prepared
        >>> loss = prepared(GMMContrastiveLoss())
        >>> outputs = Outputs.of(torch.tensor([[1.0, 0.0]]))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> round(loss(outputs.with_views(augmented=outputs), pseudo).item(), 4)  # No means yet.
        0.6931
    """

    rows = "selected"

    def __init__(
        self, weight: float = 1.0, temperature: float = 0.1, view: Augmentation | None = None
    ) -> None:
        super().__init__(weight)
        self.temperature = positive("temperature", temperature)
        self.view = view or JitterAndWarp()

    def setup(self, task: Task) -> None:
        self.mixture = task.memory("mixture", GaussianMixture)
        self.mixture.reduce.requires_grad_(True)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        assert outputs.augmented is not None
        points = self.mixture.reduce(torch.cat([outputs.features, outputs.augmented.features]))
        labels = pseudo.labels.clamp(max=outputs.num_classes - 1).repeat(2)
        weights = (pseudo.weights * pseudo.known(outputs.num_classes)).repeat(2)
        cosines = F.normalize(points) @ F.normalize(self.mixture.means.to(points)).T
        to_means = F.cross_entropy(cosines / self.temperature, labels, reduction="none")
        to_others = supervised_contrastive(points, labels, weights, self.temperature)
        return selected_mean(to_means, weights) + to_others
