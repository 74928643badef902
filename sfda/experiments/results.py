"""Gathering the finished runs below some folders into one frame."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import pandas as pd

from sfda._utils.errors import InputError, abbreviate
from sfda.experiments.naming import method_name, name_plain_runs
from sfda.reporting.run_folder import RunFolder, binding_settings, flatten, headline

BASELINE = "source_only"
ARGMAX = "source_only argmax"
SOURCE_GROUPS = {"metrics": "source_metrics", "holdout": "source_holdout"}
# The score of the argmax that stands beside each score of a model that may reject.
ARGMAX_SCORES = {
    "h_score": "argmax_accuracy",
    "accuracy": "argmax_accuracy",
    "known_accuracy": "argmax_known_accuracy",
}
# What a method did or used that its rivals in a table may not have, and the value for "nothing".
MARKS = {
    "oracle": False,
    "uses_source": False,
    "rejects": False,
    "guide": "",
    "labels_used": 0,
    "guarded": False,
}


def read_runs(*folders: str | Path, metric: str = "metrics") -> pd.DataFrame:
    """One row per finished run. Source training, and runs without this metric, are left out.

    The columns are ``sweep``, ``variant``, ``grid`` (a dict), ``method`` (those two as one name),
    ``pair``, ``shift``, ``task``, ``seed``, ``score``, ``source_score``, ``argmax_score``,
    ``source_argmax_score``, ``closed`` (no image is unknown), ``oracle``, ``uses_source``,
    ``rejects``, ``guide``, ``labels_used``, ``guarded``, ``settings`` and ``code`` (both equal for
    runs that differ in the seed alone), and ``folder``.

    Runs of one name but of other code or settings get a ``code`` or ``settings`` entry in their
    grid, so that they are never averaged.

    Args:
        folders: Where to look, at any depth.
        metric: A dotted key of ``results.json``. A group of scores stands for its headline.
            All but ``speed`` and the counts are given in percent.
    """
    swept, plain = [], []
    for folder in _run_folders(folders):
        results = folder.read_results() if folder.config.exists() else None
        if results is None or math.isnan((scores := _scores(results, metric))["score"]):
            continue
        run = {key: results.get(key) or nothing for key, nothing in MARKS.items()}
        run |= scores | {"rejects": results["share_unknown"] > 0, "choose_on": ""}
        run["labels_used"] = results.get("n_given", 0)
        run["guarded"] = "step_scale" in results.get("health", {})
        run |= {"code": _own_code(folder), "folder": str(folder.path)}
        if "cell" in results:
            swept.append(run | results["cell"])
        elif "model.backbone" not in (config := binding_settings(folder.config.read_text("utf-8"))):
            plain.append((run, results, config))
    if not swept and not plain:
        raise InputError(f"There is no finished run with {metric!r} in {abbreviate(folders)}.")
    swept.sort(key=lambda run: (run["sweep"], run["place"]))
    runs = pd.DataFrame([*swept, *name_plain_runs(plain)])
    runs["task"] = runs["pair"] + ("_" + runs["shift"]).where(runs["shift"] != "", "")
    runs = _keep_apart(runs, "code", ["sweep", "variant"])
    return _keep_apart(runs, "settings", ["sweep", "method", "task"])


def with_baseline(runs: pd.DataFrame) -> pd.DataFrame:
    """Put the source model first: its own runs, or else what the other runs measured for it.

    On a task without unknown images its score is that of its argmax. On the others it must reject
    to have an H-score, so its argmax then follows as a second method.
    """
    own = runs.method == BASELINE
    measured = runs.dropna(subset="source_score")
    measured = measured.sort_values("source_rejects", ascending=False, kind="stable")
    measured = measured.assign(
        **MARKS | {"rejects": measured.source_rejects},
        variant=BASELINE,
        method=BASELINE,
        grid=[{}] * len(measured),
        score=measured.source_score,
        argmax_score=measured.source_argmax_score,
    )
    source = pd.concat([runs[own], measured]).drop_duplicates(["task", "seed"])
    source = source.sort_index().reset_index(drop=True)
    argmax = source.assign(score=source.argmax_score, rejects=False).dropna(subset="score")
    closed = argmax[argmax.closed]
    source.loc[closed.index] = closed
    second = [] if argmax.closed.all() else [argmax.assign(variant=ARGMAX, method=ARGMAX)]
    return pd.concat([source, *second, runs[~own]], ignore_index=True)


def _run_folders(folders: tuple[str | Path, ...]) -> list[RunFolder]:
    """A hidden folder holds the draft of an unfinished run."""
    files = {file.resolve() for folder in folders for file in Path(folder).rglob("results.json")}
    return [RunFolder(file.parent) for file in sorted(files) if file.parent.name[:1] != "."]


def _scores(results: dict[str, Any], metric: str) -> dict[str, Any]:
    values = dict(flatten(results))
    if isinstance(results.get(metric), dict):
        metric += f".{headline(results[metric])}"
    group, _, name = metric.partition(".")
    source, argmax = SOURCE_GROUPS.get(group), ARGMAX_SCORES.get(name)

    def score(key: str) -> float:
        value = values.get(key)
        if not isinstance(value, int | float):
            return math.nan
        return value if isinstance(value, int) or key.startswith("speed") else 100 * value

    keeps_known = score(f"{source}.known_accuracy") == score(f"{source}.argmax_known_accuracy")
    return {
        "score": score(metric),
        "source_score": score(f"{source}.{name}"),
        "argmax_score": score(f"{group}.{argmax}"),
        "source_argmax_score": score(f"{source}.{argmax}"),
        "source_rejects": not keeps_known or score(f"{source}.unknown_accuracy") > 0,
        "closed": f"{group}.unknown_accuracy" not in values,
    }


def _own_code(folder: RunFolder) -> str:
    """The fingerprint of the user's components."""
    inputs = json.loads(folder.inputs.read_bytes()) if folder.inputs.exists() else {}
    return inputs.get("code of your components", "")


def _keep_apart(runs: pd.DataFrame, column: str, among: list[str]) -> pd.DataFrame:
    """Add the column to the name of each run in whose group it differs."""
    mixed = runs.groupby(among)[column].transform("nunique") > 1
    grids = [
        grid | {column: hashlib.sha256(value.encode()).hexdigest()[:6]} if differs else grid
        for grid, value, differs in zip(runs.grid, runs[column], mixed, strict=True)
    ]
    return runs.assign(grid=grids, method=list(map(method_name, runs.variant, grids, strict=True)))
