"""Predictions by label propagation, and the plain model that keeps most of their gain."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from sfda._utils.errors import check_range, positive
from sfda.component import FEWEST_MEMBERS, Task
from sfda.memory.propagation import LabelPropagation
from sfda.models import SourceModel
from sfda.models.norm import FEWEST_IMAGES
from sfda.predictors.base import Predictor, decide
from sfda.predictors.entropy import EntropyPredictor
from sfda.propagation import Solution
from sfda.propagation.head import refit
from sfda.types import Outputs, Prediction, normalized_entropy


class PropagationPredictor(Predictor):
    """Predict from the "evidence" memory, a ``LabelPropagation``, and reject where it is weak.

    Until a batch has been observed, the classifier predicts and nothing is rejected.

    Paper: [Iscen et al., 2019](https://arxiv.org/abs/1904.04717).

    Args:
        threshold: The highest unknown score that still gets a class; 1 never rejects.
        head_penalty: How strongly the model folder's refitted head is drawn to the source's.

    Example:
        >>> from sfda.testing import prepared
        >>> predictor = prepared(PropagationPredictor())
        >>> predictor(Outputs.of(torch.tensor([[0.0, 5.0], [1.0, 0.0]]))).labels.tolist()
        [1, 0]
    """

    threshold: float

    def __init__(self, threshold: float = 0.5, head_penalty: float = 0.1) -> None:
        super().__init__()
        self.threshold = check_range("threshold", threshold, 0, 1)
        self.head_penalty = positive("head_penalty", head_penalty)
        self.unknown_share = 0.0

    def setup(self, task: Task) -> None:
        self.propagation = task.memory("evidence", LabelPropagation)

    def forward(self, outputs: Outputs) -> Prediction:
        if (solution := self.propagation.solution) is None:
            score = torch.zeros_like(outputs.entropy)
            return decide(outputs.probs, score, score > self.threshold)
        probs, score = solution.predict(self.propagation.reservoir.read(outputs))
        return decide(probs, score, score > self._threshold(solution))

    def expect_unknown(self, share: float) -> None:
        """Reject this share of the stream's distinct images: those with the highest scores."""
        self.unknown_share = share
        self.threshold = self.threshold if share else 1.0

    def embed(self, outputs: Outputs) -> Tensor:
        """The embeddings by which ``sfda review`` chooses images: the guide's, if there is one."""
        return outputs.views.get("guide", outputs).embeddings

    @torch.inference_mode(False)
    def for_model_folder(self, model: SourceModel) -> tuple[SourceModel, Predictor]:
        """The most trusted view with a refitted head, and an entropy that rejects as many images.

        Statistics of a few images, or a head's row for a few, would tell of those images. So a
        short stream leaves the network as it is, and a class with few members keeps its row.
        """
        solution, target = self.propagation.solution, self.propagation.reservoir.target
        if solution is None or len(solution.neighbourhood.points) < FEWEST_IMAGES:
            return model, EntropyPredictor(1.0)
        nodes, weights = solution.neighbourhood.nodes, solution.neighbourhood.view_weights
        view = int(weights[: 2 if target else 1].argmax())  # No plain network gives a later view.
        model = deepcopy(target.network if target and view else model)
        classes, scores = solution.of_nodes
        rejected = scores > self._threshold(solution)
        labels = classes.masked_fill(rejected, model.num_classes)
        with torch.no_grad():
            features = model.bottleneck(nodes.embeddings[:, view].clone())
        enough = labels.bincount()[labels] >= FEWEST_MEMBERS
        logits = nodes.logits[:, view]
        if isinstance(model.head, nn.Linear) and (enough & ~rejected).any():
            head = model.head.weight, model.head.bias
            model.set_head(*refit(head, features[enough], labels[enough], self.head_penalty))
            logits = model.head(features).detach()
        share = rejected.float().mean()
        limit = normalized_entropy(logits).quantile(1 - share).item() if share else 1.0
        return model, EntropyPredictor(limit)

    def _threshold(self, solution: Solution) -> Tensor | float:
        if not self.unknown_share:
            return self.threshold
        if self.unknown_share == 1:
            return -1
        return solution.of_nodes[1].quantile(1 - self.unknown_share)
