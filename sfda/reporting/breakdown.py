"""A finished run's answers, broken down for the report and for W&B."""

from collections import Counter
from typing import NamedTuple

import torch
from PIL import Image

from sfda._utils.errors import InputError
from sfda.data import ImageSet
from sfda.reporting.record import Record
from sfda.types import NO_LABEL, UNKNOWN

BINS = 25
GALLERY_ROW = 12
THUMBNAIL_SIDE = 128


class ClassRow(NamedTuple):
    """One class. What needs labels or the source model is None without them."""

    name: str
    answers: int  # How often it was the answer.
    images: int | None
    accuracy: float | None
    source_accuracy: float | None


class Example(NamedTuple):
    """One image of the gallery."""

    thumbnail: Image.Image
    path: str
    answer: str
    truth: str | None
    unknown_score: float


class Breakdown:
    """Tables and examples from a run's ``record`` of the ``images``."""

    def __init__(self, record: Record, images: ImageSet) -> None:
        self.record, self.images = record, images
        self.names = [*record.class_names, UNKNOWN]
        self.unknown = len(record.class_names)
        self.answers, self.scores = record["labels"], record["unknown_score"]
        self.labelled = "truth" in record.columns
        unlabelled = torch.full_like(self.answers, NO_LABEL)
        self.truth = record["truth"].clamp(max=self.unknown) if self.labelled else unlabelled

    def classes(self) -> list[ClassRow]:
        """A row for each class that occurs among the labels or the answers."""
        own, source = self.record.per_class(), self.record.per_class("source_")
        counts = self.answers.bincount(minlength=len(self.names)).tolist()
        rows = []
        for name, count in zip(self.names, counts, strict=True):
            scores, before = own.get(name, {}), source.get(name, {}).get("accuracy")
            rows.append(ClassRow(name, count, scores.get("n"), scores.get("accuracy"), before))
        return [row for row in rows if row.answers or row.images]

    def confusions(self) -> list[tuple[str, str, int]]:
        """The confusion matrix without its zeros, as (truth, answer, images), largest first."""
        size = len(self.names)
        pairs = (self.truth * size + self.answers)[self.truth > NO_LABEL]
        counts = Counter(pairs.tolist()).most_common()
        return [(self.names[pair // size], self.names[pair % size], n) for pair, n in counts]

    def histograms(self) -> dict[str, list[int]]:
        """Unknown scores in equal bins over [0, 1]: by the truth, or else by the answer."""
        if self.labelled:
            new = self.truth == self.unknown
            groups = {"known classes": (self.truth > NO_LABEL) & ~new, "new classes": new}
            groups["unlabelled"] = self.truth == NO_LABEL
        else:
            rejected = self.answers == self.unknown
            groups = {"given a class": ~rejected, "rejected": rejected}
        bins = (self.scores.nan_to_num(1) * BINS).long().clamp(0, BINS - 1)
        return {
            name: bins[rows].bincount(minlength=BINS).tolist()
            for name, rows in groups.items()
            if rows.any()
        }

    def gallery(self) -> dict[str, list[Example]]:
        """The surest images on each side of the threshold, and those closest to it."""
        order = self.scores.argsort(stable=True)
        rejected = self.answers[order] == self.unknown
        known, unknown = order[~rejected], order[rejected]
        half = GALLERY_ROW // 2
        from_known = min(len(known), max(half, GALLERY_ROW - len(unknown)))
        doubtful = torch.cat([known[len(known) - from_known :], unknown])
        chosen = {
            "Surest known": self._classes_in_turn(known),
            "Surest unknown": unknown.flip(0),
            "Most doubtful": doubtful,
        }
        ids = self.record.ids
        return {
            title: [e for row in rows[:GALLERY_ROW].tolist() if (e := self._example(row, ids[row]))]
            for title, rows in chosen.items()
            if len(rows)
        }

    def _classes_in_turn(self, rows: torch.Tensor) -> torch.Tensor:
        """Put each class's first row ahead of any second one, or one class would fill the row."""
        classes, places = self.answers[rows].sort(stable=True)
        turns = torch.empty_like(rows)
        turns[places] = torch.arange(len(rows)) - torch.searchsorted(classes, classes)
        return rows[turns.argsort(stable=True)]

    def _example(self, row: int, sample: int) -> Example | None:
        try:
            pixels = self.images.read(sample, THUMBNAIL_SIDE)
        except InputError:
            return None  # A file that has gone since it was answered must not cost the run.
        image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        truth = self.names[self.truth[row]] if self.truth[row] > NO_LABEL else None
        answer, score = self.names[self.answers[row]], self.scores[row].item()
        return Example(image, self.images.paths[sample], answer, truth, score)
