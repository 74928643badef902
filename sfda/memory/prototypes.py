"""One feature vector per class, in the three kinds that the COMET papers use."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import FEWEST_MEMBERS, Memory, Task
from sfda.types import Outputs, PseudoLabels


class Prototypes(Memory, ABC):
    """Class means, updated before the loss, so that they include the current batch."""

    means: Tensor  # (K, feature_dim)
    counts: Tensor  # (K,)

    def setup(self, task: Task) -> None:
        start = task.source_prototypes
        means = torch.zeros(task.num_classes, task.feature_dim) if start is None else start.clone()
        self.register_buffer("means", means)
        self.register_buffer("counts", torch.zeros(task.num_classes, dtype=torch.long))

    def observe_labels(self, outputs: Outputs, pseudo: PseudoLabels) -> None:
        members = F.one_hot(pseudo.labels, len(self.means) + 1)[:, :-1] * pseudo.selected[:, None]
        new = members.sum(dim=0)
        batch_means = members.T.to(self.means) @ outputs.features / new.clamp(min=1)[:, None]
        self.means.lerp_(batch_means, (self.rates(new) * (new > 0))[:, None])
        self.counts += new

    def forget_images(self) -> str | None:
        few = (self.counts > 0) & (self.counts < FEWEST_MEMBERS)
        if self.uses_source or not few.any():
            return None
        self.means[few], self.counts[few] = 0, 0
        return f"the prototypes of classes with under {FEWEST_MEMBERS} images"

    @abstractmethod
    def rates(self, new: Tensor) -> Tensor:
        """How far each class moves to its batch mean, given its number of new members."""


class RunningMeanPrototypes(Prototypes):
    """COMET-F: the mean of all features that were given the class's pseudo-label.

    Paper: [COMET](https://arxiv.org/abs/2401.17728).

    Example:
        >>> from sfda.testing import prepared
        >>> memory = prepared(RunningMeanPrototypes())
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> for features in ([[4.0, 0.0]], [[8.0, 0.0]]):
        ...     memory.observe_labels(Outputs.of(torch.tensor(features)), pseudo)
        >>> memory.means[0].tolist()
        [6.0, 0.0]
    """

    def rates(self, new: Tensor) -> Tensor:
        return new / (self.counts + new).clamp(min=1)


class MovingAveragePrototypes(Prototypes):
    """The pseudo-labeling study's prototypes: a moving average of each class's batch means.

    μ_c ← (1 − rate)·μ_c + rate·(the batch's mean of class c).

    Paper: [the pseudo-labeling study](https://arxiv.org/abs/2504.11992).

    Args:
        rate: The weight of a new batch mean.
        from_source: Start at the source prototypes, as the released code does, instead of at the
            class's first batch mean. This uses source information.

    Example:
        >>> from sfda.testing import prepared
        >>> memory = prepared(MovingAveragePrototypes(rate=0.25))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> for features in ([[4.0, 0.0]], [[8.0, 0.0]]):
        ...     memory.observe_labels(Outputs.of(torch.tensor(features)), pseudo)
        >>> memory.means[0].tolist()
        [5.0, 0.0]
    """

    def __init__(self, rate: float = 0.001, from_source: bool = False) -> None:
        super().__init__()
        self.rate = check_range("rate", rate, 0, 1)
        self.from_source = self.uses_source = from_source

    def rates(self, new: Tensor) -> Tensor:
        return torch.where((self.counts > 0) | self.from_source, self.rate, 1.0)


class SourcePrototypes(Prototypes):
    """COMET-P: the source's class means, held fixed. This uses source information.

    Paper: [COMET](https://arxiv.org/abs/2401.17728).

    Example:
        >>> from sfda.testing import prepared
        >>> memory = prepared(SourcePrototypes())
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> for features in ([[4.0, 0.0]], [[8.0, 0.0]]):
        ...     memory.observe_labels(Outputs.of(torch.tensor(features)), pseudo)
        >>> memory.means[0].tolist()
        [1.0, 0.0]
    """

    uses_source = True

    def rates(self, new: Tensor) -> Tensor:
        return torch.zeros_like(new, dtype=self.means.dtype)
