import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import REFERENCE, load_images
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal

from sfda import Adapter, InputError, presets
from sfda.losses import GMMContrastiveLoss, GMMSeparationLoss
from sfda.memory import GaussianMixture
from sfda.predictors import GMMPredictor
from sfda.pseudo_labelers import GMMLabeler
from sfda.testing import prepared
from sfda.types import Outputs, PseudoLabels, normalized_entropy

double = partial(torch.tensor, dtype=torch.float64)


def mixture_of(classes, width, *readers, **options):
    """A mixture over unreduced features, with its readers set up."""
    mixture = GaussianMixture(dim=0, **options)
    task = SimpleNamespace(num_classes=classes, feature_dim=width, memory=lambda *_: mixture)
    for part in (mixture, *readers):
        part.setup(task)
    return mixture


def test_mixture_matches_the_released_code():
    mixture = mixture_of(3, 2)
    for step in REFERENCE["gmm"]["steps"]:
        outputs = Outputs.of(double(step["logits"]), double(step["reduced_features"]))
        mixture.observe(outputs)
        posterior = mixture.log_densities(outputs.features).softmax(dim=1)
        found = {"means": mixture.means, "covariances": mixture.covariances, "posterior": posterior}
        torch.testing.assert_close(found, {name: double(step[name]) for name in found})


def test_thresholds_and_labels_match_the_released_code(monkeypatch):
    labeler, predictor = GMMLabeler(), GMMPredictor()
    mixture = mixture_of(3, 3, labeler, predictor, abstain_share=0.5, warmup_batches=2)
    monkeypatch.setattr(mixture, "log_densities", lambda points: points)
    for step in REFERENCE["gmm_thresholds"]["steps"]:
        posterior_logits = double(step["posterior_logits"])
        outputs = Outputs.of(-posterior_logits, posterior_logits)
        mixture.observe(outputs)
        bounds = [mixture.low.item(), mixture.high.item()]
        assert bounds == pytest.approx([step["low"], step["high"]], abs=1e-6)
        pseudo = labeler(outputs)
        assert pseudo.known(3).tolist() == step["known"]
        assert pseudo.unknown(3).tolist() == step["unknown"]
        assert pseudo.labels[step["known"]].equal(posterior_logits.argmax(dim=1)[step["known"]])
        rejected = normalized_entropy(posterior_logits) > (step["low"] + step["high"]) / 2
        classes = outputs.logits.argmax(dim=1)  # The classifier's, and not the mixture's.
        assert predictor(outputs).labels.equal(classes.masked_fill(rejected, 3))


def test_separation_loss_matches_the_released_code():
    case, term = REFERENCE["gmm_separation_loss"], GMMSeparationLoss()
    pseudo = PseudoLabels(torch.tensor([*case["labels"], 0]), torch.tensor([1.0] * 6 + [0.0]))
    loss = term.weight * term(Outputs.of(double([*case["logits"], [9, 0, 0, 0]])), pseudo)
    assert loss.item() == pytest.approx(case["loss"], abs=1e-8)


def test_decay_forgets_and_a_class_without_mass_is_left_out():
    mixture, first_class = mixture_of(2, 1, decay=0.5), double([[1, 0], [1, 0]])
    mixture.update(double([[0], [2]]), first_class)
    mixture.update(double([[4], [4]]), first_class)
    # Masses 0.5·2 and 2: the mean is (1 + 2·4)/3, the variance (1 + 2·1²)/3.
    assert mixture.mass.tolist() == [3, 0]
    assert mixture.means[0].item() == pytest.approx(3)
    assert mixture.covariances[0].item() == pytest.approx(1 + 1e-6, abs=1e-9)
    assert mixture.log_densities(double([[0]])).softmax(dim=1).tolist() == [[1, 0]]


