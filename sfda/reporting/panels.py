"""What is shown of a run, and under what names: in the terminal, the report and W&B alike."""

from dataclasses import dataclass
from typing import Any

SCORES = {
    "h_score": "H-score",
    "known_accuracy": "Known classes (mean)",
    "unknown_accuracy": "Unknown rejected",
    "accuracy": "Accuracy",
    "argmax_accuracy": "Argmax on known",
    "unknown_auroc": "Unknown AUROC",
}
PROTOCOLS = {"online": "Adapted, online", "offline": "Final model", "frozen": "Model"}
SOURCE = "source model"


def shown_scores(
    results: dict[str, Any], group: str, baseline: str = "source"
) -> tuple[dict, dict]:
    """A group of scores and a baseline's, as they are shown side by side.

    Where no image is unknown, the baseline's are those of its argmax. The argmax has a line of
    its own only where some other score counts rejections.
    """
    own, source = (dict(results.get(key) or {}) for key in (group, f"{baseline}_{group}"))
    if "unknown_accuracy" not in own:
        if "argmax_accuracy" in source:
            source |= {name: source[f"argmax_{name}"] for name in ("accuracy", "known_accuracy")}
        if own.get("argmax_accuracy") in (own.get("accuracy"), None):
            own.pop("argmax_accuracy", None)
            source.pop("argmax_accuracy", None)
    return own, source


def baseline_notes(results: dict[str, Any]) -> list[str]:
    """What the source model's scores and the argmax's mean, and why they differ."""
    own, source = shown_scores(results, "metrics")
    notes = []
    if "argmax_accuracy" in results.get("source_metrics", {}):
        if "unknown_accuracy" not in source:
            notes.append("Source is the unadapted model's argmax, since no image is unknown.")
        elif (
            source["unknown_accuracy"] or source["known_accuracy"] < source["argmax_known_accuracy"]
        ):
            notes.append("Source is the unadapted model, rejecting images of high entropy.")
        else:
            notes.append("Source is the unadapted model, which rejected nothing.")
    if "argmax_accuracy" in own | source:
        notes.append(
            "Argmax on known is the accuracy on known classes if nothing is rejected. "
            "Elsewhere a rejected known image is an error."
        )
    return notes


def caveats(results: dict[str, Any]) -> list[str]:
    """What must stand beside a run's scores."""
    skipped = results.get("updates", {}).get("non-finite")
    scale = results["health"].get("step_scale")
    notes = {
        "The method read true labels.": results["oracle"],
        "The method read source prototypes.": results["uses_source"],
        f"The method was guided by {results.get('guide')}.": results.get("guide"),
        f"The guard shortened the last update to {100 * (scale or 1):.3g}% of its size.": scale,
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
    lines = {f"{group}/{name}": label for group, label in groups.items()}
    argmax = {"source/argmax_accuracy": "source argmax on known"} if name == "accuracy" else {}
    return Panel(SCORES[name], lines | argmax)


SECTIONS = {
    "Scores": [_score(name) for name in SCORES if name not in ("argmax_accuracy", "unknown_auroc")],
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
            "The spread of the latest predictions; 1 is a single class.",
            shares=False,
        ),
        Panel(
            "Predictions",
            {"share_unknown": "unknown", "health/source_agreement": "same as the source model"},
            "Shares of the latest images.",
        ),
        Panel(
            "Neighbour agreement",
            {"health/neighbour_agreement": "model", "health/source_neighbour_agreement": SOURCE},
            "How far similar images get the same class; 0 is chance.",
            shares=False,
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
