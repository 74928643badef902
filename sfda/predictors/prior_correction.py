"""ROID's prior correction."""

import torch
from torch import Tensor

from sfda.component import Task
from sfda.models import SourceModel
from sfda.predictors.entropy import EntropyPredictor
from sfda.types import Outputs, Prediction


class PriorCorrectedPredictor(EntropyPredictor):
    """Favour the classes that are common in the current batch.

    With the batch's mean probabilities p̄ and s = max(1/batch, 1/K) / max_c p̄_c, the class is the
    argmax of logits·(p̄ + s). As in ROID's code, the prior scales the logits. The confidence and
    the entropy are those of the plain logits, which the prior would flatten.

    The prior is of one batch and is dropped after it, so ``test`` and ``predict`` use none.

    Paper: [ROID](https://arxiv.org/abs/2306.00650).

    Example:
        >>> from sfda.testing import prepared
        >>> predictor = prepared(PriorCorrectedPredictor(threshold=1))
        >>> outputs = Outputs.of(torch.tensor([[9.0, 0.0], [9.0, 0.0], [1.0, 1.1]]))
        >>> predictor.observe(outputs)
        >>> predictor(outputs).labels.tolist()
        [0, 0, 0]
    """

    prior: Tensor

    def setup(self, task: Task) -> None:
        self.register_buffer("prior", torch.ones(task.num_classes))

    def observe(self, outputs: Outputs) -> None:
        mean = outputs.probs.mean(dim=0)
        self.prior.copy_(mean + 1 / min(outputs.logits.shape) / mean.max())

    def forward(self, outputs: Outputs) -> Prediction:
        plain = super().forward(outputs)
        classes = (outputs.logits * self.prior).argmax(dim=1)
        labels = plain.labels.where(plain.labels == outputs.num_classes, classes)
        confidence = outputs.probs.gather(1, classes[:, None])[:, 0]
        return Prediction(labels, confidence, plain.unknown_score, argmax=classes)

    def after_step(self, student: SourceModel) -> None:
        self.prior.fill_(1)
