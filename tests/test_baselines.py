"""The baselines' components against plain loops over their equations, and their presets."""

import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from helpers import command_line, load_images, run
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from sfda import Adapter, InputError, Outputs, PseudoLabels, SourceModel, losses, presets
from sfda.cli.run import Run
from sfda.data import Augmentation
from sfda.engine.registry import MemoryRegistry
from sfda.memory import ClassCount, FeatureBank, SourcePull, class_count, neighbours
from sfda.memory.clustering import k_means, two_means_boundary
from sfda.models import Architecture
from sfda.predictors import EntropySplitPredictor, PriorCorrectedPredictor
from sfda.pseudo_labelers import CentroidLabeler, DecompositionLabeler, OneVsAllLabeler
from sfda.reporting.run_folder import flatten

K, D, N = 4, 12, 60
seeds = st.integers(0, 10_000)


def head(seed=0, classes=K):
    return torch.randn(classes, D, generator=torch.Generator().manual_seed(seed))


def set_up(component, seed=0, classes=K, offline=True, **memories):
    weights = SimpleNamespace(weight=head(seed, classes))
    model = SimpleNamespace(num_classes=classes, feature_dim=D, head=weights)
    MemoryRegistry(model, memories, N, offline).set_up(component)
    return component


def clustered(seed, size=N, noise=0.8):
    """Six clusters, of which four lie along the classifier's weights."""
    random = torch.Generator().manual_seed(seed + 1)
    centres = torch.cat([head(seed), torch.randn(2, D, generator=random)])
    features = centres[torch.arange(size) % 6] + noise * torch.randn(size, D, generator=random)
    return Outputs.of(0.3 * features @ head(seed).T, features)


def some_labels(seed, size=N):
    random = torch.Generator().manual_seed(seed)
    weights = torch.rand(size, generator=random)
    return PseudoLabels(torch.randint(K + 1, (size,), generator=random), weights * (weights > 0.3))


def unit(vector):
    return vector / vector.norm()


def entropy(p):
    return -sum(value * math.log(value) for value in p.tolist())


def ranked(query, rows, count):
    scores = (rows @ query).tolist()
    return sorted(range(len(rows)), key=lambda j: -scores[j])[1 : count + 1]


def close(value):
    return pytest.approx(float(value), rel=1e-4, abs=1e-5)


@given(seeds)
def test_entropy_averages_over_the_known_samples(seed):
    outputs, pseudo = clustered(seed), some_labels(seed)
    rows = zip(outputs.probs, pseudo.labels, pseudo.weights, strict=True)
    terms = [w * entropy(p) for p, label, w in rows if w > 0 and label < K]
    assert losses.EntropyLoss()(outputs, pseudo).item() == close(sum(terms) / len(terms))


@given(seeds)
def test_roid_terms(seed):
    pseudo, other = some_labels(seed), clustered(seed + 5)
    outputs = clustered(seed).map(lambda values: 2 * values).with_views(augmented=other)
    ratio = symmetric = 0
    for p, q, w in zip(outputs.probs.tolist(), other.probs.tolist(), pseudo.weights, strict=True):
        ratio -= w * sum(c * math.log(c / (1 - c) + 1e-5) for c in (min(c, 0.99) for c in p))
        symmetric -= w * sum(a * math.log(b) + b * math.log(a) for a, b in zip(p, q, strict=True))
    assert losses.SoftLikelihoodRatioLoss()(outputs, pseudo).item() == close(ratio / N)
    assert losses.SymmetricConsistencyLoss()(outputs, pseudo).item() == close(symmetric / 2 / N)


@given(seeds)
def test_roid_weights_follow_the_stream(seed):
    weighting, recent = set_up(losses.CertaintyDiversityWeighting()), torch.full((K,), 1 / K)

    def rescale(values):
        return [(value - min(values)) / (max(values) - min(values)) for value in values]

    for outputs in (clustered(seed + batch, 9) for batch in range(3)):
        diverse = rescale([1 - float(unit(p) @ unit(recent)) for p in outputs.probs])
        certain = rescale([-entropy(p) for p in outputs.probs])
        pairs = zip(diverse, certain, strict=True)
        expected = [math.exp(3 * d * c) * (d >= np.mean(diverse)) for d, c in pairs]
        assert weighting(outputs, None).tolist() == pytest.approx(expected, rel=1e-3)
        weighting.observe_labels(outputs, None)
        recent = 0.9 * recent + 0.1 * outputs.probs.mean(dim=0)


