"""What is shown of a run, and under what names: in the terminal, the report and W&B alike."""

from dataclasses import dataclass
from typing import Any

SCORES = {
    "h_score": "H-score",
    "known_accuracy": "Known classes (mean)",
    "unknown_accuracy": "Unknown rejected",
    "accuracy": "Accuracy",
    "unknown_auroc": "Unknown AUROC",
}
PROTOCOLS = {"online": "Adapted, online", "offline": "Final model", "frozen": "Model"}
SOURCE = "source model"


def caveats(results: dict[str, Any]) -> list[str]:
    """What must stand beside a run's scores."""
    skipped = results.get("updates", {}).get("non-finite")
    notes = {
        "The method read true labels.": results["oracle"],
        "The method read source prototypes.": results["uses_source"],
        f"{skipped} batches gave numbers that were not finite, and made no update.": skipped,
    }
    return [note for note, holds in notes.items() if holds]


@dataclass(frozen=True)
class Panel:
    """One chart against the images seen.

    Args:
        title: Its heading.
        lines: The legend's name for each key. A key that ends in "/" stands for all below it.
        note: How to read it.
        shares: Whether its values lie in [0, 1].
    """

    title: str
    lines: dict[str, str]
    note: str = ""
    shares: bool = True


def _score(name: str) -> Panel:
    groups = {"online": "online", "test": "model", "source": SOURCE}
    groups |= {"target": "after the epoch", "holdout": "held out"}
    return Panel(SCORES[name], {f"{group}/{name}": label for group, label in groups.items()})


SECTIONS = {
    "Scores": [_score(name) for name in SCORES if name != "unknown_auroc"],
    "Learning": [
        Panel("Loss terms", {"loss/": ""}, "Each with its weight.", shares=False),
        Panel(
            "Pseudo-labels",
            {"pseudo/quantity": "quantity", "pseudo/quality": "quality"},
            "The share of images selected, and of those, the share labelled rightly.",
        ),
        Panel("Images per second", {"images_per_second": "mean so far"}, shares=False),
    ],
    "Health": [
        Panel(
            "Classes in use",
            {"health/class_spread": "model", "health/source_class_spread": SOURCE},
            "The spread of the latest answers; 1 is a single class.",
            shares=False,
        ),
        Panel(
            "Answers",
            {"share_unknown": "unknown", "health/source_agreement": "same as the source model"},
            "Shares of the latest images.",
        ),
        Panel(
            "Weight drift",
            {"health/weight_drift": "drift"},
            "The trained weights' distance from their start, over their length.",
            shares=False,
        ),
        Panel(
            "Skipped steps",
            {"health/skipped_steps": "so far"},
            "Batches with nothing to learn from, or with numbers that were not finite.",
            shares=False,
        ),
    ],
}
