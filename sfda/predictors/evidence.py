"""Answers from the evidence of similar images."""

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory.evidence import TINY, PooledEvidence, doubt
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction

# The closedness rises from 0 to 1 over these ranges. Under a mild shift it stays 0: there, unknown
# clusters are clean enough to pass for absent classes, and the sureness is the better guide.
EXPLAINED, DOUBTFUL = (0.75, 0.95), (0.25, 0.45)


class EvidencePredictor(Predictor):
    """Answer with the class that the "evidence" memory supports best, or unknown if it is weak.

    Evidence e and sureness s are relative, so some images have little even where nothing is
    unknown. Two signs of that case make rejection rarer. The trust τ = 1 / (1 + (D / calm)⁴) is
    high if the classifier's mean doubt D is low, as without a shift. The closedness κ is high if
    the known classes explain the stream's clusters although the classifier doubts.

        probs = τ·softmax(logits) + (1 − τ)·e / Σe
        unknown score = 1 − (min(1, max e)·min(1, s)²)^((1 − τ/2)·(1 − κ) / 3)

    Before any batch is observed, the classifier answers, and its doubt is the unknown score.

    Args:
        threshold: The highest unknown score that still gets a class; 1 never rejects.
        calm: The mean doubt at which the classifier and the evidence count alike.
    """

    threshold: float

    def __init__(self, threshold: float = 0.38, calm: float = 0.2) -> None:
        super().__init__()
        self.threshold = check_range("threshold", threshold, 0, 1)
        self.calm = check_range("calm", calm, 0, 1)

    def setup(self, task: Task) -> None:
        self.evidence = task.memory("evidence", PooledEvidence)

    def forward(self, outputs: Outputs) -> Prediction:
        probs, score = outputs.probs, doubt(outputs.logits)
        if self.evidence.graph.size:
            evidence, sureness = self.evidence(outputs)
            mean_doubt, explained = self.evidence.mean_doubt, self.evidence.explained
            trust = self.calm**4 / (self.calm**4 + mean_doubt**4 + TINY)
            closedness = _ramp(explained, *EXPLAINED) * _ramp(mean_doubt, *DOUBTFUL)
            probs = (evidence / evidence.sum(dim=1, keepdim=True)).lerp(probs, trust)
            support = evidence.amax(dim=1).clamp(max=1) * sureness.clamp(max=1) ** 2
            score = 1 - support ** ((1 - trust / 2) * (1 - closedness) / 3)
        return decide(probs, score, score > self.threshold)


def _ramp(value: Tensor, low: float, high: float) -> Tensor:
    return ((value - low) / (high - low)).clamp(0, 1)
