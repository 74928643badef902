import pytest
import torch

import sfda.losses
import sfda.memory
import sfda.predictors
import sfda.pseudo_labelers
from sfda import PseudoLabels
from sfda.data import JitterAndWarp
from sfda.losses import CrossEntropyLoss, Loss, Weighting
from sfda.predictors import EntropyPredictor, Predictor
from sfda.predictors.base import decide
from sfda.pseudo_labelers import PseudoLabeler
from sfda.testing import check_component, discover


@pytest.mark.parametrize("kind", discover(), ids=lambda kind: kind.__name__)
def test_component_keeps_the_contract(kind):
    check_component(kind)


def test_discovery_finds_every_exported_loss_and_labeler():
    packages = (sfda.losses, sfda.pseudo_labelers, sfda.predictors)
    exported = {getattr(package, name) for package in packages for name in package.__all__}
    concrete = {kind for kind in exported if not getattr(kind, "__abstractmethods__", True)}
    assert len(concrete) >= 7
    assert concrete <= set(discover())


class EmptyMean(Loss):
    rows = "selected"

    def forward(self, outputs, pseudo):
        return outputs.entropy[pseudo.selected].mean()


class NaiveEntropy(Loss):
    def forward(self, outputs, pseudo):
        return -(outputs.probs * outputs.probs.log()).sum(dim=1).mean()


class BatchDeviation(Loss):
    def forward(self, outputs, pseudo):
        return outputs.features.std(dim=0).mean()


class NoGradient(Loss):
    def forward(self, outputs, pseudo):
        return 0 * outputs.logits.sum() + outputs.entropy.detach().mean()


class HiddenCounter(PseudoLabeler):
    calls = 0

    def forward(self, outputs):
        self.calls += 1
        return PseudoLabels(torch.full_like(outputs.ids, self.calls % 4), outputs.ids >= 0)


class BatchRelative(EntropyPredictor):
    def forward(self, outputs):
        return super().forward(outputs.map(lambda values: values - values.mean(dim=0)))


class NoThreshold(Predictor):
    def forward(self, outputs):
        return decide(outputs.probs, outputs.entropy, outputs.entropy > 0.5)


class EnergyScore(EntropyPredictor):
    def forward(self, outputs):
        return decide(outputs.probs, -outputs.logits.logsumexp(dim=1), outputs.entropy > 1)


class WholeBatch(CrossEntropyLoss):
    rows = "selected"

    def forward(self, outputs, pseudo):
        return super().forward(outputs, pseudo) + outputs.probs.mean(dim=0).square().sum()


class ReadsTheCleanView(Loss):
    view, trains_plain_view = JitterAndWarp(), False

    def forward(self, outputs, pseudo):
        return outputs.entropy.mean() + outputs.augmented.entropy.mean()


class InPlace(Weighting):
    def forward(self, outputs, pseudo):
        return outputs.features.mul_(2).norm(dim=1)


class Column(Weighting):
    def forward(self, outputs, pseudo):
        return outputs.entropy[:, None]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("kind", "failure"),
    [
        (EmptyMean, "empty selection"),
        (NaiveEntropy, "saturated logits"),
        (BatchDeviation, "batch of 1"),
        (NoGradient, "does not move"),
        (HiddenCounter, "state_dict"),
        (BatchRelative, "alone and in a batch"),
        (NoThreshold, "NoThreshold fails at a threshold of 1"),
        (EnergyScore, "unknown score is outside"),
        (WholeBatch, 'ordinary batches.*declares rows = "selected"'),
        (ReadsTheCleanView, "shortcuts turned off. The gradient differs"),
        (InPlace, "in place"),
        (Column, "one weight for each"),
    ],
)
def test_contract_catches_a_faulty_component(kind, failure):
    with pytest.raises(AssertionError, match=failure):
        check_component(kind)
