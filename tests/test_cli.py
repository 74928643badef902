import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import command_line, load_images, predictions, run, same_state, weights, write_images
from safetensors.torch import load_file

from sfda import InputError, SourceModel
from sfda.__main__ import main
from sfda.cli.run import Run


@pytest.fixture(autouse=True)
def leave_the_process_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "sfda.__main__.set_up_process", lambda: monkeypatch.syspath_prepend(tmp_path)
    )


def test_source_training_learns_and_stores_its_classes_means(source_folder, source_images, model):
    assert (
        json.loads((source_folder.parent / "results.json").read_text())["metrics"]["accuracy"] == 1
    )
    assert (model.class_names, model.preprocessing.flips) == (["ant", "bee", "cat", "dog"], False)
    images, labels = load_images(source_images)
    features = model(images).features
    means = torch.stack([features[labels == label].mean(dim=0) for label in range(4)])
    offsets = features - features.mean(dim=0)
    expected = means, features.mean(dim=0), offsets.T @ offsets / len(offsets)
    stored = model.prototypes, model.feature_mean, model.feature_covariance
    torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)


def test_class_names_stay_text_on_the_command_line_and_in_a_config(tmp_path):
    images = write_images(tmp_path / "images", ["0", "007", "no", "7", "=1+1"], 20, shifted=False)
    recipe = {"model.backbone": "small_cnn", "model.image_size": 8, "trainer.max_epochs": 1}
    run("fit", images, "flag", "source", **recipe, **{"data.classes": "[0,007,no]"})
    Path("data.yaml").write_text("data:\n  classes: [0, 007, no]\n")
    run("fit", images, "file", "source", "data.yaml", **recipe)
    Run("fit", ["--config", "file/config.yaml", "--run_dir", "again"]).execute()
    for folder in ("flag", "file", "again"):
        assert SourceModel.load(f"{folder}/model").class_names == ["0", "007", "no"]
    assert SourceModel.load("flag/model").prototypes is None

    run("fit", images, "formula", "source", **recipe | {"trainer.max_epochs": 9})
    assert "'=1+1" in {row["prediction"] for row in predictions("formula")}


def test_stored_config_repeats_the_run_and_another_seed_does_not(fit):
    fit("first", "comet", seed_everything=3)
    assert "run_dir" not in yaml.safe_load(Path("first/config.yaml").read_text())
    Run("fit", ["--config", "first/config.yaml", "--run_dir", "second"]).execute()
    assert json.loads(Path("second/results.json").read_text())["preset"] == "comet"
    assert predictions("second") == predictions("first")
    assert same_state(weights("second"), weights("first"))
    fit("third", "comet", seed_everything=4)
    assert predictions("third")[0]["path"] != predictions("first")[0]["path"]


def test_source_scores_are_those_of_the_frozen_model(fit, source_folder, target_images):
    frozen = run("test", target_images, "test", **{"model.source": source_folder})["metrics"]
    big_steps = {"model.lr": 0.1, "model.norm": "batch"}
    online = fit("online", "comet", **big_steps)
    offline = fit("offline", "comet", **big_steps, **{"trainer.max_epochs": 2})
    for results in (fit("same", "source_only"), online, offline):
        assert results["source_metrics"] == pytest.approx(frozen)
    assert online["metrics"] != pytest.approx(frozen)
    assert (online["protocol"], offline["protocol"]) == ("online", "offline")
    assert "source_metrics" not in fit("off", "comet", **{"model.score_source": False})


def test_own_labeler_and_a_loss_by_name_replace_the_presets(source_folder, target_images, capsys):
    Path("my_file.py").write_text(
        "from sfda import PseudoLabels\n"
        "from sfda.pseudo_labelers import PseudoLabeler\n"
        "class MyLabeler(PseudoLabeler):\n"
        "    def forward(self, outputs):\n"
        "        return PseudoLabels(outputs.logits.argmax(1), outputs.ids < 10)\n"
    )
    flags = ["--model.pseudo_labeler", "my_file.MyLabeler", "--model.lr", "1e-4"]
    flags += ["--model.loss", "{ce: CrossEntropyLoss}", "--model.source", str(source_folder)]
    main(["fit", *flags, *command_line(target_images, "run", "comet")])  # The config comes last.
    stored = yaml.safe_load(Path("run/config.yaml").read_text())["model"]
    assert (list(stored["loss"]), stored["lr"]) == (["ce"], 1e-4)
    results = json.loads(Path("run/results.json").read_text())
    assert results["pseudo_labels"]["quantity"] == pytest.approx(10 / 53)
    assert results["updates"] == {"made": 1, "none": 3}
    table = capsys.readouterr().out
    assert f"{100 * results['source_metrics']['h_score']:.1f}" in table
    assert f"{100 * results['metrics']['h_score']:.1f}" in table

    main(["fit", *flags, *command_line(target_images, "run", "comet")])
    assert "had finished before" in capsys.readouterr().out
    Path("my_file.py").write_text(Path("my_file.py").read_text().replace("10", "20"))
    del sys.modules["my_file"]
    with pytest.raises(InputError, match="the code of your components changed"):
        Run("fit", [*flags, *command_line(target_images, "run", "comet")]).execute()


