"""The modules behave as a Lightning user expects."""

import inspect
from dataclasses import fields
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from helpers import load_images, predictions, run, same_state
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from sfda import AdaptationModule, Adapter, InputError, SourceTrainingModule
from sfda.data import ImageLoader, find_images
from sfda.losses import CrossEntropyLoss
from sfda.method import Method
from sfda.modules import ImageDataModule
from sfda.pseudo_labelers import ThresholdLabeler


class Counted(ThresholdLabeler):
    def __init__(self, factor: float = 1.0):
        super().__init__()
        self.times = factor  # Not under the argument's name.

    def observe(self, outputs):
        self.log("counted", self.times * len(outputs.ids))


pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    limit = {} if "max_steps" in options else {"max_epochs": 1}
    return lightning.Trainer(accelerator="cpu", **quiet | limit | options)


@pytest.fixture
def loader(target_images):
    return partial(ImageLoader, find_images(target_images), 16)


def test_signature_shows_every_option_of_a_method():
    parameters = inspect.signature(AdaptationModule).parameters
    defaults = {field.name: parameters[field.name].default for field in fields(Method)}
    assert defaults == vars(Method())


def test_module_adapts_a_copy_and_logs_and_schedules(model, loader, target_images):
    images, before = load_images(target_images)[0], model.fingerprint()
    labeler, halve = Counted(2), partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    options = {"loss": CrossEntropyLoss(), "lr": 0.016, "lr_scheduler": halve}
    module = AdaptationModule(model, pseudo_labeler=labeler, **options)
    torch.testing.assert_close(module(images), model(images).logits)
    fit = trainer(logger=CSVLogger("logs", version=0), log_every_n_steps=1)
    fit.fit(module, loader())
    assert model.fingerprint() == before != module.model.fingerprint()
    assert module.pseudo_labeler is labeler
    assert fit.callback_metrics["counted"] == 2 * 5
    assert fit.optimizers[0].param_groups[-1]["lr"] == pytest.approx(0.001)
    assert "counted" in Path(fit.log_dir, "metrics.csv").read_text()
    logged = yaml.safe_load(Path(fit.log_dir, "hparams.yaml").read_text())
    assert (logged["lr"], logged["pseudo_labeler"]["init_args"]) == (0.016, {"factor": 2})

    loaded = AdaptationModule.load_from_checkpoint(fit.checkpoint_callback.best_model_path)
    assert loaded.pseudo_labeler.times == 2
    assert same_state(loaded.state_dict(), module.state_dict())


@pytest.mark.parametrize("preset", ["gmm", "nrc"])
def test_checkpoint_is_tested_in_three_ways(preset, source_folder, loader, target_images):
    module, fit = AdaptationModule.from_preset(preset, str(source_folder)), trainer()
    fit.fit(module, loader())
    path = fit.checkpoint_callback.best_model_path
    (expected,) = fit.test(module, loader(), verbose=False)
    images, labels = load_images(target_images)
    right = module.adapter.predict(images).labels == labels
    assert expected["test/accuracy"] == pytest.approx(right.float().mean().item())

    fresh = AdaptationModule.from_preset(preset, str(source_folder))
    assert trainer().test(fresh, loader(), ckpt_path=path, verbose=False) == [expected]
    assert same_state(fresh.model.state_dict(), module.model.state_dict())
    loaded = AdaptationModule.load_from_checkpoint(path)
    assert trainer().test(loaded, loader(), verbose=False) == [expected]
    scores = run("test", target_images, "stored", ckpt_path=path)["metrics"]
    assert scores["h_score"] == pytest.approx(expected["test/h_score"])

    assert AdaptationModule.load_from_checkpoint(path, threshold=0).predictor.threshold == 0
    run("predict", target_images, "flag", ckpt_path=path, **{"model.threshold": 0})
    assert sum(row["prediction"] == "unknown" for row in predictions("flag")) > 45


def test_option_that_no_checkpoint_can_hold_is_asked_for(model, loader):
    def optimizer(groups):
        return torch.optim.Adam(groups)

    fit = trainer(max_steps=1)
    fit.fit(AdaptationModule(model, loss=CrossEntropyLoss(), optimizer=optimizer), loader())
    path = fit.checkpoint_callback.best_model_path
    with pytest.raises(InputError, match="could not hold optimizer: pass it in"):
        AdaptationModule.load_from_checkpoint(path)
    assert AdaptationModule.load_from_checkpoint(path, optimizer=optimizer).is_fitted


def test_source_training_checkpoint_loads(source_images):
    module, fit = SourceTrainingModule("small_cnn", 16), trainer(max_steps=1)
    fit.fit(module, ImageLoader(find_images(source_images), 16))
    for kind in (SourceTrainingModule, AdaptationModule):
        loaded = kind.load_from_checkpoint(fit.checkpoint_callback.best_model_path)
        assert loaded.model.fingerprint() == module.model.fingerprint()


@pytest.mark.parametrize(("steps", "images", "offline"), [(3, 48, False), (6, 85, True)])
def test_max_steps_counts_batches_without_an_update(model, loader, steps, images, offline):
    module = AdaptationModule.from_preset("source_only", model)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(max_steps=steps, callbacks=saver).fit(module, loader())
    assert (module.adapter.arrivals, module.adapter.method.offline) == (images, offline)
    assert len(list(Path("saved").iterdir())) == steps


def test_second_fit_carries_a_stream_on(model, target_images):
    images = find_images(target_images)
    module = AdaptationModule.from_preset("comet", model, lr=0.05)
    for half in (range(32), range(32, 53)):
        trainer().fit(module, ImageLoader(images.subset(half), 16, shuffle=False))
    live = Adapter.from_preset("comet", model, lr=0.05)
    for batch in load_images(target_images)[0].split(16):
        live.step(batch)
    torch.testing.assert_close(module.model.state_dict(), live.model.state_dict())


def test_second_offline_fit_has_banks_of_its_own(model, target_images, caplog):
    images, module = find_images(target_images), AdaptationModule.from_preset("nrc", model)
    (first := trainer()).fit(module, ImageLoader(images.subset(range(20)), 16))
    fresh = AdaptationModule.from_preset("nrc", module.model)
    with pytest.raises(InputError, match="Make a new Trainer"):
        first.fit(module, ImageLoader(images, 16))
    for each in (module, fresh):
        trainer().fit(each, ImageLoader(images.subset(range(20, 53)), 16))
    assert same_state(module.state_dict(), fresh.state_dict())
    assert "all other state afresh" in caplog.text


def test_reloaded_loaders_give_the_same_fit(model, target_images):
    def fitted(**options):
        module = AdaptationModule.from_preset("shot", model)
        data = ImageDataModule(str(target_images), batch_size=16)
        trainer(max_epochs=2, **options).fit(module, datamodule=data)
        return module.state_dict()

    assert same_state(fitted(reload_dataloaders_every_n_epochs=1), fitted())
