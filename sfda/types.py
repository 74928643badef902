"""The values that travel between components. K counts the source classes; label K is unknown."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.randomness import SampleRng

UNKNOWN = "unknown"
"""The name of label K."""

NO_LABEL = -1
"""The true label of an image that came without one."""


def normalized_entropy(logits: Tensor) -> Tensor:
    """Entropy of the softmax over the last axis, divided by log K: 0 is sure, 1 is uniform.

    >>> normalized_entropy(torch.tensor([[0.0, 0.0], [1e4, 0.0]])).tolist()
    [1.0, 0.0]
    """
    log_probs = logits.log_softmax(dim=-1).clamp(min=torch.finfo(logits.dtype).min)
    entropy = (log_probs.exp() * -log_probs).sum(dim=-1)
    return (entropy / math.log(logits.shape[-1])).clamp(max=1)


@dataclass(frozen=True)
class Batch:
    """A batch of the stream. With several ranks, ``images`` is this rank's share of it."""

    images: Tensor  # (share, 3, H, W), uint8 or float in [0, 1], after Preprocessing.resize
    ids: Tensor  # (batch,), on the host: each sample's place in the first pass
    labels: Tensor | None = None  # (batch,): for metrics and oracles alone

    def to(self, device: torch.device) -> "Batch":
        labels = None if self.labels is None else self.labels.to(device, non_blocking=True)
        return Batch(self.images.to(device, non_blocking=True), self.ids, labels)


class Activations(NamedTuple):
    """What one pass through a SourceModel gives."""

    logits: Tensor  # (batch, K)
    features: Tensor  # (batch, feature_dim): what the classifier reads
    embeddings: Tensor  # (batch, embedding_dim): what the backbone gives


@dataclass(frozen=True)
class Outputs:
    """All that a component may know about a batch: whole, in float32, the same on every rank."""

    logits: Tensor  # (batch, K)
    features: Tensor  # (batch, feature_dim)
    embeddings: Tensor  # (batch, embedding_dim)
    ids: Tensor  # (batch,)
    rng: SampleRng
    progress: float = 0.0  # The share of the run that is done; 0 in a stream of unknown length.
    teacher: "Outputs | None" = None  # Present if a component asks for the "teacher" memory.
    source: "Outputs | None" = None  # Likewise for "source".
    augmented: "Outputs | None" = None  # For losses that name a view; unread rows may be zeros.

    @classmethod
    def of(cls, logits: Tensor, features: Tensor | None = None) -> Self:
        """Make outputs by hand, for examples and tests."""
        features = logits if features is None else features
        ids = torch.arange(len(logits))
        return cls(logits, features, features, ids.to(logits.device), SampleRng(0, 0, ids))

    @property
    def num_classes(self) -> int:
        return self.logits.shape[1]

    @property
    def probs(self) -> Tensor:
        return self.logits.softmax(dim=1)

    @property
    def entropy(self) -> Tensor:
        """Normalised to [0, 1], shape (batch,)."""
        return normalized_entropy(self.logits)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply ``function`` to every activation, the teacher's and the others' included."""
        changes = {name: function(getattr(self, name)) for name in Activations._fields}
        for item in fields(self):
            if isinstance(other := getattr(self, item.name), Outputs):
                changes[item.name] = other.map(function)  # type: ignore[assignment]
        return replace(self, **changes)  # type: ignore[arg-type]


@dataclass(frozen=True)
class PseudoLabels:
    """A label for each sample and how far to trust it.

    Example:
        >>> pseudo = PseudoLabels(torch.tensor([0, 2, 1]), torch.tensor([True, True, False]))
        >>> pseudo.known(2).tolist(), pseudo.unknown(2).tolist()
        ([True, False, False], [False, True, False])
        >>> pseudo.distribution(2).tolist()
        [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]
    """

    labels: Tensor  # (batch,) in 0..K
    weights: Tensor  # (batch,), at least 0, or a mask; 0 abstains
    targets: Tensor | None = None  # (batch, K) soft labels, if there are any

    @property
    def selected(self) -> Tensor:
        return self.weights > 0

    def known(self, num_classes: int) -> Tensor:
        return self.selected & (self.labels < num_classes)

    def unknown(self, num_classes: int) -> Tensor:
        return self.selected & (self.labels == num_classes)

    def distribution(self, num_classes: int) -> Tensor:
        """The soft labels; without them, one-hot for a class and uniform for unknown."""
        if self.targets is not None:
            return self.targets
        one_hot = F.one_hot(self.labels, num_classes + 1).float()
        return one_hot[:, :-1] + one_hot[:, -1:] / num_classes


class Prediction(NamedTuple):
    """The answer for each image."""

    labels: Tensor  # (batch,) in 0..K
    confidence: Tensor  # (batch,): the probability of the likeliest known class
    unknown_score: Tensor  # (batch,) in [0, 1]: higher is more likely unknown


Update = Literal["made", "none", "non-finite"]


@dataclass(frozen=True)
class Step:
    """What happened to one batch, for callbacks to watch. Nothing in it carries a gradient."""

    outputs: Outputs
    prediction: Prediction
    labels: Tensor | None = None  # The true ones.
    source_prediction: Prediction | None = None
    pseudo: PseudoLabels | None = None
    losses: dict[str, Tensor] = field(default_factory=dict)
    update: Update = "none"
