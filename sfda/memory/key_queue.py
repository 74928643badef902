"""The negatives of momentum contrast."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Memory, Task, View
from sfda.data import Augmentation, CropAndJitter
from sfda.memory.networks import MeanTeacher
from sfda.models import SourceModel
from sfda.types import Outputs, PseudoLabels


class KeyQueue(Memory):
    """A ring of keys k = f′(view(x)) / ‖·‖ from the mean teacher, each with its pseudo-label.

    It declares the view "key". It starts with random keys, and a batch enters after its update.

    Paper: [AdaContrast](https://arxiv.org/abs/2204.10377).

    Args:
        capacity: The rows of the ring.
        view: The keys' augmentation; by default MoCo v2's. It is drawn apart from the student's.

    Example:
        >>> from sfda.testing import prepared
        >>> queue, key = prepared(KeyQueue(capacity=1)), Outputs.of(torch.tensor([[0.0, 4.0]]))
        >>> queue.observe_labels(key.with_views(key=key), PseudoLabels(key.ids, torch.ones(1)))
        >>> queue.after_step(None)
        >>> queue.keys.tolist(), queue.labels.tolist()
        ([[0.0, 1.0]], [0])
    """

    keys: Tensor  # (capacity, feature_dim)
    labels: Tensor  # (capacity,)

    def __init__(self, capacity: int = 16384, view: Augmentation | None = None) -> None:
        super().__init__()
        self.capacity = int(check_range("capacity", capacity, 1, 2**24))
        self.view = view or CropAndJitter()
        self._waiting: list[Tensor] = []  # Never outlives a step.

    def setup(self, task: Task) -> None:
        self.views = {"key": View(task.memory("teacher", MeanTeacher), self.view, draw=1)}
        keys = torch.randn(self.capacity, task.feature_dim)
        self.register_buffer("keys", F.normalize(keys, dim=1))
        self.register_buffer("labels", torch.randint(task.num_classes, (self.capacity,)))

    def observe_labels(self, outputs: Outputs, pseudo: PseudoLabels) -> None:
        self._waiting = [outputs.ids, outputs.views["key"].features, pseudo.labels]

    def after_step(self, student: SourceModel) -> None:
        ids, features, labels = (values[-self.capacity :] for values in self._waiting)
        rows, self._waiting = ids % self.capacity, []
        self.keys[rows], self.labels[rows] = F.normalize(features, dim=1), labels

    def forget_images(self) -> str | None:
        self.keys.zero_()
        self.labels.zero_()
        return "the queue of keys"
