"""What label propagation knows about images."""

from typing import NamedTuple

import torch
from torch import Tensor

Rows = Tensor | slice | list[int]
# Time and memory grow with the classes that are propagated.
MOST_CANDIDATES = 1024


class Samples(NamedTuple):
    """n images, as V views of the source model and the guide saw them.

    The logits of a guide that reads the class names follow those of the V views, as one view more.
    """

    logits: Tensor  # (n, V, likeliest), falling
    classes: Tensor  # (n, V, likeliest): whose logits they are
    embeddings: Tensor  # (n, V, embedding_dim)
    guide_features: Tensor  # (n, width), which is 0 without a guide
    labels: Tensor  # (n,) in 0..K where the user gave one, else NO_LABEL

    def take(self, rows: Rows) -> Samples:
        return Samples(*(values[rows] for values in self))

    def put(self, rows: Rows, other: Samples) -> None:
        for values, new in zip(self, other, strict=True):
            values[rows] = new

    def candidates(self, view_weights: Tensor, given: Tensor) -> Tensor:
        """The ``given`` classes, and those that some view ranks first or second, in rising order.

        Of too many, the most trusted view's first choices and then the commonest are kept.
        """
        firsts = torch.cat([given, self.classes[:, view_weights.argmax(), 0]]).unique()
        classes, counts = torch.cat([given, self.classes[:, :, :2].flatten()]).unique(
            return_counts=True
        )
        ranking = counts + torch.isin(classes, firsts) * counts.max()
        kept = ranking.argsort(descending=True, stable=True)[: max(MOST_CANDIDATES, len(firsts))]
        return classes[kept].sort().values

    def soft_labels(self, view_weights: Tensor, classes: Tensor) -> Tensor:
        """The weighted mean of the views' probabilities of C rising classes: (n, C)."""
        columns = torch.searchsorted(classes, self.classes.contiguous()).clamp(max=len(classes) - 1)
        is_listed = classes[columns] == self.classes
        probs = self.logits.softmax(dim=2) * view_weights[:, None] * is_listed
        total = probs.new_zeros(len(probs), len(classes))
        for view in range(len(view_weights)):  # At once, a GPU would add in no fixed order.
            total.scatter_add_(1, columns[:, view], probs[:, view])
        return total
