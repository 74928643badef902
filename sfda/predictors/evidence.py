"""Answers from the evidence of similar images."""

from sfda.component import Task
from sfda.errors import within
from sfda.memory.evidence import TINY, PooledEvidence, doubt
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction


class EvidencePredictor(Predictor):
    """Answer with the class that the "evidence" memory supports best, or unknown if it is weak.

    Evidence e and sureness s are relative, so some images have little even where nothing has
    shifted. The classifier's mean doubt D tells that case apart. With τ = 1 / (1 + (D / calm)⁴),

        probs = τ·softmax(logits) + (1 − τ)·e / Σe
        unknown score = 1 − (min(1, max e)·min(1, s)²)^((1 − τ/2) / 3)

    Before any batch is observed, the classifier answers, and its doubt is the unknown score.

    Args:
        threshold: The highest unknown score that still gets a class; 1 never rejects.
        calm: The mean doubt at which the classifier and the evidence count alike.
    """

    threshold: float

    def __init__(self, threshold: float = 0.43, calm: float = 0.2) -> None:
        super().__init__()
        self.threshold = within("threshold", threshold, 0, 1)
        self.calm = within("calm", calm, 0, 1)

    def setup(self, task: Task) -> None:
        self.evidence = task.memory("evidence", PooledEvidence)

    def forward(self, outputs: Outputs) -> Prediction:
        probs, score = outputs.probs, doubt(outputs.logits)
        if self.evidence.graph.size:
            evidence, sureness = self.evidence(outputs)
            trust = self.calm**4 / (self.calm**4 + self.evidence.mean_doubt**4 + TINY)
            probs = (evidence / evidence.sum(dim=1, keepdim=True)).lerp(probs, trust)
            support = evidence.amax(dim=1).clamp(max=1) * sureness.clamp(max=1) ** 2
            score = 1 - support ** ((1 - trust / 2) / 3)
        return decide(probs, score, score > self.threshold)
