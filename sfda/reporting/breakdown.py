"""A finished run's predictions, broken down for the report and for W&B."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from PIL import Image

from sfda._utils.errors import InputError
from sfda.data import ImageSet
from sfda.memory.sampled_clustering import cluster_points
from sfda.metrics import PerClassAccuracy
from sfda.reporting.record import Record
from sfda.types import NO_LABEL, UNKNOWN

BINS = 25
GALLERY_ROW = 12
THUMBNAIL_SIDE = 128
MOST_CLUSTERS = 8


class ClassRow(NamedTuple):
    """One class. What needs labels or the source model is None without them."""

    name: str
    predictions: int  # How often it was predicted.
    images: int | None
    accuracy: float | None
    source_accuracy: float | None


class Example(NamedTuple):
    """One image of the gallery."""

    thumbnail: Image.Image
    path: str
    prediction: str
    truth: str | None
    unknown_score: float


class Cluster(NamedTuple):
    """Rejected images that look alike."""

    size: int
    examples: list[Example]  # Those nearest to its centre.
    commonest: tuple[str, int] | None  # With labels: its commonest class, and that one's images.


class Breakdown:
    """Tables and examples from a run's ``record`` of the ``images``."""

    def __init__(self, record: Record, images: ImageSet) -> None:
        self.record, self.images, self.ids = record, images, record.ids
        self.names = [*record.class_names, UNKNOWN]
        self.unknown = len(record.class_names)
        self.predicted, self.scores = record["labels"], record["unknown_score"]
        self.labelled = "truth" in record.columns
        unlabelled = torch.full_like(self.predicted, NO_LABEL)
        self.truth = record["truth"].clamp(max=self.unknown) if self.labelled else unlabelled

    def classes(self) -> list[ClassRow]:
        """A row for each class that occurs among the labels or the predictions."""
        own, source = self.record.per_class(), self._source_accuracies()
        counts = self.predicted.bincount(minlength=len(self.names)).tolist()
        rows = []
        for name, count in zip(self.names, counts, strict=True):
            scores, before = own.get(name, {}), source.get(name)
            rows.append(ClassRow(name, count, scores.get("n"), scores.get("accuracy"), before))
        return [row for row in rows if row.predictions or row.images]

    def confusions(self) -> list[tuple[str, str, int]]:
        """The confusion matrix without its zeros, as (truth, prediction, images), largest first."""
        size = len(self.names)
        pairs = (self.truth * size + self.predicted)[self.truth > NO_LABEL]
        counts = Counter(pairs.tolist()).most_common()
        return [(self.names[pair // size], self.names[pair % size], n) for pair, n in counts]

    def histograms(self) -> dict[str, list[int]]:
        """Unknown scores in equal bins over [0, 1]: by the truth, or else by the prediction."""
        if self.labelled:
            new = self.truth == self.unknown
            groups = {"known classes": (self.truth > NO_LABEL) & ~new, "new classes": new}
            groups["unlabelled"] = self.truth == NO_LABEL
        else:
            rejected = self.predicted == self.unknown
            groups = {"given a class": ~rejected, "rejected": rejected}
        bins = (self.scores.nan_to_num(1) * BINS).long().clamp(0, BINS - 1)
        return {
            name: bins[rows].bincount(minlength=BINS).tolist()
            for name, rows in groups.items()
            if rows.any()
        }

    def gallery(self) -> dict[str, list[Example]]:
        """The most confident images on each side of the threshold, and those closest to it."""
        order = self.scores.argsort(stable=True)
        rejected = self.predicted[order] == self.unknown
        known, unknown = order[~rejected], order[rejected]
        half = GALLERY_ROW // 2
        from_known = min(len(known), max(half, GALLERY_ROW - len(unknown)))
        doubtful = torch.cat([known[len(known) - from_known :], unknown])
        chosen = {
            "Surest known": self._classes_in_turn(known),
            "Surest unknown": unknown.flip(0),
            "Most doubtful": doubtful,
        }
        return {title: self._examples(rows) for title, rows in chosen.items() if len(rows)}

    def clusters(self) -> list[Cluster]:
        """The rejected images in k-means clusters of their embeddings, the largest first."""
        if "embeddings" not in self.record.columns:
            return []
        rows = (self.predicted == self.unknown).nonzero()[:, 0]
        if len(rows) <= GALLERY_ROW:
            return []  # The gallery shows them all.
        points = self.record.columns["embeddings"][torch.tensor(self.ids)[rows]].cpu()
        centres, assignment = cluster_points(points, min(MOST_CLUSTERS, math.isqrt(len(rows) // 3)))
        # In blocks, since a long stream's points would be large in float32.
        blocks = zip(points.split(4096), assignment.split(4096), strict=True)
        distances = torch.cat([(block - centres[own]).norm(dim=1) for block, own in blocks])
        order = distances.argsort(stable=True)
        clusters = []
        for index, size in Counter(assignment.tolist()).most_common():
            members = rows[order[assignment[order] == index]]
            names = (self.images.classes[self.ids[row]] for row in members.tolist())
            commonest = Counter(filter(None, names)).most_common(1)
            examples = self._examples(members)
            clusters.append(Cluster(size, examples, commonest[0] if commonest else None))
        return clusters

    def _source_accuracies(self) -> dict[str, float]:
        """By class. Where no image is unknown, they are those of the source model's argmax."""
        if not self.labelled or "source_labels" not in self.record.columns:
            return {}
        closed = (self.truth < self.unknown).all()
        metric = PerClassAccuracy(self.unknown, sync_on_compute=False)
        argmax = self.record.unadapted if closed else None
        metric.update(self.record["source_labels"] if argmax is None else argmax, self.truth)
        pairs = zip(self.names, metric.compute().tolist(), strict=True)
        return {name: accuracy for name, accuracy in pairs if not math.isnan(accuracy)}

    def _examples(self, rows: torch.Tensor) -> list[Example]:
        found = (self._example(row, self.ids[row]) for row in rows[:GALLERY_ROW].tolist())
        return [example for example in found if example]

    def _classes_in_turn(self, rows: torch.Tensor) -> torch.Tensor:
        """Put each class's first row ahead of any second one, or one class would fill the row."""
        classes, places = self.predicted[rows].sort(stable=True)
        turns = torch.empty_like(rows)
        turns[places] = torch.arange(len(rows)) - torch.searchsorted(classes, classes)
        return rows[turns.argsort(stable=True)]

    def _example(self, row: int, sample: int) -> Example | None:
        try:
            pixels = self.images.read(sample, THUMBNAIL_SIDE)
        except InputError:
            return None  # A file that has gone since it was predicted must not cost the run.
        image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        truth = self.names[self.truth[row]] if self.truth[row] > NO_LABEL else None
        predicted, score = self.names[self.predicted[row]], self.scores[row].item()
        return Example(image, self.images.paths[sample], predicted, truth, score)
