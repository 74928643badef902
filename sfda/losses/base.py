"""The interfaces of a loss term and of a weighting."""

from abc import ABC, abstractmethod
from typing import Literal

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Component
from sfda.data.augmentation import Augmentation
from sfda.types import Outputs, PseudoLabels


class Loss(Component, ABC):
    """One term of the objective. The step multiplies it by ``weight`` and adds the terms up.

    The defaults below are safe for any loss. Narrowing them lets the step skip work.

    Args:
        weight: The term's factor in the sum.
    """

    shortcuts = ("rows", "trains_plain_view")

    rows: Literal["all", "selected"] = "all"
    """The rows that it learns from. With "selected", a batch that has none makes no update."""

    needs_known: bool = False
    """Whether a batch without a known pseudo-label makes no update at all."""

    view: Augmentation | None = None
    """Short for the view "augmented": this transform, through the student, with gradient."""

    views_selected_alone: bool = False
    """Whether the view leaves the other rows out even where that changes its batch statistics."""

    trains_plain_view: bool = True
    """False if the gradient flows through its other views alone."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = check_range("weight", weight)

    def is_due(self) -> bool:
        """False calls this batch's update off, for a term that learns only now and then."""
        return True

    @abstractmethod
    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        """Give a scalar that is finite even if nothing is selected."""


class Weighting(Component, ABC):
    """Scales the pseudo-labels' weights before any loss reads them. It runs without gradient."""

    @abstractmethod
    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        """Give a factor for each sample, shape (batch,); 0 drops it."""


def selected_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over the number of non-zero weights; 0 if there are none.

    >>> import torch
    >>> selected_mean(torch.tensor([2.0, 4.0, 9.0]), torch.tensor([1.0, 0.5, 0.0]))
    tensor(2.)
    """
    return (values * weights).sum() / (weights > 0).sum().clamp(min=1)
