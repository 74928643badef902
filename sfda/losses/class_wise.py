"""More weight for the classes that the model seldom predicts."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from sfda.component import Task
from sfda.losses.base import Weighting
from sfda.memory import ClassBank
from sfda.types import Outputs, PseudoLabels


def one_minus_log(share: Tensor) -> Tensor:
    """The paper's mapping: T(x) = 1 − log x."""
    return 1 - share.log()


class ClassWiseWeighting(Weighting):
    """Weight a sample by how few confident predictions its class has in the "class_bank" memory.

    Equations 5 and 6 of Tang et al. (2023): the factor of class c is T(α_c / max α), where a
    count of 0 becomes the smallest other count. Ours: if every count is 0, all classes get T(1),
    and so does a sample labelled unknown.

    Paper: [Tang et al., 2023](https://arxiv.org/abs/2308.01587).

    Args:
        mapping: T, from shares in (0, 1] to factors. It should decrease.

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> weighting = prepared(ClassWiseWeighting())
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 1.0], [0.0, 50.0]]))
        >>> weighting.bank.observe(outputs)
        >>> weighting(outputs, PseudoLabels(torch.tensor([0, 0, 1]), torch.ones(3)))
        tensor([1.0000, 1.0000, 1.6931])
    """

    def __init__(self, mapping: Callable = one_minus_log) -> None:
        super().__init__()
        self.mapping = mapping

    def setup(self, task: Task) -> None:
        self.bank = task.memory("class_bank", ClassBank)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        counts = self.bank.confident
        most = counts.max().clamp(min=1)
        fewest = counts.where(counts > 0, most).min()
        shares = F.pad(counts.maximum(fewest) / most, (0, 1), value=1.0)
        return self.mapping(shares)[pseudo.labels]
