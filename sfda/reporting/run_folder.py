"""The folder that is the record of one run."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import check_archive, read_json, write_json, write_text

log = logging.getLogger(__name__)

RESULTS_FORMAT = 2
INPUTS_FORMAT = 2

CONFIG, INPUTS, RESULTS = "config.yaml", "inputs.json", "results.json"
CHECKPOINT, DRAFT, LOCK = "checkpoint.ckpt", ".draft", ".run.lock"
WEIGHTS = "model/model.safetensors"
MODEL_FILES = ("model/config.json", WEIGHTS, "state.pt")
OUTPUT_FILES = ("predictions.csv", "metrics.csv", "report.html", "outputs.safetensors",
                "embeddings.safetensors")  # fmt: skip
REMEDY = "Name another --run_dir, or pass --overwrite."

# Settings that change no result, so a run may resume with others.
FREE_SETTINGS = ("checkpoint_minutes", "preset", "report", "wandb", "wandb.*", "data.num_workers",
                 "data.cache_mb", "trainer.*")  # fmt: skip
BINDING_TRAINER_SETTINGS = (
    "trainer.max_*",
    "trainer.min_*",
    "trainer.limit_*",
    "trainer.precision",
    "trainer.fast_dev_run",
)


@dataclass(frozen=True)
class Request:
    """The run that a command asks for."""

    config: str  # The resolved settings, as YAML.
    inputs: Mapping[str, str]  # Fingerprints of what the settings only name.
    saves_model: bool
    overwrite: bool
    add_defaults: Callable[[str], str]  # Completes a config from before some options existed.


class RunFolder:
    """A run is finished once ``results.json`` exists; until then, its checkpoint resumes it.

    A run writes its outputs into ``.draft/``, and they take their places once all are complete.
    A run that replaces another keeps its config and checkpoint there too, so the earlier one stays
    whole until then. ``inputs.json`` lists the files that a run wrote; no other is ever replaced.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._draft = self.path / DRAFT
        self._point_to(self.path, self.path)

    def read_results(self) -> dict[str, Any] | None:
        if not self.results.exists():
            return None
        results = read_json(self.results, RESULTS_FORMAT)
        if results["format"] == 1:
            results |= {"format": 2, "preset": None}
        return results

    def read_inputs(self) -> dict[str, Any] | None:
        """The fingerprints and, under "files", what the run wrote. None if there is no run."""
        try:
            inputs = read_json(self.inputs, newest_format=None)
        except FileNotFoundError, NotADirectoryError, InputError:
            return None
        if not {"command", "images"} <= inputs.keys():
            return None
        if read_json(self.inputs, INPUTS_FORMAT)["format"] == 1:
            names = [*OUTPUT_FILES, *(MODEL_FILES if inputs["command"] == "fit" else ())]
            written = {name for name in names if (self.path / name).exists()}
            always = OUTPUT_FILES[:2] if self.results.exists() else ()
            inputs["files"] = sorted({CONFIG, *written, *always})
        return inputs

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other runs out. The system releases the lock if this process dies."""
        if self.path.is_file():
            raise InputError(f"The run folder {self.path} is a file.")
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK, blocking=False)
            held.acquire()
        except Timeout as error:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or name another --run_dir."
            ) from error
        try:
            self._publish()  # In case a run was killed while it moved its files.
            yield
        finally:
            if not any((self._draft / name).exists() for name in (CHECKPOINT, RESULTS)):
                shutil.rmtree(self._draft, ignore_errors=True)
            held.release()
            if is_new and {file.name for file in self.path.iterdir()} <= {LOCK}:
                with suppress(OSError):
                    (self.path / LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def prepare(self, request: Request) -> bool:
        """Tell whether there is work to do, and if so, point the paths at where it is written.

        Nothing changes on disk. Afterwards, ``resume_from`` is the checkpoint to load, if any.
        """
        self._request, draft = request, RunFolder(self._draft)
        written = self._check_ownership(request)
        self.resume_from: Path | None = None
        if draft._can_resume(request):
            self.resume_from = draft.checkpoint
        elif not request.overwrite:
            if self.results.exists() or self.checkpoint.exists():
                self._check_is_same(request)
            if self.results.exists():
                expected = {*written, *(MODEL_FILES[:2] if request.saves_model else ())}
                if missing := sorted(name for name in expected if not (self.path / name).exists()):
                    raise InputError(f"The run in {self.path} lost {abbreviate(missing)}. {REMEDY}")
                return False
            if draft.checkpoint.exists():
                raise InputError(f"{self.path} holds another run, which is unfinished. {REMEDY}")
            if self.checkpoint.exists():
                check_archive(self.checkpoint, REMEDY)
                self.resume_from = self.checkpoint
            elif kept := [name for name in written if name != CONFIG and self._holds(name)]:
                raise InputError(f"{self.path} holds {abbreviate(kept)} of another run. {REMEDY}")
        replaces = request.overwrite or self.resume_from == draft.checkpoint
        self._point_to(self._draft if replaces else self.path, self._draft)
        return True

    def start(self) -> None:
        """Record what the prepared run is."""
        if self.resume_from != self._draft / CHECKPOINT:
            shutil.rmtree(self._draft, ignore_errors=True)
        # What an earlier start has written stays this run's own.
        self._write_request(self.config.parent, (self.read_inputs() or {}).get("files", []))

    def finish(self, results: dict[str, Any]) -> None:
        """Write the results, and move the run's files to their places."""
        if self.results.parent == self._draft:
            names = (*OUTPUT_FILES, *MODEL_FILES)
            self._write_request(self._draft, [n for n in names if (self._draft / n).exists()])
        write_json(self.results, {"format": RESULTS_FORMAT, **results})
        self._publish()
        self._point_to(self.path, self.path)

    def _point_to(self, settings: Path, outputs: Path) -> None:
        self.config, self.inputs = settings / CONFIG, settings / INPUTS
        self.checkpoint, self.results = settings / CHECKPOINT, outputs / RESULTS
        self.model, self.state = outputs / "model", outputs / MODEL_FILES[-1]
        paths = (outputs / name for name in OUTPUT_FILES)
        self.predictions, self.curves, self.report, self.outputs, self.embeddings = paths

    def _holds(self, name: str) -> bool:
        return (self.path / name).exists()

    def _write_request(self, folder: Path, files: list[str]) -> None:
        inputs = {"format": INPUTS_FORMAT, **self._request.inputs}
        write_json(folder / INPUTS, inputs | {"files": sorted({CONFIG, *files})})
        write_text(folder / CONFIG, self._request.config)

    def _publish(self) -> None:
        """Move a finished draft in. If this is cut short, the next call completes it."""
        draft, earlier = RunFolder(self._draft), RunFolder(self.path)
        if not draft.results.exists():
            return
        if draft.inputs.exists():
            written = (earlier.read_inputs() or {}).get("files", [])
            stale = [name for name in (CONFIG, *OUTPUT_FILES, *MODEL_FILES) if name in written]
            for name in (RESULTS, CHECKPOINT, *stale):
                (self.path / name).unlink(missing_ok=True)
        for name in (INPUTS, CONFIG, *MODEL_FILES, *OUTPUT_FILES):
            if (self._draft / name).exists():
                (self.path / name).parent.mkdir(exist_ok=True)
                shutil.move(self._draft / name, self.path / name)
        draft.checkpoint.unlink(missing_ok=True)
        draft.results.replace(earlier.results)
        shutil.rmtree(self._draft, ignore_errors=True)

    def _check_ownership(self, request: Request) -> list[str]:
        """Refuse to replace a file that no run wrote, or a model by none. Give the run's files."""
        inputs = self.read_inputs()
        written = inputs["files"] if inputs else []
        ours = {INPUTS, RESULTS, CHECKPOINT, *written} if inputs else set()
        names = [INPUTS, RESULTS, CHECKPOINT, CONFIG, *OUTPUT_FILES]
        names += MODEL_FILES if request.saves_model else ()
        foreign = [name for name in names if name not in ours and self._holds(name)]
        if request.saves_model and self.model.is_file():
            foreign.append(self.model.name)
        if foreign:
            raise InputError(
                f"{self.path} holds {abbreviate(foreign)}, which no run there wrote. "
                "Name another --run_dir."
            )
        loses_weights = WEIGHTS in written and self._holds(WEIGHTS) and not request.saves_model
        is_unfinished = self.checkpoint.exists() or (self._draft / CHECKPOINT).exists()
        if loses_weights or (is_unfinished and request.inputs["command"] != "fit"):
            raise InputError(
                f"{self.path} holds another run and its model, which this run would remove without "
                "writing a new one. Name another --run_dir."
            )
        return written

    def _can_resume(self, request: Request) -> bool:
        try:
            self._check_is_same(request)
            check_archive(self.checkpoint)
        except InputError, FileNotFoundError:
            return False
        return True

    def _check_is_same(self, request: Request) -> None:
        """Refuse to carry on, or to repeat a result, under settings or inputs that differ."""
        try:
            config = self.config.read_text("utf-8")
            old, new = binding_settings(config), binding_settings(request.config)
        except (FileNotFoundError, UnicodeError, yaml.YAMLError, AttributeError) as error:
            raise InputError(f"{self.config} is missing or damaged. {REMEDY}") from error
        if new.keys() - old.keys():
            old = binding_settings(request.add_defaults(config))
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        differences = [f"{name} was {old.get(name)}, is {new.get(name)}" for name in changed]
        stored, inputs = self.read_inputs() or {}, request.inputs
        if coarse := stored.get("format") == 1:  # It holds the part of each before its dot.
            inputs = {name: re.sub(r"\.\w+", "", value) for name, value in inputs.items()}
        differences += [
            f"the {name} changed" for name in inputs if inputs[name] != stored.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {abbreviate(differences, 3)}. {REMEDY}"
            )
        if coarse:
            log.warning("%s records its images by name and size alone. These match.", self.inputs)


def headline(scores: dict[str, float]) -> str:
    """The H-score where there are unknown classes, and otherwise the accuracy."""
    return "h_score" if "h_score" in scores else "accuracy"


def binding_settings(config: str) -> dict[str, Any]:
    """The settings in a resolved config that decide the result, under dotted names."""
    return {
        name: value
        for name, value in flatten(yaml.safe_load(config))
        if any(fnmatch(name, pattern) for pattern in BINDING_TRAINER_SETTINGS)
        or not any(fnmatch(name, pattern) for pattern in FREE_SETTINGS)
    }


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Name each leaf of nested mappings by its dotted path.

    >>> dict(flatten({"model": {"lr": 0.1, "loss": {}}}))
    {'model.lr': 0.1, 'model.loss': {}}
    """
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
