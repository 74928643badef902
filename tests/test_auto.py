"""The default method: tapered statistics, the reservoir, the graph and the answers from them."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import load_images
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity
from torch import nn

from sfda import Adapter, presets
from sfda._utils.randomness import SampleRng
from sfda._utils.ranks import Ranks
from sfda.engine.wiring import Wiring
from sfda.memory import PooledEvidence, Reservoir
from sfda.memory.graph import NeighbourGraph
from sfda.memory.likeness import Likeness
from sfda.models.norm import replace_batch_norms
from sfda.models.tapered import normalization_for
from sfda.predictors import EvidencePredictor
from sfda.types import Outputs

CLASSES, WIDTH = 6, 64


def outputs_of(logits, embeddings, ids):
    return Outputs(logits[ids], embeddings[ids], embeddings[ids], ids, SampleRng(0, 0, ids))


def stream(component, logits, embeddings, batch_size=64, **memories):
    """Set a component up without a network, and yield each batch once it has been observed."""
    model = SimpleNamespace(num_classes=logits.shape[1], embedding_dim=embeddings.shape[1])
    wiring = Wiring(model, memories, None, False)
    wiring.set_up(component)
    for ids in torch.arange(len(logits)).split(batch_size):
        outputs = outputs_of(logits, embeddings, ids)
        for part in (*wiring.memories.values(), component):
            part.observe(outputs)
        yield outputs


def answers(logits, embeddings, batch_size=64, **memories):
    predictor = EvidencePredictor()
    batches = stream(predictor, logits, embeddings, batch_size, **memories)
    return torch.cat([predictor(outputs).labels for outputs in batches])


def clusters(present, count=400, lead=1.5, classes=CLASSES):
    """Clean clusters with noisy logits, in which a known class leads by ``lead`` deviations."""
    torch.manual_seed(0)
    cluster = torch.tensor(present)[torch.randint(len(present), (count,))]
    embeddings = torch.randn(max(present) + 1, WIDTH)[cluster] + torch.randn(count, WIDTH)
    labels = cluster.clamp(max=classes)
    logits = lead * F.one_hot(labels, classes + 1)[:, :-1] + torch.randn(count, classes)
    return logits, embeddings, labels


def share(mask):
    return mask.float().mean().item()


def test_auto_is_the_default_and_trains_nothing():
    options = presets.method_options(presets.DEFAULT)
    predictor, evidence = options["predictor"], options["memories"]["evidence"]
    assert (options["loss"], options["norm"]) == ({}, "tapered")
    assert (predictor.threshold, predictor.calm, evidence.anchoring) == (0.38, 0.2, 0.04)


def test_neighbours_outvote_noisy_and_biased_logits():
    logits, embeddings, labels = clusters([0, 1, 2, 3])
    logits[:, 5] += 1
    assert share(logits.argmax(dim=1) == labels) < 0.6
    assert share(answers(logits, embeddings) == labels) > 0.9


@pytest.mark.parametrize("batch_size", [1, 64])
def test_clusters_without_a_class_are_unknown(batch_size):
    logits, embeddings, labels = clusters([0, 1, 2, 3, 6, 7], count=256, lead=2.5)
    right = answers(logits, embeddings, batch_size) == labels
    assert share(right[labels == CLASSES]) > 0.8
    assert share(right[labels < CLASSES]) > 0.8


def test_unknown_classes_at_the_end_of_a_sorted_stream_outlast_the_memory():
    logits, embeddings, labels = clusters([0, 1, 2, 3, 6, 7, 8, 9], count=1200, lead=2.5)
    order = labels.argsort()
    found = answers(logits[order], embeddings[order], reservoir=Reservoir(256))
    assert share(found[-200:] == CLASSES) > 0.8


@pytest.mark.parametrize("present", [[2], [0, 1, 2, 3, 4, 5]], ids=["one class", "all"])
def test_a_sure_classifier_is_left_alone(present):
    logits, embeddings, labels = clusters(present, lead=5)
    assert share(answers(logits, embeddings) == labels) > 0.98


def test_before_any_batch_the_classifier_answers(model):
    images = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    winner, runner_up = model(images).logits.softmax(dim=1).topk(2).values.T.detach()
    prediction = Adapter.from_preset("auto", model).predict(images)
    torch.testing.assert_close(prediction.confidence, winner)
    torch.testing.assert_close(prediction.unknown_score, runner_up / winner)


def test_smoothing_solves_the_stated_equation():
    points = F.normalize(torch.rand(12, 5, generator=torch.Generator().manual_seed(0)))
    cosines = (points @ points.T).numpy() - 2 * np.eye(12)
    asks = cosines >= np.sort(cosines)[:, [-3]]
    links = cosines**3 * ((asks & asks.T) + 0.25 * (asks ^ asks.T))
    anchor, inputs = 0.1 * links.sum() / 12, np.arange(24.0).reshape(12, 2)
    expected = np.linalg.solve(np.diag(links.sum(1) + anchor) - links, anchor * inputs)
    smooth = NeighbourGraph(20).build(points @ points.T, 0.1)
    np.testing.assert_allclose(smooth(torch.tensor(inputs).float()), expected, rtol=1e-4)


def test_rounding_does_not_decide_how_a_point_of_the_graph_attaches():
    points = F.normalize(torch.rand(40, 5, generator=torch.Generator().manual_seed(0)))
    graph, cosines, values = NeighbourGraph(40), points @ points.T, torch.arange(40.0)[:, None]
    smoothed = graph.build(cosines.clone(), 0.1)(values)
    below, above = (graph.attach(cosines + error)(values, smoothed) for error in (-2e-7, 2e-7))
    torch.testing.assert_close(below, above)


def cosines_about_the_mean(queries, embeddings):
    def flat(rows):
        roots = np.sign(rows) * np.abs(rows) ** 0.5
        return roots / np.linalg.norm(roots, axis=1, keepdims=True)

    rows = flat(embeddings.double().numpy())
    return cosine_similarity(flat(queries.double().numpy()) - rows.mean(0), rows - rows.mean(0))


@given(st.integers(0, 99), st.integers(1, 8), st.sampled_from([0, 3, 30]))
def test_renewed_cosines_equal_fresh_ones_after_many_changes(seed, per_change, common):
    """``common`` is what all embeddings share; at 30 they are as alike as a fixed camera's."""
    torch.manual_seed(seed)
    likeness, embeddings = Likeness(20, 32), common + torch.randn(16, 32)
    likeness.renew(torch.arange(16), embeddings, 16)
    for _ in range(40):
        places = torch.randperm(16)[:per_change]
        embeddings[places] = common + torch.randn(per_change, 32)
        cosines = likeness.renew(places, embeddings[places], 16)
    queries = common + torch.randn(3, 32)
    np.testing.assert_allclose(cosines, cosines_about_the_mean(embeddings, embeddings), atol=1e-4)
    expected = cosines_about_the_mean(queries, embeddings)
    np.testing.assert_allclose(likeness(queries, 16), expected, atol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 50])
