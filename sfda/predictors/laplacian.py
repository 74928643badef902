"""LAME's correction of a batch's predictions."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_choice, check_range
from sfda.memory.neighbours import nearest_others
from sfda.models import SourceModel
from sfda.predictors.base import decide
from sfda.predictors.entropy import EntropyPredictor
from sfda.types import Outputs, Prediction

Affinity = Literal["rbf", "knn"]

MOST_ITERATIONS = 100


class LaplacianPredictor(EntropyPredictor):
    """Give similar images of one batch the same class.

    From Y = p, it repeats Y ← softmax(log(p + 1e-10) + W·Y) until Y settles. Over unit features,
    W_ij = exp(−‖f_i − f_j‖² / 2σ²), and σ is the mean distance to the k-th nearest. The unknown
    score is the entropy of p, since Y is nearly one-hot.

    It corrects batches only while adapting. ``test`` and ``predict`` answer each image alone.

    Paper: [LAME](https://arxiv.org/abs/2201.05718).

    Args:
        threshold: The highest entropy that still gets a class; 1 never rejects.
        neighbours: k, which counts the image itself.
        affinity: With "knn", W_ij is 1 for the k nearest other images instead, and 0 elsewhere.

    Example:
        >>> predictor = LaplacianPredictor(threshold=1)
        >>> outputs = Outputs.of(torch.tensor([[3.0, 0.0], [0.0, 0.1]]), torch.ones(2, 4))
        >>> predictor.observe(outputs)
        >>> predictor(outputs).labels.tolist()
        [0, 0]
    """

    def __init__(
        self, threshold: float = 0.5, neighbours: int = 5, affinity: Affinity = "rbf"
    ) -> None:
        super().__init__(threshold)
        check_choice("affinity", affinity, Affinity)
        self.neighbours, self.affinity = int(check_range("neighbours", neighbours, 1)), affinity
        self._corrected: Tensor | None = None  # Never outlives a step.

    def observe(self, outputs: Outputs) -> None:
        affinity, log_probs = self._affinity(outputs.features), (outputs.probs + 1e-10).log()
        probs = outputs.probs
        for _ in range(MOST_ITERATIONS):
            previous, probs = probs, log_probs.addmm(affinity, probs).softmax(dim=1)
            if (probs - previous).abs().max() < 1e-6:
                break
        self._corrected = probs

    def forward(self, outputs: Outputs) -> Prediction:
        probs = outputs.probs if self._corrected is None else self._corrected
        return decide(probs, outputs.entropy, outputs.entropy > self.threshold)

    def after_step(self, student: SourceModel) -> None:
        self._corrected = None

    def _affinity(self, features: Tensor) -> Tensor:
        unit = F.normalize(features, dim=1)
        if self.affinity == "knn":
            nearest = nearest_others(unit, unit, self.neighbours)
            return unit.new_zeros(len(unit), len(unit)).scatter_(1, nearest, 1)
        # Through a matrix product, the distance between equal features would be rounding noise.
        distances = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")
        width = distances.kthvalue(min(self.neighbours, len(unit)), dim=1).values.mean()
        return (-0.5 * (distances / width.clamp(min=1e-6)) ** 2).exp()
