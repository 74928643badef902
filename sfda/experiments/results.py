"""Gathering the finished runs below some folders into one frame."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from sfda import presets
from sfda._utils.errors import InputError, abbreviate
from sfda.experiments.sweep_file import short_keys
from sfda.reporting.run_folder import RunFolder, binding_settings, flatten, headline

BASELINE = "source_only"
SOURCE_GROUPS = {"metrics": "source_metrics", "holdout": "source_holdout"}
TASK_SETTINGS = ("data.path", "data.classes", "data.split", "data.holdout")
INCIDENTAL_SETTINGS = ("seed_everything", "model.source", "model.score_source", "save_")


def method_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those of the binding settings that must be equal among runs that are averaged."""
    return {k: value for k, value in config.items() if not k.startswith(INCIDENTAL_SETTINGS)}


def read_runs(*folders: str | Path, metric: str = "metrics") -> pd.DataFrame:
    """One row per finished run. Source training, and runs without this metric, are left out.

    The columns are ``sweep``, ``variant``, ``grid`` (a dict), ``method`` (those two as one name),
    ``pair``, ``shift``, ``task``, ``seed``, ``score``, ``source_score``, ``oracle``,
    ``uses_source``, ``settings`` (equal for runs that differ in the seed alone) and ``folder``.

    Args:
        folders: Where to look, at any depth.
        metric: A dotted key of ``results.json``. A group of scores stands for its headline.
            All but ``speed`` and the counts are given in percent.
    """
    files = {file.resolve() for folder in folders for file in Path(folder).rglob("results.json")}
    cells, singles = [], []
    for folder in (RunFolder(file.parent) for file in sorted(files)):
        results = folder.read_results() if folder.config.exists() else None
        if results is None or math.isnan(score := _score(results, metric)):
            continue
        group, dot, name = metric.partition(".")
        run = {
            "score": score,
            "source_score": _score(results, SOURCE_GROUPS.get(group, "") + dot + name),
            "oracle": results["oracle"],
            "uses_source": results["uses_source"],
            "folder": str(folder.path),
        }
        if "cell" in results:
            cells.append(run | results["cell"])
        elif "model.backbone" not in (config := binding_settings(folder.config.read_text("utf-8"))):
            singles.append(run | _place(config, frozen=results["protocol"] == "frozen"))
    if not cells + singles:
        raise InputError(f"There is no finished run with {metric!r} in {abbreviate(folders)}.")
    cells.sort(key=lambda run: (run["sweep"], run["place"]))
    runs = pd.DataFrame([*cells, *_tell_apart(singles)])
    runs["method"] = list(map(method_name, runs.variant, runs.grid))
    runs["task"] = runs["pair"] + ("_" + runs["shift"]).where(runs["shift"] != "", "")
    return runs


def method_name(variant: str, grid: dict[str, Any]) -> str:
    return " ".join([variant, *(f"{key}={value}" for key, value in short_keys(grid).items())])


def with_baseline(runs: pd.DataFrame) -> pd.DataFrame:
    """Put the source model first: its own runs, or else what the other runs measured for it."""
    own = runs.method == BASELINE
    measured = runs.dropna(subset="source_score").drop_duplicates(["task", "seed"])
    measured = measured.assign(
        variant=BASELINE,
        method=BASELINE,
        grid=[{}] * len(measured),
        score=measured.source_score,
        oracle=False,
        uses_source=False,
    )
    baseline = pd.concat([runs[own], measured]).drop_duplicates(["task", "seed"])
    return pd.concat([baseline, runs[~own]], ignore_index=True)


def _score(results: dict[str, Any], metric: str) -> float:
    group = results.get(metric)
    key = f"{metric}.{headline(group)}" if isinstance(group, dict) else metric
    value = dict(flatten(results)).get(key)
    if not isinstance(value, int | float):
        return math.nan
    return value if isinstance(value, int) or key.startswith("speed") else 100 * value


def _place(config: dict[str, Any], frozen: bool) -> dict[str, Any]:
    """Name a run that no sweep made: after the closest preset, and how it departs from that."""
    settings = method_settings(config)
    task = {k: settings.pop(k) for k in list(settings) if k.startswith(TASK_SETTINGS)}
    departures = {
        name: {k: settings[k] for k in preset if k in settings and settings[k] != preset[k]}
        for name, preset in _presets().items()
        if _parts(preset) == _parts(settings)
    }
    if frozen:
        variant = f"frozen {config['model.source']}"
    elif departures:
        variant = min(departures, key=lambda name: len(departures[name]))
    else:
        variant = " + ".join(_parts(settings)) or "no components"
    return {
        "sweep": "runs",
        "variant": variant,
        "grid": departures.get(variant, {}),
        "seed": config["seed_everything"],
        "settings": settings,
        "task": task,
        "source": config["model.source"],
    }


def _tell_apart(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add to the names of methods and of tasks whatever differs among those of one name."""
    methods, tasks, sources = defaultdict(list), defaultdict(list), defaultdict(set)
    for run in runs:
        path = Path(run["task"]["data.path"])
        run["pair"] = path.name
        methods[run["variant"]].append(run["settings"])
        tasks[path.name].append(run["task"])
        sources[ascii([run[key] for key in ("variant", "settings", "task", "seed")])].add(
            run["source"]
        )
    # Each seed may have its own source model. Two for one seed are two tasks.
    by_source = any(len(models) > 1 for models in sources.values())
    for run in runs:
        run["grid"] |= _distinctive(run["settings"], methods[run["variant"]])
        extras = _distinctive(run["task"], tasks[run["pair"]])
        run["pair"] = method_name(
            run["pair"], extras | ({"source": run["source"]} if by_source else {})
        )
    return [run | {"shift": "", "settings": ""} for run in runs]


def _distinctive(own: dict[str, Any], group: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {k: value for k, value in own.items() if any(other.get(k) != value for other in group)}


def _parts(settings: dict[str, Any]) -> list[str]:
    roles = ("model.pseudo_labeler", "model.loss", "model.weightings", "model.predictor")
    chosen = (k for k in settings if k.startswith(roles) and k.endswith("class_path"))
    classes = (settings[key].rpartition(".")[2] for key in chosen if "init_args" not in key)
    return sorted(name for name in classes if name != "EntropyPredictor")  # It is the default.


@cache
def _presets() -> dict[str, dict[str, Any]]:
    """Each adaptation preset's settings, over the defaults of the plain options."""
    from sfda.method import Method  # It imports torch, which a sweep's report does without.

    plain = {k: v for k, v in vars(Method()).items() if isinstance(v, str | int | float | None)}
    defaults = dict(flatten({"model": plain, "data": {"batch_size": 64}}))
    names = [BASELINE, *(name for name in presets.method_names() if name != "source")]
    return {
        name: defaults | dict(flatten(presets.read_config(presets.find_config(name))))
        for name in names
    }
