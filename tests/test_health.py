"""The signals that need no labels, and the alarm on collapse."""

import lightning
import pandas as pd
import pytest
import torch
from helpers import SOURCE_CLASSES, load_images, predictions, run, weights, write_images
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from torch.utils.data import DataLoader

from sfda import AdaptationModule
from sfda.callbacks import Curves
from sfda.cli.summary import print_summary
from sfda.losses import CrossEntropyLoss
from sfda.reporting.health import class_spread, collapse

COUNTS = st.lists(st.integers(0, 300), min_size=5, max_size=5)
SELF_TRAINING = {"model.loss": {"ce": "CrossEntropyLoss"}, "report": False}


@given(COUNTS.filter(any))
def test_class_spread_is_the_exponential_of_the_entropy(counts):
    assert torch.tensor(class_spread(counts)).log().item() == pytest.approx(
        entropy(counts), abs=1e-6
    )


@given(COUNTS, st.floats(0, 1))
def test_answers_like_the_source_models_are_never_a_collapse(counts, drift):
    assert collapse(counts, counts, drift, SOURCE_CLASSES) is None


@pytest.mark.parametrize(
    ("counts", "source", "drift", "reason"),
    [
        ([0, 120, 1, 0, 130], [30, 30, 30, 30, 130], 0.01, "'bee' has taken over"),
        ([0, 0, 0, 0, 250], [50, 50, 50, 50, 50], 0.01, "rejected"),
        ([250, 0, 0, 0, 0], [120, 130, 0, 0, 0], 0.3, "'ant' has taken over"),
        ([250, 0, 0, 0, 0], [60, 20, 20, 20, 130], 0.03, None),  # One class, learnt well.
        ([0, 0, 0, 0, 250], [90, 10, 0, 0, 150], 0.03, None),  # One new class, rejected well.
        ([0, 55, 4, 0, 190], [6, 4, 5, 5, 230], 0.0, None),  # A new class, some taken for a bee.
        ([120, 130, 0, 0, 0], [60, 60, 30, 30, 70], 0.3, None),  # Only two classes occur.
        ([16, 0, 0, 0, 0], [4, 4, 4, 4, 0], 0.3, None),  # Too few to tell.
    ],
)
def test_worked_cases(counts, source, drift, reason):
    found = collapse(counts, source, drift, SOURCE_CLASSES)
    assert reason in found if reason else found is None


def test_signals_equal_those_found_from_the_runs_files(source_folder, target_images, model):
    options = {"model.source": source_folder, "report": False}
    results = run("fit", target_images, "fit", "comet", **options, **{"model.lr": 0.01})
    run("test", target_images, "source", **options)
    adapted, source = (
        pd.DataFrame(predictions(name)).set_index("path").prediction.sort_index()
        for name in ("fit", "source")
    )
    before = dict(model.named_parameters())
    start, end = (
        torch.cat([state[name].flatten() for name in before]).double()
        for state in (before, {k.removeprefix("model."): v for k, v in weights("fit").items()})
    )
    expected = {
        "class_spread": 2 ** entropy(adapted[adapted != "unknown"].value_counts(), base=2),
        "source_class_spread": 2 ** entropy(source[source != "unknown"].value_counts(), base=2),
        "source_agreement": (adapted == source).mean(),
        "weight_drift": ((end - start).norm() / start.norm()).item(),
        "skipped_steps": results["updates"].get("none", 0),
    }
    assert expected["weight_drift"] > 1e-4
    assert results["health"].pop("alarm") is results["health"].pop("alarm_at") is None
    assert results["health"] == pytest.approx(expected, rel=1e-3)
    last = pd.read_csv("fit/metrics.csv").iloc[-1]
    assert {name: last[f"health/{name}"] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"model.lr": 100},
        {"model.lr": 100, "model.score_source": False, "model.norm": "batch"},
        {"model.lr": 1e30},
    ],
)
def test_huge_rate_raises_the_alarm_everywhere(
    options, source_folder, target_images, tmp_path, capsys, caplog
):
    options = {"model.source": source_folder} | options
    results = run("fit", target_images, tmp_path, "source_only", **SELF_TRAINING | options)
    health = results["health"]
    assert health["alarm"]
    curve = pd.read_csv("metrics.csv", index_col="samples")["health/alarm"]
    assert curve.tolist() == [samples >= health["alarm_at"] for samples in curve.index]
    print_summary(results, tmp_path)
    assert health["alarm"] in capsys.readouterr().out
    assert caplog.text.count("Collapse alarm") == 1


@pytest.mark.parametrize("score_source", [True, False])
def test_collapse_with_hardly_any_drift_raises_the_alarm(score_source, model, source_images):
    class Push(lightning.Callback):
        def on_train_batch_end(self, *_):
            model.head.bias.data[2] += 100

    images = load_images(source_images)[0].repeat(3, 1, 1, 1)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    module = AdaptationModule.from_preset(
        "source_only", model, score_source=score_source, norm="batch"
    )
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=Push(), accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(module, DataLoader(images[order], 64))
    assert trainer.callback_metrics["health/alarm"] == 1
    assert trainer.callback_metrics["health/class_spread"] == 1


def test_spread_but_scrambled_answers_raise_the_alarm(model, source_images):
    class Scramble(lightning.Callback):
        def on_train_batch_start(self, *_):
            for weight in model.head.parameters():
                weight.data.copy_(weight.roll(1, dims=0))

    module = AdaptationModule(model, loss=CrossEntropyLoss(), lr=0.0)
    curves = Curves()
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=[Scramble(), curves], accelerator="cpu", barebones=True
    )
    trainer.fit(module, DataLoader(load_images(source_images)[0], 128))
    assert "lost touch" in curves.health.alarm
    assert curves.health.signals["class_spread"] > 3.9


@pytest.mark.parametrize("preset", ["comet", "auto"])
@pytest.mark.parametrize(("name", "score_source"), [("bee", True), ("bee", False), ("eel", True)])
def test_healthy_stream_of_one_class_raises_none(
    preset, name, score_source, source_folder, tmp_path
):
    images = write_images(tmp_path / "images", [name], 160, shifted=False)
    options = {"model.source": source_folder, "model.score_source": score_source, "report": False}
    results = run("fit", images, "run", preset, **options)
    assert results["health"]["alarm"] is None
    if (preset, name) == ("comet", "bee"):
        assert results["metrics"]["accuracy"] > 0.98
        assert results["updates"]["made"] == 10


def test_source_training_raises_it_only_if_it_fails(source_folder, source_images):
    assert not pd.read_csv(source_folder.parent / "metrics.csv")["health/alarm"].any()
    recipe = {"model.backbone": "small_cnn", "model.image_size": 16, "trainer.max_epochs": 1}
    results = run("fit", source_images, "run", "source", **recipe, **{"model.lr": 1e20})
    assert results["health"]["alarm"]
