"""DeYO's weighting."""

import math

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import View
from sfda.data.augmentation import Augmentation
from sfda.data.patch_shuffle import PatchShuffle
from sfda.losses.base import Weighting
from sfda.types import Outputs, PseudoLabels


class ShapeRelianceWeighting(Weighting):
    """Keep the sure predictions that rest on the object's shape, and favour the surest.

    D is the fall in the likeliest class's probability once the image's patches are shuffled: the
    paper's pseudo-label probability difference (PLPD). Where H < max_entropy·log K and
    D > min_drop, the factor is exp(margin·log K − H) + exp(D); elsewhere it is 0.

    Paper: [DeYO](https://arxiv.org/abs/2403.07366).

    Args:
        max_entropy: From this normalised entropy on, a sample is dropped.
        min_drop: Up to this D, a sample is dropped.
        margin: The normalised entropy at which the first term is 1.
        view: What destroys the shape; by default a shuffle of 4×4 patches.

    Example:
        >>> import torch
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 0.0]]))
        >>> shuffled = Outputs.of(torch.tensor([[0.0, 50.0], [50.0, 0.0]]))
        >>> pseudo = PseudoLabels(torch.zeros(2), torch.ones(2))
        >>> ShapeRelianceWeighting(margin=0)(outputs.with_views(shuffled=shuffled), pseudo)
        tensor([3.7183, 0.0000])
    """

    def __init__(
        self,
        max_entropy: float = 0.5,
        min_drop: float = 0.2,
        margin: float = 0.4,
        view: Augmentation | None = None,
    ) -> None:
        super().__init__()
        self.max_entropy = check_range("max_entropy", max_entropy, 0, 1)
        self.min_drop = check_range("min_drop", min_drop, -1, 1)
        self.margin = check_range("margin", margin, 0, 1)
        self.views = {"shuffled": View(transform=view or PatchShuffle())}

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        confidence, classes = outputs.probs.max(dim=1, keepdim=True)
        drop = (confidence - outputs.views["shuffled"].probs.gather(1, classes))[:, 0]
        certainty = (self.margin - outputs.entropy) * math.log(outputs.num_classes)
        kept = (outputs.entropy < self.max_entropy) & (drop > self.min_drop)
        return (certainty.exp() + drop.exp()) * kept
