"""What version 0.1.0 stored still opens.

released_runs.zip holds a source model, twelve images, and for each of three presets a finished and
an interrupted run. That version wrote them, with the flags below.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny_network
import torch
from helpers import weights
from safetensors.torch import load_file

from sfda import Adapter, InputError, SourceModel
from sfda.cli.run import Run
from sfda.data.decoding import decode
from sfda.predictors import PropagationPredictor

FLAGS = ["--model.source=source", "--model.network=tiny_network.build", "--data.path=images",
         "--data.batch_size=4", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false",
         "--report=false", "--save_outputs=true"]  # fmt: skip
OWN_FLAGS = {
    "comet": ["--model.loss.contrastive.init_args.projection_dim=4", "--model.lr=0.05"],
    "shot": ["--trainer.max_epochs=2"],
    "auto": ["--model.memories.reservoir.init_args.capacity=16"],
}


@pytest.fixture(autouse=True)
def samples(own_environment):
    shutil.unpack_archive(Path(__file__).with_name("released_runs.zip"))


def command(preset, run_dir, *flags):
    own = [f"--config={preset}", f"--run_dir={preset}/{run_dir}", *OWN_FLAGS[preset]]
    return Run("fit", [*own, *FLAGS, *flags])


def test_finished_run_is_recognised_and_can_be_replaced():
    stored = json.loads(Path("comet/finished/results.json").read_text())
    run = command("comet", "finished")
    assert run.execute() == stored | {"format": 2, "preset": None}
    assert run.looked_up
    Path("images/ant/000.png").unlink()
    with pytest.raises(InputError, match=r"another run: the images changed\. "):
        command("comet", "finished").execute()
    assert command("comet", "finished", "--overwrite").execute()["n_samples"] == 11


@pytest.mark.parametrize("preset", ["comet", "shot"])
def test_checkpoint_resumes_to_the_released_result(preset):
    run = command(preset, "interrupted")
    results = run.execute()
    assert run.folder.resume_from is not None
    stored = json.loads(Path(preset, "finished/results.json").read_text())
    for key in ("metrics", "source_metrics", "pseudo_labels", "updates"):
        assert {name: results[key][name] for name in stored[key]} == pytest.approx(stored[key])
    new, old = (Path(preset, name) for name in ("interrupted", "finished"))
    expected = pd.read_csv(old / "predictions.csv")
    answers = pd.read_csv(new / "predictions.csv")[expected.columns]
    pd.testing.assert_frame_equal(answers, expected, atol=1e-4)
    torch.testing.assert_close(weights(new), weights(old), atol=1e-4, rtol=1e-4)
    outputs = (load_file(folder / "outputs.safetensors") for folder in (new, old))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_unfinished_auto_resumes_without_a_guide_and_keeps_its_samples():
    stored = torch.load("auto/interrupted/checkpoint.ckpt")["state_dict"]
    with pytest.raises(InputError, match=r"model\.guide was None"):
        command("auto", "interrupted").execute()
    run = command("auto", "interrupted", "--model.guide=null")
    assert run.execute()["n_samples"] == 12
    new, old = (pd.read_csv(f"auto/{name}/predictions.csv") for name in ("interrupted", "finished"))
    pd.testing.assert_frame_equal(new[old.columns][:8], old[:8])
    embeddings = run.model.memories["reservoir"].samples.embeddings
    assert len(embeddings) == 12
    assert torch.equal(embeddings[:8, -1], stored["adapter.memories.reservoir.embeddings"][:8])
    source = SourceModel.load("source", tiny_network.build())
    assert run.model.model.fingerprint() == source.fingerprint()


def test_finished_auto_does_not_pass_for_todays():
    with pytest.raises(InputError, match="holds another run"):
        command("auto", "finished", "--model.guide=null").execute()


@pytest.mark.parametrize("stored", [0.19, 0.38, 1.0])
def test_auto_keeps_its_threshold_in_a_config(stored):
    default = PropagationPredictor().threshold
    expected = pytest.approx({0.19: default / 2, 0.38: default, 1.0: 1.0}[stored])
    config = Path("auto/finished/config.yaml")
    config.write_text(config.read_text().replace("0.38", str(stored)))
    model = SourceModel.load("source", tiny_network.build())
    assert Adapter.from_preset(config, model).predictor.threshold == expected
    assert Run("fit", [f"--config={config}"]).model.predictor.threshold == expected


def test_checkpoint_predicts_with_its_runs_method_and_is_kept():
    flags = ["--ckpt_path=shot/interrupted/checkpoint.ckpt", "--data.path=images"]
    run = Run("predict", [*flags, "--run_dir=frozen", "--report=false"])
    assert run.execute()["share_unknown"] == 0  # The default predictor would reject a quarter.
    stored = torch.load("shot/interrupted/checkpoint.ckpt")["state_dict"]
    weight = run.model.model.backbone.state_dict()
    assert all(torch.equal(stored[f"adapter.model.backbone.{k}"], weight[k]) for k in weight)
    with pytest.raises(InputError, match="its model, which this run would remove"):
        Run("predict", [*flags, "--run_dir=shot/interrupted", "--overwrite"]).execute()


def test_model_folder_gives_its_stored_outputs():
    adapter = Adapter.load("shot/finished/model", network=tiny_network.build())
    rows = pd.read_csv("shot/finished/predictions.csv")
    prediction = adapter.predict(torch.stack([decode(path) for path in rows.path]))
    probabilities = load_file("shot/finished/outputs.safetensors")["probabilities"]
    torch.testing.assert_close(prediction.confidence, probabilities.amax(dim=1))
    assert [adapter.model.class_names[label] for label in prediction.labels] == [*rows.prediction]
