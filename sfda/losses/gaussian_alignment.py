"""OWTTT's distribution alignment."""

import torch
from torch import Tensor

from sfda._utils.errors import InputError, check_range
from sfda.component import Task, View
from sfda.losses.base import Loss
from sfda.models import SourceModel
from sfda.models.momentum_norm import MomentumNormalization
from sfda.types import Outputs, PseudoLabels

RIDGE = 1 / 30  # Of the source's largest variance. It is added to both covariances' diagonals.


class GaussianAlignmentLoss(Loss):
    """Match the Gaussian of the known samples' features to the source's, which the model stores.

    L = KL(N_source ‖ N_target) + KL(N_target ‖ N_source). The target's mean and covariance are
    running averages, with gradient through the current batch. The selected samples pass through the
    student a second time, on their own norm statistics, which the stored ones then follow.

    Paper: [OWTTT](https://arxiv.org/abs/2308.09942).

    Args:
        window: The averages are plain means up to this many samples, and exponential from then on.
        norm_rate: The share of the way that the norm statistics move per update.

    Example:
        >>> from sfda.testing import prepared
        >>> corners = Outputs.of(torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]))
        >>> pseudo = PseudoLabels(torch.zeros(4), torch.ones(4))
        >>> loss = prepared(GaussianAlignmentLoss())  # The source has a unit Gaussian.
        >>> loss(corners.with_views(accepted=corners), pseudo).abs().round(decimals=4)
        tensor(0.)
    """

    uses_source = True
    rows = "selected"
    trains_plain_view = False

    source_mean: Tensor
    source_covariance: Tensor  # With the ridge, like the next.
    source_precision: Tensor
    mean: Tensor
    covariance: Tensor
    count: Tensor

    def __init__(self, weight: float = 1.0, window: int = 1280, norm_rate: float = 0.1) -> None:
        super().__init__(weight)
        self.window = int(check_range("window", window, 1))
        self.normalization = MomentumNormalization(norm_rate)
        self.views = {"accepted": View(norm=self.normalization, grad=True, selected_only=True)}
        self._waiting: list[Tensor] = []  # Never outlives a step.

    def setup(self, task: Task) -> None:
        mean, covariance = task.model.feature_mean, task.model.feature_covariance
        if mean is None or covariance is None:
            raise InputError(
                "GaussianAlignmentLoss needs the covariance of the source's features, and this "
                "model has none. Train it with --model.save_covariance true."
            )
        self.ridge = max(RIDGE * covariance.max().item(), 1e-12)
        widened = self._widened(covariance)
        self.register_buffer("source_mean", mean.double(), persistent=False)
        self.register_buffer("source_covariance", widened, persistent=False)
        self.register_buffer("source_precision", widened.inverse(), persistent=False)
        self.register_buffer("mean", torch.zeros_like(self.source_mean))
        self.register_buffer("covariance", torch.zeros_like(widened))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        features = outputs.views["accepted"].features[pseudo.known(outputs.num_classes)]
        if not len(features):
            return features.sum()
        count, offsets = self.count + len(features), features.double() - self.mean
        rate = 1 / count.clamp(max=max(self.window, len(features))).double()
        move = rate * offsets.sum(dim=0)
        scatter = offsets.T @ offsets - len(features) * self.covariance
        mean, covariance = self.mean + move, self.covariance + rate * scatter - move.outer(move)
        self._waiting = [mean.detach(), covariance.detach(), count]

        widened, gap = self._widened(covariance), mean - self.source_mean
        apart, precision = gap.outer(gap), torch.linalg.inv_ex(widened).inverse
        both = self.source_precision * (widened + apart) + precision * (
            self.source_covariance + apart
        )
        return (both.sum() / 2 - len(gap)).float()

    def after_step(self, student: SourceModel) -> None:
        moved, self._waiting = self._waiting, []
        if moved and moved[1].isfinite().all():
            for buffer, values in zip((self.mean, self.covariance, self.count), moved, strict=True):
                buffer.copy_(values)

    def _widened(self, covariance: Tensor) -> Tensor:
        return covariance.double() + self.ridge * torch.eye(
            len(covariance), device=covariance.device
        )