@given(st.integers(2, 6), st.integers(1, 8), st.integers(12, 40))
def test_posterior_is_that_of_torchs_own_normal_distribution(classes, width, size):
    torch.manual_seed(size)
    mixture, points = mixture_of(classes, width), torch.randn(size, width).double()
    mixture.update(points, torch.randn(size, classes).double().softmax(dim=1))
    expected = MultivariateNormal(mixture.means, mixture.covariances).log_prob(points[:, None])
    constant = width / 2 * math.log(2 * math.pi)
    torch.testing.assert_close(mixture.log_densities(points) - constant, expected)


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e8])
@pytest.mark.parametrize("size", [1, 8])
def test_345_classes_stay_finite_with_singular_covariances_and_far_outliers(scale, size):
    torch.manual_seed(0)
    mixture = mixture_of(345, 64)
    for sharpness in (1e4, 1.0):
        outputs = Outputs.of(sharpness * torch.randn(size, 345), scale * torch.randn(size, 64))
        mixture.observe(outputs)
        far = Outputs.of(outputs.logits, torch.full((size, 64), 1e38))
        for score in (mixture.posterior(batch).unknown_score for batch in (outputs, far)):
            assert ((score >= 0) & (score <= 1)).all()
    assert all(value.isfinite().all() for value in mixture.state_dict().values())


def test_contrastive_loss_on_a_worked_case():
    term = GMMContrastiveLoss(temperature=1.0)
    mixture_of(2, 2, term).means.copy_(torch.eye(2))
    outputs = Outputs.of(torch.tensor([[3.0, 0], [0, 2], [1, 1], [5, 1]]))
    pseudo = PseudoLabels(torch.tensor([0, 1, 2, 0]), torch.tensor([1.0, 1, 1, 0]))
    # Each of four unit vectors lies on its mean, on its other view, and across the two others.
    expected = math.log(1 + 1 / math.e) + math.log(1 + 2 / math.e)
    assert term(outputs.with_views(augmented=outputs), pseudo).item() == pytest.approx(expected)


@pytest.mark.parametrize("preset", ["gmm", "gmm_contrastive"])
def test_a_step_takes_one_posterior_and_only_the_contrastive_term_trains_the_map(
    preset, model, target_images, monkeypatch
):
    adapter, (images, _) = Adapter.from_preset(preset, model), load_images(target_images)
    mixture, calls = adapter.memories["mixture"], []
    before, original = mixture.reduce.weight.clone(), mixture.log_densities
    monkeypatch.setattr(mixture, "log_densities", lambda x: calls.append(x) or original(x))
    adapter.step(images)
    assert len(calls) == 1
    assert mixture.reduce.weight.equal(before) == (preset == "gmm")
    adapter.predict(images)
    assert len(calls) == 2


def test_before_the_first_batch_the_predictor_answers_as_the_source_model(model, target_images):
    images, _ = load_images(target_images)
    expected = Adapter.from_preset("source_only", model).predict(images)
    assert 0 < (expected.labels == 4).sum() < len(images)
    torch.testing.assert_close(Adapter.from_preset("gmm", model).predict(images), expected)


def test_a_mixture_fed_by_the_teacher_ignores_the_student_and_is_saved_with_it(
    model, target_images
):
    images, _ = load_images(target_images)
    options = {"memories": {"mixture": GaussianMixture(fed_by="teacher")}, "norm": "frozen"}
    adapter = Adapter.from_preset(
        "gmm", model, predictor=GMMPredictor(with_teacher=True), **options
    )
    adapter.step(images)
    before = adapter.predict(images)
    adapter.model.get_parameter("bottleneck.0.weight").data.neg_()
    after = adapter.predict(images)
    assert after.unknown_score.equal(before.unknown_score)
    assert not after.confidence.equal(before.confidence)
    adapter.save("saved")
    torch.testing.assert_close(Adapter.load("saved").predict(images), after)


@pytest.mark.parametrize("preset", ["gmm", "gmm_contrastive"])
def test_presets_hold_the_published_values(preset):
    options = presets.method_options(preset)
    mixture, separation = options["memories"]["mixture"], options["loss"]["separation"]
    assert (mixture.dim, mixture.decay, mixture.fed_by) == (64, 1, "student")
    assert (mixture.abstain_share, mixture.warmup_batches) == (0.5, 30)
    assert (separation.weight, separation.temperature) == (1e-3, 0.1)
    assert (options["lr"], options["norm"], options["predictor"].threshold) == (0.01, "batch", None)
    others = {name: term.weight for name, term in options["loss"].items() if name != "separation"}
    assert others == ({} if preset == "gmm" else {"contrastive": 0.1})


def test_too_many_classes_are_refused_with_a_width_that_fits():
    with pytest.raises(InputError, match="at most 56"):
        prepared(GaussianMixture(), num_classes=21000)
