"""`make gpu-check`: every preset on CUDA. These fail, and do not skip, where there is no GPU."""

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
