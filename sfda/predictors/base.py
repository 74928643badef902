"""The interface of a predictor."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sfda.component import Component
from sfda.types import Outputs, Prediction


class Predictor(Component, ABC):
    """Answers for each image. ``forward`` changes no state, and it runs without gradient.

    A predictor is stored in the model folder with its memories, and rebuilt from the attributes
    that are named like its constructor's arguments.
    """

    threshold: float | None = None
    """An unknown score above it is rejected, so 1 never rejects. ``--model.threshold`` sets it."""

    @abstractmethod
    def forward(self, outputs: Outputs) -> Prediction:
        """Give every sample a label, a confidence and an unknown score."""


def decide(probs: Tensor, unknown_score: Tensor, rejected: Tensor) -> Prediction:
    """Answer with the likeliest class of ``probs`` (batch, K), except where ``rejected``."""
    confidence, classes = probs.max(dim=1)
    labels = torch.where(rejected, probs.shape[1], classes)
    return Prediction(labels, confidence, unknown_score, probs=probs, argmax=classes)
