"""Labelers that decide for all images at once."""

from abc import abstractmethod

import torch
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.component import Task
from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import Outputs, PseudoLabels


class WholeSetLabeler(PseudoLabeler):
    """Labels every image from a frozen pass ahead of each epoch; a batch looks its labels up."""

    surveys = "every_epoch"

    labels: Tensor
    weights: Tensor

    def setup(self, task: Task) -> None:
        if not (task.offline and task.num_samples):
            name = type(self).__name__
            raise InputError(f"{name} reads all images before it labels one: set `offline` true.")
        self.register_buffer("labels", torch.zeros(task.num_samples, dtype=torch.long))
        self.register_buffer("weights", torch.zeros(task.num_samples))

    @abstractmethod
    def label_all(self, outputs: Outputs) -> PseudoLabels:
        """Give a hard label and a weight for each row of the frozen pass."""

    def survey(self, outputs: Outputs) -> None:
        pseudo = self.label_all(outputs)
        self.labels.copy_(pseudo.labels)
        self.weights.copy_(pseudo.weights)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        return PseudoLabels(self.labels[outputs.ids], self.weights[outputs.ids])
