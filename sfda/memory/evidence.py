"""The classifier's answers, pooled over similar images of the stream."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.counting import Counting
from sfda._utils.errors import check_range
from sfda.component import Memory, Task
from sfda.memory.graph import NeighbourGraph
from sfda.memory.likeness import Likeness
from sfda.memory.reservoir import Reservoir
from sfda.types import Outputs

TINY = 1e-12
# The graph is built again once this share of the reservoir's rows is new.
STALE_SHARE = 1 / 32
# The length of an image's logits beside its unit embedding, where neighbours are sought.
LOGIT_WEIGHT = 0.35
# An image's similarities to about this many others stand in for its embedding in `explained`.
LANDMARKS = 48
# A class whose best members have less evidence than this may be absent, and explains less.
PRESENT = 0.3


class PooledEvidence(Memory, Counting):
    """Smooths the classifier's votes over a neighbour graph of the "reservoir" memory, twice.

    A shifted classifier is noisy on single images, but the backbone still puts a class together.
    The first round averages the votes. The second spreads only those of each class's best members,
    so a cluster that merely resembles a class gets little evidence for it.

    Args:
        anchoring: How far an image holds to its own vote, against its links' weight of about 1.
            It is raised while there are too few images per class for neighbours to share one.
    """

    counters = ("built_at",)

    bias: Tensor  # (K,): what the shift adds to every image's logits
    scale: Tensor  # (): the mean of the largest logit without it
    leanings: Tensor  # (rows, K): the direction of each image's logits, without it
    votes: Tensor  # (rows, K): after the first round
    peaks: Tensor  # (K,): the votes of each class's best members
    support: Tensor  # (rows, K + 1): the second round's evidence, and the smoothed sureness
    full_support: Tensor  # (K + 1,): the values that count as 1
    mean_doubt: Tensor  # ()
    explained: Tensor  # (): near 1 if each class is one cluster, and no cluster is left over

    def __init__(self, anchoring: float = 0.04) -> None:
        super().__init__()
        self.anchoring = check_range("anchoring", anchoring, 1e-3, 1e3)
        self.built_at = 0

    def setup(self, task: Task) -> None:
        self.reservoir = task.memory("reservoir", Reservoir)
        (rows, width), classes = self.reservoir.embeddings.shape, task.num_classes
        self.likeness, self.graph = Likeness(rows, width), NeighbourGraph(rows)
        for name, shape in {
            "bias": [classes],
            "scale": [],
            "leanings": [rows, classes],
            "votes": [rows, classes],
            "peaks": [classes],
            "support": [rows, classes + 1],
            "full_support": [classes + 1],
            "mean_doubt": [],
            "explained": [],
        }.items():
            self.register_buffer(name, torch.zeros(shape))

    def observe(self, outputs: Outputs) -> None:
        size, new = self.reservoir.size, self.reservoir.written - self.built_at
        if new >= STALE_SHARE * size:
            self.built_at += new
            places, logits = self.reservoir.latest(new), self.reservoir.logits[:size]
            self._calibrate(logits)
            self._spread(
                self.likeness.renew(places, self.reservoir.embeddings[places], size), logits
            )

    def forward(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Give the evidence (batch, K) and the sureness (batch,), relative to the stream's best."""
        looks = self.likeness(outputs.embeddings, self.graph.size)
        smooth = self.graph.attach(self._add_leanings(looks, self._lean(outputs.logits)))
        votes = smooth(self._vote(outputs.logits), self.votes)
        support = smooth(self._seed(votes, outputs.logits), self.support) / self.full_support
        return support[:, :-1].clamp(min=TINY), support[:, -1].clamp(min=0)

    def _calibrate(self, logits: Tensor) -> None:
        # A lead beyond the spread between images is no bias, but a class that fills the stream.
        spread, mean = torch.std_mean(_centred(logits), dim=0, correction=0)
        self.bias.copy_(mean.clamp(-spread, spread))
        self.scale.copy_(self._unbiased(logits).amax(dim=1).mean().clamp(min=TINY))
        self.mean_doubt.copy_(doubt(logits).mean())

    def _spread(self, looks: Tensor, logits: Tensor) -> None:
        size, classes = logits.shape
        anchoring = self.anchoring * (1 + (4 * classes / size) ** 2)
        landmarks = looks[:: max(1, size // LANDMARKS)].clone().T
        leanings = self.leanings[:size] = self._lean(logits)
        smooth = self.graph.build(self._add_leanings(looks, leanings), anchoring)
        votes = self.votes[:size] = smooth(self._vote(logits))
        self.peaks.copy_(_peaks(votes))
        seeds = self._seed(votes, logits)
        support = self.support[:size] = smooth(seeds)
        # Only the better half of the classes sets the standard, since the others may be absent.
        strengths = _peaks(support[:, :-1])
        self.full_support[:-1] = strengths.topk(classes // 2).values.mean()
        self.full_support[-1] = support[:, -1].quantile(0.75).clamp(min=TINY)

        clusters = smooth(landmarks)
        clusters = F.normalize(clusters - clusters.mean(dim=0))
        presence = (strengths / self.full_support[0] / PRESENT).clamp(max=1)
        prototypes = F.normalize(seeds[:, :-1].square().T @ clusters) * presence[:, None]
        own_prototypes = prototypes[support[:, :-1].argmax(dim=1)]
        self.explained.copy_((clusters * own_prototypes).sum(dim=1).mean())

    def _unbiased(self, logits: Tensor) -> Tensor:
        return _centred(logits - self.bias)

    def _lean(self, logits: Tensor) -> Tensor:
        return F.normalize(self._unbiased(logits))

    def _add_leanings(self, looks: Tensor, leanings: Tensor) -> Tensor:
        """Turn the cosines of embeddings into those of embeddings and logits together, in place."""
        share = 1 / (1 + LOGIT_WEIGHT**2)
        return looks.addmm_(
            leanings, self.leanings[: looks.shape[1]].T, beta=share, alpha=1 - share
        )

    def _vote(self, logits: Tensor) -> Tensor:
        """Probabilities above chance, whatever the size of the model's logits."""
        return _centred((2 * self._unbiased(logits) / self.scale).softmax(dim=1))

    def _seed(self, votes: Tensor, logits: Tensor) -> Tensor:
        """The winning vote, fading below its class's peak; and in a last column, 1 − doubt."""
        faded = self.peaks * (votes / self.peaks).clamp(0, 1) ** 3
        wins = votes == votes.amax(dim=1, keepdim=True)
        return torch.column_stack([faded * wins, 1 - doubt(logits)])


def doubt(logits: Tensor) -> Tensor:
    """The runner-up's probability over the winner's. Unlike entropy, it ignores all other classes.

    >>> doubt(torch.tensor([[0.2, 0.8, 0.0]]).log())
    tensor([0.2500])
    """
    winner, runner_up = logits.topk(2).values.T
    return (runner_up - winner).exp()


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(dim=1, keepdim=True)


def _peaks(values: Tensor) -> Tensor:
    """For each class, the mean of its largest values: an eighth of an even share of the rows."""
    rows, classes = values.shape
    count = min(max(3, rows // (8 * classes)), rows)
    return values.topk(count, dim=0).values.mean(dim=0).clamp(min=TINY)
