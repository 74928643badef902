"""Dropping the labels that the feature clusters contradict."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_choice
from sfda.component import Task
from sfda.losses.base import Weighting
from sfda.memory import ClassBank
from sfda.types import Outputs, PseudoLabels

Distance = Literal["cosine", "euclidean"]


class PrototypeWeighting(Weighting):
    """Keep a sample only if its label's prototype, in the "class_bank" memory, is the nearest.

    Equations 7 and 8 of Tang et al. (2023). Ours: a class without members has no prototype, and
    a sample is kept if it is labelled unknown or the bank is still empty.

    Paper: [Tang et al., 2023](https://arxiv.org/abs/2308.01587).

    Args:
        distance: Between a feature and a prototype.

    Example:
        >>> from sfda.testing import prepared
        >>> weighting = prepared(PrototypeWeighting())
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 1.0], [0.0, 50.0]]))
        >>> weighting.bank.observe(outputs)
        >>> weighting(outputs, PseudoLabels(torch.tensor([0, 1, 1]), torch.ones(3)))
        tensor([1., 0., 1.])
    """

    def __init__(self, distance: Distance = "cosine") -> None:
        super().__init__()
        check_choice("distance", distance, Distance)
        self.distance = distance

    def setup(self, task: Task) -> None:
        self.bank = task.memory("class_bank", ClassBank)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        features, prototypes = self.bank.as_stored(outputs.features), self.bank.prototypes
        if self.distance == "cosine":
            prototypes = F.normalize(prototypes, dim=1)
        # −|z − η|² / 2, but for a term that all classes share.
        closeness = features @ prototypes.T - prototypes.square().sum(dim=1) / 2
        present = self.bank.members > 0
        nearest = closeness.where(present, -torch.inf).argmax(dim=1)
        unjudged = (pseudo.labels == outputs.num_classes) | ~present.any()
        return ((nearest == pseudo.labels) | unjudged).float()