def test_swapped_part_inherits_nothing_from_the_presets(source_folder, target_images):
    def method(*configs, **options):
        options["model.source"] = source_folder
        return Run("fit", command_line(target_images, "run", *configs, **options)).model.method

    Path("swap.yaml").write_text("model: {predictor: {class_path: GMMPredictor}}")
    assert method("comet", "swap.yaml").predictor.threshold is None
    assert method(**{"model.predictor": "EntropyPredictor"}).predictor.threshold == 0.5
    assert method("glc", **{"model.predictor": "EntropyPredictor"}).predictor.threshold == 0.55
    swapped = method("comet", **{"model.loss": {"entropy": "CrossEntropyLoss"}})
    assert swapped.loss["entropy"].weight == 1
    flags = {"model.predictor.threshold": 0.2, "model.predictor": "GMMPredictor"}
    assert method("comet", **flags).predictor.threshold == 0.2


def test_predict_reads_a_flat_folder_in_order_and_saves_outputs(source_folder, model, tmp_path):
    flat = write_images(tmp_path, ["eel"], 5, shifted=True) / "eel"
    options = {"model.source": source_folder, "model.threshold": 1, "save_outputs": True}
    results = run("predict", flat, "run", **options)
    assert (results["n_samples"], results["metrics"]) == (5, {})
    expected = model(load_images(flat)[0])
    names = [model.class_names[label] for label in expected.logits.argmax(dim=1)]
    rows = [(row["path"], row["prediction"]) for row in predictions("run")]
    assert rows == [(str(flat / f"{i:03}.png"), name) for i, name in enumerate(names)]
    saved = load_file("run/outputs.safetensors")
    torch.testing.assert_close(saved["probabilities"], expected.logits.softmax(dim=1))
    torch.testing.assert_close(saved["features"], expected.features)


def test_trainer_limits_and_loggers_work(fit):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    results = fit("run", "comet", **{"trainer.limit_train_batches": 2, "trainer.logger": logger})
    assert results["n_samples"] == len(predictions("run")) == 32
    assert "online/h_score" in next(Path("logs").rglob("metrics.csv")).read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.path=nowhere"], "nowhere does not exist"),
        (["--model.source=nowhere"], "nowhere is not a model folder"),
        (["--config=comte"], "No config 'comte'"),
        (["--config=source_only"], "one method, but the configs name comet and source_only"),
        (["--config=source"], "one method"),
        (["--model.lrr=1"], "--model.lrr"),
        (["--model.threshold=2"], "threshold must lie in [0, 1]"),
        (["--model.pseudo_labeler=missing.Labeler"], "missing"),
        (["--model.pseudo_labeler.known_below=3"], "known_below must lie in"),
        (["--data.classes=[ant,cow]"], "has no class cow"),
        (["--data.classes=ant"], "takes a list of names"),
        (["--data.batch_size=0"], "batch_size must lie in"),
        (["--trainer.gradient_clip_val=1"], "clip_norm"),
        (["--trainer.accumulate_grad_batches=2"], "raise the batch size"),
        (["--trainer.precision=64"], "bf16-mixed"),
        (["--trainer.max_epochs=0"], "no batch"),
        (["--trainer.accelerator=mps"], "MPS"),
        (["--trainer.strategy=ddp_spawn"], "devices=1 in a notebook"),
        (["--trainer.strategy=ddp_fork"], "devices=1 in a notebook"),
        (["--trainer.strategy=ddp_notebook"], "devices=1 in a notebook"),
        (["--continue_from=run"], "drop --model.source"),
        (["--ckpt_path=last"], "same command again"),
    ],
)
def test_mistake_ends_in_one_line_before_any_work(
    source_folder, target_images, capsys, flags, message
):
    args = command_line(target_images, "run", "comet", **{"model.source": source_folder})
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *args, *flags])
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Seed set" not in line]
    assert message in line
    assert len(line) < 400
    assert not Path("run").exists()


def test_a_command_exits_without_noise():
    done = subprocess.run([sys.executable, "-m", "sfda", "fit", "--help"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
