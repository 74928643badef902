"""What must be known about a run's labels to read its scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfda.data.image_set import ImageSet, Mismatches
from sfda.reporting.record import Record
from sfda.types import NO_LABEL

_ORDER_FIX = (
    "Check the order of the model's classes (--model.class_names) and what the data's numbers "
    "stand for (--data.class_order)."
)


def label_facts(record: Record, images: ImageSet) -> dict[str, Any]:
    """The entries of results.json that ``label_notes`` reads."""
    has_truth, unadapted = "truth" in record.columns, record.unadapted
    facts: dict[str, Any] = {
        "n_scored": int((record["truth"] > NO_LABEL).sum()) if has_truth else 0,
        "n_given": images.n_given,
        **images.mismatches(record.class_names)._asdict(),
    }
    if unadapted is not None:
        changed = record["labels"] != unadapted
        facts["share_changed"] = int(changed.sum()) / max(len(changed), 1)
    answers = record["labels"] if unadapted is None else unadapted
    if facts["n_scored"] and (hint := _order_hint(record.class_names, record["truth"], answers)):
        facts["order_hint"] = hint
    return facts


def label_notes(results: dict[str, Any]) -> list[str]:
    """Sentences to stand under a run's scores."""
    total, notes = results["n_samples"], []
    scored, given = results.get("n_scored", total), results.get("n_given")
    if 0 < scored < total:
        notes.append(f"The scores rest on the labels of {scored} of the {total} images.")
    if given:
        notes.append(f"The run was given {given} labels, and no score counts those images.")
    notes += Mismatches(*(results.get(name, []) for name in Mismatches._fields)).sentences()
    if hint := results.get("order_hint"):
        notes.append(hint)
    if changed := results.get("share_changed"):
        notes.append(
            f"{changed:.1%} of the predictions differ from the unadapted model's likeliest class, "
            f"so the accuracy changed by {100 * changed:.1f} points at most."
            + ("" if scored else " `sfda review RUN --purpose verdict` starts to measure it.")
        )
    return notes


def _order_hint(names: Sequence[str], truth: Tensor, answers: Tensor) -> str | None:
    """Say so if the predictions miss the labels as they would under a wrong class order."""
    known = (truth > NO_LABEL) & (truth < len(names))
    if not known.any():
        return f"No image is of a class of the model. If some should be: {_ORDER_FIX}"
    answered = known & (answers < len(names))
    if (total := int(answered.sum())) < 10:
        return None
    pairs, counts = torch.stack([truth, answers])[:, answered].unique(dim=1, return_counts=True)
    right = int(counts[pairs[0] == pairs[1]].sum())
    # At most this many would be right under the best renaming of the classes.
    renamed = min(
        int(counts.new_zeros(len(names)).scatter_reduce(0, side, counts, "amax").sum())
        for side in pairs
    )
    if right > 0.05 * total and renamed - right < max(0.25 * total, 10):
        return None
    label, answer = pairs[:, counts.masked_fill(pairs[0] == pairs[1], 0).argmax()].tolist()
    return (
        f"Only {right / total:.0%} of the predicted classes are right, and images of "
        f"{names[label]} are often called {names[answer]}. {_ORDER_FIX}"
    )
