"""Label propagation on generated embeddings: its equations, and each kind of stream."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity

from sfda import InputError
from sfda.predictors import PropagationPredictor
from sfda.propagation import Neighbourhood, Samples, Settings, Solution
from sfda.propagation.centroids import centroid_cosines
from sfda.propagation.graph import Graph
from sfda.propagation.head import refit
from sfda.propagation.similarity import hashed
from sfda.propagation.trust import debiased_classes
from sfda.types import NO_LABEL

CLASSES, WIDTH = 6, 64
THRESHOLD = PropagationPredictor().threshold


def clusters(present, count=300, lead=3.0, noise=2.0, classes=CLASSES):
    """Clean clusters with noisy logits. Those from ``classes`` on are unknown, and have no lead."""
    torch.manual_seed(0)
    cluster = torch.tensor(present)[torch.randint(len(present), (count,))]
    embeddings = torch.randn(max(present) + 1, WIDTH)[cluster] + torch.randn(count, WIDTH)
    labels = cluster.clamp(max=classes)
    logits = lead * F.one_hot(labels, classes + 1)[:, :-1] + noise * torch.randn(count, classes)
    return logits, embeddings, labels


def samples_of(views, embeddings, guide=None):
    logits = torch.stack(views, dim=1)
    return Samples(
        *logits.topk(min(32, logits.shape[2])),
        embeddings[:, None].repeat(1, len(views), 1),
        embeddings[:, :0] if guide is None else guide,
        torch.full((len(logits),), NO_LABEL),
    )


def solve(samples, classes=CLASSES):
    return Solution.of(Neighbourhood.of(samples, Settings()), classes, Settings())


def predict(samples, classes=CLASSES, queries=None):
    probs, scores = solve(samples, classes).predict(queries or samples)
    return probs.argmax(dim=1).masked_fill(scores > THRESHOLD, classes)


def share(mask):
    return mask.float().mean().item()


def test_smoothing_solves_the_stated_equation():
    points = F.normalize(torch.rand(12, 5, generator=torch.Generator().manual_seed(0)))
    cosines = (points @ points.T).numpy() - 3 * np.eye(12)
    ranks = 1 + (-cosines).argsort().argsort()
    asked = (ranks <= 2) * cosines**3 / ranks**1.5
    links = asked + asked.T
    anchors, inputs = np.linspace(0.1, 2, 12), np.arange(24.0).reshape(12, 2)
    expected = np.linalg.solve(np.diag(links.sum(1) + anchors) - links, anchors[:, None] * inputs)
    smooth = Graph.of(points @ points.T, Settings()).smoother(torch.tensor(anchors).float())
    np.testing.assert_allclose(smooth(torch.tensor(inputs).float()), expected, rtol=1e-4)


@given(st.integers(0, 99))
def test_a_centroid_leaves_out_the_node_that_is_compared_with_it(seed):
    torch.manual_seed(seed)
    points, probs = F.normalize(torch.rand(9, 4)), torch.randn(9, 3).softmax(dim=1)
    others = [(probs**2).index_fill(0, torch.tensor(i), 0).T @ points for i in range(9)]
    expected = [cosine_similarity(points[[i]], others[i])[0] for i in range(9)]
    np.testing.assert_allclose(centroid_cosines(points @ points.T, probs, 2), expected, atol=2e-3)


@given(st.integers(0, 99), st.integers(257, 3000))
def test_hashing_keeps_the_cosines(seed, channels):
    points = torch.rand(20, channels, generator=torch.Generator().manual_seed(seed)) ** 4
    narrow = hashed(points, 256)
    errors = cosine_similarity(narrow) - cosine_similarity(points)
    assert narrow.shape == (20, 256)
    assert np.square(errors).mean() ** 0.5 < 1.5 / 16


@given(st.integers(0, 99), st.integers(2, 60))
def test_soft_labels_of_some_classes_are_those_columns_of_the_mean_softmax(seed, classes):
    torch.manual_seed(seed)
    views, some = 20 * torch.randn(2, 9, classes), torch.randperm(classes)[:5].sort().values
    samples = samples_of(list(views), torch.zeros(9, 1))
    expected = 0.3 * views[0].softmax(dim=1) + 0.7 * views[1].softmax(dim=1)
    found = samples.soft_labels(torch.tensor([0.3, 0.7]), some)
    torch.testing.assert_close(found, expected[:, some])


def test_of_very_many_classes_each_images_own_and_each_given_one_is_propagated():
    torch.manual_seed(0)
    samples = samples_of(list(torch.randn(2, 900, 5000)), torch.zeros(900, 1))
    classes = samples.candidates(torch.tensor([0.2, 0.8]), given=torch.arange(9))
    assert len(classes) == 1024 < len(samples.classes[:, :, :2].unique())
    assert {*samples.classes[:, 1, 0].tolist(), *range(9)} <= set(classes.tolist())


@given(st.integers(1, 40), st.sampled_from([0, 1, 1e6]), st.booleans(), st.integers(2, 40))
def test_any_samples_give_probabilities_and_scores(count, scale, guided, classes):
    torch.manual_seed(count)
    logits, embeddings = scale * torch.randn(count, classes), scale * torch.randn(count, 8)
    samples = samples_of([logits, -logits], embeddings, embeddings if guided else None)
    probs, scores = solve(samples, classes).predict(samples)
    torch.testing.assert_close(probs.sum(dim=1), torch.ones(count))
    assert ((scores >= 0) & (scores <= 1)).all()


def test_neighbours_outvote_noisy_and_biased_logits():
    logits, embeddings, labels = clusters([0, 1, 2, 3])
    logits[:, 5] += 1
    assert share(logits.argmax(dim=1) == labels) < 0.6
    assert share(predict(samples_of([logits], embeddings)) == labels) > 0.95


def test_clusters_without_a_class_are_unknown():
    logits, embeddings, labels = clusters([0, 1, 2, 3, 4, 5, 6, 7], count=500, lead=5)
    right = predict(samples_of([logits], embeddings)) == labels
    assert share(right[labels == CLASSES]) > 0.8
    assert share(right[labels < CLASSES]) > 0.95


@pytest.mark.parametrize("name", ["width", "neighbours"])
@pytest.mark.parametrize("value", [0, 0.5, 2.5])
def test_counts_are_whole_numbers(name, value):
    with pytest.raises(InputError, match=f"{name} must be a whole number"):
        Settings(**{name: value})


def test_nodes_are_answered_as_any_image_is():
    logits, embeddings, _ = clusters([0, 1, 2, 6])
    solution = solve(samples := samples_of([logits], embeddings))
    probs, scores = solution.predict(samples)
    torch.testing.assert_close(solution.of_nodes, (probs.argmax(dim=1), scores))


@pytest.mark.parametrize("present", [[2], [0, 1, 2, 3, 4, 5]], ids=["one class", "all"])
def test_a_sure_classifier_is_left_alone(present):
    logits, embeddings, labels = clusters(present, lead=10)
    assert share(predict(samples_of([logits], embeddings)) == labels) > 0.99


def test_a_sure_classifiers_only_class_is_not_split_along_its_poses():
    logits, embeddings, labels = clusters([2], lead=9, noise=0.5)
    poses = torch.randn(300, 2)
    logits[:, :2] += 1.5 * poses
    embeddings += poses @ torch.randn(2, WIDTH) / 2
    samples = samples_of([logits], embeddings, embeddings)
    assert solve(samples).neighbourhood.bias > 0.2
    assert share(predict(samples) == labels) > 0.97


def test_a_class_that_draws_most_answers_gives_the_other_clusters_back():
    logits, embeddings, labels = clusters([0, 1, 2, 3], noise=1)
    logits[:, 0] += 4
    assert share(logits.argmax(dim=1) == labels) < 0.5
    probs, _ = solve(samples := samples_of([logits], embeddings, embeddings)).predict(samples)
    assert share(probs.argmax(dim=1) == labels) > 0.95


@given(st.integers(0, 99), st.integers(2, 32))
def test_debiasing_removes_each_classes_mean_logit(seed, classes):
    torch.manual_seed(seed)
    views = [torch.randn(20, classes).double() + 3 * torch.randn(classes) for _ in range(2)]
    expected = torch.stack([(view - view.mean(dim=0)).argmax(dim=1) for view in views], dim=1)
    assert torch.equal(debiased_classes(samples_of(views, torch.zeros(20, 1))), expected)


def test_a_stream_of_unknown_classes_alone_is_rejected():
    logits, embeddings, _ = clusters([6, 7], noise=0.7)
    assert share(predict(samples_of([logits], embeddings)) == CLASSES) > 0.95


def test_statistics_that_remove_the_only_class_are_not_trusted():
    logits, embeddings, labels = clusters([2], lead=7)
    samples = samples_of([logits, logits - logits.mean(dim=0)], embeddings, embeddings)
    assert share(predict(samples) == labels) > 0.98


def test_the_view_that_agrees_with_the_guide_is_trusted():
    logits, embeddings, labels = clusters([0, 1, 2, 3], lead=5)
    samples = samples_of([logits[torch.randperm(300)], logits], torch.randn(300, 64), embeddings)
    assert solve(samples).neighbourhood.view_weights[1] > 0.9
    assert share(predict(samples) == labels) > 0.95


def test_a_guide_that_sees_something_else_is_not_trusted():
    logits, embeddings, labels = clusters([0, 1, 2, 3], lead=5)
    samples = samples_of([logits], embeddings, guide=embeddings[torch.randperm(300)])
    assert solve(samples).neighbourhood.guide_trust < 0.1
    assert share(predict(samples) == labels) > 0.95


def test_ten_of_a_thousand_classes():
    logits, embeddings, labels = clusters(list(range(10)), lead=6.5, classes=1000)
    samples = samples_of([logits, torch.randn(300, 1000)], embeddings, embeddings)
    assert share(logits.argmax(dim=1) == labels) < 0.6
    assert share(solve(samples, 1000).predict(samples)[0].argmax(dim=1) == labels) > 0.95
    assert share(predict(samples, 1000) == labels) > 0.85


def test_a_thousand_classes_with_hardly_two_images_of_any_are_left_alone():
    logits, embeddings, labels = clusters(list(range(1000)), 600, lead=8.5, classes=1000)
    predicted = predict(samples_of([logits], embeddings, embeddings), 1000)
    assert share(predicted == labels) > share(logits.argmax(dim=1) == labels) - 0.03


def test_near_duplicates_and_blank_frames_are_one_node_each():
    logits, embeddings, labels = clusters([0, 1, 2, 3], count=80, lead=4)
    blank = torch.full((320,), 80)
    rows = torch.cat([torch.arange(80).repeat_interleave(8), blank])
    logits, embeddings = F.pad(logits, (0, 0, 0, 1)), F.pad(embeddings, (0, 0, 0, 1), value=1.0)
    frames = samples_of([logits[rows]], embeddings[rows] + 0.02 * torch.randn(len(rows), WIDTH))
    assert len(solve(frames).neighbourhood.points) == 81
    assert share(predict(frames)[:640] == labels.repeat_interleave(8)) > 0.95


def test_an_image_of_a_class_that_the_graph_lacks_keeps_its_own_label():
    logits, embeddings, labels = clusters([0, 1, 2, 3, 4], lead=10)
    samples = samples_of([logits], embeddings)
    probs, _ = solve(samples.take(labels < 4)).predict(samples.take(labels == 4))
    assert share(probs.argmax(dim=1) == 4) > 0.8


def test_new_images_keep_their_labels_while_the_graph_holds_few_of_each_class():
    logits, embeddings, labels = clusters(list(range(60)), 400, lead=7.5, classes=60)
    embeddings += 2 * torch.randn(6, WIDTH)[labels % 6]  # Families of classes that look alike.
    samples = samples_of([logits], embeddings, embeddings)
    predicted = predict(samples.take(slice(40)), 60, queries=samples.take(slice(40, None)))
    assert share(predicted == labels[40:]) > share(logits.argmax(dim=1) == labels) - 0.06


def test_one_label_for_each_cluster_overrules_a_classifier_that_is_sure_and_wrong():
    logits, embeddings, labels = clusters([0, 1, 2, 3], lead=6)
    truth = torch.tensor([1, 0, 2, CLASSES])[labels]
    samples = samples_of([logits], embeddings)
    for cluster in range(4):
        rows = (labels == cluster).nonzero()[:3, 0]
        samples.labels[rows] = truth[rows]
    assert share(predict(samples) == truth) > 0.95


def test_refitting_a_blank_head_is_logistic_regression():
    _, features, labels = clusters([0, 1, 2], count=90)
    features = 3 * torch.randn(90, WIDTH) + features
    weight, bias = refit((torch.zeros(3, WIDTH), None), features, labels, penalty=0.5)
    length = features.norm(dim=1).median()
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(features / length, labels)
    np.testing.assert_allclose(weight * length, expected.coef_, atol=0.01)
    assert bias is None


def test_a_refitted_head_still_knows_the_classes_that_it_did_not_see():
    torch.manual_seed(0)
    centres, labels = torch.randn(CLASSES, WIDTH) / 3, torch.arange(600) % CLASSES
    features, seen = centres[labels] + torch.randn(600, WIDTH), labels < 3
    head = centres, -centres.square().sum(dim=1) / 2
    before, after = (
        share(F.linear(features, *own).argmax(dim=1)[~seen] == labels[~seen])
        for own in (head, refit(head, features[seen], labels[seen], penalty=0.1))
    )
    assert after > before - 0.05
