"""The guard on the size of an update."""

from copy import deepcopy

import pytest
import recording
import torch
from helpers import same_state

from sfda import Adapter
from sfda.losses import CrossEntropyLoss
from sfda.models.norm import batch_norms

BATCHES = recording.target()[0].split(16)


def make(sensitive=True, **options):
    """Smaller weights ahead of a norm layer give the same function, and a far larger step."""
    model = recording.source_model()
    if sensitive:
        convolution = next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d))
        norm = batch_norms(model)[0]
        convolution.weight.data /= 100
        norm.running_mean /= 100
        norm.running_var /= 100**2
        norm.eps /= 100**2
    return Adapter(model, loss=CrossEntropyLoss(), lr=0.003, **options)


def sizes(adapter, batches=BATCHES):
    """How far each update moves the features of its batch's first eight images."""
    for images in batches:
        batch = adapter.as_batch(images[:8])
        before = adapter.infer(batch).outputs.features
        adapter.step(images)
        yield float((adapter.infer(batch).outputs.features - before).norm() / before.norm())


def test_updates_of_a_sensitive_network_are_held_and_reported(caplog):
    assert next(sizes(make(max_step=None))) > 0.4
    assert "learning rate" not in caplog.text
    adapter = make()
    assert all(0 < size <= 0.02 for size in sizes(adapter, BATCHES * 2))
    assert caplog.text.count("learning rate is too high") == 1
    step = adapter.adapt(adapter.as_batch(BATCHES[0]), adapter.optimization.optimize)
    assert step.logged["step_scale"] < 0.1


def test_shortened_update_is_that_of_a_lower_learning_rate():
    guarded = make()
    guarded.step(BATCHES[0])
    lower = make(max_step=None)
    lower.method.lr *= guarded.optimization.guard.scale
    lower.step(BATCHES[0])
    torch.testing.assert_close(guarded.state_dict(), lower.state_dict(), atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("norm", ["frozen", "batch"])
def test_guard_leaves_a_suitable_learning_rate_alone_and_stops_measuring(norm):
    guarded, plain, passes = make(False, norm=norm), make(False, norm=norm, max_step=None), []
    guarded.model.register_forward_hook(lambda *_: passes.append(1))
    for images in BATCHES * 2:
        guarded.step(images), plain.step(images)
    assert same_state(guarded.state_dict(), plain.state_dict())
    assert len(passes) == 12 + 2 * 10


def test_guard_is_saved_and_reset_with_the_stream():
    first, second = make(), make()
    first.step(BATCHES[0])
    start = deepcopy(first.state_dict())
    first.save_state("state")
    second.load_state("state")
    assert list(sizes(first)) == list(sizes(second))
    first.reset()
    assert first.optimization.guard.scale == 1
    first.step(BATCHES[0])
    assert same_state(first.state_dict(), start)
