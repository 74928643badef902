"""No run loses a model or a user's file, or passes an old result off as its own."""

import importlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import lightning
import pytest
import torch
from helpers import command_line, predictions, run

from sfda import Adapter, InputError, SourceModel
from sfda.cli.launchers import launcher_flags
from sfda.cli.own_code import fingerprint_own_code
from sfda.cli.run import Run
from sfda.modules.trainer_checks import check_trainer
from sfda.reporting.run_folder import Request, RunFolder


def content(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def write_run(name, saves_model=True, overwrite=False):
    """Take the folder "run" through a run's stages, with ``name`` as all of its content."""
    folder, inputs = RunFolder("run"), {"command": "fit", "images": name}
    with folder.lock():
        if folder.prepare(Request(f"seed: {name}", inputs, saves_model, overwrite, str)):
            folder.start()
            folder.model.mkdir(parents=True)
            model = [folder.model / "config.json", folder.model / "model.safetensors"]
            for file in (folder.predictions, *(model if saves_model else ())):
                file.write_text(name)
            folder.finish({"name": name})
        return folder.read_results()["name"]


def test_finished_run_is_kept_until_another_has_finished(fit):
    first = fit("run", "comet", save_outputs=True)
    assert fit("run", "comet", save_outputs=True, **{"data.num_workers": 1}) == first
    with pytest.raises(InputError, match=r"model\.lr was 0\.001, is 0\.5"):
        fit("run", "comet", save_outputs=True, **{"model.lr": 0.5})
    for name in ("notes.txt", "model/card.md"):
        Path("run", name).write_text("mine")
    before = content("run")
    with pytest.raises(InputError, match="needs label"):
        fit("run", "simulated_ce", "--overwrite", **{"data.labelled": False})
    with pytest.raises(InputError, match="source model lies in the run folder"):
        fit("run", "comet", "--overwrite", **{"model.source": "run/model"})
    assert content("run") == before

    assert fit("run", "tent", "--overwrite")["preset"] == "tent"
    assert Path("run/notes.txt").read_text() == Path("run/model/card.md").read_text() == "mine"
    assert not Path("run/outputs.safetensors").exists()


def test_run_without_a_model_does_not_replace_one():
    write_run("old")
    with pytest.raises(InputError, match="its model, which this run would remove"):
        write_run("new", saves_model=False, overwrite=True)
    Path("run/results.json").rename("moved.json")
    with pytest.raises(InputError, match=r"holds model/config\.json, .* of another run"):
        write_run("old")
    assert Path("run/model/model.safetensors").read_text() == "old"


@pytest.mark.parametrize("name", ["config.yaml", "inputs.json", "model", "model/config.json"])
def test_file_that_no_run_wrote_is_never_replaced(name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text('{"format": 1}')
    if name.startswith("model/"):
        write_run("test", saves_model=False)
    with pytest.raises(InputError, match=f"holds {name}, which no run there wrote"):
        write_run("new", overwrite=True)
    assert Path("run", name).read_text() == '{"format": 1}'


def test_finished_run_that_lost_a_file_is_not_passed_off():
    write_run("old")
    Path("run/predictions.csv").unlink()
    with pytest.raises(InputError, match=r"lost predictions\.csv"):
        write_run("old")


def test_two_runs_cannot_share_a_folder():
    with RunFolder("run").lock(), pytest.raises(InputError, match="Another run is using run"):
        write_run("second")
    assert write_run("second") == "second"


@pytest.mark.parametrize("moves", range(5))
def test_swap_that_is_cut_short_is_completed_by_the_next_command(moves, monkeypatch):
    write_run("old")
    left = iter(range(moves))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", lambda *paths: (next(left), os.replace(*paths)))
        with pytest.raises(StopIteration):
            write_run("new", overwrite=True)
    assert not Path("run/results.json").exists()
    with RunFolder("run").lock():
        assert json.loads(Path("run/results.json").read_text())["name"] == "new"
    assert not any(b"old" in text for text in content("run").values())
    assert write_run("new") == "new"


def test_changed_images_or_weights_are_not_taken_for_a_finished_run(model, target_images):
    images = shutil.copytree(target_images, "images")
    model.save("source")
    run("test", images, "run", **{"model.source": "source"})
    model.head.bias.data += 1
    model.save("source")
    pixels = bytearray((file := Path("images/ant/000.png")).read_bytes())
    pixels[-20] ^= 1
    file.write_bytes(pixels)
    with pytest.raises(InputError, match="the images changed, the source model changed"):
        run("test", images, "run", **{"model.source": "source"})


def test_own_code_includes_the_network_and_what_it_imports(monkeypatch, tmp_path):
    Path("my_net.py").write_text("import json, torch\nfrom my_width import WIDTH\n")
    Path("my_width.py").write_text("WIDTH = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("my_net")
    before = fingerprint_own_code("model: {network: my_net.build}")
    Path("my_width.py").write_text("WIDTH = 2\n")
    assert fingerprint_own_code("model: {network: my_net.build}") == before  # The old code runs.
    importlib.reload(sys.modules["my_width"])
    assert fingerprint_own_code("model: {network: my_net.build}") != before
    del sys.modules["my_net"], sys.modules["my_width"]


def test_saving_does_not_replace_the_source_model(model):
    model.save("source")
    before = content("source")
    with pytest.raises(InputError, match="holds a source model"):
        Adapter(SourceModel.load("source")).save("source")
    assert content("source") == before


def test_predict_under_slurm_neither_requeues_nor_loads_a_stale_checkpoint(
    source_folder, target_images, monkeypatch
):
    class Handler(lightning.Callback):
        def on_predict_batch_start(self, *_):
            self.found = signal.getsignal(signal.SIGUSR1)

    for name, value in {"NTASKS": 1, "JOB_NAME": "x", "PROCID": 0, "LOCALID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    Path("run").mkdir()
    Path("run/hpc_ckpt_1.ckpt").write_text("of another model")
    options = {"model.source": source_folder, "trainer.enable_checkpointing": False}
    predict, handler = Run("predict", command_line(target_images, "run", **options)), Handler()
    predict.trainer.callbacks.append(handler)
    predict.execute()
    assert len(predictions("run")) == 53
    assert handler.found == signal.SIG_DFL


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, ["4", "2"]),
        ({"SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_NUM_NODES": "2"}, ["3", "2"]),
        ({"SLURM_NTASKS": "4"}, []),
    ],
)
def test_launcher_decides_devices_and_nodes(environment, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert [flag.partition("=")[2] for flag in launcher_flags()] == expected


def test_apple_gpu_is_never_chosen(source_folder, target_images, monkeypatch):
    available = staticmethod(lambda: True)
    monkeypatch.setattr("lightning.pytorch.accelerators.MPSAccelerator.is_available", available)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    options = {"model.source": source_folder, "trainer.accelerator": "auto"}
    trainer = Run("test", command_line(target_images, "run", **options)).trainer
    assert trainer.strategy.root_device.type == "cpu"
    monkeypatch.setattr(trainer.strategy, "_root_device", torch.device("mps"))
    with pytest.raises(InputError, match="use cpu or cuda"):
        check_trainer(trainer, fitting=False)
