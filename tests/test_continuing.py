"""A run carries on from another's private state."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ADAPTATION_PRESETS, predictions, run, short_run, weights

from sfda import InputError, presets
from sfda.cli.run import Run

QUICK = ("auto", "comet")
ONLINE = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in ADAPTATION_PRESETS
    if not name.startswith("simulated")
    and not presets.read_config(presets.find_config(name))["model"].get("offline")
]


@pytest.fixture
def weeks(target_images):
    """Folders of all the images, of the first two batches and of the rest, in the same order."""
    for place, file in enumerate(sorted(target_images.rglob("*.png"), key=lambda file: file.name)):
        for folder in (Path("both"), Path("first" if place < 32 else "second")):
            folder.mkdir(exist_ok=True)
            shutil.copy(file, folder)


def answers(*run_dirs):
    rows = (row for run_dir in run_dirs for row in predictions(run_dir))
    return [row | {"path": Path(row["path"]).name} for row in rows]


def carry_on(run_dir, *flags):
    return Run(
        "fit", ["--continue_from=run1", "--data.path=second", f"--run_dir={run_dir}", *flags]
    )


@pytest.mark.parametrize("preset", ONLINE)
def test_two_halves_in_turn_equal_one_stream(preset, weeks, source_folder):
    shutil.copytree(source_folder, "source")
    options = {"model.source": "source", "data.shuffle": False, "seed_everything": 3}
    options |= {"model.lr_decay": False, "report": False}
    run("fit", "both", "whole", preset, **options)
    run("fit", "first", "run1", preset, **options)
    shutil.rmtree("source")
    assert carry_on("run2").execute()["preset"] == preset
    assert answers("run1", "run2") == answers("whole")
    torch.testing.assert_close(weights("run2"), weights("whole"), atol=0, rtol=0)


def test_predict_uses_a_runs_state_and_flags_override_it(weeks, source_folder):
    run("fit", "first", "run1", "gmm", **{"model.source": source_folder})
    predict = Run("predict", ["--model.source=run1", "--data.path=second", "--run_dir=private"])
    predict.execute()
    assert predict.model.adapter.arrivals == 32
    run("predict", "second", "public", **{"model.source": "run1/model"})
    assert answers("private") == answers("public")

    later = carry_on("run2", "--model.optimizer.init_args.momentum=0.5")
    later.execute()
    assert later.trainer.optimizers[0].param_groups[0]["momentum"] == 0.5
    with pytest.raises(InputError, match="lies in the run folder"):
        carry_on("run1", "--overwrite").execute()
    with pytest.raises(InputError, match="one method"):
        carry_on("run3", "--config=tent")
    Path("run1/state.pt").unlink()
    with pytest.raises(InputError, match=r"state\.pt is missing"):
        carry_on("run3")


def test_offline_run_hands_on_its_weights_and_says_so(weeks, source_folder, caplog):
    run("fit", "first", "run1", "shot", **{"model.source": source_folder} | short_run("shot"))
    assert not Path("run1/state.pt").exists()
    Path("next.yaml").write_text("continue_from: run1")
    assert run("fit", "second", "run2", "next.yaml")["protocol"] == "offline"
    assert "starts from its weights, with all other state" in caplog.text
