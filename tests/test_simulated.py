from dataclasses import replace
from fractions import Fraction

import pytest
import torch
from helpers import REFERENCE, run
from hypothesis import given
from hypothesis import strategies as st

from sfda import Adapter, presets
from sfda._utils.errors import InputError
from sfda.pseudo_labelers import SimulatedLabeler
from sfda.types import NO_LABEL, Outputs


def simulate(logits, truth, current=None, **options):
    labeler = SimulatedLabeler(**options)
    labeler.survey(Outputs.of(logits))
    labeler.reveal(truth)
    return labeler(Outputs.of(logits if current is None else current))


@pytest.mark.parametrize("case", REFERENCE["simulated"]["cases"], ids=range(5))
def test_labels_match_the_released_code(case):
    logits, truth = (torch.tensor(REFERENCE["simulated"][k]) for k in ("logits", "true_labels"))
    pseudo = simulate(logits, truth, **{k: case[k] for k in ("quality", "quantity", "alpha")})
    pairs = zip(pseudo.labels.tolist(), pseudo.selected, strict=True)
    assert [label if selected else None for label, selected in pairs] == case["pseudo_labels"]


@given(
    st.integers(1, 300), st.integers(0, 100), st.integers(0, 100), st.sampled_from([0.0, 3.0, 1e5])
)
def test_realised_quality_and_quantity_are_those_asked_for(size, quality, quantity, scale):
    generator = torch.Generator().manual_seed(size)
    logits = scale * torch.randn(size, 4, generator=generator)
    truth = torch.randint(5, (size,), generator=generator)
    pseudo = simulate(logits, truth, quality=quality / 100, quantity=quantity / 100)
    selected = int(Fraction(quantity, 100) * size)
    assert pseudo.selected.sum() == selected
    assert (pseudo.labels == truth)[pseudo.selected].sum() == int(Fraction(quality, 100) * selected)


def test_ties_go_by_sample_id_in_whatever_batch_they_arrive():
    labeler, outputs = SimulatedLabeler(quality=0.5, quantity=0.7), Outputs.of(torch.zeros(90, 2))
    labeler.survey(outputs)
    assert labeler.preselect(outputs.ids, None).tolist() == [True] * 63 + [False] * 27
    labeler.reveal(torch.tensor([1, 1, 1]))
    ids = torch.tensor([63, 31, 30])
    pseudo = labeler(replace(Outputs.of(torch.zeros(3, 2)), ids=ids, rng=outputs.rng[ids]))
    assert (pseudo.labels[1:].tolist(), pseudo.weights.tolist()) == ([2, 1], [0, 1, 1])


def test_wrong_labels_follow_the_current_model_and_unlabelled_images_abstain():
    source, current = torch.tensor([[0.0, 9, 0]] * 3), torch.tensor([[0.0, 0, 9]] * 3)
    pseudo = simulate(source, torch.tensor([0, 3, NO_LABEL]), current, quality=0.0)
    assert (pseudo.labels[:2].tolist(), pseudo.weights.tolist()) == ([2, 2], [1, 1, 0])


@pytest.mark.parametrize("preset", ["simulated_ce", "simulated_contrastive"])
def test_a_run_realises_what_it_asks_for(preset, source_folder, target_images):
    asked = {"model.pseudo_labeler.quality": 0.7, "model.pseudo_labeler.quantity": 0.6}
    results = run("fit", target_images, "run", preset, **asked, **{"model.source": source_folder})
    assert results["pseudo_labels"]["quantity"] == pytest.approx(31 / 53)
    assert results["pseudo_labels"]["quality"] == pytest.approx(21 / 31)
    assert (results["oracle"], results["uses_source"]) == (True, False)


def test_percentages_and_live_streams_are_refused(model):
    with pytest.raises(InputError, match="fraction"):
        SimulatedLabeler(quality=70)
    with pytest.raises(InputError, match="reads all images"):
        Adapter.from_preset("simulated_ce", model)


def test_presets_hold_the_published_values():
    for name in ("simulated_ce", "simulated_contrastive"):
        options = presets.method_options(name)
        labeler = options["pseudo_labeler"]
        assert (labeler.quality, labeler.quantity, labeler.alpha) == (1, 1, 1)
        assert (options["lr"], options["norm"]) == (1e-3, "frozen")
        assert options["predictor"].threshold == 0.5
        assert presets.read_config(presets.find_config(name))["data"]["batch_size"] == 64
    contrastive, prototypes = options["loss"]["contrastive"], options["memories"]["prototypes"]
    assert (contrastive.temperature, contrastive.projection_dim) == (0.1, 128)
    assert (options["loss"]["entropy"].weight, prototypes.rate) == (0.01, 0.001)
