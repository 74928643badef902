"""Answers from a neighbour graph of the stream."""

from torch import Tensor

from sfda.component import Task
from sfda.errors import within
from sfda.memory.graph import TINY, NeighbourGraph
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction


class GraphPredictor(Predictor):
    """Answer with the class that the "graph" memory supports best, or unknown if it is weak.

    Evidence is relative, so some images have little of it even where nothing has shifted. The
    classifier's doubt D, its runner-up's probability over its winner's in the mean over the stream,
    tells that case apart. With the trust τ = 1 / (1 + (D / calm)⁴) and an image's evidence e,

        probs = τ·softmax(logits) + (1 − τ)·e / Σe
        unknown score = 1 − min(1, max e)^(1/2 − τ/3)

    Before any batch is observed, the classifier answers, and its doubt is the unknown score.

    Args:
        threshold: The highest unknown score that still gets a class; 1 never rejects.
        calm: The doubt at which the classifier and the graph count alike; 0 asks the graph alone.
    """

    threshold: float

    def __init__(self, threshold: float = 0.48, calm: float = 0.2) -> None:
        super().__init__()
        self.threshold = within("threshold", threshold, 0, 1)
        self.calm = within("calm", calm, 0, 1)

    def setup(self, task: Task) -> None:
        self.graph = task.memory("graph", NeighbourGraph)

    def forward(self, outputs: Outputs) -> Prediction:
        probs, score = outputs.probs, _doubt(outputs.logits)
        if self.graph.size:
            reservoir, evidence = self.graph.reservoir, self.graph(outputs).clamp(min=TINY)
            doubt = _doubt(reservoir.logits[: reservoir.size]).mean()
            trust = self.calm**4 / (self.calm**4 + doubt**4 + TINY)
            probs = (evidence / evidence.sum(dim=1, keepdim=True)).lerp(probs, trust)
            score = 1 - evidence.amax(dim=1).clamp(max=1) ** (1 / 2 - trust / 3)
        return decide(probs, score, score > self.threshold)


def _doubt(logits: Tensor) -> Tensor:
    """Unlike entropy, this hardly depends on the number of classes or on label smoothing."""
    winner, runner_up = logits.topk(2).values.T
    return (runner_up - winner).exp()
