"""`make gpu-check`: every preset on CUDA. These fail, and do not skip, where there is no GPU."""

from copy import deepcopy

import pytest
import several_ranks
import torch
from helpers import assert_same_run, command_line, load_images, predictions, weights
from test_ranks import launch
from test_resume import SignalAfter, attempt

from sfda import Adapter, presets
from sfda.pseudo_labelers import MeanTeacherLabeler

pytestmark = pytest.mark.gpu
CUDA = {"trainer.accelerator": "cuda"}


@pytest.fixture(autouse=True)
def true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("preset", presets.method_names())
def test_preset_matches_the_cpu_and_bears_mixed_precision(preset, source_folder, target_images):
    def fit(out, **options):
        return several_ranks.run_preset(preset, source_folder, target_images, out, **options)

    fit("cpu")
    assert fit("cuda", **CUDA)["speed"]["device"] == "cuda"
    assert_same_run(f"cuda/{preset}", f"cpu/{preset}", tolerance=2e-3)
    for precision in ("bf16-mixed", "16-mixed"):
        fit(precision, **CUDA, **{"trainer.precision": precision})
        assert all(value.isfinite().all() for value in weights(f"{precision}/{preset}").values())
        pairs = zip(
            predictions(f"{precision}/{preset}"), predictions(f"cuda/{preset}"), strict=True
        )
        agreed = [mixed["prediction"] == full["prediction"] for mixed, full in pairs]
        # A 16-bit scaler starts too high and skips its first updates, which source training feels.
        assert sum(agreed) >= 45 or (preset, precision) == ("source", "16-mixed")


def test_update_without_a_known_label_is_called_off(model, target_images):
    adapter = Adapter.from_preset("comet", model.cuda(), pseudo_labeler=MeanTeacherLabeler(0, 1e-9))
    before = model.head.bias.clone()
    batch = adapter.as_batch(load_images(target_images)[0])
    assert adapter.adapt(batch, adapter.optimization.optimize).update == "none"
    assert torch.equal(adapter.model.head.bias, before)


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_run_resumes(precision, source_folder, target_images):
    options = {"model.source": source_folder, "trainer.precision": precision} | CUDA
    whole, pieces = (command_line(target_images, name, "gmm", **options) for name in ("a", "b"))
    assert [attempt(whole), attempt(pieces, SignalAfter(2)), attempt(pieces)] == [0, 143, 0]
    assert_same_run("b", "a", tolerance=1e-3)


def test_compiled_backbone_gives_the_same_run(source_folder, target_images):
    for out, option in {"plain": False, "compiled": True}.items():
        options = CUDA | {"model.compile": option}
        several_ranks.run_preset("comet", source_folder, target_images, out, **options)
    assert_same_run("compiled/comet", "plain/comet", tolerance=2e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs.")
def test_two_gpus_equal_one(source_folder, target_images, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    launch(2, 1, "cuda", source_folder, target_images, "two")
    for preset in presets.method_names():
        several_ranks.run_preset(preset, source_folder, target_images, "one", **CUDA)
        assert_same_run(f"two/{preset}", f"one/{preset}", tolerance=2e-3)


def replayed_and_eager(preset, model, images, **options):
    """The predictions and the Adapter of 40 steps, with CUDA graphs and without."""
    for cuda_graphs in (True, False):
        own = deepcopy(options) | {"cuda_graphs": cuda_graphs}
        adapter = Adapter.from_preset(preset, model.cuda(), **own)
        batches = (images.roll(7 * step, 0)[: 20 + step % 5] for step in range(40))
        yield torch.cat([adapter.step(batch).probs for batch in batches]), adapter


@pytest.mark.parametrize("preset", ["auto", "comet", "adacontrast", "consistency"])
def test_cuda_graphs_give_the_eager_run(preset, model, target_images):
    options = {"norm": "frozen"}
    if preset == "comet":  # Some samples abstain, so the passes differ in their rows.
        options["pseudo_labeler"] = MeanTeacherLabeler(0.6, 0.8)
    if preset == "adacontrast":
        options["optimizer"] = torch.optim.SGD
    images = load_images(target_images)[0]
    (found, replayed), (expected, eager) = replayed_and_eager(preset, model, images, **options)
    recordings = list(replayed.plan.graphs.recordings.values())
    assert recordings
    assert all(recordings)
    assert any(recording.weights for recording in recordings) == (preset != "auto")
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    for name, start in model.named_parameters():
        moves = (adapter.model.get_parameter(name) - start for adapter in (replayed, eager))
        assert (next(moves) - (move := next(moves))).norm() <= 0.02 * move.norm() + 1e-6


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() * 1000 % 2 > 1 else 2 * x


@pytest.mark.parametrize("kind", ["branch", "hook"])
def test_network_that_cannot_be_recorded_runs_as_it_is(kind, model, target_images):
    if kind == "branch":
        model.backbone.append(Branching())
    else:
        model.backbone.register_forward_hook(lambda layer, inputs, output: Branching()(output))
    images = load_images(target_images)[0]
    (found, replayed), (expected, _) = replayed_and_eager("source_only", model, images)
    assert not any(replayed.plan.graphs.recordings.values())
    assert torch.equal(found, expected)


def test_recording_follows_the_weights(model, target_images):
    adapter, images = Adapter(model.cuda()), load_images(target_images)[0].cuda()
    for step in range(30):
        bias = adapter.model.head.bias
        if step == 15:
            bias.data = bias.data.flip(0)  # Other memory
        bias.data[0] += 0.1
        expected = adapter.model(images).logits.softmax(dim=1)
        torch.testing.assert_close(adapter.predict(images).probs, expected, atol=1e-4, rtol=0)
    assert len(adapter.plan.graphs.recordings) == 2
