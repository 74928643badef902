"""What holds for every adaptation preset, through the real CLI."""

import pytest
import torch
from helpers import ADAPTATION_PRESETS, predictions, run, same_state, short_run, weights

from sfda.data import ImageSet, find_images
from sfda.modules import datamodule


@pytest.mark.parametrize("preset", ADAPTATION_PRESETS)
def test_preset_answers_each_image_once_and_never_reads_labels(
    preset, source_folder, target_images, guide_folder, monkeypatch
):
    options = {"model.source": source_folder, "model.guide": guide_folder} | short_run(preset)
    results = run("fit", target_images, "labelled", preset, **options)
    images = find_images(target_images)
    rows = predictions("labelled")
    assert sorted(row["path"] for row in rows) == images.paths
    right = [
        row["prediction"] == row["path"].split("/")[-2].replace("eel", "unknown") for row in rows
    ]
    assert results["metrics"]["accuracy"] == pytest.approx(sum(right) / 53)
    assert "non-finite" not in results["updates"]
    assert results["oracle"] == preset.startswith("simulated")
    if results["oracle"]:
        return

    order = torch.randperm(53, generator=torch.Generator().manual_seed(0))
    for name, classes in {
        "shuffled": [images.classes[i] for i in order],
        "none": [None] * 53,
    }.items():
        relabelled = ImageSet(images.paths, classes)
        monkeypatch.setattr(datamodule, "find_images", lambda *_, images=relabelled, **__: images)
        other = run("fit", target_images, name, preset, **options)
        assert other["metrics"] != results["metrics"]
        assert predictions(name) == rows
        assert same_state(weights(name), weights("labelled"))


@pytest.mark.parametrize("preset", ADAPTATION_PRESETS)
def test_saved_model_repeats_the_final_scores_in_any_batch_size(
    preset, source_folder, target_images
):
    options = {"model.source": source_folder, "data.holdout_path": target_images}
    fitted = run("fit", target_images, "fit", preset, **options | short_run(preset))
    # The held-out scores of auto are those of its private state.
    frozen = {"model.source": "fit" if preset == "auto" else "fit/model", "data.batch_size": 3}
    assert run("test", target_images, "test", **frozen)["metrics"] == pytest.approx(
        fitted["holdout"], abs=0.005
    )
