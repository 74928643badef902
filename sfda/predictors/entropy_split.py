"""Open-set SHOT's rejection."""

import torch
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory.clustering import two_means_boundary
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction


class EntropySplitPredictor(Predictor):
    """Split all images' entropies by 2-means, and reject the higher cluster.

    It rejects something even if no image is unknown. The boundary is that of the latest frozen
    pass, ahead of an epoch, and is saved with the model; without such a pass it stays at 0.5.

    It says unknown if H(p) / log K is above the midpoint of the two centres.

    Paper: [SHOT](https://arxiv.org/abs/2002.08546).

    Args:
        threshold: A fixed boundary instead.

    Example:
        >>> from sfda.testing import prepared
        >>> predictor = prepared(EntropySplitPredictor())
        >>> outputs = Outputs.of(torch.tensor([[9.0, 0.0], [0.0, 8.0], [3.0, 0.0]]))
        >>> predictor.survey(outputs)
        >>> predictor(outputs).labels.tolist()
        [0, 1, 2]
    """

    boundary: Tensor

    def __init__(self, threshold: float | None = None) -> None:
        super().__init__()
        self.threshold = None if threshold is None else check_range("threshold", threshold, 0, 1)

    def setup(self, task: Task) -> None:
        self.register_buffer("boundary", torch.tensor(0.5))
        self.surveys = "every_epoch" if task.offline else "never"

    def survey(self, outputs: Outputs) -> None:
        self.boundary.copy_(two_means_boundary(outputs.entropy))

    def forward(self, outputs: Outputs) -> Prediction:
        entropy = outputs.entropy
        boundary = self.boundary if self.threshold is None else self.threshold
        return decide(outputs.probs, entropy, entropy > boundary)
