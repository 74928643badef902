"""`make gpu-check`: every preset on CUDA. These fail, and do not skip, where there is no GPU."""

import warnings

import pytest
import several_ranks
import torch
from helpers import assert_same_run, command_line, load_images, predictions, weights
from test_ranks import launch
from test_resume import SignalAfter, attempt

from sfda import Adapter, presets
from sfda.pseudo_labelers import MeanTeacherLabeler
from sfda.types import Batch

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


@pytest.mark.parametrize("preset", [name for name in presets.method_names() if name != "source"])
def test_host_waits_for_the_device_two_or_three_times_a_step(preset, model, target_images):
    images, labels = (values[:48].cuda() for values in load_images(target_images))
    batches = [Batch(images[ids], ids, labels[ids]) for ids in torch.arange(48).view(16, 3).T]
    options = {"pseudo_labeler": MeanTeacherLabeler(0.6, 0.8)} if preset == "comet" else {}
    adapter = Adapter.from_preset(preset, model.cuda(), num_samples=48, **options)
    if adapter.surveyors(0):
        adapter.survey(adapter.look_over([Batch(images, torch.arange(48))]), 0, 0.0)
    adapter.adapt(batches[0], adapter.optimization.optimize)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step = adapter.adapt(batches[1], adapter.optimization.optimize)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]
    print(f"{preset}: {len(waits)} host synchronisations")
    # One more where the host picks the rows of a pass, or the update is called off.
    picks_rows = preset in ("comet", "roid")
    assert 1 <= len(waits) <= 2 + picks_rows + (adapter.plan.trains and step.update != "made"), (
        waits
    )


def test_update_without_a_known_label_is_called_off(model, target_images):
    adapter = Adapter.from_preset("comet", model.cuda(), pseudo_labeler=MeanTeacherLabeler(0, 1e-9))
    before = model.head.bias.clone()
    batch = adapter.as_batch(load_images(target_images)[0])
    assert adapter.adapt(batch, adapter.optimization.optimize).update == "none"
    assert torch.equal(model.head.bias, before)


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
