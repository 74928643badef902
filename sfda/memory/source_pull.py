"""ROID's weight ensembling."""

import torch

from sfda._utils.errors import check_range
from sfda.memory.networks import NetworkCopy
from sfda.models import SourceModel


class SourcePull(NetworkCopy):
    """After every batch, move the trained weights back towards the source's: θ ← θ + r·(θ₀ − θ).

    No component has to ask for it: naming it among any method's ``memories`` is enough.

    Paper: [ROID](https://arxiv.org/abs/2306.00650).

    Args:
        rate: r.

    Example:
        >>> from copy import deepcopy
        >>> from sfda.testing import prepared
        >>> memory = prepared(SourcePull(rate=0.25))
        >>> student = deepcopy(memory.network).requires_grad_()
        >>> _ = student.head.weight.data.zero_()  # The source's were the identity.
        >>> with torch.no_grad():
        ...     memory.after_step(student)
        >>> student.head.weight[0].tolist()
        [0.25, 0.0]
    """

    acts_alone = True

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.rate = check_range("rate", rate, 0, 1)

    def after_step(self, student: SourceModel) -> None:
        pairs = zip(student.parameters(), self.network.parameters(), strict=True)
        trained, source = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        torch._foreach_lerp_(trained, source, self.rate)
