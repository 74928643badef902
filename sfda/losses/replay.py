"""RoTTA's training on stored images."""

import torch.nn.functional as F
from torch import Tensor

from sfda.component import Task, View
from sfda.data.augmentation import Augmentation, JitterAndWarp
from sfda.losses.base import Loss
from sfda.memory.image_bank import ImageBank
from sfda.memory.periodic_teacher import PeriodicTeacher
from sfda.models.momentum_norm import MomentumNormalization
from sfda.types import Outputs, PseudoLabels


class ReplayLoss(Loss):
    """The student learns the teacher's soft labels for the stored images, from a strong view.

    L = mean_i sigmoid(−age_i / capacity) · H(p′(x_i), p(strong view of x_i)), over the image bank.

    It is due when the teacher is. Both networks first move their norm statistics towards those of
    the images that they are given, and normalise with the result.

    Paper: [RoTTA](https://arxiv.org/abs/2303.13899).

    Args:
        view: The augmentation; by default CoTTA's, drawn for each image instead of each batch.
        norm_rate: The share of the way that the norm statistics move per update.

    Example:
        >>> from sfda import Adapter
        >>> from sfda.memory import FrozenSource
        >>> from sfda.testing import prepared
        >>> import torch
        >>> model, teacher = prepared(FrozenSource()).network, PeriodicTeacher(period=8)
        >>> adapter = Adapter(model, loss=ReplayLoss(), memories={"teacher": teacher})
        >>> for images in torch.rand(8, 3, 8, 8).split(4):
        ...     _ = adapter.step(images)
        ...     print(adapter.losses["main"].is_due())
        False
        True
    """

    trains_plain_view = False

    def __init__(
        self, weight: float = 1.0, view: Augmentation | None = None, norm_rate: float = 0.05
    ) -> None:
        super().__init__(weight)
        self.transform = view or JitterAndWarp(shift=1 / 16)
        self.normalization = MomentumNormalization(norm_rate, batch_share=norm_rate)

    def setup(self, task: Task) -> None:
        self.teacher = task.memory("teacher", PeriodicTeacher)
        self.bank = task.memory("images", ImageBank)
        norm = self.normalization
        self.views = {
            "replay_teacher": View(self.teacher, norm=norm, replay=self.bank),
            "replay": View(transform=self.transform, norm=norm, grad=True, replay=self.bank),
        }

    def is_due(self) -> bool:
        return self.teacher.due

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        logits, targets = outputs.views["replay"].logits, outputs.views["replay_teacher"].probs
        return (self.bank.timeliness() * F.cross_entropy(logits, targets, reduction="none")).mean()
