"""The interface of a pseudo-labeler."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sfda._utils.randomness import SampleRng
from sfda.component import Component
from sfda.types import Outputs, PseudoLabels


class PseudoLabeler(Component, ABC):
    """Turns a batch's outputs into pseudo-labels. It runs without gradient."""

    shortcuts = ("preselect", "remembers")

    @abstractmethod
    def forward(self, outputs: Outputs) -> PseudoLabels:
        """Label every sample; a weight of 0 abstains."""

    def preselect(self, ids: Tensor, teacher: Outputs | None) -> Tensor | None:
        """Mask the rows that may be selected, if that is known before the student runs.

        This only saves time: the other rows can then pass through the student without gradient.
        Selecting one of them is an error. The ``ids`` are on the host.
        """
        return None

    def remembers(self, rng: SampleRng) -> bool:
        """Whether it kept the labels of ``rng.ids`` from an earlier epoch.

        The views that only it and its memories read are then left out of this step.
        """
        return False


def label_by_score(
    classes: Tensor, known: Tensor, unknown: Tensor, num_classes: int
) -> PseudoLabels:
    """Keep ``classes`` where ``known``, say unknown where ``unknown``, and abstain elsewhere."""
    return PseudoLabels(torch.where(unknown, num_classes, classes), (known | unknown).float())


def sharpen(logits: Tensor, temperature: float) -> Tensor | None:
    """The soft targets softmax(logits / temperature). At 0 there are none: the labels are hard."""
    return (logits.log_softmax(dim=1) / temperature).softmax(dim=1) if temperature else None
