"""What a run said about each image."""

import csv
import heapq
import io
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from sfda._utils.files import as_cell, atomic_write
from sfda.metrics import Scores, UnknownAUROC, defined
from sfda.types import UNKNOWN, Step


class Record:
    """Columns with one row per sample id. They stay on the device until they are read.

    Args:
        size: The number of images.
        class_names: The source classes.
        keep_outputs: Also keep each image's probabilities and features.
    """

    def __init__(self, size: int, class_names: Sequence[str], keep_outputs: bool = False) -> None:
        self.size, self.class_names, self.keep_outputs = size, class_names, keep_outputs
        self.columns: dict[str, Tensor] = {}
        self.unreadable: list[int] = []

    def add(self, step: Step) -> None:
        """Store the answer, and with it the true labels and the source model's answer."""
        values = step.prediction._asdict()
        if self.keep_outputs:
            values |= {"probabilities": step.outputs.probs, "features": step.outputs.features}
        if step.source_prediction is not None:
            values |= {f"source_{k}": v for k, v in step.source_prediction._asdict().items()}
        if step.labels is not None:
            values["truth"] = step.labels
        values["seen"] = torch.ones_like(step.outputs.ids, dtype=torch.bool)
        for name, rows in values.items():
            if name not in self.columns:
                self.columns[name] = rows.new_zeros(self.size, *rows.shape[1:])
            self.columns[name].index_copy_(0, step.outputs.ids, rows)

    def fill(self, steps: Iterable[Step]) -> Self:
        for step in steps:
            self.add(step)
        return self

    def set_aside(self, ids: Collection[int]) -> None:
        """Withdraw the answers for unreadable images. In the files, they keep an empty row."""
        seen = self.columns["seen"]
        self.unreadable = [sample for sample in sorted(ids) if seen[sample]]
        seen[self.unreadable] = False

    def __len__(self) -> int:
        return int(self.columns["seen"].sum())

    def __getitem__(self, name: str) -> Tensor:
        """A column's rows for the images that were answered, in stream order, on the host."""
        return self.columns[name][self.columns["seen"]].cpu()

    @property
    def ids(self) -> list[int]:
        return self.columns["seen"].nonzero()[:, 0].tolist()

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """The scores that the labels define; with the prefix "source_", the source model's."""
        if not self._can_score(prefix):
            return {}
        auroc = UnknownAUROC(len(self.class_names), sync_on_compute=False)
        auroc.update(self[f"{prefix}unknown_score"], self["truth"])
        return defined(self._scores(prefix).compute() | {"unknown_auroc": auroc.compute()})

    def per_class(self, prefix: str = "") -> dict[str, dict[str, Any]]:
        if not self._can_score(prefix):
            return {}
        scores, names = self._scores(prefix), [*self.class_names, UNKNOWN]
        counts = zip(names, scores.correct.tolist(), scores.total.tolist(), strict=True)
        return {name: {"n": n, "accuracy": right / n} for name, right, n in counts if n}

    def write_predictions(self, path: Path, image_paths: Sequence[str]) -> None:
        names = [as_cell(name) for name in (*self.class_names, UNKNOWN)]
        columns = (self[name].tolist() for name in ("labels", "confidence", "unknown_score"))
        answers = (
            (sample, names[label], f"{confidence:.6f}", f"{score:.6f}")
            for sample, label, confidence, score in zip(self.ids, *columns, strict=True)
        )
        blanks = ((sample, "", "", "") for sample in self.unreadable)
        with atomic_write(path) as file:
            text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
            writer = csv.writer(text)
            writer.writerow(["path", "prediction", "confidence", "unknown_score"])
            for sample, *cells in heapq.merge(answers, blanks):
                writer.writerow([as_cell(image_paths[sample], guard="./"), *cells])
            text.detach()

    def write_outputs(self, path: Path) -> None:
        rows = torch.tensor(sorted(self.ids + self.unreadable))
        blank = ~self.columns["seen"].cpu()[rows, None]
        tensors = {
            name: self.columns[name].cpu()[rows].masked_fill(blank, torch.nan)
            for name in ("probabilities", "features")
        }
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(tensors, metadata={"format": "1"}))

    def _can_score(self, prefix: str) -> bool:
        return "truth" in self.columns and f"{prefix}labels" in self.columns

    def _scores(self, prefix: str) -> Scores:
        scores = Scores(len(self.class_names), sync_on_compute=False)
        scores.update(self[f"{prefix}labels"], self["truth"])
        return scores
