"""The rivals' components against their reference code, plain loops and torch, and their presets."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import load_images, weights
from hypothesis import given
from hypothesis import strategies as st
from test_baselines import Mirror, fixed_model_and_batches
from torch.distributions import MultivariateNormal, kl_divergence

from sfda import Adapter, InputError, Outputs, PseudoLabels, SourceModel, losses, presets
from sfda._utils.randomness import SampleRng
from sfda.data import Augmentation, CropAndJitter, PatchShuffle
from sfda.memory import ImageBank, PeriodicTeacher, UnknownPrototypes
from sfda.memory.prototype_split import otsu_threshold
from sfda.predictors import LaplacianPredictor
from sfda.pseudo_labelers import CoLearnLabeler
from sfda.reporting.run_folder import flatten
from sfda.testing import prepared

seeds = st.integers(0, 10_000)
ORDER = 7 * torch.arange(16.0) % 16


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stream(adapter, batches):
    for images in batches:
        step = adapter.adapt(adapter.as_batch(images), adapter.optimization.optimize)
        adapter.arrivals += len(images)
        yield step


class UpsideDown(Augmentation):
    def __call__(self, images, rng, flips):
        return images.flip(2)


class FixedShuffle(PatchShuffle):
    def __call__(self, images, rng, flips):
        fixed = SimpleNamespace(uniform=lambda *_: ORDER.repeat(len(images), 1))
        return super().__call__(images, fixed, flips)


def fixed_options(preset, batch_size):
    """The preset with fixed views in place of random ones, and counts that suit the batches."""
    options = presets.method_options(preset) | {"max_step": None}
    if preset == "rotta":
        memories = {"teacher": PeriodicTeacher(period=batch_size), "images": ImageBank(batch_size)}
        options |= {"loss": losses.ReplayLoss(view=Mirror()), "memories": memories}
    if preset == "deyo":  # Every image passes the entropy filter, so both sides shuffle them all.
        options["weightings"]["shape"] = losses.ShapeRelianceWeighting(1, view=FixedShuffle())
    if preset == "adacontrast":
        for term in options["loss"].values():
            term.view = Mirror()
        options["memories"]["key_queue"].view = UpsideDown()
        options["pseudo_labeler"].warm_up = 2 * batch_size
    return options


# What mariodoebler/test-time-adaptation (commit 8b2ed63) gives for the model, batches, views and
# rate used here: the classes of all batches, and the output for the last batch's first image.
# AdaContrast's are those ahead of each update, with the queue written after the loss.
REFERENCE = {
    "lame": (
        "111111111111111111101111111111111111111111111111111111111011111111011111",
        [0.0, 1.0, 0.0, 0.0],
    ),
    "rotta": (
        "111111111111111111111111111111111111111111111111111111111011111111011111",
        [0.2973, 3.8072, -2.1133, -2.1214],
    ),
    "deyo": (
        "121110211330013112023113113012133112201231311031112013211031111213211132",
        [-0.1275, 1.7483, -2.2464, 1.2127],
    ),
    "adacontrast": (
        "121110211330013112023113113012133112201231311031112111211111111111211132",
        [-0.1551, 2.2683, -1.7925, 0.9795],
    ),
}
ROTTA_STUDENT = [-0.7408, 1.6883, -1.1548, -2.5396]


@pytest.mark.parametrize("preset", REFERENCE)
def test_stream_agrees_with_the_reference_code(preset):
    model, batches = fixed_model_and_batches()
    adapter = Adapter(model, **fixed_options(preset, 12) | {"lr": 0.02})
    steps = list(stream(adapter, batches))
    classes = "".join(str(label) for step in steps for label in step.prediction.labels.tolist())
    last = steps[-1].outputs.teacher if preset == "rotta" else steps[-1].outputs
    values = steps[-1].prediction.probs if preset == "lame" else last.logits
    assert classes == REFERENCE[preset][0]
    assert values[0].tolist() == pytest.approx(REFERENCE[preset][1], abs=1e-3)
    if preset == "rotta":
        student = adapter.model(batches[-1]).logits[0]
        assert student.tolist() == pytest.approx(ROTTA_STUDENT, abs=1e-3)


@given(seeds, st.integers(2, 9))
def test_lame_ends_at_a_fixed_point_of_its_equation(seed, size):
    outputs, predictor = (
        Outputs.of(normal(seed, size, 3), normal(seed, size, 6)),
        LaplacianPredictor(),
    )
    predictor.observe(outputs)
    found, unit = predictor(outputs).probs.numpy(), F.normalize(outputs.features).numpy()
    distances = np.linalg.norm(unit[:, None] - unit, axis=2)
    width = np.sort(distances)[:, min(5, size) - 1].mean()
    expected = outputs.probs.numpy() * np.exp(np.exp(-(distances**2) / (2 * width**2)) @ found)
    np.testing.assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-3)
    predictor.after_step(None)
    assert torch.equal(predictor(outputs).probs, outputs.probs)


def test_lame_with_nearest_neighbours_listens_to_those_alone():
    logits = torch.tensor([[9.0, 0.0], [0.0, 0.5], [0.0, 9.0], [0.0, 9.0]])
    outputs = Outputs.of(logits, at_angles(0.0, 10, 30, 35).features)
    predictor = LaplacianPredictor(1, neighbours=1, affinity="knn")
    predictor.observe(outputs)
    assert predictor(outputs).probs[1, 0].item() == pytest.approx(
        1 / (1 + math.exp(-0.5)), abs=1e-3
    )


def test_image_bank_stays_balanced_and_keeps_the_images_of_its_ids():
    bank = prepared(ImageBank(capacity=4))
    labels = [0, 0, 0, 1, 1, 1]
    margins = torch.tensor([9.0, 0.1, 5.0, 9.0, 9.0, 0.1])
    outputs = Outputs.of(torch.eye(2)[labels] * margins[:, None])
    images = torch.arange(6.0).view(6, 1, 1, 1).expand(6, 3, 8, 8)
    bank.observe(replace(outputs.with_views(teacher=outputs), images=images))
    stored = (
        bank.replay()
    )  # Image 2 replaces the unsure image 1, and image 5 is too unsure to enter.
    assert stored.ids.tolist() == stored.images[:, 0, 0, 0].tolist() == [0, 2, 3, 4]
    expected = [1 / (1 + math.exp(age / 4)) for age in (6, 4, 3, 2)]
    assert bank.timeliness().tolist() == pytest.approx(expected)


def test_rotta_updates_every_64_images_and_hands_on_none_of_them(tmp_path):
    model, batches = fixed_model_and_batches()
    adapter, images = Adapter.from_preset("rotta", model), batches.flatten(end_dim=1)
    updates = [step.update for step in stream(adapter, torch.cat([images, images]).split(24))]
    assert updates == ["none", "none", "made"] * 2
    adapter.save(tmp_path / "model")
    loaded = Adapter.load(tmp_path / "model")
    assert list(loaded.memories) == ["teacher"]
    assert torch.equal(loaded.predict(images).probs, adapter.predict(images).probs)


@given(seeds)
def test_deyo_weights_follow_their_equation(seed):
    outputs, shuffled = Outputs.of(3 * normal(seed, 20, 4)), Outputs.of(normal(seed + 1, 20, 4))
    expected = []
    for probs, other in zip(outputs.probs.tolist(), shuffled.probs.tolist(), strict=True):
        entropy, drop = -sum(p * math.log(p) for p in probs), max(probs) - other[np.argmax(probs)]
        kept = entropy < 0.5 * math.log(4) and drop > 0.2
        expected.append(kept * (math.exp(0.4 * math.log(4) - entropy) + math.exp(drop)))
    found = losses.ShapeRelianceWeighting()(outputs.with_views(shuffled=shuffled), None)
    assert found.tolist() == pytest.approx(expected, rel=1e-4)


def test_deyo_leaves_the_last_stage_of_a_resnet_alone():
    network = timm.create_model("resnet18", num_classes=2)
    model = SourceModel.wrap(network, ["a", "b"], image_size=32)
    trained = set(model.part("early_norm"))
    frozen = set(model.part("norm")) - trained
    assert frozen == {w for n, w in model.named_parameters() if "layer4" in n and w.ndim == 1}
    assert len(trained) == 30


def test_patch_shuffle_moves_whole_patches():
    patches = torch.arange(16.0).view(1, 1, 4, 4).expand(2, 3, 4, 4)
    images, rng = F.interpolate(patches, (8, 12)), SampleRng(0, 0, torch.arange(2))
    shuffled = PatchShuffle()(images, rng, flips=False)
    corners = shuffled[:, :, ::2, ::3]
    assert torch.equal(shuffled, F.interpolate(corners, (8, 12)))
    assert torch.equal(corners.flatten(2).sort().values, patches.flatten(2))
    assert not torch.equal(corners[0], corners[1])
    assert PatchShuffle()(torch.rand(2, 3, 9, 14), rng, flips=False).shape == (2, 3, 9, 14)


@pytest.mark.parametrize("flips", [False, True])
def test_crop_and_jitter_has_its_chances_and_mirrors_only_if_allowed(flips):
    ramp = torch.linspace(0.3, 0.6, 8) * torch.tensor([1.0, 0.8, 0.6]).view(3, 1, 1)
    views = CropAndJitter()(ramp.expand(1000, 3, 8, 8), SampleRng(0, 0, torch.arange(1000)), flips)
    grey = (views.std(dim=1) < 1e-5).flatten(1).all(dim=1)
    mirrored = views[..., 0].mean(dim=(1, 2)) > views[..., -1].mean(dim=(1, 2))
    assert grey.float().mean() == pytest.approx(0.2, abs=0.04)
    assert mirrored.float().mean() == pytest.approx(0.5 * flips, abs=0.05 * flips)


@given(seeds, st.integers(1, 30))
def test_otsu_threshold_leaves_the_least_variance_within(seed, size):
    values = normal(seed, size).sigmoid()
    sides = {cut: (values[values <= cut / 100], values[values > cut / 100]) for cut in range(100)}
    within = {
        cut / 100: sum(len(side) * np.var(side.double().numpy()) for side in both)
        for cut, both in sides.items()
        if all(map(len, both))
    }
    expected = min(within, key=within.get, default=1)
    assert otsu_threshold(values, otherwise=1).item() == pytest.approx(expected)


def at_angles(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return Outputs.of(torch.stack([angles.cos(), angles.sin()], dim=1))


def test_owttt_clusters_the_surer_halves_and_queues_novel_images():
    loss = prepared(losses.PrototypeClusteringLoss(temperature=1))
    unknown, outputs = loss.unknown, at_angles(0.0, 20, -55, -80, -81, 170)
    unknown.split.observe(outputs)
    unknown.observe(outputs)
    unknown.after_step(None)
    # The scores are 0, 0.06, 0.43, 0.83, 0.84 and 0.83. Of the last three, the first to be tried is
    # the one at -81 degrees, and it is the only one above their own Otsu threshold of 0.83.
    assert unknown.split.boundary == pytest.approx(0.43)
    torch.testing.assert_close(unknown.queued, at_angles(-81.0).features)

    def cross_entropy(angle, prototypes, target):
        logits = [math.cos(math.radians(angle - prototype)) for prototype in prototypes]
        return math.log(sum(map(math.exp, logits))) - logits[target]

    known = np.mean([cross_entropy(angle, (0, 90), 0) for angle in (0, 20)])
    novel = np.mean([cross_entropy(angle, (0, 90, -81), 2) for angle in (-85, -88)])
    found = loss(at_angles(0.0, 20, 30, -70, -85, -88), None)
    assert found.item() == pytest.approx((known + novel) / 2, rel=1e-5)


def test_unknown_prototypes_drop_the_oldest():
    unknown = prepared(UnknownPrototypes(capacity=2))
    unknown.split.boundary.fill_(0.5)
    for angle in (180.0, 225.0, 225.0, 270.0):
        unknown.observe(at_angles(angle))
        unknown.after_step(None)
    torch.testing.assert_close(unknown.queued, at_angles(225.0, 270.0).features)


def test_alignment_is_the_symmetric_divergence_of_all_accepted_features():
    loss, features = prepared(losses.GaussianAlignmentLoss(), feature_dim=3), 2 + normal(0, 30, 3)
    accepted = torch.arange(30) % 3 > 0
    for rows in torch.arange(30).split(10):
        outputs = Outputs.of(torch.zeros(10, 2), features[rows])
        pseudo = PseudoLabels(torch.zeros(10), accepted[rows].float())
        found = loss(outputs.with_views(accepted=outputs), pseudo)
        loss.after_step(None)
    seen, ridge = features[accepted], torch.eye(3) / 30
    source = MultivariateNormal(torch.zeros(3), torch.eye(3) + ridge)
    target = MultivariateNormal(seen.mean(dim=0), seen.T.cov(correction=0) + ridge)
    torch.testing.assert_close(found, kl_divergence(source, target) + kl_divergence(target, source))


def test_owttt_moves_the_statistics_as_torch_does_on_the_accepted_images(model, target_images):
    adapter, images = Adapter.from_preset("owttt", model), load_images(target_images)[0]
    layer, inputs = torch.nn.BatchNorm2d(32), []
    layer.load_state_dict(model.backbone[1].state_dict())
    model.backbone[1].register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    (step,) = stream(adapter, [images])
    assert torch.equal(step.pseudo.selected, step.prediction.labels < 4)
    assert 0 < step.pseudo.selected.sum() < len(images)
    model(images[step.pseudo.selected])
    layer(inputs[0])
    torch.testing.assert_close(
        adapter.model.backbone[1].running_var, layer.running_var, rtol=1e-3, atol=0
    )
    torch.testing.assert_close(adapter.model.backbone[1].running_mean, layer.running_mean)

    model.feature_covariance = None
    with pytest.raises(InputError, match="save_covariance"):
        Adapter.from_preset("owttt", model)


@given(seeds)
def test_colearn_keeps_matching_or_confident_labels(seed):
    outputs, guide = Outputs.of(2 * normal(seed, 30, 4)), Outputs.of(normal(seed + 1, 30, 5))
    pseudo = CoLearnLabeler(temperature=0.3).label_all(outputs.with_views(guide=guide))
    points = [np.r_[g, 1] / np.linalg.norm(np.r_[g, 1]) for g in guide.features.double().numpy()]
    centres = [np.average(points, axis=0, weights=column) for column in outputs.probs.T.numpy()]
    for row, (point, own) in enumerate(zip(points, outputs.probs.numpy(), strict=True)):
        guided = np.exp([point @ centre / np.linalg.norm(centre) / 0.3 for centre in centres])
        branches = [own, guided / guided.sum()]
        sure = [probs for probs in branches if probs.max() > 0.5]
        voted = {probs.argmax() for probs in sure or branches}
        assert pseudo.selected[row] == (len(voted) == 1)
        assert pseudo.labels[row].item() in voted


def test_colearn_trains_the_backbone_alone_with_a_guide_or_without(fit, model, guide_folder):
    options = {"trainer.max_epochs": 2, "report": False}
    assert fit("plain", "colearn", **options)["guide"] is None
    options["model.guide"] = guide_folder
    assert fit("guided", "colearn", **options)["guide"] == str(guide_folder)
    plain, guided = weights("plain"), weights("guided")
    for name, start in model.named_parameters("model"):
        frozen = not name.startswith("model.backbone")
        assert torch.equal(guided[name], start) == torch.equal(guided[name], plain[name]) == frozen


SGD = {"optimizer.class_path": "torch.optim.SGD", "optimizer.momentum": 0.9}
PINNED = {
    "lame": {
        "predictor.neighbours": 5, "predictor.affinity": "rbf", "predictor.threshold": 1,
        "norm": "frozen",
    },
    "rotta": {
        "replay.norm_rate": 0.05, "teacher.momentum": 0.999, "teacher.period": 64,
        "images.capacity": 64, "optimizer.class_path": "torch.optim.Adam", "lr": 1e-3,
        "backbone_lr_scale": 1, "trainable": "norm", "norm": "frozen", "predictor.threshold": 1,
    },
    "deyo": SGD | {
        "shape.max_entropy": 0.5, "shape.min_drop": 0.2, "shape.margin": 0.4, "lr": 2.5e-4,
        "backbone_lr_scale": 1, "trainable": "early_norm", "norm": "batch",
        "optimizer.nesterov": True, "predictor.threshold": 1,
    },
    "adacontrast": SGD | {
        "pseudo_labeler.neighbours": 10, "pseudo_labeler.warm_up": 1024, "teacher.momentum": 0.999,
        "teacher_bank.capacity": 16384, "key_queue.capacity": 16384, "key_queue.view.min_area": 0.2,
        "ce.view.min_area": 0.2, "contrastive.temperature": 0.07, "lr": 2e-3, "batch_size": 128,
        "backbone_lr_scale": 0.1, "optimizer.weight_decay": 1e-4, "trainable": "all",
        "predictor.threshold": 1,
    },
    "owttt": SGD | {
        "alignment.weight": 0.005, "alignment.window": 1280, "alignment.norm_rate": 0.1,
        "clustering.weight": 0.05, "clustering.temperature": 0.1, "prototype_split.window": 512,
        "unknown_prototypes.capacity": 100, "lr": 1e-3, "backbone_lr_scale": 1, "batch_size": 128,
        "trainable": "features", "norm": "frozen",
    },
    "colearn": SGD | {
        "optimizer.momentum": 0, "pseudo_labeler.min_confidence": 0.5, "decay.factor": 0.1,
        "pseudo_labeler.temperature": 0.01, "decay.after": pytest.approx(10 / 15, abs=1e-5),
        "ce.view.num_ops": 2, "ce.view.magnitude": 9, "lr": 0.01, "backbone_lr_scale": 1,
        "trainable": "backbone", "crop": "random", "batch_size": 50, "max_epochs": 15,
    },
}  # fmt: skip


@pytest.mark.parametrize("preset", PINNED)
def test_preset_has_the_published_values(preset):
    settings = {
        re.sub(r"^\w+\.(loss\.|weightings\.|memories\.)?|init_args\.", "", name): value
        for name, value in flatten(presets.read_config(presets.find_config(preset)))
    }
    expected = {"batch_size": 64} | PINNED[preset]
    assert {name: settings[name] for name in expected} == expected
