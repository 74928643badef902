"""What a run said about each image."""

import csv
import heapq
import io
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.files import as_cell, atomic_write
from sfda.metrics import Scores, UnknownAUROC, argmax_scores, defined
from sfda.predictors import EntropyPredictor
from sfda.types import UNKNOWN, Outputs, Prediction, Step

EMBEDDINGS_FORMAT = 1
MOST_COLUMNS, FEWEST_COLUMNS = 512, 64
EMBEDDING_BYTES = 2**27  # A longer stream gets fewer columns, so that its record stays this small.


class Record:
    """Columns with one row per sample id. They stay on the device until they are read.

    Args:
        size: The number of images.
        class_names: The source classes.
        keep_outputs: Also keep each image's probabilities and features.
        predictor: Given the run's predictor, keep an embedding of each image: the predictor's own
            if it has a method ``embed(outputs)``, and otherwise the student's.
    """

    def __init__(
        self,
        size: int,
        class_names: Sequence[str],
        keep_outputs: bool = False,
        predictor: object | None = None,
    ) -> None:
        self.size, self.class_names, self.keep_outputs = size, class_names, keep_outputs
        self.predictor = predictor
        self.columns: dict[str, Tensor] = {}
        self.unreadable: list[int] = []

    def add(self, step: Step) -> None:
        """Store the answer, the true labels, and the source model's and zero-shot answers."""
        values = _columns_of(step.prediction)
        if self.keep_outputs:
            values |= {"probabilities": step.outputs.probs, "features": step.outputs.features}
        if self.predictor is not None:
            values["embeddings"] = self._embed(step.outputs)
        if step.source_prediction is not None:
            values |= {f"source_{k}": v for k, v in _columns_of(step.source_prediction).items()}
        if (guide := step.outputs.views.get("guide")) is not None and guide.num_classes:
            zero_shot = EntropyPredictor(0.5)(guide)
            values |= {f"zero_shot_{k}": v for k, v in _columns_of(zero_shot).items()}
        if step.labels is not None:
            values["truth"] = step.labels
        values["seen"] = torch.ones_like(step.outputs.ids, dtype=torch.bool)
        is_first = not self.columns
        for name, rows in values.items():
            if name not in self.columns:
                # A checkpoint of format 1 lacks some columns. Only in embeddings is zero "absent".
                if rows is None or not (is_first or name == "embeddings"):
                    continue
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

    @property
    def unadapted(self) -> Tensor | None:
        """What the source model alone predicts: its likeliest class, since it rejects nothing."""
        found = [name for name in ("source_argmax", "source_labels") if name in self.columns]
        return self[found[0]] if found else None

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """The scores that the labels define. A baseline's prefix is "source_" or "zero_shot_"."""
        if not self._can_score(prefix):
            return {}
        auroc = UnknownAUROC(len(self.class_names), sync_on_compute=False)
        auroc.update(self[f"{prefix}unknown_score"], self["truth"])
        scores = self._scores(prefix).compute() | {"unknown_auroc": auroc.compute()}
        if f"{prefix}argmax" in self.columns:
            scores |= argmax_scores(self[f"{prefix}argmax"], self["truth"], len(self.class_names))
        return defined(scores)

    def per_class(self, prefix: str = "") -> dict[str, dict[str, Any]]:
        if not self._can_score(prefix):
            return {}
        scores, names = self._scores(prefix), [*self.class_names, UNKNOWN]
        counts = zip(names, scores.correct.tolist(), scores.total.tolist(), strict=True)
        return {name: {"n": n, "accuracy": right / n} for name, right, n in counts if n}

    def write_predictions(
        self, path: Path, image_paths: Sequence[str], given: Mapping[str, str] | None = None
    ) -> None:
        """Write a row for each image. ``given`` holds, by path, the labels that the run learnt."""
        names = [as_cell(name) for name in (*self.class_names, UNKNOWN)]
        columns: dict[str, Iterable[str]] = {
            "prediction": map(names.__getitem__, self["labels"].tolist()),
            "confidence": map("{:.6f}".format, self["confidence"].tolist()),
            "unknown_score": map("{:.6f}".format, self["unknown_score"].tolist()),
        }
        if (unadapted := self.unadapted) is not None:
            columns["source_prediction"] = map(names.__getitem__, unadapted.tolist())
        if given:
            columns["given_label"] = (as_cell(given.get(image_paths[i], "")) for i in self.ids)
        answers = zip(self.ids, *columns.values(), strict=True)
        blanks = ((sample, *[""] * len(columns)) for sample in self.unreadable)
        with atomic_write(path) as file:
            text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
            writer = csv.writer(text)
            writer.writerow(["path", *columns])
            for sample, *cells in heapq.merge(answers, blanks):
                writer.writerow([as_cell(image_paths[sample], guard="./"), *cells])
            text.detach()

    def write_outputs(self, path: Path) -> None:
        tensors = {name: self._rows(name, torch.nan) for name in ("probabilities", "features")}
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(tensors, metadata={"format": "1"}))

    def write_embeddings(self, path: Path) -> None:
        """Write what ``sfda review`` reads: the embeddings, and the names of the classes."""
        tensors = {"embeddings": self._rows("embeddings", 0)}
        facts = {"format": str(EMBEDDINGS_FORMAT), "class_names": json.dumps([*self.class_names])}
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(tensors, metadata=facts))

    def _rows(self, name: str, blank: float) -> Tensor:
        """A column in the rows of predictions.csv, with ``blank`` for the unreadable images."""
        if len(self) == self.size:
            return self.columns[name].cpu()
        rows = torch.tensor(sorted(self.ids + self.unreadable))
        unanswered = ~self.columns["seen"].cpu()[rows, None]
        return self.columns[name].cpu()[rows].masked_fill_(unanswered, blank)

    @torch.no_grad()
    def _embed(self, outputs: Outputs) -> Tensor:
        """Unit rows in float16, randomly projected if they are too wide."""
        width = max(FEWEST_COLUMNS, EMBEDDING_BYTES // (2 * self.size))
        if embed := getattr(self.predictor, "embed", None):
            embeddings = embed(outputs).float()
        else:
            embeddings, width = outputs.embeddings, min(width, MOST_COLUMNS)
        if embeddings.shape[1] > width:
            embeddings = embeddings @ _projection(embeddings.shape[1], width, embeddings.device)
        return F.normalize(embeddings, dim=1).nan_to_num(0).half()

    def _can_score(self, prefix: str) -> bool:
        return "truth" in self.columns and f"{prefix}labels" in self.columns

    def _scores(self, prefix: str) -> Scores:
        scores = Scores(len(self.class_names), sync_on_compute=False)
        scores.update(self[f"{prefix}labels"], self["truth"])
        return scores


def _columns_of(prediction: Prediction) -> dict[str, Any]:
    return prediction._asdict() | {"argmax": prediction.argmax}


@lru_cache(maxsize=1)
def _projection(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)).to(device)
