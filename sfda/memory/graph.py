"""Class evidence, pooled over a neighbour graph of the stream's embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda.component import Memory, Task
from sfda.errors import positive
from sfda.memory.reservoir import Reservoir
from sfda.types import Outputs

TINY = 1e-12
# The graph is built again once this share of the reservoir's rows is new.
STALE_SHARE = 1 / 32
# A link that only one of its ends asks for keeps this share of its weight.
ONE_WAY = 0.25


class NeighbourGraph(Memory):
    """Spreads the classifier's votes over the "reservoir" memory, in two rounds.

    A shifted classifier is noisy on single images, but the backbone still puts a class together.
    Each round finds the values Q that stay near their inputs Y and vary little along the links W,

        (diag(W·1) − W + λI)·Q = λ·Y.

    The first round averages the votes. The second spreads only each class's best members, so a
    cluster that merely resembles a class gets little of it. An image outside the graph takes one
    step of the same equation from its neighbours, which changes nothing.

    Args:
        anchoring: λ over the mean degree: how far an image holds to its own input. It rises where
            there are too few images per class for neighbours to share one.
    """

    centre: Tensor  # (embedding_dim,)
    nodes: Tensor  # (rows, embedding_dim), of unit length; the first `size` are in use
    reach: Tensor  # (rows,): the similarity of each node's last neighbour
    anchor: Tensor  # (): λ
    bias: Tensor  # (K,)
    scale: Tensor  # ()
    votes: Tensor  # (rows, K): after the first round
    peaks: Tensor  # (K,): the votes of each class's best members
    evidence: Tensor  # (rows, K): after the second round
    full_evidence: Tensor  # (): what the best members of a well-supported class have

    def __init__(self, anchoring: float = 0.05) -> None:
        super().__init__()
        self.anchoring = positive("anchoring", anchoring)
        self.size = self.built_at = 0

    def setup(self, task: Task) -> None:
        self.reservoir = task.memory("reservoir", Reservoir)
        (rows, width), classes = self.reservoir.embeddings.shape, task.num_classes
        shapes = {"centre": [width], "nodes": [rows, width], "reach": [rows], "anchor": []}
        shapes |= {"bias": [classes], "scale": [], "votes": [rows, classes], "peaks": [classes]}
        shapes |= {"evidence": [rows, classes], "full_evidence": []}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def observe(self, outputs: Outputs) -> None:
        if self.reservoir.written - self.built_at >= STALE_SHARE * self.reservoir.size:
            self.size, self.built_at = self.reservoir.size, self.reservoir.written
            self._spread(self._link(), self.reservoir.logits[: self.size])

    def forward(self, outputs: Outputs) -> Tensor:
        """Each class's evidence (batch, K), where 1 is that of a well-supported class's best."""
        similarities = self._place(outputs.embeddings) @ self.nodes[: self.size].T
        nearest, nodes = similarities.topk(self._degree)
        # A node's last neighbour sits exactly at its reach, and rounding varies with the batch.
        links = _strength(nearest) * torch.where(nearest >= self.reach[nodes] - 1e-5, 1, ONE_WAY)

        def pooled(own: Tensor, stored: Tensor) -> Tensor:
            total = self.anchor * own + (links[:, :, None] * stored[nodes]).sum(dim=1)
            return total / (self.anchor + links.sum(dim=1, keepdim=True))

        votes = pooled(self._vote(outputs.logits), self.votes)
        return pooled(self._seed(votes), self.evidence) / self.full_evidence

    def _link(self) -> Tensor:
        """Give the symmetric weights (size, size) between nearest neighbours."""
        embeddings = self.reservoir.embeddings[: self.size]
        self.centre.copy_(_flatten(embeddings).mean(dim=0))
        nodes = self.nodes[: self.size].copy_(self._place(embeddings))
        similarities = (nodes @ nodes.T).fill_diagonal_(-1)
        nearest, others = similarities.topk(self._degree)
        self.reach[: self.size] = nearest[:, -1]
        asked = similarities.zero_().scatter_(1, others, _strength(nearest))
        back = asked.T.contiguous()
        return asked.minimum(back).lerp_(asked.maximum(back), ONE_WAY)

    def _spread(self, links: Tensor, logits: Tensor) -> None:
        size, classes = logits.shape
        degrees = links.sum(dim=1)
        self.anchor.copy_(self.anchoring * degrees.mean() * (1 + (4 * classes / size) ** 2))
        system = links.neg_()
        system.diagonal().add_(degrees + self.anchor)
        factor = torch.linalg.cholesky_ex(system).L

        # The shift favours some classes for every image. A lead beyond the spread between images
        # is no such bias but a class that fills the stream.
        logits = logits - logits.mean(dim=1, keepdim=True)
        spread, mean = torch.std_mean(logits, dim=0, correction=0)
        self.bias.copy_(mean.clamp(-spread, spread))
        self.scale.copy_(self._unbias(logits).amax(dim=1).mean().clamp(min=TINY))

        votes = self.votes[:size] = self.anchor * self._vote(logits).cholesky_solve(factor)
        self.peaks.copy_(_peaks(votes))
        evidence = self.evidence[:size] = self.anchor * self._seed(votes).cholesky_solve(factor)
        # Only the better half of the classes, since the others may be absent.
        self.full_evidence.copy_(_peaks(evidence).topk(classes // 2).values.mean())

    @property
    def _degree(self) -> int:
        return min(max(3, round(0.3 * self.size**0.5)), 10, self.size)

    def _place(self, embeddings: Tensor) -> Tensor:
        return F.normalize(_flatten(embeddings) - self.centre)

    def _unbias(self, logits: Tensor) -> Tensor:
        logits = logits - self.bias
        return logits - logits.mean(dim=1, keepdim=True)

    def _vote(self, logits: Tensor) -> Tensor:
        """Probabilities above chance, whatever the size of the model's logits."""
        return (2 * self._unbias(logits) / self.scale).softmax(dim=1) - 1 / logits.shape[1]

    def _seed(self, votes: Tensor) -> Tensor:
        """Keep the winning vote, and let it fade below those of the class's best members."""
        seeds = self.peaks * (votes / self.peaks).clamp(0, 1) ** 2
        return seeds * (votes == votes.amax(dim=1, keepdim=True))

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.size, self.built_at])

    def set_extra_state(self, state: Tensor) -> None:
        self.size, self.built_at = state.tolist()


def _flatten(embeddings: Tensor) -> Tensor:
    """The signed square root at unit length, so that no few channels decide who is a neighbour."""
    return F.normalize(embeddings.sign() * embeddings.abs().sqrt())


def _strength(similarities: Tensor) -> Tensor:
    return similarities.clamp(min=0.01) ** 3


def _peaks(values: Tensor) -> Tensor:
    """For each class, the mean of its largest values: an eighth of an even share of the rows."""
    rows, classes = values.shape
    count = min(max(3, rows // (8 * classes)), rows)
    return values.topk(count, dim=0).values.mean(dim=0).clamp(min=TINY)
