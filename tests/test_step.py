"""The step's promises: its order, its skips, and that its shortcuts change nothing."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import load_images, same_state

from sfda import Adapter, InputError, Outputs, PseudoLabels
from sfda._utils.randomness import SampleRng
from sfda.data import JitterAndWarp
from sfda.engine import passes
from sfda.losses import ContrastiveLoss, CrossEntropyLoss, EntropySeparationLoss, Loss
from sfda.models import SourceModel
from sfda.pseudo_labelers import MeanTeacherLabeler, PseudoLabeler, SimulatedLabeler
from sfda.types import Batch


class Scripted(PseudoLabeler):
    def __init__(self, labels=0, weights=1.0):
        super().__init__()
        self.labels, self.weights = labels, weights

    def forward(self, outputs):
        ones = torch.ones_like(outputs.ids)
        return PseudoLabels(ones * torch.tensor(self.labels), ones * torch.tensor(self.weights))


@pytest.fixture
def images(target_images):
    return load_images(target_images)[0][::2]


def half_selecting(model, images):
    """A COMET adapter whose teacher finds some images known, some unknown, and some neither."""
    low, high = (
        Outputs.of(model(images).logits).entropy.quantile(torch.tensor([0.35, 0.85])).tolist()
    )
    return Adapter.from_preset("comet", model, pseudo_labeler=MeanTeacherLabeler(low, high))


def test_comet_step_equals_the_plain_computation(model, images, monkeypatch):
    monkeypatch.setattr(passes, "CHUNK_PIXELS", 4 * 16 * 16)
    adapter = half_selecting(model, images)
    plain = deepcopy(adapter)
    step, gradients, _ = gradients_of_a_step(adapter, adapter.as_batch(images))
    assert 0.3 < step.pseudo.selected.float().mean() < 0.7

    # Every row and both views in one piece, with gradient, through the layers as they are.
    view = JitterAndWarp()(images / 255, SampleRng(0, 0, torch.arange(len(images))), flips=False)
    outputs, augmented = (Outputs.of(*plain.model(x)[:2]) for x in (images, view))
    plain.memories["prototypes"].observe_labels(outputs.map(torch.Tensor.detach), step.pseudo)
    terms = plain.loss_terms(replace(outputs, augmented=augmented), step.pseudo)
    sum(terms.values()).backward()
    torch.testing.assert_close(step.outputs.logits, outputs.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(step.losses, terms, atol=1e-5, rtol=1e-4)
    expected = {n: w.grad for n, w in plain.named_parameters() if w.requires_grad}
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


def gradients_of_a_step(adapter, batch):
    """The step, its gradients, and the most rows whose graph was alive at once."""
    gradients, alive, most = {}, [], []

    def count(module, inputs, output):
        if output.requires_grad:
            alive.append(len(output))
            most.append(sum(alive))
            output.register_hook(lambda _: alive.clear())

    def keep(loss):
        loss.backward()
        gradients.update({n: w.grad for n, w in adapter.named_parameters() if w.requires_grad})
        return True

    adapter.model.head.register_forward_hook(count)
    return adapter.adapt(batch, keep), gradients, max(most)


@pytest.mark.parametrize("labeler", [SimulatedLabeler(0.5, 0.8), MeanTeacherLabeler(0.6, 0.8)])
def test_parts_give_the_gradient_of_the_whole_batch(model, target_images, monkeypatch, labeler):
    images, labels = load_images(target_images)
    batch = Batch(images, torch.arange(len(images)), labels.index_fill(0, torch.tensor(3), -1))
    loss = {"a": CrossEntropyLoss(), "b": EntropySeparationLoss(0.3)}
    adapter = Adapter(model, num_samples=len(images), pseudo_labeler=deepcopy(labeler), loss=loss)
    adapter.survey(adapter.look_over([batch]), 0, 0.0)
    whole, expected, all_rows = gradients_of_a_step(deepcopy(adapter), batch)
    monkeypatch.setattr(passes, "PART_PIXELS", 5 * 16 * 16)
    step, gradients, part_rows = gradients_of_a_step(adapter, batch)
    assert part_rows <= 5 < all_rows / 2
    torch.testing.assert_close(step.outputs.logits, whole.outputs.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(step.losses, whole.losses)
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-3)


def test_a_subclass_that_couples_rows_is_not_taken_in_parts(model, images, monkeypatch):
    class Balanced(CrossEntropyLoss):
        def forward(self, outputs, pseudo):
            return super().forward(outputs, pseudo) + outputs.probs.mean(dim=0).square().sum()

    monkeypatch.setattr(passes, "PART_PIXELS", 5 * 16 * 16)
    adapter = Adapter(model, pseudo_labeler=MeanTeacherLabeler(1, 1), loss=Balanced())
    assert gradients_of_a_step(adapter, adapter.as_batch(images))[2] == len(images)


def test_parts_of_a_non_finite_batch_leave_no_gradient_behind(model, images, monkeypatch):
    monkeypatch.setattr(passes, "PART_PIXELS", 5 * 16 * 16)
    adapter = Adapter(model, pseudo_labeler=MeanTeacherLabeler(1, 1), loss=CrossEntropyLoss())
    spared, bad = deepcopy(adapter), adapter.as_batch(images / 255)
    bad.images[0] = torch.nan
    assert adapter.adapt(bad, adapter.optimization.optimize).update == "non-finite"
    adapter.step(images[:3]), spared.step(images[:3])
    assert same_state(model.state_dict(), spared.model.state_dict())


def test_gradients_that_a_model_came_with_take_no_part(model, images):
    clean = deepcopy(model)
    model(images).logits.sum().backward()
    for network in (model, clean):
        Adapter(network, loss=CrossEntropyLoss(), pseudo_labeler=Scripted()).step(images)
    assert same_state(model.state_dict(), clean.state_dict())


def test_fused_updates_equal_torchs_plain_ones(model, images):
    class Late(Loss):
        """Its own weight gets its first gradient in the third step."""

        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, outputs, pseudo):
            late = outputs.ids[0] >= 2 * len(images)
            return (outputs.entropy.mean() - 1).square() * (self.scale if late else 1)

    ends = []
    for kernel in ({}, {"fused": False}):
        sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01, **kernel)
        adapter = Adapter(deepcopy(model), loss=Late(), optimizer=sgd, lr=0.01)
        for _ in range(5):
            adapter.step(images)
        assert adapter.optimization.optimizer.param_groups[0]["fused"] == (not kernel)
        ends.append(adapter.state_dict())
    torch.testing.assert_close(*ends)


def test_abstained_rows_get_neither_a_view_nor_a_gradient(model, images):
    adapter, rows = half_selecting(model, images), {True: 0, False: 0}

    def count(module, inputs):
        rows[torch.is_grad_enabled()] += len(inputs[0])

    model.head.register_forward_pre_hook(count)
    selected = adapter.adapt(adapter.as_batch(images), lambda loss: True).pseudo.selected.sum()
    assert rows == {True: 2 * selected, False: len(images) - selected}


def test_prediction_comes_before_the_update(model, images):
    adapter = Adapter(model, loss=CrossEntropyLoss(), pseudo_labeler=Scripted(), lr=0.1)
    before = adapter.predict(images)
    torch.testing.assert_close(adapter.step(images), before)
    assert not torch.equal(adapter.predict(images).labels, before.labels)


@pytest.mark.parametrize(
    ("loss", "labels", "weights"), [(CrossEntropyLoss, 0, 0.0), (ContrastiveLoss, 4, 1.0)]
)
def test_skipped_update_leaves_weights_alone_despite_momentum(model, images, loss, labels, weights):
    labeler = Scripted()
    adapter = Adapter(model, loss=loss(), pseudo_labeler=labeler)
    adapter.step(images)
    before = deepcopy(model.state_dict())
    labeler.labels, labeler.weights = labels, weights
    adapter.step(images)
    assert same_state(model.state_dict(), before)


def test_teacher_follows_the_student(model, images):
    adapter = half_selecting(model, images)
    adapter.memories["teacher"].momentum = 0.75
    start = model.head.bias.detach().clone()
    adapter.step(images)
    assert not torch.equal(start, model.head.bias)
    expected = 0.75 * start + 0.25 * model.head.bias
    torch.testing.assert_close(adapter.memories["teacher"].network.head.bias, expected)


class Faulty(Loss):
    fault = None

    def forward(self, outputs, pseudo):
        loss = outputs.entropy.mean()
        faults = {"loss": loss + torch.inf, "gradient": loss + (loss - loss.detach()).sqrt()}
        return faults.get(self.fault, loss)


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_non_finite_update_is_skipped(model, images, fault):
    adapter = Adapter(model, loss=Faulty())
    adapter.step(images)
    before = deepcopy(model.state_dict())
    adapter.losses["main"].fault = fault
    step = adapter.adapt(adapter.as_batch(images), adapter.optimization.optimize)
    assert step.update == "non-finite"
    assert same_state(model.state_dict(), before)
    adapter.losses["main"].fault = None
    adapter.step(images)
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("norm", ["frozen", "batch", "running"])
def test_non_finite_outputs_reach_no_state(model, images, norm):
    adapter = Adapter.from_preset("comet", model, norm=norm)
    adapter.step(images)
    before = deepcopy(adapter.state_dict())
    batch = adapter.as_batch(images / 255)
    batch.images[0] = torch.nan
    step = adapter.adapt(batch, adapter.optimization.optimize)
    assert step.update == "non-finite"
    assert [part[0].item() for part in step.prediction] == [4, 0, 1]
    assert same_state(adapter.state_dict(), before)


@pytest.mark.parametrize(
    ("part", "moved"),
    [
        ("head", {"head"}),
        ("features", {"backbone.0", "backbone.1", "bottleneck.0", "bottleneck.1"}),
        ("norm", {"backbone.1", "bottleneck.1"}),
    ],
)
def test_only_the_trainable_part_moves(source_folder, model, images, part, moved):
    Adapter(model, loss=CrossEntropyLoss(), trainable=part, lr=0.1).step(images)
    source = SourceModel.load(source_folder)
    layers = ["head", "backbone.0", "backbone.1", "bottleneck.0", "bottleneck.1"]
    states = {n: [net.get_submodule(n).state_dict() for net in (source, model)] for n in layers}
    assert {name for name in layers if not same_state(*states[name])} == moved


def test_clipping_and_the_decaying_rate_set_the_length_of_a_step(model, images):
    options = {"optimizer": torch.optim.SGD, "backbone_lr_scale": 1, "lr": 2, "lr_decay": True}
    adapter = Adapter(model, loss=CrossEntropyLoss(), clip_norm=0.01, **options)
    before = [weight.detach().clone() for weight in model.parameters()]
    adapter.adapt(adapter.as_batch(images), adapter.optimization.optimize, progress=0.3)
    change = torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), before, strict=True)])
    assert change.norm().item() == pytest.approx(0.01 * 2 * 4**-0.75, rel=1e-3)


def test_mixed_precision_stays_in_the_backbone(model, images):
    class Probe(CrossEntropyLoss):
        def forward(self, outputs, pseudo):
            seen["loss"] = (outputs.features @ outputs.features.T).dtype
            return super().forward(outputs, pseudo)

    seen = {}
    model.backbone.register_forward_hook(lambda _, __, out: seen.update(backbone=out.dtype))
    before = model.backbone[0].weight.detach().clone()
    with torch.autocast("cpu", torch.bfloat16):
        Adapter(model, loss=Probe(), pseudo_labeler=MeanTeacherLabeler(0.6), lr=0.1).step(images)
    assert seen == {"backbone": torch.bfloat16, "loss": torch.float32}
    assert not torch.equal(model.backbone[0].weight, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pseudo_labeler": Scripted(labels=5)}, r"Scripted must give labels in 0\.\.4"),
        ({"pseudo_labeler": Scripted(weights=-1.0)}, "weights of at least 0"),
        ({"pseudo_labeler": Scripted(weights=torch.nan)}, "weights of at least 0"),
        ({"loss": CrossEntropyLoss}, "instance of a Loss"),
        ({"norm": "eval"}, "norm must be one of"),
        ({"optimizer": lambda groups: torch.optim.Adam(groups, lr=0.5)}, "model's `lr` option"),
        (
            {"loss": {"a": ContrastiveLoss(), "b": ContrastiveLoss(view=JitterAndWarp(blur=0))}},
            "different views",
        ),
    ],
)
def test_mistake_in_a_method_is_named(model, images, options, message):
    with pytest.raises(InputError, match=message):
        Adapter(model, **options).step(images)


def test_adapter_needs_no_lightning():
    code = "import sys, sfda.adapter; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
