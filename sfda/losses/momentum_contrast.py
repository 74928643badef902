"""AdaContrast's contrastive term."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import positive
from sfda.component import Task
from sfda.data import Augmentation, CropAndJitter
from sfda.losses.base import Loss, selected_mean
from sfda.memory.key_queue import KeyQueue
from sfda.types import Outputs, PseudoLabels


class MomentumContrastLoss(Loss):
    """Match two strong views of an image, against queued keys of other pseudo-labels.

    With the student's unit feature q for one view, and the teacher's k for another::

        L = mean_i −log( exp(q_i·k_i / τ) / (exp(q_i·k_i / τ) + Σ_j exp(q_i·k_j / τ)) )

    where j runs over the queue's keys whose label is not sample i's.

    Paper: [AdaContrast](https://arxiv.org/abs/2204.10377).

    Args:
        temperature: τ.
        view: The student's augmentation; by default MoCo v2's.

    Example:
        >>> from sfda.testing import prepared
        >>> loss = prepared(MomentumContrastLoss(), key_queue=KeyQueue(capacity=1))
        >>> loss.queue.keys[0], loss.queue.labels[0] = torch.tensor([1.0, 0.0]), 1
        >>> same = Outputs.of(torch.tensor([[1.0, 0.0]]))
        >>> loss(same.with_views(augmented=same, key=same), PseudoLabels(same.ids, torch.ones(1)))
        tensor(0.6931)
    """

    rows = "selected"
    trains_plain_view = False

    def __init__(
        self, weight: float = 1.0, temperature: float = 0.07, view: Augmentation | None = None
    ) -> None:
        super().__init__(weight)
        self.temperature, self.view = positive("temperature", temperature), view or CropAndJitter()

    def setup(self, task: Task) -> None:
        self.queue = task.memory("key_queue", KeyQueue)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        query, key = (F.normalize(outputs.views[n].features, dim=1) for n in ("augmented", "key"))
        same_label = pseudo.labels[:, None] == self.queue.labels
        negatives = (query @ self.queue.keys.T).masked_fill(same_label, -torch.inf)
        cosines = torch.cat([(query * key).sum(dim=1, keepdim=True), negatives], dim=1)
        return selected_mean(-(cosines / self.temperature).log_softmax(dim=1)[:, 0], pseudo.weights)
