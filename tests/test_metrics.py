import math

import pytest
import torch
from helpers import REFERENCE
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score, roc_auc_score
from torchmetrics import MetricCollection

from sfda import InputError, PseudoLabels
from sfda.metrics import (
    HScore,
    KnownAccuracy,
    PerClassAccuracy,
    PseudoLabelQuality,
    PseudoLabelQuantity,
    Scores,
    UnknownAccuracy,
    UnknownAUROC,
    defined,
)


def test_collection_matches_the_released_code_over_uneven_batches():
    case = REFERENCE["h_score"]
    kinds = {
        "h_score": HScore,
        "known_accuracy": KnownAccuracy,
        "unknown_accuracy": UnknownAccuracy,
    }
    metrics = MetricCollection({name: kind(4) for name, kind in kinds.items()})
    preds, target = (torch.tensor(case[key]).split([1, 10, 5]) for key in ("preds", "target"))
    for batch in zip(preds, target, strict=True):
        metrics.update(*batch)
    assert defined(metrics.compute()) == pytest.approx({k: case[k] for k in kinds}, abs=1e-4)


@pytest.mark.parametrize(
    ("preds", "target", "expected"),
    [
        ([0, 0, 1, 3], [0, 0, 1, 2], [3 / 4, 2 / 3]),  # closed: a rejection is an error
        ([0, 0, 0, 2], [0, 0, 0, 1], [3 / 4, 1 / 2]),  # partial: the absent class is no zero
        ([0, 1, 1, 3, 0], [0, 1, 2, 3, 3], [3 / 5, 2 / 3, 1 / 2, 4 / 7]),  # open
        ([0, 2, 3, 3], [0, 0, 3, 7], [3 / 4, 1 / 2, 1, 2 / 3]),  # open-partial; 7 is unknown too
        ([1, 0], [0, 3], [0, 0, 0, 0]),
        ([0, 1], [0, -1], [1, 1]),  # an image without a label
    ],
)
def test_worked_cases(preds, target, expected):
    scores = defined(Scores(3)(torch.tensor(preds), torch.tensor(target)))
    names = ["accuracy", "known_accuracy", "unknown_accuracy", "h_score"]
    assert scores == pytest.approx(dict(zip(names, expected, strict=False)))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_per_class_accuracy_is_scikit_learns_recall(pairs):
    metric = PerClassAccuracy(3)
    for pred, target in pairs:
        metric(torch.tensor([pred]), torch.tensor([target]))
    preds, target = zip(*pairs, strict=True)
    recall = recall_score(target, preds, labels=range(4), average=None, zero_division=math.nan)
    assert metric.compute().tolist() == pytest.approx(recall.tolist(), nan_ok=True)


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 2)), max_size=30))
def test_auroc_is_scikit_learns_with_ties_and_any_range(pairs):
    pairs = [*pairs, (0, 0), (1, 2)]
    metric = UnknownAUROC(2)
    for score, target in pairs:
        metric.update(torch.tensor([float(score)]), torch.tensor([target]))
    expected = roc_auc_score([target == 2 for _, target in pairs], [score for score, _ in pairs])
    assert metric.compute().item() == pytest.approx(expected)


@pytest.mark.parametrize("target", [[0, 1], [2, 2], [-1, 2], [-1, -1]])
def test_auroc_is_undefined_without_both_known_and_unknown_samples(target):
    assert UnknownAUROC(2)(torch.tensor([0.2, 0.8]), torch.tensor(target)).isnan()


def test_pseudo_label_quality_counts_selected_samples_only():
    pseudo = PseudoLabels(torch.tensor([0, 1, 2, 0, 0]), torch.tensor([1, 0.2, 1, 0, 0]))
    target = torch.tensor([0, 0, 2, 0, 1])
    assert PseudoLabelQuantity(2)(pseudo, target).item() == pytest.approx(3 / 5)
    assert PseudoLabelQuality(2)(pseudo, target).item() == pytest.approx(2 / 3)
    assert PseudoLabelQuality(2)(pseudo).isnan()


def test_logits_in_place_of_classes_are_refused():
    with pytest.raises(InputError, match="class indices"):
        HScore(2)(torch.rand(4, 2), torch.zeros(4, dtype=torch.long))
