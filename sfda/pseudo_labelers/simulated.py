"""Pseudo-labels of a chosen quality and quantity, made from the true labels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import NO_LABEL, Outputs, PseudoLabels


class SimulatedLabeler(PseudoLabeler):
    """The oracle of the pseudo-labeling study (Schlachter, Fuss and Yang).

    One frozen pass ranks all N samples by d = min(Ĥ, 1 − Ĥ), ties going by id. The first
    n = ⌊quantity·N⌋ are selected, and the first ⌊quality·n⌋ get their true label. The others get
    the likeliest wrong class, except that a known sample gets unknown if that class's probability
    is below α·Ĥ. An image without a true label is never selected.

    Wrong labels come from the model as it is when their batch arrives, as in the released code.
    The paper's text reads as if they came from the source model.

    Paper: [the pseudo-labeling study](https://arxiv.org/abs/2504.11992).

    Args:
        quality: The share of the selected samples whose label is right.
        quantity: The share of samples that are selected.
        alpha: α. With 0, no known sample is called unknown.

    Example:
        >>> outputs = Outputs.of(torch.tensor([[9.0, 0.0], [2.0, 0.0], [0.1, 0.0]]))
        >>> labeler = SimulatedLabeler(quality=0.5, quantity=0.7)
        >>> labeler.survey(outputs), labeler.reveal(torch.tensor([0, 0, 0]))
        (None, None)
        >>> labeler(outputs).labels[[0, 2]].tolist(), labeler(outputs).weights.tolist()
        ([0, 2], [1.0, 0.0, 1.0])
    """

    oracle = True
    surveys = "once"

    def __init__(self, quality: float = 1.0, quantity: float = 1.0, alpha: float = 1.0) -> None:
        super().__init__()
        self.quality = check_range("quality, a fraction,", quality, 0, 1)
        self.quantity = check_range("quantity, a fraction,", quantity, 0, 1)
        self.alpha = check_range("alpha", alpha)

    def setup(self, task: Task) -> None:
        # No buffer: on the host, it tells the step its rows without a wait for the GPU.
        self.places = torch.arange(task.num_samples or 0)

    def survey(self, outputs: Outputs) -> None:
        entropy = outputs.entropy
        self.places = torch.minimum(entropy, 1 - entropy).argsort(stable=True).argsort().cpu()

    def reveal(self, labels: Tensor) -> None:
        self._truth = labels

    def preselect(self, ids: Tensor, teacher: Outputs | None) -> Tensor:
        return self.places[ids] < self._selected_count

    def forward(self, outputs: Outputs) -> PseudoLabels:
        unknown, truth = outputs.num_classes, self._truth.clamp(min=0)
        is_true_class = F.one_hot(truth, unknown + 1)[:, :-1].bool()
        # By the logits, since the probabilities of all wrong classes may have underflowed.
        wrong = outputs.logits.masked_fill(is_true_class, -math.inf).argmax(dim=1)
        unlikely = outputs.probs.gather(1, wrong[:, None])[:, 0] < self.alpha * outputs.entropy
        wrong = wrong.masked_fill(unlikely & (truth < unknown), unknown)
        places = self.places[outputs.rng.ids].to(truth.device, non_blocking=True)
        right = places < _share(self.quality, self._selected_count)
        selected = (places < self._selected_count) & (self._truth != NO_LABEL)
        return PseudoLabels(torch.where(right, truth, wrong), selected.float())

    def get_extra_state(self) -> Tensor:
        return self.places

    def set_extra_state(self, state: Tensor) -> None:
        self.places = state.cpu()

    @property
    def _selected_count(self) -> int:
        return _share(self.quantity, len(self.places))


def _share(fraction: float, count: int) -> int:
    """The floor of the product as it is on paper.

    >>> _share(0.7, 90), int(0.7 * 90)
    (63, 62)
    """
    return math.floor(round(fraction * count, 6))
