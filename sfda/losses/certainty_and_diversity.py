"""ROID's weighting."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.losses.base import Weighting
from sfda.types import Outputs, PseudoLabels


class CertaintyDiversityWeighting(Weighting):
    """Favour samples that are certain, and unlike what the model has been predicting.

    r is a moving average of the batches' mean probabilities, begun at uniform. With
    d = 1 − cos(r, p) and c = −entropy(p), each rescaled to [0, 1] within the batch, the factor is
    exp(sharpness·d·c), or 0 where d is below its batch mean. A batch of one gets a factor of 1.

    Paper: [ROID](https://arxiv.org/abs/2306.00650).

    Args:
        sharpness: The log of the largest factor; the paper's 1/τ.
        momentum: The share of itself that r keeps per batch.

    Example:
        >>> from sfda.testing import prepared
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [0.0, 0.0]]))
        >>> pseudo = PseudoLabels(torch.zeros(2), torch.ones(2))
        >>> prepared(CertaintyDiversityWeighting(sharpness=1))(outputs, pseudo)
        tensor([2.7183, 0.0000])
    """

    recent_probs: Tensor

    def __init__(self, sharpness: float = 3.0, momentum: float = 0.9) -> None:
        super().__init__()
        self.sharpness = check_range("sharpness", sharpness, 0, 20)
        self.momentum = check_range("momentum", momentum, 0, 1)

    def setup(self, task: Task) -> None:
        self.register_buffer("recent_probs", torch.ones(task.num_classes) / task.num_classes)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        diversity = _rescale(1 - F.cosine_similarity(outputs.probs, self.recent_probs, dim=1))
        certainty = _rescale(-outputs.entropy)
        return (self.sharpness * diversity * certainty).exp() * (diversity >= diversity.mean())

    def observe_labels(self, outputs: Outputs, pseudo: PseudoLabels) -> None:
        self.recent_probs.lerp_(outputs.probs.mean(dim=0), 1 - self.momentum)


def _rescale(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp(min=1e-12)
