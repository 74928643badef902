"""Whether adapting helped, from the labels of a random sample of the predictions that it changed.

Only the images on which two models differ can change the accuracy. If those are a share d, and of n
drawn at random b are right only after adapting and c only before, the gain is d·(b − c)/n.
"""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sfda._utils.errors import InputError, abbreviate
from sfda.labelling.finished_run import Entry, FinishedRun
from sfda.labelling.sheet import check_consistent, clean_labels
from sfda.types import UNKNOWN

Z_95 = 1.96


class Verdict(NamedTuple):
    """The counts that decide a gain in accuracy.

    Example:
        >>> verdict = Verdict(images=1000, changed=300, better=30, worse=10, neither=10)
        >>> round(verdict.gain, 3), [round(end, 3) for end in verdict.interval]
        (0.12, [0.053, 0.179])
    """

    images: int
    changed: int  # Of those, how many got another prediction than the unadapted model's.
    better: int  # Of the sample of these, how many are right only after adapting,
    worse: int  # only before,
    neither: int  # wrong both times,
    skipped: int = 0  # and left without a label.

    @property
    def labelled(self) -> int:
        return self.better + self.worse + self.neither

    @property
    def gain(self) -> float:
        return self.changed / self.images * (self.better - self.worse) / max(self.labelled, 1)

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%. People skip the hard images, so each end takes the skipped ones against it."""
        low = self._end(self.better, self.worse + self.skipped, -Z_95)
        high = self._end(self.better + self.skipped, self.worse, Z_95)
        return min(low, self.gain), max(high, self.gain)

    def _end(self, better: int, worse: int, z: float) -> float:
        """The sample's images count as they are; only the others' mean is uncertain.

        One more image on each side keeps a one-sided sample from looking certain, and half an
        image more in the margin allows for the counts being whole.
        """
        drawn = self.labelled + self.skipped
        others, size = self.changed - drawn, drawn + 2
        mean = (better - worse) / size
        variance = (better + worse + 2) / size - mean**2
        spread = math.sqrt(variance * others * (1 + others / size))
        margin = abs(z) * spread + max(others / size, 1) / 2
        rest = min(max(others * mean + math.copysign(margin, z), -others), others)
        return (better - worse + rest) / self.images

    def __str__(self) -> str:
        low, high = self.interval
        if low > 0 or high < 0:
            finding = "Adapting helped." if low > 0 else "Adapting did harm."
        elif self.labelled == self.changed:
            finding = "Adapting left the accuracy as it was."
        else:
            finding = "These labels cannot tell whether adapting helped; more would narrow it down."
        skipped = f" Skipped, which widens the interval: {self.skipped}." if self.skipped else ""
        return (
            f"Gain in accuracy over the unadapted model: {_points(self.gain)} points "
            f"(95% interval {_points(low)} to {_points(high)}).\n{finding}\n"
            f"The two differ on {self.changed} of {self.images} images. Of the {self.labelled} "
            f"that you labelled, {self.better} are right only after adapting, {self.worse} only "
            f"before, and {self.neither} neither time.{skipped}"
        )


def judge(run: FinishedRun, sheets: Sequence[str | Path]) -> Verdict:
    """Compare a run's predictions with the unadapted model's, on the labels of its own sample."""
    labels = sample_labels(run, [entry for sheet in sheets for entry in run.entries(sheet)])
    if not labels:
        raise InputError(
            f"There are no labels in {abbreviate(sheets)}. Name the copy that you saved."
        )
    order, classes = draw_order(run), set(run.class_names)
    outcomes = []
    for row, label in zip(order, labels, strict=False):
        truth = label if label in classes else UNKNOWN
        if label is not None:
            outcomes.append((run.predictions[row] == truth) - (run.unadapted[row] == truth))
    better, worse, neither = map(outcomes.count, (1, -1, 0))
    return Verdict(len(_judged_rows(run)), len(order), better, worse, neither, labels.count(None))


def draw_order(run: FinishedRun) -> list[int]:
    """The rows whose prediction changed, in a random order that the predictions alone decide.

    A sample is the start of it. So nothing need be stored to recognise one, and rounds add up.
    """
    if not run.unadapted:
        raise InputError(f"{run.folder.path} adapted nothing. A verdict is on a run of `sfda fit`.")
    seed = hashlib.sha256(ascii((run.paths, run.predictions, run.unadapted)).encode()).digest()
    changed = [row for row in _judged_rows(run) if run.predictions[row] != run.unadapted[row]]
    return sorted(changed, key=lambda row: hashlib.sha256(seed + row.to_bytes(8)).digest())


def sample_labels(run: FinishedRun, entries: Sequence[Entry]) -> list[str | None]:
    """The labels along ``draw_order``, up to the last. Any other choice of images is refused."""
    order = draw_order(run)
    draw = "Label the sample of `sfda review RUN --purpose verdict`, and keep all of its rows."
    if learnt := [p for p, rows, _ in entries if run.given and any(run.given[r] for r in rows)]:
        raise InputError(
            f"The run learnt from these labels, so they cannot judge it: {abbreviate(learnt, 3)}. "
            + draw
        )
    listed = {row for _, rows, _ in entries for row in rows}
    size = next((place for place, row in enumerate(order) if row not in listed), len(order))
    sample = set(order[:size])
    if stray := [path for path, rows, label in entries if label and sample.isdisjoint(rows)]:
        lacks = f"lacks {run.paths[order[size]]} and " if 0 < size < len(order) else ""
        raise InputError(
            f"These labels are not a random sample of this run's changed predictions: the sheet "
            f"{lacks}has {abbreviate(stray, 3)}. {draw}"
        )
    names = clean_labels([label for _, _, label in entries], run.class_names)
    labelled = [
        (row, name)
        for (_, rows, _), name in zip(entries, names, strict=True)
        if name
        for row in rows
    ]
    check_consistent([(run.paths[row], name) for row, name in labelled])
    labels = list(map(dict(labelled).get, order[:size]))
    while labels and labels[-1] is None:
        labels.pop()
    return labels


def _judged_rows(run: FinishedRun) -> list[int]:
    """The images that were readable, and whose labels the run was not given."""
    given = run.given or [""] * len(run.paths)
    return [row for row, answer in enumerate(run.predictions) if answer and not given[row]]


def _points(share: float) -> str:
    """One decimal, or as many as keep a small gain from reading as none."""
    return format(100 * share, "+.1g" if 0 < abs(share) < 0.001 else "+.1f")
