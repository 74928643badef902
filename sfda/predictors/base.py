"""The interface of a predictor."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.component import Component
from sfda.models import SourceModel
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

    def expect_unknown(self, share: float) -> None:
        """Take up ``--model.unknown_share``. Unless a subclass can do more, only 0 is accepted."""
        if share:
            raise InputError(f"{type(self).__name__} takes no unknown_share but 0: set threshold.")
        self.threshold = 1.0

    def for_model_folder(self, model: SourceModel) -> tuple[SourceModel, Predictor]:
        """The network and the predictor to hand on. Neither may tell of single images."""
        return model, self


def decide(probs: Tensor, unknown_score: Tensor, rejected: Tensor) -> Prediction:
    """Answer with the likeliest class of ``probs`` (batch, K), except where ``rejected``."""
    confidence, classes = probs.max(dim=1)
    labels = torch.where(rejected, probs.shape[1], classes)
    return Prediction(labels, confidence, unknown_score, probs=probs, argmax=classes)