def test_graph_sees_every_row_that_the_reservoir_replaced(batch_size):
    logits, embeddings, _ = clusters([0, 1, 2], count=300)
    evidence = PooledEvidence()
    for _ in stream(evidence, logits, embeddings, batch_size, reservoir=Reservoir(96)):
        if evidence.built_at == evidence.reservoir.written:
            kept = evidence.reservoir.embeddings[: evidence.reservoir.size].clone()
            found = evidence.likeness(embeddings[:4], len(kept))
    np.testing.assert_allclose(found, cosines_about_the_mean(embeddings[:4], kept), atol=1e-4)


def test_a_stream_of_one_image_gets_its_class():
    logits, embeddings, labels = clusters([2], count=1, lead=5)
    assert answers(logits.repeat(200, 1), embeddings.repeat(200, 1)).unique() == labels


def test_reservoir_keeps_each_part_of_the_stream_whatever_the_batch_size():
    arrival = torch.arange(2000.0)[:, None].repeat(1, 2)
    kept = []
    for batch_size in (7, 500):
        reservoir = Reservoir(400)
        list(stream(reservoir, arrival, arrival, batch_size))
        kept.append(reservoir.logits[:, 0])
    assert torch.equal(*kept)
    assert len(kept[0].unique()) == 400
    assert kept[0].histc(4, 0, 2000).tolist() == pytest.approx([100] * 4, abs=25)


def tapered_step(x):
    """Three norm layers whose source statistics are 0 and 1, then one without spatial axes."""
    layers = [nn.BatchNorm2d(2) for _ in range(3)]
    for layer in layers:
        nn.init.ones_(layer.bias)
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(2))
    replace_batch_norms(network)
    normalization = normalization_for("tapered", network)
    with normalization.applied(network, len(x), len(x), Ranks()) as measured:
        y = network(x)
    normalization.commit(measured, len(x))
    return network, y


def standard_images():
    x = torch.randn(32, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    return F.instance_norm(x)


def test_tapering_follows_the_shift_in_the_first_layer():
    x = standard_images() + 0.3**0.5  # A shift of 0.3: half of the full one.
    network, y = tapered_step(x)
    torch.testing.assert_close(network[0].running_mean, torch.full((2,), 0.3**0.5))
    assert network[0].own_share.item() == pytest.approx(0.09, abs=1e-4)
    torch.testing.assert_close(network(x), y)
    middle = 0.5**1.5  # Its input has the mean 1, and that of the last layer 2 − middle.
    means = [layer.running_mean[0].item() for layer in network[1:3]]
    assert means == pytest.approx([middle, 0.5**3 * (2 - middle)], abs=1e-3)


def test_a_large_shift_removes_the_brightness_of_each_image():
    brightness = torch.linspace(1, 3, 32).view(-1, 1, 1, 1)
    network, y = tapered_step(standard_images() + brightness)
    torch.testing.assert_close(y, torch.ones(32, 2), atol=1e-3, rtol=0)
    assert network[-1].running_var.tolist() == [1, 1]


def test_a_saved_model_answers_alike_and_adapts_again(model, target_images, tmp_path):
    images, source = load_images(target_images)[0], deepcopy(model)
    adapter = Adapter.from_preset("auto", model)
    adapter.step(images // 2)
    assert model.backbone[1].own_share > 0
    adapter.save(tmp_path / "model")
    loaded = Adapter.load(tmp_path / "model")
    torch.testing.assert_close(loaded.predict(images), adapter.predict(images))
    assert Adapter.from_preset("bn", loaded.model).model.backbone[1].own_share is None
    adapter.reset()
    torch.testing.assert_close(model(images), source(images))
