"""The folder that is the record of one run."""

import shutil
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import read_json, write_json, write_text

RESULTS_FORMAT = 1
INPUTS_FORMAT = 1

# Settings that change no result, so a run may resume with others.
FREE_SETTINGS = ("checkpoint_minutes", "report", "wandb", "wandb.*", "data.num_workers",
                 "data.cache_mb", "trainer.*")  # fmt: skip
BINDING_TRAINER_SETTINGS = (
    "trainer.max_*",
    "trainer.min_*",
    "trainer.limit_*",
    "trainer.precision",
    "trainer.fast_dev_run",
)


class RunFolder:
    """A run is finished once ``results.json`` exists; until then, its checkpoint resumes it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.inputs = self.path / "inputs.json"
        self.checkpoint = self.path / "checkpoint.ckpt"
        self.model = self.path / "model"
        self.predictions = self.path / "predictions.csv"
        self.outputs = self.path / "outputs.safetensors"
        self.curves = self.path / "metrics.csv"
        self.report = self.path / "report.html"
        self.results = self.path / "results.json"

    def read_results(self) -> dict[str, Any] | None:
        return read_json(self.results, RESULTS_FORMAT) if self.results.exists() else None

    def check_is_ours(self) -> None:
        """Refuse a place where a run would replace something that no run wrote."""
        if self.path.is_file():
            raise InputError(f"The run folder {self.path} is a file.")
        if not self.inputs.exists() and (found := [f.name for f in self._files() if f.exists()]):
            raise InputError(
                f"{self.path} holds {abbreviate(found)} but no run. Name another --run_dir."
            )

    def check_is_same(self, config: str, inputs: Mapping[str, str]) -> None:
        """Refuse to carry on, or to repeat a result, under settings or inputs that differ."""
        if not (self.checkpoint.exists() or self.results.exists()):
            return
        old, new = (binding_settings(text) for text in (self.config.read_text("utf-8"), config))
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        differences = [f"{name} was {old.get(name)}, is {new.get(name)}" for name in changed]
        stored = read_json(self.inputs, INPUTS_FORMAT)
        differences += [
            f"the {name} changed" for name in inputs if inputs[name] != stored.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {abbreviate(differences, 3)}. "
                "Name another --run_dir, or pass --overwrite."
            )

    def start(self, config: str, inputs: Mapping[str, str], overwrite: bool) -> None:
        for file in self._files() if overwrite else ():
            if file.is_dir():
                shutil.rmtree(file)
            file.unlink(missing_ok=True)
        write_json(self.inputs, {"format": INPUTS_FORMAT, **inputs})
        write_text(self.config, config)

    def finish(self, results: dict[str, Any]) -> None:
        write_json(self.results, {"format": RESULTS_FORMAT, **results})
        self.checkpoint.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        """What a run writes, starting with the two that mark it as finished or resumable."""
        return [self.results, self.checkpoint, self.model, self.predictions, self.outputs,
                self.curves, self.report, self.config]  # fmt: skip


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
