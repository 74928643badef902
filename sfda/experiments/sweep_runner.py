"""Running a sweep's cells in this process, and training the source models that they need."""

import gc
import hashlib
import json
import os
import traceback
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sfda import presets
from sfda._utils.errors import InputError
from sfda._utils.files import write_text
from sfda.cli.run import Run
from sfda.data import ImageCache
from sfda.experiments.results import method_settings
from sfda.experiments.sweep_file import ERROR_FILE, Cell, SweepTask
from sfda.reporting.run_folder import RunFolder, binding_settings

QUIET = ("--trainer.enable_progress_bar=false", "--report=false")
LEAN = (*QUIET, "--save_model=false")
INPUT_FLAGS = ("--data.path", "--data.holdout_path", "--model.source")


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
        run = Run("fit", flags)
        images = run.datamodule.image_sets[0]
        settings = {
            name: value
            for name, value in binding_settings(run.settings).items()
            if not name.startswith(("data.split", "data.classes"))
        }
        name = f"{Path(settings['data.path']).stem}-{len(images.class_names)}"
        # Splits that differ only on the target's side must be able to resume each other's run.
        flags += ["--data.split=null", f"--data.classes={json.dumps(images.class_names)}"]
        return self.folder / f"{name}-{_digest(settings, images.fingerprint())}", flags


class Runner:
    """Runs cells one after another. They share the imports and the decoded images.

    Args:
        name: The sweep's name, which is its folder below ``out``.
        out: Where sweeps and their ``sources`` go.
        flags: For every cell.
        source_flags: For every source model.
        cache_mb: Memory for decoded images.
    """

    def __init__(
        self, name: str, out: Path, flags: Sequence[str], source_flags: Sequence[str], cache_mb: int
    ) -> None:
        self.name, self.folder, self.flags = name, out / name, flags
        self.images = ImageCache(cache_mb)
        self.sources = Sources(out / "sources", source_flags, self.images)
        self._last_change = cache(_last_change)

    def is_finished(self, cell: Cell) -> bool:
        """A quick look. If flags, configs or inputs seem changed, the run itself will judge."""
        folder = self.folder / cell.name
        try:
            results = RunFolder(folder).read_results() or {}
            same = results.get("cell", {}).get("digest") == self._digest(cell)
        except InputError:
            return False
        return same and not (folder / ERROR_FILE).exists()

    def run(
        self, cells: Sequence[Cell], places: dict[str, int]
    ) -> Iterator[tuple[Cell, dict[str, Any] | Exception]]:
        """Yield each cell with its results or its failure. Wait only with nothing else to do."""
        wait = False
        while cells:
            held_up = []
            for cell in cells:
                error_file = self.folder / cell.name / ERROR_FILE
                outcome: dict[str, Any] | Exception
                try:
                    outcome = self._run(cell, places[cell.name], wait)
                    error_file.unlink(missing_ok=True)
                except Timeout:
                    held_up.append(cell)
                    continue
                except Exception as error:
                    write_text(error_file, traceback.format_exc())
                    traceback.clear_frames(error.__traceback__)  # They hold the network.
                    outcome = error
                wait = False
                yield cell, outcome
            cells, wait = held_up, len(held_up) == len(cells)

    def _run(self, cell: Cell, place: int, wait: bool) -> dict[str, Any]:
        folder = RunFolder(self.folder / cell.name)
        flags = [*LEAN, *cell.flags, *self.flags]
        if cell.task.training:
            flags.append(
                f"--model.source={self.sources.provide(cell.task, cell.source_seed, wait)}"
            )
        flags += [f"--seed_everything={cell.seed}", f"--run_dir={folder.path}"]
        with _lock(folder, wait):
            results = _execute(flags, self.images, self.name, cell.name)
            settings = binding_settings(folder.config.read_text("utf-8"))
            results["cell"] = {
                "sweep": self.name,
                "place": place,
                "pair": cell.task.pair,
                "shift": cell.task.shift,
                "variant": cell.variant,
                "grid": cell.point,
                "seed": cell.seed,
                "settings": _digest(method_settings(settings)),
                "digest": self._digest(cell),
            }
            folder.finish(results)
        return results

    def _digest(self, cell: Cell) -> str:
        flags = [*cell.task.training, *self.sources.flags, *cell.flags, *self.flags]
        pairs = [flag.partition("=")[::2] for flag in flags if flag != "--overwrite"]
        named = [presets.DEFAULT, *(value for key, value in pairs if key == "--config")]
        configs = [presets.find_config(name).read_bytes() for name in named]
        inputs = [self._last_change(value) for key, value in pairs if key in INPUT_FLAGS]
        return _digest(pairs, configs, inputs, cell.source_seed)


def _execute(flags: list[str], images: ImageCache, group: str, name: str) -> dict[str, Any]:
    gc.collect()  # The previous run's Trainer and network hold each other, and the GPU's memory.
    run = Run("fit", flags, images)
    if run.trainer.world_size > 1:
        raise InputError("A sweep's cell runs on one device. Use --shard to fill several.")
    if wandb := run.config_init.wandb:
        wandb.group, wandb.name = wandb.group or group, name
    return run.execute() or {}


def _last_change(path: str) -> int:
    """When a file was last written, or an entry below a folder was added, removed or replaced."""
    places = [path, *(os.path.join(top, name) for top, names, _ in os.walk(path) for name in names)]
    return max((os.stat(place).st_mtime_ns for place in places if os.path.exists(place)), default=0)


def _lock(folder: RunFolder, wait: bool) -> FileLock:
    """The system lets go of it when its process dies, so a crash leaves nothing to clear up."""
    folder.path.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.path / ".lock", blocking=wait)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]
