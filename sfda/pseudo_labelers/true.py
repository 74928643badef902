"""The true labels, which make the step supervised training."""

from torch import Tensor

from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import NO_LABEL, Outputs, PseudoLabels


class TrueLabeler(PseudoLabeler):
    """An oracle that hands on the true labels, and abstains where an image has none.

    Example:
        >>> import torch
        >>> labeler = TrueLabeler()
        >>> labeler.reveal(torch.tensor([1, NO_LABEL]))
        >>> labeler(Outputs.of(torch.zeros(2, 2))).weights.tolist()
        [1.0, 0.0]
    """

    oracle = True

    def reveal(self, labels: Tensor) -> None:
        self._truth = labels

    def forward(self, outputs: Outputs) -> PseudoLabels:
        return PseudoLabels(self._truth.clamp(min=0), (self._truth != NO_LABEL).float())