def test_prior_tips_a_close_call_in_its_own_batch_only():
    predictor = set_up(PriorCorrectedPredictor(threshold=1), classes=2)
    outputs = Outputs.of(torch.tensor([[9.0, 0.0]] * 3 + [[1.0, 1.2]]))
    predictor.observe(outputs)
    assert predictor(outputs).labels.tolist() == [0, 0, 0, 0]
    assert predictor(outputs).confidence[3].item() == close(1 / (1 + math.exp(0.2)))
    predictor.after_step(None)
    assert predictor(outputs).labels.tolist() == [0, 0, 0, 1]


def test_source_pull_acts_unasked_on_the_trained_weights(model, target_images):
    adapter = Adapter(model, in_place=True, trainable="head", memories={"any": SourcePull(0.25)})
    before = model.head.bias.clone(), model.bottleneck[0].bias.clone()
    model.head.bias.data += 1
    model.bottleneck[0].bias.data += 1
    adapter.step(load_images(target_images)[0])
    torch.testing.assert_close(model.head.bias, before[0] + 0.75)
    torch.testing.assert_close(model.bottleneck[0].bias, before[1] + 1)


class Mirror(Augmentation):
    def __call__(self, images, rng, flips):
        return 0.8 * images.flip(3)


def fixed_model_and_batches():
    random = np.random.default_rng(0)
    model = SourceModel.create(Architecture("small_cnn", 16, False), list("abcd"), image_size=8)
    for _, weight in sorted(model.named_parameters()):
        weight.data.copy_(
            torch.from_numpy(random.normal(0.5 * (weight.ndim == 1), 0.5, weight.shape))
        )
    return model, torch.from_numpy(random.random((6, 12, 3, 8, 8))).float()


# What mariodoebler/test-time-adaptation (commit 8b2ed63) gives for the model, batches, view and
# rate used here: the classes of all batches, and the plain logits of the last batch's first image.
REFERENCE = {
    "tent": (
        "121110211330013112023113113012133112201231311031112011211031111213211132",
        [-0.0868, 1.8609, -2.3703, 1.2151],
    ),
    "roid": (
        "121111211310113111113111111111111112111111111111111111111111111111111111",
        [-0.9723, 6.8293, -2.7326, -0.1555],
    ),
}


@pytest.mark.parametrize("preset", REFERENCE)
def test_stream_agrees_with_the_reference_code(preset):
    model, batches = fixed_model_and_batches()
    options = presets.method_options(preset) | {"lr": 0.02}
    if preset == "roid":
        options["loss"]["consistency"].view = Mirror()
    adapter = Adapter(model, **options)
    steps = [adapter.adapt(adapter.as_batch(b), adapter.optimization.optimize) for b in batches]
    classes = "".join(str(label) for step in steps for label in step.prediction.labels.tolist())
    assert classes == REFERENCE[preset][0]
    assert steps[-1].outputs.logits[0].tolist() == pytest.approx(REFERENCE[preset][1], abs=1e-3)


def test_bn_answers_as_torch_does_in_train_mode_and_trains_nothing():
    model, batches = fixed_model_and_batches()
    adapter, before = Adapter.from_preset("bn", model), [w.clone() for w in model.parameters()]
    for images in batches:
        x = (images - 0.5) / 0.5
        for layer in (*model.backbone, *model.bottleneck, model.head):
            is_norm = hasattr(layer, "running_mean")
            x = F.batch_norm(x, None, None, layer.weight, layer.bias, True) if is_norm else layer(x)
        torch.testing.assert_close(adapter.step(images).confidence, x.softmax(1).amax(1))
    assert all(map(torch.equal, before, adapter.model.parameters(), strict=True))


