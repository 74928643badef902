"""The H-score and its parts. A score that the targets leave undefined is NaN, never 0."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from sfda._utils.errors import InputError
from sfda.types import NO_LABEL


class Scores(Metric):
    """Accuracy per sample, the H-score and its two parts, from counts per class.

    Args:
        num_classes: K, the number of source classes. Targets of K and above are unknown.

    Example:
        >>> scores = Scores(2)(torch.tensor([0, 0, 2, 1]), torch.tensor([0, 1, 2, 2]))
        >>> defined(scores)
        {'accuracy': 0.5, 'known_accuracy': 0.5, 'unknown_accuracy': 0.5, 'h_score': 0.5}
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    correct: Tensor
    total: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        for name in ("correct", "total"):
            counts = torch.zeros(num_classes + 1, dtype=torch.long)
            self.add_state(name, counts, dist_reduce_fx="sum", persistent=True)

    def update(self, preds: Tensor, target: Tensor) -> None:
        if preds.shape != target.shape or preds.is_floating_point():
            raise InputError("Predictions must be class indices, in the shape of the targets.")
        labelled, classes = target > NO_LABEL, target.long().clamp(0, self.num_classes)
        self.total.index_add_(0, classes, labelled.long())
        self.correct.index_add_(0, classes, (labelled & (preds == classes)).long())

    def compute(self) -> Any:
        return self._scores()

    def _per_class(self) -> Tensor:
        return self.correct / self.total

    def _scores(self) -> dict[str, Tensor]:
        per_class = self._per_class()
        known, unknown = per_class[:-1].nanmean(), per_class[-1]
        return {
            "accuracy": self.correct.sum() / self.total.sum(),
            "known_accuracy": known,
            "unknown_accuracy": unknown,
            "h_score": 2 * known * unknown / (known + unknown).clamp(min=1e-30),
        }


class HScore(Scores):
    """The harmonic mean of the known and the unknown accuracy; 0 if both are."""

    def compute(self) -> Tensor:
        return self._scores()["h_score"]


class KnownAccuracy(Scores):
    """The mean per-class accuracy over the source classes that occur among the targets."""

    def compute(self) -> Tensor:
        return self._scores()["known_accuracy"]


class UnknownAccuracy(Scores):
    """The share of unknown samples that were rejected."""

    def compute(self) -> Tensor:
        return self._scores()["unknown_accuracy"]


class PerClassAccuracy(Scores):
    """The accuracy of each class, shape (K + 1,); the last is unknown's."""

    def compute(self) -> Tensor:
        return self._per_class()


def argmax_scores(argmax: Tensor, target: Tensor, num_classes: int) -> dict[str, Tensor]:
    """The accuracy on the images of known classes if none is rejected: per image, and per class.

    >>> defined(argmax_scores(torch.tensor([0, 0, 0, 0, 1]), torch.tensor([0, 0, 0, 1, 2]), 2))
    {'argmax_accuracy': 0.75, 'argmax_known_accuracy': 0.5}
    """
    metric = Scores(num_classes, sync_on_compute=False).to(target.device)
    metric.update(argmax, target.masked_fill(target >= num_classes, NO_LABEL))
    scores = metric.compute()
    return {f"argmax_{name}": scores[name] for name in ("accuracy", "known_accuracy")}


def defined(scores: Mapping[str, Tensor], prefix: str = "") -> dict[str, float]:
    """The scores that are numbers, as floats."""
    values = torch.stack(list(scores.values())).tolist() if scores else []
    pairs = zip(scores, values, strict=True)
    return {prefix + name: value for name, value in pairs if math.isfinite(value)}
