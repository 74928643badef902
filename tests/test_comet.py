"""COMET's parts against the authors' figures and against sums done by hand."""

import math

import pytest
import torch
from helpers import REFERENCE
from hypothesis import given
from hypothesis import strategies as st

from sfda import Adapter, InputError, Outputs, PseudoLabels
from sfda.engine.registry import MemoryRegistry
from sfda.losses import ContrastiveLoss, CrossEntropyLoss, EntropySeparationLoss
from sfda.memory import MovingAveragePrototypes, RunningMeanPrototypes, SourcePrototypes
from sfda.models import Architecture, SourceModel
from sfda.types import normalized_entropy


def set_up(component, prototypes, /, **memories):
    """Wire a component to a model whose source prototypes are given."""
    names = list("abcdef")[: len(prototypes)]
    model = SourceModel.create(Architecture("small_cnn", len(prototypes[0])), names, 8)
    model.prototypes = torch.tensor(prototypes)
    MemoryRegistry(model, memories, None, False).set_up(component)
    return component


@pytest.mark.parametrize("abstainers", [0, 3])
@pytest.mark.parametrize("case", REFERENCE["comet_contrastive"]["cases"])
def test_contrastive_loss_and_gradient_match_the_released_code(case, abstainers):
    prototypes = REFERENCE["comet_contrastive"]["prototypes"]
    loss = set_up(ContrastiveLoss(projection_dim=0), prototypes, prototypes=SourcePrototypes())
    extra = [[1.0, 2.0, 3.0, 4.0]] * abstainers
    features = torch.tensor(case["features"] + extra, requires_grad=True)
    logits = torch.zeros(len(features), 3)
    augmented = Outputs.of(logits, torch.tensor(case["augmented_features"] + extra))
    pseudo = PseudoLabels(
        torch.tensor(case["labels"] + [0, 3, 1][:abstainers]),
        torch.tensor([1.0] * len(case["labels"]) + [0.0] * abstainers),
    )
    value = loss(Outputs.of(logits, features).with_views(augmented=augmented), pseudo)
    value.backward()
    assert value.item() == pytest.approx(case["loss"], rel=1e-5)
    expected = torch.tensor(case["gradient_of_features"] + [[0.0] * 4] * abstainers)
    torch.testing.assert_close(features.grad, expected, atol=1e-5, rtol=1e-4)


logit_rows = st.lists(st.lists(st.floats(-60, 60), min_size=3, max_size=3), min_size=1, max_size=8)


def softmax(row):
    powers = [math.exp(value - max(row)) for value in row]
    return [power / sum(powers) for power in powers]


def entropy(row):
    return -sum(p * math.log(p) for p in softmax(row) if p) / math.log(len(row))


def mean(values):
    return sum(values) / len(values) if values else 0.0


@given(logit_rows, st.data())
def test_cross_entropy_and_entropy_term_match_loops(rows, data):
    labels = [data.draw(st.sampled_from([0, 1, 2, 3, None])) for _ in rows]
    pseudo = PseudoLabels(
        torch.tensor([label or 0 for label in labels]),
        torch.tensor([float(label is not None) for label in labels]),
    )
    outputs = Outputs.of(torch.tensor(rows))
    known = [(row, label) for row, label in zip(rows, labels, strict=True) if label in (0, 1, 2)]
    unknown = [row for row, label in zip(rows, labels, strict=True) if label == 3]
    losses = [-math.log(softmax(row)[label]) for row, label in known]
    losses += [-mean([math.log(p) for p in softmax(row)]) for row in unknown]
    assert CrossEntropyLoss()(outputs, pseudo).item() == pytest.approx(mean(losses), 1e-4, 1e-5)
    gap = mean([entropy(row) for row, _ in known]) - mean([entropy(row) for row in unknown])
    assert EntropySeparationLoss()(outputs, pseudo).item() == pytest.approx(gap, abs=1e-5)


@given(st.integers(2, 1000), st.floats(0, 30))
def test_entropy_stays_in_the_unit_range_at_any_scale(classes, exponent):
    logits = torch.zeros(2, classes)
    logits[1, 0] = 10**exponent
    values = normalized_entropy(logits)
    assert values[0].item() == pytest.approx(1, abs=1e-5)
    assert 0 <= values[1] <= values[0] <= 1


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        (RunningMeanPrototypes(), [[4.0], [0.0]]),  # (1 + 3 + 8) / 3
        (MovingAveragePrototypes(0.5), [[5.0], [0.0]]),  # 2, then halfway to 8
        (MovingAveragePrototypes(0.5, from_source=True), [[7.0], [20.0]]),  # 10 → 6 → 7
        (SourcePrototypes(), [[10.0], [20.0]]),
    ],
)
def test_prototypes_follow_selected_known_samples(memory, expected):
    set_up(memory, [[10.0], [20.0]])
    for features, labels, weights in [
        ([1, 3, 50, 60], [0, 0, 1, 2], [1, 1, 0, 1]),
        ([8], [0], [1]),
    ]:
        outputs = Outputs.of(torch.zeros(len(labels), 2), torch.tensor(features).float()[:, None])
        memory.observe_labels(outputs, PseudoLabels(torch.tensor(labels), torch.tensor(weights)))
    assert memory.means.tolist() == expected


def test_source_prototypes_are_refused_where_the_model_has_none(model):
    model.prototypes = None
    with pytest.raises(InputError, match="save_prototypes"):
        Adapter.from_preset("comet", model, memories={"prototypes": SourcePrototypes()})


def test_preset_holds_the_published_values(model):
    adapter = Adapter.from_preset("comet", model)
    labeler, contrastive = adapter.pseudo_labeler, adapter.losses["contrastive"]
    assert (labeler.known_below, labeler.unknown_above) == (0.25, 0.75)
    assert (labeler.teacher.momentum, adapter.predictor.threshold) == (0.999, 0.5)
    assert (contrastive.weight, contrastive.temperature, contrastive.projection_dim) == (
        1,
        0.1,
        128,
    )
    assert isinstance(contrastive.prototypes, RunningMeanPrototypes)
    assert (adapter.losses["entropy"].weight, adapter.method.norm) == (0.01, "frozen")
    groups = adapter.optimization.optimizer.param_groups
    settings = [(g["lr"], g["momentum"], g["nesterov"], g["weight_decay"]) for g in groups]
    assert settings == [(1e-4, 0.9, True, 0), (1e-3, 0.9, True, 0)]