@given(seeds, st.integers(1, 30), st.integers(1, 8), st.integers(1, 100))
def test_neighbours_do_not_depend_on_the_chunks(seed, size, count, chunk):
    rows, queries = clustered(seed, size).features, clustered(seed + 1, 6).features
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "CHUNK_ELEMENTS", chunk)
        found = neighbours.nearest_others(queries.view(2, 3, D), rows, count)
    assert found.flatten(end_dim=1).tolist() == [ranked(query, rows, count) for query in queries]


def test_empty_rows_rank_behind_opposite_ones():
    rows = torch.tensor([[1.0], [0.0], [-1.0]])
    assert neighbours.nearest_others(rows[:1], rows, 1, rows[:, 0] != 0).tolist() == [[2]]


def test_search_among_200_000_rows_allocates_one_chunk_at_a_time():
    rows = F.normalize(torch.randn(200_000, 16, generator=torch.Generator().manual_seed(0)), dim=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = neighbours.nearest_others(rows[:320], rows, 5)
    held = peak = 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    assert 2**25 < peak < 1.1 * 2**26  # All 320 queries at once would take 244 MB.
    assert found[-1].tolist() == (rows @ rows[319]).argsort(descending=True)[1:6].tolist()


def with_bank(loss, seed, written):
    """A loss whose bank holds all samples, and a batch of eight whose features have since moved."""
    everything, moved = clustered(seed), clustered(seed, noise=0.5)
    batch = replace(moved.map(lambda values: values[20:28]), ids=moved.ids[20:28])
    set_up(loss, bank=FeatureBank(written=written))
    loss.bank.survey(everything)
    loss.bank.observe(batch)
    features, probs = F.normalize(everything.features, dim=1), everything.probs
    if written == "before":
        features[20:28], probs[20:28] = F.normalize(batch.features, dim=1), batch.probs
    return batch, features, probs


@given(seeds, st.sampled_from([(0.5, 3, 2), (0.51, 5, 4)]))
def test_nrc_loss(seed, stage):
    progress, first, second = stage
    loss = losses.ReciprocalNeighbourLoss(1, 3, 5, 2, 4)
    batch, Z, S = with_bank(loss, seed, "before")
    total = 0
    for i, z, p in zip(batch.ids.tolist(), batch.features, batch.probs, strict=True):
        for j in ranked(z, Z, first):
            further = ranked(Z[j], Z, second)
            total += (1 if i in further else 0.1) * S[j] @ p + 0.1 * sum(S[m] @ p for m in further)
    assert loss(replace(batch, progress=progress), None).item() == close(-total / 8)


def test_nrc_in_a_live_stream_reads_only_the_samples_seen():
    loss, batch = set_up(losses.ReciprocalNeighbourLoss(), offline=False), clustered(0, 2)
    loss.bank.observe(batch)
    p, q = batch.probs  # Each is the other's mutual neighbour, and so its own second one.
    assert loss(batch, None).item() == close(-(p @ q + 0.1 * (p @ p + q @ q) / 2))


@given(seeds)
def test_aad_losses(seed):
    loss = losses.NeighbourAttractionLoss(neighbours=3)
    batch, Z, S = with_bank(loss, seed, "before")
    p = batch.probs
    attraction = sum(S[j] @ p[i] for i in range(8) for j in ranked(batch.features[i], Z, 3))
    dispersion = sum(p[i] @ p[m] for i in range(8) for m in range(8) if m != i)
    assert loss(batch, None).item() == close(-attraction / 8)
    later = replace(batch, progress=0.1)
    assert losses.DispersionLoss(decay=5)(later, None).item() == close(dispersion / 8 / 2**5)


@given(seeds)
def test_glc_neighbours_are_read_before_the_bank_is_written(seed):
    loss = losses.NeighbourCrossEntropyLoss(neighbours=4)
    batch, Z, S = with_bank(loss, seed, "after")
    rows = zip(batch.features, batch.probs, strict=True)
    total = sum(-S[ranked(z, Z, 4)].mean(dim=0) @ p.log() for z, p in rows)
    assert loss(batch, None).item() == close(total / 8)


@given(st.lists(st.integers(0, 50), min_size=2, max_size=12).filter(lambda v: len(set(v)) > 1))
def test_two_means_finds_the_best_cut(values):
    def spread(cut):
        sides = [v for v in values if v <= cut], [v for v in values if v > cut]
        return sum(len(side) * np.var(side) for side in sides)

    boundary = two_means_boundary(torch.tensor(values).double()).item()
    assert spread(boundary) == close(min(map(spread, set(values) - {max(values)})))


@given(seeds)
def test_k_means_agrees_with_scikit_learn(seed):
    points = clustered(seed).features.double()
    expected = KMeans(5, init=points[:5].numpy(), tol=0).fit(points.numpy()).cluster_centers_
    torch.testing.assert_close(k_means(points, 5), torch.from_numpy(expected))


@given(seeds, st.sampled_from([(0, False), (12, False), (0, True)]))
def test_shot_labels(seed, setting):
    outputs, (least, open_set) = clustered(seed), setting
    boundary = two_means_boundary(outputs.entropy) if open_set else 1
    rows = [i for i in range(N) if outputs.entropy[i] <= boundary]
    u = {i: unit(torch.cat([outputs.features[i], torch.ones(1)])) for i in rows}
    shares = dict(enumerate(outputs.probs))
    labels = {i: int(shares[i].argmax()) for i in rows}
    for turn in range(2):
        centres = [sum(shares[i][c] * u[i] for i in rows) for c in range(K)]
        if turn == 0 or not open_set:
            active = [c for c in range(K) if list(labels.values()).count(c) > least]
        labels = {i: max(active, key=lambda c, i=i: unit(centres[c]) @ u[i]) for i in rows}
        shares = {i: torch.eye(K)[labels[i]] for i in rows}

    labeler = set_up(CentroidLabeler(least, open_set))
    labeler.survey(outputs)
    pseudo = labeler(replace(outputs, ids=outputs.ids.flip(0)))
    assert pseudo.labels.flip(0).tolist() == [labels.get(i, K) for i in range(N)]
    assert pseudo.selected.flip(0).tolist() == [i in labels for i in range(N)]


def test_shot_keeps_its_largest_class_and_refuses_to_pose_as_online():
    outputs = clustered(0)
    labels = CentroidLabeler(drop_up_to=N).label_all(outputs).labels
    assert set(labels.tolist()) == {outputs.logits.argmax(dim=1).mode().values.item()}
    with pytest.raises(InputError, match="set `offline` true"):
        set_up(CentroidLabeler(), offline=False)


def test_entropy_split_rejects_the_higher_cluster():
    outputs = Outputs.of(torch.tensor([[9.0, 0], [0, 8], [3, 0], [0, 3.2]]))
    predictor = set_up(EntropySplitPredictor())
    assert predictor(outputs).labels.tolist() == [0, 1, 0, 1]
    predictor.survey(outputs)
    assert predictor(outputs).labels.tolist() == [0, 1, 2, 2]


def likeliest(outputs, count):
    return [np.argsort(-outputs.probs[:, c].numpy())[:count].tolist() for c in range(K)]


@pytest.mark.parametrize("seed", range(5))
def test_glc_labels(seed):
    outputs, labeler = clustered(seed), set_up(OneVsAllLabeler())
    labeler.class_count.estimate.fill_(6.5)
    Z, tops = F.normalize(outputs.features, dim=1), likeliest(outputs, int(N / 6.5))
    prototypes, expected = [unit(Z[top].mean(dim=0)) for top in tops], []
    for z in Z:
        c = max(range(K), key=lambda c: z @ prototypes[c])
        order = outputs.rng.uniform(f"rivals of {c}")[:, 0].argsort().tolist()
        rivals = k_means(Z[[i for i in order if i not in tops[c]]], 6)
        damping = 0.75 + 0.25 * outputs.probs[tops[c], c].mean()
        wins = damping * z @ prototypes[c] >= max(z @ unit(rival) for rival in rivals)
        expected.append(c if wins else K)
    assert labeler.label_all(outputs).labels.tolist() == expected
    assert 10 < expected.count(K) < 40


def subspace_lengths(features, seed):
    vectors = torch.linalg.svd(head(seed).T).U
    parts = F.normalize(features, dim=1) @ vectors
    return parts[:, :K].norm(dim=1), parts[:, K:].norm(dim=1)


@pytest.mark.parametrize("seed", range(5))
def test_lead_labels_and_loss(seed):
    outputs, labeler = clustered(seed), set_up(DecompositionLabeler(), seed)
    labeler.class_count.estimate.fill_(6.5)
    Z, tops = F.normalize(outputs.features, dim=1), likeliest(outputs, N // 6)
    k, u = subspace_lengths(outputs.features, seed)
    upper = GaussianMixture(2, random_state=0).fit(u.double()[:, None].numpy()).means_.max()
    labels, weights, total = [], [], 0
    for i, z in enumerate(Z):
        a = [max(0, z @ unit(Z[top].mean(dim=0))) for top in tops]
        b = [max(0, z @ unit(row)) for row in head(seed)]
        g = [math.sqrt((1 - math.exp(-a[c])) * math.exp(b[c] - 1)) for c in range(K)]
        c = int(np.argmax(g))
        usual = u[tops[c]].mean().item()
        gap = u[i].item() - usual - g[c] * max(0, upper - usual)
        labels.append(K if gap >= 0 else c)
        weights.append(1 - (1 + gap**2 / 1e-4) ** (-1.0001 / 2))
        total -= weights[-1] * math.log((u if gap >= 0 else k)[i].exp() / (k[i].exp() + u[i].exp()))
    pseudo = labeler.label_all(outputs)
    assert pseudo.labels.tolist() == labels
    assert 10 < labels.count(K) < 40
    assert pseudo.weights.tolist() == pytest.approx(weights, abs=1e-4)
    assert set_up(losses.SubspaceLoss(), seed)(outputs, pseudo).item() == close(total / N)


def test_lead_refuses_features_without_room():
    with pytest.raises(InputError, match=r"wider --model\.bottleneck"):
        set_up(DecompositionLabeler(), classes=D)


def test_class_count_finds_six_clusters_and_survives_none():
    memory = set_up(ClassCount([0.5, 1, 1.5, 2, 3]))
    memory.survey(clustered(0, noise=0.2))
    assert memory.clusters == 6
    memory.survey(Outputs.of(torch.zeros(N, K), torch.ones(N, D)))
    assert memory.clusters == K


@pytest.mark.parametrize(("every", "due"), [(0, [0]), (10, [0, 10, 20])])
def test_class_count_is_estimated_on_schedule_from_a_sample(every, due, monkeypatch):
    memory, outputs, calls = set_up(ClassCount([1], every, 50)), clustered(0), []
    monkeypatch.setattr(
        class_count, "silhouettes", lambda points, *_: calls.append((epoch, len(points))) or [1]
    )
    for epoch in range(25):
        memory.survey(replace(outputs, rng=replace(outputs.rng, epoch=epoch)))
    assert calls == [(epoch, 50) for epoch in due]


def test_gmm_comet_matches_features_to_the_teacher_and_the_source(model):
    adapter = Adapter.from_preset("gmm_comet", model)
    plain = Outputs.of(torch.zeros(2, K), torch.zeros(2, 3))
    teacher, source = (replace(plain, features=torch.full((2, 3), gap)) for gap in (1.0, 3.0))
    nothing = PseudoLabels(torch.zeros(2, dtype=torch.long), torch.zeros(2))
    terms = adapter.losses(
        plain.map(torch.Tensor.requires_grad_).with_views(teacher=teacher, source=source), nothing
    )
    assert {name: t.item() for name, t in terms.items()} == {
        "entropy": 0,
        "teacher": 1,
        "source": 18,
    }


TENT = {"norm": "batch", "trainable": "norm", "lr": 2.5e-4, "backbone_lr_scale": 1, "max_epochs": 1}
STANDARD = {"norm": "batch", "crop": "random", "offline": True, "backbone_lr_scale": 0.1}
STANDARD |= {"lr_decay": True, "optimizer.weight_decay": 1e-3, "optimizer.nesterov": True}
SHOT = STANDARD | {"trainable": "features", "lr": 1e-2, "max_epochs": 15, "loss.ce.weight": 0.3}
VISDA = STANDARD | {"trainable": "all", "lr": 1e-3, "max_epochs": 15, "predictor.threshold": 1}
OFFICE = VISDA | {"lr_decay": False, "optimizer.weight_decay": 5e-4, "max_epochs": 50}
GLC = SHOT | {"lr": 1e-3, "max_epochs": 50, "predictor.threshold": 0.55, "near.neighbours": 4}
GLC |= {"memories.bank.written": "after", "memories.bank.refill": True}
PINNED = {
    "bn": {"norm": "batch", "loss": {}, "predictor.threshold": 1},
    "tent": TENT | {"loss.entropy.weight": 1, "optimizer.momentum": 0.9},
    "roid": TENT | {"memories.source_pull.rate": 0.01, "loss.consistency.weight": 1},
    "gmm_comet": {"norm": "frozen", "lr": 1e-3, "memories.teacher.momentum": 0.99}
    | {"memories.mixture.decay": 0.99, "memories.mixture.warmup_batches": 50}
    | {"memories.mixture.fed_by": "teacher", "predictor.with_teacher": True},
    "shot": SHOT | {"loss.diversity.weight": 1, "loss.entropy.weight": 1, "predictor.threshold": 1},
    "shot shot_partial": SHOT | {"loss.diversity": None, "pseudo_labeler.drop_up_to": 10},
    "shot shot_open": SHOT | {"pseudo_labeler.open_set": True, "predictor.threshold": None},
    "nrc": VISDA | {"near.neighbours": 5, "near.second_neighbours": 5, "loss.diversity.weight": 1},
    "nrc nrc_office31": OFFICE | {"near.neighbours": 2, "loss.diversity.weight": 1},
    "nrc nrc_office_home": OFFICE | {"near.late_second_neighbours": 4, "max_epochs": 40},
    "aad": VISDA | {"near.neighbours": 5, "loss.dispersion.decay": 5},
    "aad aad_office31": OFFICE | {"near.neighbours": 3, "loss.dispersion.decay": 1},
    "aad aad_office_home": OFFICE | {"near.late_neighbours": 2, "max_epochs": 40},
    "glc": GLC | {"pseudo_labeler.damping": 0.75, "memories.class_count.every": 0},
    "lead": GLC | {"loss.subspace.weight": 1, "memories.class_count.every": 10},
}


@pytest.mark.parametrize("configs", PINNED)
def test_preset_has_the_published_values(configs, source_folder, target_images):
    preset, *variants = configs.split()
    names = [preset, *(f"variants/{name}" for name in variants)]
    args = command_line(target_images, "run", *names, **{"model.source": source_folder})
    settings = {
        name.partition(".")[2].replace("init_args.", "").replace("loss.neighbours", "near"): value
        for name, value in flatten(yaml.safe_load(Run("fit", args).settings))
    }
    assert {name: settings[name] for name in PINNED[configs]} == PINNED[configs]


def test_open_set_shot_saves_its_boundary_with_the_model(source_folder, target_images):
    options = {"model.source": source_folder, "trainer.max_epochs": 2}
    fitted = run("fit", target_images, "fit", "shot", "variants/shot_open", **options)
    assert 0 < fitted["share_unknown"] < 1
    assert Adapter.load("fit/model").predictor.boundary != 0.5
    tested = run("test", target_images, "test", **{"model.source": "fit/model"})
    assert tested["metrics"] == pytest.approx(fitted["metrics"])


def test_config_of_a_run_with_a_dropped_term_repeats_it(source_folder, target_images):
    args = command_line(target_images, "run", "shot", "variants/shot_partial")
    settings = Run("fit", [*args, f"--model.source={source_folder}"]).settings
    Path("config.yaml").write_text(settings)
    assert Run("fit", ["--config=config.yaml"]).settings == settings
