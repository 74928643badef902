"""The predictions of label propagation, as labels to train on."""

from sfda._utils.errors import check_range
from sfda.predictors import PropagationPredictor
from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import Outputs, PseudoLabels


class PropagatedLabeler(PseudoLabeler):
    """Label as ``auto`` predicts, unknown included, and abstain just above its threshold.

    In an offline method the labels come from the frozen source model, so training cannot confirm
    its own errors. Ancestor: [Iscen et al., 2019](https://arxiv.org/abs/1904.04717).

    Args:
        margin: Abstain where the unknown score is above the threshold by less than this.

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> prepared(PropagatedLabeler())(Outputs.of(torch.tensor([[0.0, 5.0]]))).labels.tolist()
        [1]
    """

    def __init__(self, margin: float = 0.03) -> None:
        super().__init__()
        self.margin, self.teacher = check_range("margin", margin, 0, 1), PropagationPredictor()

    def forward(self, outputs: Outputs) -> PseudoLabels:
        labels, _, score = self.teacher(outputs)
        is_close = (labels == outputs.num_classes) & (score < self.teacher.threshold + self.margin)
        return PseudoLabels(labels, ~is_close | bool(self.teacher.unknown_share))
