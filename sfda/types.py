"""The values that travel between components. K counts the source classes; label K is unknown."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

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

    def to(self, device: torch.device) -> Batch:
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
    views: Mapping[str, Outputs] = field(default_factory=dict)  # Those that were declared.
    images: Tensor | None = None  # (batch, 3, H, W) in [0, 1], if a component `reads_images`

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

    @property
    def teacher(self) -> Outputs | None:
        """The mean teacher's view, if a component asks for the "teacher" memory."""
        return self.views.get("teacher")

    @property
    def source(self) -> Outputs | None:
        """The frozen source model's view, if a component asks for the "source" memory."""
        return self.views.get("source")

    @property
    def augmented(self) -> Outputs | None:
        """The student's outputs for a loss's ``view``. Rows that no loss reads may be zeros."""
        return self.views.get("augmented")

    def with_views(self, **views: Outputs) -> Self:
        return replace(self, views={**self.views, **views})

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply ``function`` to every activation, those of the views included."""
        changes: Any = {name: function(getattr(self, name)) for name in Activations._fields}
        views = {name: view.map(function) for name, view in self.views.items()}
        return replace(self, views=views, **changes)

    def detach(self) -> Self:
        return self.map(Tensor.detach)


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


class _Decision(NamedTuple):
    labels: Tensor  # (batch,) in 0..K
    confidence: Tensor  # (batch,): the probability of the likeliest known class
    unknown_score: Tensor  # (batch,) in [0, 1]: higher is more likely unknown


class Prediction(_Decision):
    """The prediction for each image. It unpacks as ``labels, confidence, unknown_score``.

    Attributes:
        probs: (batch, K) probabilities of the known classes. Where a predictor gives none, an
            Adapter fills in the classifier's.
        argmax: (batch,) the likeliest known class, also where the label is unknown.
        class_names: The K known classes; an Adapter fills them in.

    Example:
        >>> scores = torch.zeros(2)
        >>> Prediction(torch.tensor([1, 2]), scores, scores, class_names=["cat", "dog"]).names
        ['dog', 'unknown']
    """

    probs: Tensor | None = None
    argmax: Tensor | None = None
    class_names: Sequence[str] | None = None

    def __new__(
        cls,
        labels: Tensor,
        confidence: Tensor,
        unknown_score: Tensor,
        *,
        probs: Tensor | None = None,
        argmax: Tensor | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Self:
        prediction = super().__new__(cls, labels, confidence, unknown_score)
        vars(prediction).update(probs=probs, argmax=argmax, class_names=class_names)
        return prediction

    @property
    def names(self) -> list[str]:
        """Each image's class name, or "unknown"."""
        if self.class_names is None:
            raise AttributeError("Only a prediction that comes from an Adapter has names.")
        names = [*self.class_names, UNKNOWN]
        return [names[label] for label in self.labels.tolist()]

    def to(self, device: torch.device | str, **options: Any) -> Prediction:
        fields: Any = self._asdict() | vars(self)
        tensors = {k: v.to(device, **options) for k, v in fields.items() if isinstance(v, Tensor)}
        return Prediction(**fields | tensors)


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
    logged: dict[str, Tensor] = field(default_factory=dict)  # By `Component.log`.
