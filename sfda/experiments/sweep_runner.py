"""Running a sweep's runs in this process, and training the source models that they need."""

import gc
import hashlib
import json
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sfda import presets
from sfda._utils.errors import InputError
from sfda._utils.files import write_json, write_text
from sfda.cli.run import Run
from sfda.data import ImageCache
from sfda.experiments.naming import method_settings
from sfda.experiments.sweep_file import ERROR_FILE, SweepRun, SweepTask
from sfda.reporting.run_folder import RunFolder, binding_settings

QUIET = ("--trainer.enable_progress_bar=false", "--report=false")
LEAN = (*QUIET, "--save_model=false")
NUMBER_FLAG = re.compile(r"[^=]*=[\d.e+-]+")  # It names no file or class.


class Sources:
    """Source models, shared by all sweeps and shards that write to one place.

    A model's folder is named after its resolved settings, its images and its seed, so two tasks
    share a model exactly if they would train the same one.
    """

    def __init__(self, folder: Path, flags: Sequence[str], images: ImageCache) -> None:
        self.folder, self.flags, self.images = folder, flags, images
        self._recipes: dict[SweepTask, tuple[Path, list[str]]] = {}
        self._failures: dict[Path, Exception] = {}

    def provide(self, task: SweepTask, seed: int, wait: bool) -> Path:
        """Give the model, trained first if it is missing.

        Raises:
            Timeout: Another process is training it, and we are not to wait.
        """
        if task not in self._recipes:
            self._recipes[task] = self._resolve(task)
        place, flags = self._recipes[task]
        folder = RunFolder(place / f"seed{seed}")
        if folder.path in self._failures:
            raise self._failures[folder.path]
        if not folder.results.exists():
            with _lock(folder, wait):
                try:
                    self._train(folder, [*flags, f"--seed_everything={seed}"])
                except Exception as error:
                    self._failures[folder.path] = error
                    raise
        return folder.model

    def _train(self, folder: RunFolder, flags: list[str]) -> None:
        if not folder.results.exists():  # Whoever held the lock may have finished it.
            print(f"Training the source model {folder.path}", flush=True)
            name = folder.path.relative_to(self.folder).as_posix()
            _execute([*flags, f"--run_dir={folder.path}"], self.images, self.folder.name, name)

    def _resolve(self, task: SweepTask) -> tuple[Path, list[str]]:
        flags = [*QUIET, *task.training, *self.flags]
        fit = Run("fit", flags)
        images = fit.datamodule.image_sets[0]
        settings = {
            name: value
            for name, value in binding_settings(fit.settings).items()
            if not name.startswith(("data.split", "data.classes"))
        }
        name = f"{Path(settings['data.path']).stem}-{len(images.class_names)}"
        # Splits that differ only on the target's side must be able to resume each other's run.
        flags += ["--data.split=null", f"--data.classes={json.dumps(images.class_names)}"]
        return self.folder / f"{name}-{_digest(settings, images.fingerprint())}", flags


class Runner:
    """Executes runs one after another. They share the imports and the decoded images.

    Args:
        name: The sweep's name, which is its folder below ``out``.
        out: Where sweeps and their ``sources`` go.
        flags: For every run of the sweep.
        source_flags: For every source model.
        cache_mb: Memory for decoded images.
    """

    def __init__(
        self, name: str, out: Path, flags: Sequence[str], source_flags: Sequence[str], cache_mb: int
    ) -> None:
        self.name, self.folder, self.flags = name, out / name, flags
        self.images = ImageCache(cache_mb)
        self.sources = Sources(out / "sources", source_flags, self.images)
        self._confirmed: set[object] = set()

    def is_finished(self, run: SweepRun) -> bool:
        """Whether the run's folder holds the result of today's settings, code and images.

        Building a run takes a second, and a sweep may have thousands. So of the runs with unchanged
        flags that read the same inputs, only the first is built to check its fingerprints.
        """
        folder = RunFolder(self.folder / run.name)
        if (folder.path / ERROR_FILE).exists() or not folder.predictions.exists():
            return False
        try:
            entry = (folder.read_results() or {}).get("cell", {})
            if entry.get("digest") != self._digest(run):
                return False
            names = tuple(flag for flag in run.flags if not NUMBER_FLAG.fullmatch(flag))
            inputs = run.task, names, folder.inputs.read_bytes()
            if inputs not in self._confirmed:
                self._run(run, entry["place"], wait=False)
                self._confirmed.add(inputs)
        except Exception:
            return False  # It is run like any other, which reports the cause.
        return True

    def run(
        self, runs: Sequence[SweepRun], places: dict[str, int]
    ) -> Iterator[tuple[SweepRun, dict[str, Any] | Exception]]:
        """Yield each run with its results or its failure. Wait only with nothing else to do."""
        wait = False
        while runs:
            held_up = []
            for run in runs:
                error_file = self.folder / run.name / ERROR_FILE
                outcome: dict[str, Any] | Exception
                try:
                    outcome = self._run(run, places[run.name], wait)
                    error_file.unlink(missing_ok=True)
                except Timeout:
                    held_up.append(run)
                    continue
                except Exception as error:
                    write_text(error_file, traceback.format_exc())
                    traceback.clear_frames(error.__traceback__)  # They hold the network.
                    outcome = error
                wait = False
                yield run, outcome
            runs, wait = held_up, len(held_up) == len(runs)

    def _run(self, run: SweepRun, place: int, wait: bool) -> dict[str, Any]:
        folder = RunFolder(self.folder / run.name)
        flags = [*LEAN, *run.flags, *self.flags]
        if run.task.training:
            flags.append(f"--model.source={self.sources.provide(run.task, run.source_seed, wait)}")
        flags += [f"--seed_everything={run.seed}", f"--run_dir={folder.path}"]
        with _lock(folder, wait):
            results = _execute(flags, self.images, self.name, run.name)
            settings = binding_settings(folder.config.read_text("utf-8"))
            entry = {
                "sweep": self.name,
                "place": place,
                "pair": run.task.pair,
                "shift": run.task.shift,
                "variant": run.variant,
                "grid": run.point,
                "seed": run.seed,
                "choose_on": run.choose_on,
                "settings": _digest(method_settings(settings)),
                "digest": self._digest(run),
            }
            if results.get("cell") != entry:
                write_json(folder.results, results | {"cell": entry})
        return results

    def _digest(self, run: SweepRun) -> str:
        flags = [*run.task.training, *self.sources.flags, *run.flags, *self.flags]
        pairs = [flag.partition("=")[::2] for flag in flags if flag != "--overwrite"]
        named = [presets.DEFAULT, *(value for key, value in pairs if key == "--config")]
        configs = [presets.find_config(name).read_bytes() for name in named]
        return _digest(pairs, configs, run.source_seed, run.choose_on)


def _execute(flags: list[str], images: ImageCache, group: str, name: str) -> dict[str, Any]:
    gc.collect()  # The previous run's Trainer and network hold each other, and the GPU's memory.
    fit = Run("fit", flags, images)
    if fit.trainer.world_size > 1:
        raise InputError("A sweep's run runs on one device. Use --shard to fill several.")
    if wandb := fit.config_init.wandb:
        wandb.group, wandb.name = wandb.group or group, name
    return fit.execute() or {}


def _lock(folder: RunFolder, wait: bool) -> FileLock:
    """The system lets go of it when its process dies, so a crash leaves nothing to clear up."""
    folder.path.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.path / ".sweep.lock", blocking=wait)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]
