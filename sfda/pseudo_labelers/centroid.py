"""SHOT's pseudo-labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.memory.clustering import two_means_boundary
from sfda.pseudo_labelers.whole_set import WholeSetLabeler
from sfda.types import Outputs, PseudoLabels


class CentroidLabeler(WholeSetLabeler):
    """Label with the nearest class centroid by cosine, in two rounds.

    Features get a constant 1 appended and are scaled to unit length. The first round's centroids
    weigh them by the probabilities, the second's by the first round's labels.

    label_i = argmax_c cos(f_i, Σ_j m_jc·f_j), with the memberships m of the round.

    Paper: [SHOT](https://arxiv.org/abs/2002.08546).

    Args:
        drop_up_to: A class with at most this many images gets none (10 for a partial set). The
            largest class always stays.
        open_set: Split the entropies by 2-means first, and abstain on the higher cluster.

    Example:
        >>> logits = torch.tensor([[3.0, 0.0], [0.1, 0.0], [0.0, 3.0]])
        >>> features = torch.tensor([[5.0], [-4.0], [-5.0]])
        >>> CentroidLabeler().label_all(Outputs.of(logits, features)).labels.tolist()
        [0, 1, 1]
    """

    def __init__(self, drop_up_to: int = 0, open_set: bool = False) -> None:
        super().__init__()
        self.drop_up_to, self.open_set = int(check_range("drop_up_to", drop_up_to)), open_set

    def label_all(self, outputs: Outputs) -> PseudoLabels:
        entropy, num_classes = outputs.entropy, outputs.num_classes
        known = entropy <= (two_means_boundary(entropy) if self.open_set else 1)
        unit = F.normalize(F.pad(outputs.features[known], (0, 1), value=1), dim=1)
        members = outputs.probs[known]
        first = classes = members.argmax(dim=1)
        for _ in range(2):
            active = self._active(first if self.open_set else classes, num_classes)
            cosines = unit @ F.normalize(members.T @ unit, dim=1).T
            classes = cosines.where(active, -2).argmax(dim=1)
            members = F.one_hot(classes, num_classes).to(unit)
        labels = torch.full_like(outputs.ids, num_classes).masked_scatter(known, classes)
        return PseudoLabels(labels, known)

    def _active(self, classes: Tensor, num_classes: int) -> Tensor:
        sizes = classes.bincount(minlength=num_classes)
        return (sizes > self.drop_up_to) | (sizes == sizes.max())
