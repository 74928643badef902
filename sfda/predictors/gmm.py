"""Rejection by the entropy of a Gaussian mixture's posterior."""

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory import GaussianMixture, MeanTeacher
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction


class GMMPredictor(Predictor):
    """GMM's rule: the classifier's class, or unknown where the "mixture" memory is unsure.

    A score equal to the threshold gets a class. The released code rejects it, and so rejects
    everything once the scores and the threshold are all zero.

    The unknown score is the normalised entropy of the mixture's posterior p(c | r).

    Paper: [GMM](https://arxiv.org/abs/2407.14208).

    Args:
        threshold: The highest unknown score that still gets a class. By default, the middle of the
            mixture's two bounds.
        with_teacher: Take the class from the mean of the student's and the mean teacher's
            probabilities, as GMM-COMET does.

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> outputs = Outputs.of(torch.tensor([[0.0, 9.0], [0.1, 0.0]]))
        >>> prepared(GMMPredictor())(outputs).labels.tolist()
        [1, 2]
    """

    def __init__(self, threshold: float | None = None, with_teacher: bool = False) -> None:
        super().__init__()
        self.threshold = None if threshold is None else check_range("threshold", threshold, 0, 1)
        self.with_teacher = with_teacher

    def setup(self, task: Task) -> None:
        self.mixture = task.memory("mixture", GaussianMixture)
        if self.with_teacher:
            self.teacher = task.memory("teacher", MeanTeacher)

    def forward(self, outputs: Outputs) -> Prediction:
        probs, score = outputs.probs, self.mixture.posterior(outputs).unknown_score
        if self.with_teacher:
            assert outputs.teacher is not None
            probs = (probs + outputs.teacher.probs) / 2
        middle = (self.mixture.low + self.mixture.high) / 2
        rejected = score > (middle if self.threshold is None else self.threshold)
        return decide(probs, score.to(probs.dtype), rejected)
