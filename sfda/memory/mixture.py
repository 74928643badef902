"""One Gaussian per class over the target's features, kept up to date batch by batch."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError, check_range
from sfda.component import FEWEST_MEMBERS, Memory, Task
from sfda.memory.networks import MeanTeacher
from sfda.types import Outputs, normalized_entropy

MOST_ENTRIES = 2**26  # Of all covariances: 512 MB, of which a step holds several copies.
RIDGE = 1e-6


class Posterior(NamedTuple):
    """What the mixture says about a batch, in float64."""

    classes: Tensor  # (batch,): the likeliest class
    unknown_score: Tensor  # (batch,): the posterior's normalised entropy


class GaussianMixture(Memory):
    """The memory of GMM (Schlachter, Wagner and Yang, WACV 2025). It is asked for as "mixture".

    Features are reduced to r by a random linear map. With the network's probabilities p as soft
    memberships, each class's mass s, mean μ and covariance C follow the stream::

        s' = γs + Σ p_i        μ' = (γs·μ + Σ p_i r_i) / s'
        C' = (γs·C + Σ p_i [(r_i − μ')(r_i − μ')ᵀ + 1e-6·I]) / s'

    The posterior has equal priors, leaves out classes without mass, and is taken after the update.
    Until the first batch, the classifier's probabilities stand in for it. ``low`` and ``high`` are
    the mean quantiles 0.5 ∓ ρ/2 of its entropy over the first batches, and then stay.

    Paper: [GMM](https://arxiv.org/abs/2407.14208).

    Args:
        dim: The width of r; 0 keeps the features as they are. Classes × dim² may be up to 2²⁶.
        decay: γ, the share of its mass that a class keeps per batch.
        abstain_share: ρ, the share of samples that lie between ``low`` and ``high``.
        warmup_batches: The number of batches that set those two.
        fed_by: Whose features and probabilities it reads: the student's or the mean teacher's.

    Example:
        >>> from sfda.testing import prepared
        >>> mixture = prepared(GaussianMixture(dim=0))
        >>> mixture.observe(Outputs.of(torch.tensor([[50.0, 0.0], [70.0, 0.0], [0.0, 50.0]])))
        >>> mixture.means.round().tolist()
        [[60.0, 0.0], [0.0, 50.0]]
    """

    mass: Tensor  # (K,)
    means: Tensor  # (K, dim)
    covariances: Tensor  # (K, dim, dim)
    low: Tensor
    high: Tensor
    batches: Tensor

    def __init__(
        self,
        dim: int = 64,
        decay: float = 1.0,
        abstain_share: float = 0.5,
        warmup_batches: int = 30,
        fed_by: Literal["student", "teacher"] = "student",
    ) -> None:
        super().__init__()
        self.dim = int(check_range("dim", dim, 0, 4096))
        self.decay = check_range("decay", decay, 0, 1)
        self.abstain_share = check_range("abstain_share", abstain_share, 0, 1)
        self.warmup_batches = int(check_range("warmup_batches", warmup_batches, 1))
        if fed_by not in ("student", "teacher"):
            raise InputError(f"fed_by must be student or teacher, got {fed_by!r}.")
        self.fed_by = fed_by
        self._observed: tuple[object, Posterior] | None = None

    def setup(self, task: Task) -> None:
        if self.fed_by == "teacher":
            self.teacher = task.memory("teacher", MeanTeacher)
        self.reduce = nn.Linear(task.feature_dim, self.dim) if self.dim else nn.Identity()
        self.reduce.requires_grad_(False)
        classes, dim = task.num_classes, self.dim or task.feature_dim
        if classes * dim**2 > MOST_ENTRIES:
            raise InputError(
                f"{classes} covariances of width {dim} are too large. Give the mixture a dim of at "
                f"most {int((MOST_ENTRIES / classes) ** 0.5)}, or choose some with --model.classes."
            )
        start = {
            "mass": torch.zeros(classes),
            "means": torch.zeros(classes, dim),
            "covariances": torch.eye(dim).repeat(classes, 1, 1),
            "low": torch.tensor(0.5),
            "high": torch.tensor(0.5),
        }
        for name, value in start.items():
            self.register_buffer(name, value.double())
        self.register_buffer("batches", torch.tensor(0))

    def observe(self, outputs: Outputs) -> None:
        points, logits = self._read(outputs)
        self.update(points, logits.softmax(dim=1))
        posterior = _posterior(self.log_densities(points))
        self.calibrate(posterior.unknown_score)
        # Each pass has an `rng` of its own, which marks the batch however its outputs are copied.
        self._observed = outputs.rng, posterior

    def posterior(self, outputs: Outputs) -> Posterior:
        """Changes nothing, and costs nothing for the batch that was just observed."""
        if self._observed is not None and self._observed[0] is outputs.rng:
            return self._observed[1]
        points, logits = self._read(outputs)
        return _posterior(torch.where(self.batches > 0, self.log_densities(points), logits))

    def update(self, points: Tensor, memberships: Tensor) -> None:
        """Take in points (batch, dim) with their memberships (batch, K), both in float64."""
        self.mass.mul_(self.decay).add_(memberships.sum(dim=0))
        weights = (memberships / self.mass.where(self.mass > 0, 1)).T  # (K, batch)
        new = weights.sum(dim=1)
        kept = (1 - new).clamp(min=0)
        self.means.mul_(kept[:, None]).addmm_(weights, points)
        offsets = points - self.means[:, None]  # (K, batch, dim)
        self.covariances.mul_(kept[:, None, None])
        self.covariances.baddbmm_((weights[..., None] * offsets).mT, offsets)
        self.covariances.diagonal(dim1=1, dim2=2).add_(RIDGE * new[:, None])

    def log_densities(self, points: Tensor) -> Tensor:
        """Shape (batch, K), up to a constant; −∞ for a class without mass."""
        covariances = self.covariances.clone()
        diagonal = covariances.diagonal(dim1=1, dim2=2)
        # Beside large features the fixed ridge is lost to rounding, and the factorisation fails.
        diagonal += 1e-13 * diagonal.sum(dim=1, keepdim=True)
        factors = torch.linalg.cholesky_ex(covariances).L
        offsets = (points - self.means[:, None]).mT
        distances = torch.linalg.solve_triangular(factors, offsets, upper=False).square().sum(dim=1)
        log_volumes = factors.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        return (-distances.T / 2 - log_volumes).where(self.mass > 0, -math.inf)

    def calibrate(self, scores: Tensor) -> None:
        """Count the batch, and during the warm-up move ``low`` and ``high`` by its scores."""
        self.batches += 1
        rate = (self.batches <= self.warmup_batches) / self.batches.double()
        ordered, size = scores.sort().values, len(scores)
        margin = math.ceil(round(size * (1 - self.abstain_share) / 2, 6))
        for bound, index in [(self.low, margin), (self.high, size - margin)]:
            bound.lerp_(ordered[min(index, size - 1)], rate)

    def forget_images(self) -> str | None:
        """Drop the classes with few members, or with copies of one image: a mean reveals those."""
        shares = self.mass / self.mass.sum().clamp(min=RIDGE)
        spreads = self.covariances.diagonal(dim1=1, dim2=2).mean(dim=1)
        total = shares @ (spreads + (self.means - shares @ self.means).square().mean(dim=1))
        revealing = (self.mass < FEWEST_MEMBERS) | (spreads < total / 100 + 2 * RIDGE)
        if not (count := int((revealing & (self.mass > 0)).sum())):
            return None
        dropped = f"the Gaussians of {count} classes with under {FEWEST_MEMBERS} different images"
        if (~revealing).sum() < 2 or shares[revealing].sum() > 0.5:
            dropped = "the mixture, which has seen too few images; the model rejects by entropy"
            revealing.fill_(True)
            for buffer, start in [(self.batches, 0), (self.low, 0.5), (self.high, 0.5)]:
                buffer.fill_(start)
        self.mass[revealing], self.means[revealing] = 0, 0
        self.covariances[revealing] = torch.eye(self.means.shape[1]).to(self.means)
        return dropped

    def _read(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        read = outputs.teacher if self.fed_by == "teacher" else outputs
        assert read is not None
        return self.reduce(read.features).double(), read.logits.double()


def _posterior(log_densities: Tensor) -> Posterior:
    return Posterior(log_densities.argmax(dim=1), normalized_entropy(log_densities))
