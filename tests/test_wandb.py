"""Real offline W&B runs, read back from their files. Nothing here reaches W&B."""

import json
import os
import pickle
import re
import socket
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import lightning
import pandas as pd
import psutil
import pytest
import torch
import wandb
import yaml
from helpers import command_line, run, write_images
from lightning.pytorch.loggers import CSVLogger
from test_resume import SignalAfter, attempt
from torch.utils.data import DataLoader
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from sfda import AdaptationModule, InputError
from sfda.callbacks import WandbOptions
from sfda.cli import dashboard
from sfda.experiments import sweep
from sfda.reporting.wandb_runs import start_run

BLOCK = 32768
STOP_JOB = """
import sys, lightning, psutil
from sfda.__main__ import main

class StopJob(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 1:
            children = psutil.Process().children(recursive=True)
            for process in [*children, psutil.Process()]:
                process.terminate()
            psutil.wait_procs(children, timeout=30)

main(["fit", *sys.argv[1:], "--trainer.callbacks=__main__.StopJob"])
"""


def own_service():
    """An environment in which a new process starts its own W&B service."""
    return {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}


@dataclass
class Logged:
    """What one offline run holds."""

    folder: Path
    run: object
    config: dict
    history: list
    summary: dict
    records: list

    @classmethod
    def all_in(cls, folder):
        files = sorted(Path(folder).rglob("offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime)
        return [cls.read(file) for file in files]

    @classmethod
    def read(cls, file):
        records = list(read_records(file))

        def items(kind, field):
            parts = (getattr(getattr(r, kind), field) for r in records if r.HasField(kind))
            return [
                {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in p}
                for p in parts
            ]

        def merged(kind):
            return {key: value for part in items(kind, "update") for key, value in part.items()}

        run = next(record.run for record in records if record.HasField("run"))
        history = items("history", "item")
        return cls(file.parent, run, merged("config"), history, merged("summary"), records)

    @property
    def points(self):
        return (
            pd.DataFrame([row for row in self.history if "samples" in row])
            .groupby("samples")
            .last()
        )

    @property
    def exit_code(self):
        return next(record.exit.exit_code for record in self.records if record.HasField("exit"))

    def table(self, key):
        content = json.loads((self.folder / "files" / self.history[-1][f"{key}.path"]).read_text())
        return pd.DataFrame(content["data"], columns=content["columns"])


def read_records(file):
    """W&B writes a LevelDB log: blocks of fragments, each behind a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, message = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := BLOCK - place % BLOCK) < 7:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        message += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # Whole, or the last fragment.
            yield Record.FromString(message)
            message = b""


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    """Give W&B no key, a home of its own, and a server on loopback that it must not call."""
    home = tmp_path_factory.mktemp("wandb")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_PROJECT"):
            patch.delenv(name, raising=False)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB__SAVE_REQUIREMENTS", "false")
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield
        wandb.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture
def not_offline(monkeypatch):
    monkeypatch.setattr(wandb.setup().settings, "mode", "online")


@pytest.fixture(scope="module")
def fitted(source_folder, target_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    options = {"model.source": source_folder, "data.holdout_path": target_images}
    results = run("fit", target_images, folder, "comet", "wandb", **options)
    (logged,) = Logged.all_in(folder)
    return folder, results, logged


def test_run_holds_the_config_the_curves_and_the_results(fitted):
    folder, results, logged = fitted
    assert (logged.run.project, logged.run.display_name, logged.exit_code) == (
        "sfda",
        folder.name,
        0,
    )
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert {key: logged.config[key] for key in config} == config
    curves = pd.read_csv(folder / "metrics.csv", index_col="samples").drop(columns="epoch")
    pd.testing.assert_frame_equal(logged.points[curves.columns], curves, check_dtype=False)
    last = logged.points.loc[results["n_samples"]]
    for name in ("h_score", "known_accuracy", "unknown_accuracy", "accuracy"):
        for group, key in [("online", "metrics"), ("source", "source_metrics")]:
            assert last[f"{group}/{name}"] == pytest.approx(results[key][name])
            assert logged.summary[f"results/{key}/{name}"] == results[key][name]
    assert last["pseudo/quality"] == results["pseudo_labels"]["quality"]
    assert last["health/weight_drift"] == results["health"]["weight_drift"]
    axes = [r.metric.step_metric for r in logged.records if r.metric.glob_name == "*"]
    assert axes == ["samples"]


def test_tables_agree_with_the_results_and_no_image_leaves(fitted):
    _, results, logged = fitted
    classes = logged.table("final/per_class").dropna().set_index("name")
    per_class = classes.rename(columns={"images": "n"})[["n", "accuracy"]].to_dict("index")
    assert per_class == results["per_class"]
    confusion = logged.table("final/confusion_table")
    right = confusion.images[confusion.truth == confusion.prediction].sum()
    assert right / confusion.images.sum() == pytest.approx(results["metrics"]["accuracy"])
    histogram = logged.table("final/unknown_scores_table").groupby("group").images.sum()
    assert histogram.to_dict() == {"known classes": 40, "new classes": 13}
    assert {file.name for file in (logged.folder / "files" / "media").iterdir()} == {"table"}
    assert not any(record.artifact.type == "model" for record in logged.records)
    assert not any(b".png" in record.SerializeToString() for record in logged.records)


def test_images_and_model_go_when_asked_for_and_names_stay_text(tmp_path):
    images = write_images(tmp_path / "images", ["=1+1", "<b>x"], 16, shifted=False, size=8)
    options = {"model.backbone": "small_cnn", "model.image_size": 8, "trainer.max_epochs": 1}
    options |= {"wandb.images": True, "wandb.model": True, "wandb.project": "mine"}

    class LeaveAFile(lightning.Callback):
        def on_train_epoch_end(self, *_):
            write_images(Path("run/model"), ["private"], 1, shifted=False)

    assert attempt(command_line(images, "run", "source", "wandb", **options), LeaveAFile()) == 0
    (logged,) = Logged.all_in("run")
    assert (logged.run.project, logged.run.job_type) == ("mine", "source")
    assert set(logged.table("final/per_class").name) == {"'=1+1", "<b>x"}
    assert logged.history[-1]["examples/surest_known.count"] == 12
    assert logged.history[-1]["examples/report._type"] == "html-file"
    (model,) = (record.artifact for record in logged.records if record.artifact.type == "model")
    assert {file.path for file in model.manifest.contents} == {"config.json", "model.safetensors"}


def test_resumed_run_continues_and_a_new_start_does_not(fitted, source_folder, target_images):
    options = {"model.source": source_folder, "data.holdout_path": target_images}
    args = command_line(target_images, "run", "comet", "wandb", **options)
    assert attempt(args, SignalAfter(2)) == 143
    (first,) = Logged.all_in("run")
    first.folder.rename("first")  # Folders are named by the second.
    assert attempt([*args, "--wandb.group=other"]) == 0
    (second,) = Logged.all_in("run")
    assert (first.points.index.tolist(), first.exit_code) == ([16, 32], 1)
    assert second.run.run_id == first.run.run_id
    columns = ["online/h_score", "health/weight_drift"]
    pd.testing.assert_frame_equal(second.points[columns], fitted[2].points[columns])
    assert attempt([*args, "--overwrite"]) == 0
    assert len({logged.run.run_id for logged in Logged.all_in("run")}) == 2


def test_without_a_key_it_goes_offline_with_one_line(
    not_offline, source_folder, target_images, caplog, capfd, monkeypatch
):
    monkeypatch.setattr("wandb.errors.term.can_use_terminput", lambda: True)
    monkeypatch.setattr("wandb.errors.term.terminput", Mock(side_effect=AssertionError("a prompt")))
    run("predict", target_images, "run", "wandb", **{"model.source": source_folder})
    (logged,) = Logged.all_in("run")
    (notice,) = [line for line in caplog.messages if "W&B" in line]
    assert re.fullmatch(f"W&B has no key .* wandb sync .*{logged.folder.name}", notice)
    assert "wandb:" not in capfd.readouterr().err
    assert logged.summary["results/n_samples"] == 53


def test_with_a_key_it_goes_online_unless_the_server_fails(not_offline, monkeypatch, caplog):
    online, offline = Mock(), Mock(dir="run/files")
    init = Mock(side_effect=[online, wandb.errors.CommError("timed\nout"), offline])
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    assert start_run(WandbOptions(), Path("run"), id="a") is online
    assert (init.call_args.kwargs["id"], init.call_args.kwargs["resume"]) == ("a", "allow")
    assert start_run(WandbOptions(), Path("run")) is offline
    assert init.call_args.kwargs["mode"] == "offline"
    assert "W&B cannot be used (timed out)" in caplog.text


@pytest.mark.slow
def test_sigterm_to_every_process_of_the_job_leaves_a_checkpoint(source_folder, target_images):
    """A scheduler signals W&B's service too, which dies first."""
    Path("stop_job.py").write_text(STOP_JOB)
    args = command_line(target_images, "run", "comet", "wandb", **{"model.source": source_folder})
    script = [sys.executable, "stop_job.py", *args]
    job = subprocess.run(script, capture_output=True, text=True, timeout=600, env=own_service())
    assert job.returncode == 143
    assert "Traceback" not in job.stderr
    assert "WandbLogger failed" in job.stderr
    assert Path("run/checkpoint.ckpt").exists()
    assert attempt(args) == 0


def test_a_dead_service_costs_one_run_its_log_and_the_next_nothing(
    source_folder, target_images, caplog
):
    class KillService(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 1:
                (service,) = (p for p in psutil.Process().children() if p.name() == "wandb-core")
                service.kill()
                service.wait()

    options = {"model.source": source_folder, "report": False}
    args = command_line(target_images, "run", "source_only", "wandb", **options)
    assert attempt(args, KillService()) == 0
    assert Path("run/results.json").exists()
    assert "W&B may lack part of this run" in caplog.text
    run("test", target_images, "next", "wandb", **options)
    assert Logged.all_in("next")[0].summary["results/n_samples"] == 53


@pytest.mark.parametrize("call", ["log_artifact", "finish"])
def test_a_call_that_never_returns_does_not_block_the_run(
    call, source_folder, target_images, monkeypatch, caplog
):
    network = threading.Event()
    remote = Mock(id="a", dir="run/files", settings=Mock(sync_dir="run/wandb/a"))
    getattr(remote, call).side_effect = lambda *_: network.wait()
    monkeypatch.setattr(wandb, "init", lambda **_: remote)
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.2")
    options = {"model.source": source_folder, "report": False, "wandb.model": True}
    assert run("fit", target_images, "run", "source_only", "wandb", **options)["n_samples"] == 53
    network.set()
    assert "(TimeoutError). To upload it: wandb sync run/wandb/a" in caplog.text


def test_a_run_goes_on_if_wandb_cannot_start(source_folder, target_images, monkeypatch, caplog):
    monkeypatch.setattr(wandb, "init", Mock(side_effect=OSError("no space")))
    options = {"model.source": source_folder, "report": False}
    assert run("test", target_images, "run", "wandb", **options)["n_samples"] == 53
    assert "W&B did not start (no space)" in caplog.text


@pytest.mark.parametrize("call", ["log_metrics", "save", "finalize"])
def test_any_logger_that_fails_is_dropped_with_one_warning(call, model, caplog):
    broken = type("Broken", (CSVLogger,), {call: Mock(side_effect=OSError("gone"))})("broken")
    loggers = [broken, CSVLogger("sound", version=0)]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=loggers)
    module = AdaptationModule.from_preset("source_only", model)
    trainer.fit(module, DataLoader(torch.rand(12, 3, 16, 16), 4))
    assert caplog.text.count("Broken failed (gone)") == 1
    assert pd.read_csv("sound/lightning_logs/version_0/metrics.csv").samples.max() == 12
    assert pickle.loads(pickle.dumps(loggers[1])).version == 0


def test_bad_project_name_is_refused_before_any_work(source_folder, target_images):
    options = {"model.source": source_folder, "wandb.project": "a/b"}
    with pytest.raises(InputError, match=r"W&B refuses the project: .*a/b"):
        run("fit", target_images, "run", "wandb", **options)
    assert not Path("run").exists()


@pytest.mark.slow
def test_two_ranks_log_one_run_and_write_one_report(fitted, source_folder, target_images):
    options = {"model.source": source_folder, "trainer.devices": 2}
    args = command_line(target_images, "run", "comet", "wandb", **options)
    subprocess.run([sys.executable, "-m", "sfda", "fit", *args], check=True, timeout=600)
    (logged,) = Logged.all_in(".")
    assert logged.summary["results/speed/ranks"] == 2
    columns = ["online/h_score", "health/weight_drift", "health/source_agreement"]
    expected = fitted[2].points[columns]
    pd.testing.assert_frame_equal(logged.points[columns], expected, rtol=1e-3)
    assert "Features after adaptation" in Path("run/report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def swept(source_folder, target_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    grid = {f"model.pseudo_labeler.{name}": [0.5, 1] for name in ("quality", "quantity")}
    content = {
        "tasks": [{"pairs": {"toy": {"model": str(source_folder), "target": str(target_images)}}}],
        "variants": {"ce": {"config": "simulated_ce", "grid": grid}},
    }
    (folder / "grid.yaml").write_text(yaml.safe_dump(content))
    flags = ["--config=wandb", "--wandb.project=study", "--trainer.accelerator=cpu"]
    sweep.main("sweep", [str(folder / "grid.yaml"), f"--out={folder}", *flags])
    return Logged.all_in(folder)


def test_sweep_is_a_group_of_its_runs_with_a_table_and_heat_maps(swept):
    *runs, summary = swept
    assert {(logged.run.project, logged.run.run_group) for logged in swept} == {("study", "grid")}
    assert len({logged.run.run_id for logged in swept}) == 5
    scores = summary.table("sweep/table").query("column == 'toy_closed' and oracle")["mean"]
    expected = [100 * one.summary["results/metrics/h_score"] for one in runs]
    assert scores.tolist() == pytest.approx(expected)
    assert (summary.folder / "files" / summary.history[-1]["sweep/heat_maps.path"]).exists()


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_workspace_validates_and_names_only_keys_that_runs_log(
    fitted, swept, source_folder, target_images
):
    pytest.importorskip("wandb_workspaces")
    options = {"model.source": source_folder, "report": False}
    run("test", target_images, "frozen", "wandb", **options)
    run("fit", target_images, "offline", "comet", "wandb", **options, **{"trainer.max_epochs": 2})
    runs = [fitted[2], *swept, *Logged.all_in(".")]
    keys = {key.split(".")[0] for r in runs for row in [*r.history, r.summary] for key in row}
    workspace = dashboard.workspace("team", "project")
    spec = workspace._to_model().spec.model_dump(by_alias=True, exclude_none=True)
    assert type(workspace._to_model().spec).model_validate(spec)
    for panel in (panel for section in workspace.sections for panel in section.panels):
        fields = vars(panel)
        named = [*fields.get("y", []), *fields.get("metrics", []), *fields.get("media_keys", [])]
        named += [fields[key] for key in ("x", "table_name") if key in fields]
        if "query" in fields:
            named.append(panel.query["summaryTable"]["tableKey"])
            assert set(panel.chart_fields.values()) <= set(fitted[2].table(named[-1]).columns)
        assert named
        assert {getattr(key, "name", key) for key in named} <= keys
        assert any(re.match(fields.get("metric_regex") or "", key) for key in keys)


def test_dashboard_is_saved_only_with_a_key(not_offline, monkeypatch, capsys):
    workspaces = pytest.importorskip("wandb_workspaces.workspaces")
    with pytest.raises(InputError, match="wandb login"):
        dashboard.main("dashboard", [])
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(workspaces.Workspace, "save", lambda w: Mock(url=f"{w.entity}/{w.project}"))
    dashboard.main("dashboard", ["--entity", "team"])
    assert capsys.readouterr().out == "team/sfda\n"
    refusal = WandbApiFailedError("403:\npermission denied")
    monkeypatch.setattr(workspaces.Workspace, "save", Mock(side_effect=refusal))
    with pytest.raises(InputError, match="did not save the dashboard: 403: permission denied"):
        dashboard.main("dashboard", ["--entity", "team"])
