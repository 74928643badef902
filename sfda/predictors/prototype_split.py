"""OWTTT's predictions."""

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory.prototype_split import PrototypeSplit
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction


class PrototypeSplitPredictor(Predictor):
    """Answer with the nearest source prototype, or say unknown beyond the memory's boundary.

    p = softmax(cos(f, μ_c) / temperature), and the unknown score is 1 − max_c cos(f, μ_c).
    It rejects something even if no image is unknown.

    Paper: [OWTTT](https://arxiv.org/abs/2308.09942).

    Args:
        threshold: A fixed boundary instead, for the predictions alone.
        temperature: It changes the confidence, and no label.

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> outputs = Outputs.of(torch.tensor([[0.0, 3.0], [1.0, 1.0]]))
        >>> prepared(PrototypeSplitPredictor(threshold=0.1))(outputs).labels.tolist()
        [1, 2]
    """

    def __init__(self, threshold: float | None = None, temperature: float = 0.1) -> None:
        super().__init__()
        self.threshold = None if threshold is None else check_range("threshold", threshold, 0, 1)
        self.temperature = check_range("temperature", temperature, 1e-6)

    def setup(self, task: Task) -> None:
        self.split = task.memory("prototype_split", PrototypeSplit)

    def forward(self, outputs: Outputs) -> Prediction:
        probs = (self.split.cosines(outputs.features) / self.temperature).softmax(dim=1)
        scores = self.split.scores(outputs.features)
        boundary = self.split.boundary if self.threshold is None else self.threshold
        return decide(probs, scores, scores > boundary)
